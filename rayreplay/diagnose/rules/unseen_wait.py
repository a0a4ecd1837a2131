"""`unseen-wait`: a rank's log ends before a call, but it may be waiting for something that the input lacks.

    rank 0:                           AllReduce with rank 1
    rank 1:  Recv from rank 2
    rank 2:  (no log)

Rank 1 never makes the AllReduce, but rank 2 may be the cause. So both are suspects, and nobody is blamed.
A log that ends in a lost record is treated alike.
"""

from collections.abc import Iterator
from dataclasses import replace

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
    elif facts.matching.pairing_is_guessed:  # then other ranks may be the ones that lack calls
        yield found
    else:
        # A dump shows that these ranks wait. A log leaves open that one of them has stopped.
        yield replace(found, suspects=awaited.union([] if rows.has_states else ranks, stops.entangled))
