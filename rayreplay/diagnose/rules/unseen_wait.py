"""`unseen-wait`: a rank's log ends before a call, but it may be waiting for something that the input lacks.

    rank 0:                           AllReduce with rank 1
    rank 1:  Recv from rank 2
    rank 2:  (no log)

Rank 1 never makes the AllReduce, but rank 2 may be the cause. So this is a warning that blames nobody.
A log that ends in a lost record is treated alike.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreplay.columns.tables import array
from rayreplay.diagnose.common import never_made
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, ranks = facts.rows, facts.operations, list(facts.hang.unseen)
    if not ranks:
        return
    logged = array(rows.job.ranks, "logged")
    suspects: set[int] = set()
    for last in rows.last_rows(ranks):
        members = rows.job.communicators["ranks"][int(rows.comm[last])].as_py()
        needed = [members[rows.root[last]]] if rows.p2p[last] else members
        suspects.update(rank for rank in needed if rank is not None and not logged[rank])
        suspects.update(operations.lost_by(operations.of_row[last]))
    message = (
        f"{facts.words.who(ranks)} {verb(ranks, 'stop')} before calls that other ranks enqueued, but may be "
        "waiting for a rank that has no log, or in a call whose record was lost."
    )
    if suspects:
        message += f" If the job hung, look at the logs of {name_ranks(suspects)}."
    first = never_made(facts, facts.hang.unseen[ranks[0]], ranks[:1])
    waiting = facts.hang.waits.behind(ranks).union(ranks)
    yield replace(first, message=message, severity="warning", culprits=(), waiting=waiting, disputed=[])
