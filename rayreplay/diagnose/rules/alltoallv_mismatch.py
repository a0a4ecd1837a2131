"""`alltoallv-mismatch`: in an AllToAllv, a rank sends another count than its peer expects.

    rank 0:  send_counts [0, 8]
    rank 1:  recv_counts [16, 0]

The rank that is in most such transfers is blamed. With a single transfer, both ends are.
"""

from collections.abc import Iterator

from rayreplay.diagnose.common import common_end, transfer_mismatch
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.wording import NO_MAJORITY


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, words = facts.rows, facts.operations, facts.words
    conflicts = facts.matching.count_conflicts
    for operation, *_ in facts.diverging["alltoallv"]:
        own = conflicts[:, operations.of_row[conflicts[0]] == operation]
        culprits = common_end(facts, own[:2])
        details = [
            f"rank {rows.rank[send]} sends {sent:,} to rank {rows.rank[receipt]}, which expects {expected:,}"
            for send, receipt, sent, expected in own.T[:MOST_LINES].tolist()
        ]
        counts = f"the counts of the AllToAllv that is {words.place(own[0, 0])}."
        claim = f"disagrees with its peers on {counts}"
        if len(culprits) > 1:
            claim = f"disagree on {counts} {NO_MAJORITY}"
        found = transfer_mismatch(facts, own[:2], f"{words.who(culprits)} {claim}", details)
        found.waiting.update(rows.ranks_of(operations.rows(operation)))
        yield found
