"""`bypassed-call`: a rank goes past a call without making it, and waits in a call on another flow.

    ranks 0-2:  AllReduce on A  Broadcast on B
    rank 3:                     Broadcast on B

Rank 3 makes no later call on A, which is what tells this from a `skipped-call`.
"""

from collections.abc import Iterator

from rayreplay.diagnose.common import conflict, never_made
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    for operation, ranks in facts.hang.bypassed:
        said = never_made(facts, operation, ranks)
        yield conflict(
            facts,
            "missing",
            said.message,
            [operation],
            shown=said.shown,
            culprits=ranks,
            details=said.details,
        )
