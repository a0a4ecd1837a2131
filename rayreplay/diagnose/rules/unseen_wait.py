"""`unseen-wait`: a rank's log ends before a call, but it may be waiting for something that the input lacks.

    rank 0:                           AllReduce with rank 1
    rank 1:  Recv from rank 2
    rank 2:  (no log)

Rank 1 never makes the AllReduce, but rank 2 may be the cause. So both are suspects, and nobody is blamed.
A log that ends in a lost record is treated alike.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rayreplay.columns.arrays import changes
from rayreplay.diagnose.common import never_made
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, stops, ranks = facts.rows, facts.stops, facts.stops.unseen
    if not ranks:
        return
    awaited = set(rows.absent_ranks).union(filter(facts.matching.losses.ends_log, ranks))
    for last in rows.last_rows(ranks):
        awaited.update(facts.operations.lost_by(facts.operations.of_row[last]))
    message = (
        f"{facts.words.who(ranks)} {verb(ranks, 'stop')} before calls that other ranks enqueued, but may be "
        "waiting for a rank that has no log, or in a call whose record was lost."
    )
    if awaited:
        message += f" If the job hung, look at the logs of {name_ranks(awaited)}."
    found = never_made(facts, facts.hang.ended[ranks[0]], ranks[:1])
    found = replace(found, message=message, waiting=facts.hang.waits.behind(ranks).union(ranks))
    if stops.stopped or not stops.show_a_hang:
        yield replace(found, severity="warning")
    else:
        # A log leaves open that any of these ranks has stopped.
        unsure = _not_plainly_waiting(facts, ranks) if rows.has_states else ranks
        makers = rows.ranks_of(facts.operations.rows(facts.hang.ended[ranks[0]]))
        if len(makers) < len(unsure):  # it may be a call too many
            awaited.update(makers)
        yield replace(found, suspects=awaited.union(unsure, stops.entangled))


def _not_plainly_waiting(facts: JobFacts, ranks: list[int]) -> list[int]:
    """A dump shows that these ranks have unfinished calls. Two sorts may still be at fault themselves.

    One has enqueued fewer of them than others have, so its host may have stopped. The other is in a call
    unlike any other, which the absent rank may not match.
    """
    rows, unfinished = facts.rows, facts.stops.unfinished
    opens_group = unfinished & changes(facts.order.group)
    enqueued = np.bincount(rows.rank[opens_group], minlength=len(rows.job.ranks))
    _, kind, uses = np.unique(rows.signature, return_inverse=True, return_counts=True)
    unlike = set(rows.ranks_of(unfinished & (uses[kind] == 1)))
    return [rank for rank in ranks if enqueued[rank] < enqueued.max() or rank in unlike]
