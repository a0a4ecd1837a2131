"""`alltoallv-mismatch`: in an AllToAllv, a rank sends another count than its peer expects.

    rank 0:  send_counts [0, 8]
    rank 1:  recv_counts [16, 0]

A rank that is in all of several such transfers is blamed. Otherwise the job's repetition has to decide.
So it does between two ranks whose dumps hold only their totals.
"""

from collections.abc import Iterator

from rayreplay.diagnose.common import tied_mismatch, transfer_mismatch
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, words = facts.rows, facts.operations, facts.words
    conflicts = facts.matching.count_conflicts
    for operation, *_ in facts.diverging["alltoallv"]:
        own = conflicts[:, operations.of_row[conflicts[0]] == operation]
        details = [
            f"rank {rows.rank[send]} sends {sent:,} to rank {rows.rank[receipt]}, which expects {expected:,}"
            for send, receipt, sent, expected in own.T[:MOST_LINES].tolist()
        ]
        subject = f"the counts of the AllToAllv that is {words.place(own[0, 0])}"
        tasks = operations.rows(operation)
        if len(tasks) == 2 and any(finding.rule == "assumed-splits" for finding in rows.job.findings):
            yield tied_mismatch(facts, operation, rows.ranks_of(tasks), subject, tasks.tolist(), [])
        else:
            yield transfer_mismatch(facts, own[:2], subject, details)
