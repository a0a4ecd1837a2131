"""`bypassed-call`: a rank goes past a call without making it, and waits in a call on another flow.

    ranks 0-2:  AllReduce on A  Broadcast on B
    rank 3:                     Broadcast on B

Rank 3 makes no later call on A, which is what tells this from a `skipped-call`.
"""

from collections.abc import Iterator

from rayreplay.diagnose.common import never_made
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    for operation, culprits in facts.hang.absences:
        if any(rank in facts.hang.waits.pending for rank in culprits):
            yield never_made(facts, operation, culprits)
