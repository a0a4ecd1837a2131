"""`partial-calls`: some calls need a rank that has no log, so a fault of that rank cannot show.

    ranks 0-2:  AllReduce on a communicator of 4 ranks
    rank 3:     (no log)

The rule is silent if an earlier stage has already reported the absent ranks.
"""

from collections.abc import Iterator

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    tasks = facts.operations.partial[facts.operations.of_row]
    if tasks.any() and not any(finding.kind == "partial" for finding in facts.rows.job.findings):
        calls = facts.words.group_calls(tasks)
        message = f"Ranks that have no log take part in {calls}, checked among the others only."
        yield Hypothesis("partial", message, facts.words.examples(tasks), severity="warning")
