"""`ungrouped-messages`: the log does not show how messages were grouped, and they need no group to finish.

    rank 0:  Send to rank 1    Recv from rank 1
    rank 1:  Recv from rank 0  Send to rank 0

They are replayed one at a time, which may be slower than the job was. The rule is silent where
`inferred-groups` applies.
"""

from collections.abc import Iterator

from rayreplay.columns.arrays import changes
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import SHOWS_GROUPS


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, logged = facts.rows, facts.order.logged
    tasks = logged.unknown_p2p & ~changes(rows.comm, rows.op_count)
    if tasks.any() and not (facts.order.joined & ~logged.joined).any():
        message = (
            "The log does not show how Send and Recv calls were grouped. They can all run one at a time, "
            f"and were assumed to. {SHOWS_GROUPS}"
        )
        yield Hypothesis("assumed", message, facts.words.examples(tasks), severity="note")
