"""`inferred-groups`: calls were put in groups that the log does not show.

    rank 0:  Send to rank 1  Recv from rank 1
    rank 1:  Send to rank 0  Recv from rank 0

Each rank's two calls are taken to be one group. If the job made them one at a time, it deadlocked.
"""

from collections.abc import Iterator

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import SHOWS_GROUPS


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    if (tasks := facts.order.joined & ~facts.order.logged.joined).any():
        message = (
            "The log does not show how calls were grouped. Groups were assumed for "
            f"{facts.words.group_calls(tasks)}: all-to-all, gather and scatter by their shape, and elsewhere "
            "the smallest that cannot deadlock. If the job made these calls one at a time, that hides a "
            f"deadlock. {SHOWS_GROUPS}"
        )
        yield Hypothesis("assumed", message, facts.words.examples(tasks), severity="warning")
