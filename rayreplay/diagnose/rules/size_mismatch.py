"""`size-mismatch`: the library receives more data than the call expects.

    NCCL WARN NET/Socket : peer 192.0.2.2<4711> message truncated : receiving 1048576 bytes instead of 65536

The line does not show which of the two ranks is wrong.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.local_errors import quote
from rayreplay.model.events import EventKind as Kind

_ADVICE = (
    "Run again with TORCH_DISTRIBUTED_DEBUG=DETAIL, or with COLL in NCCL_DEBUG_SUBSYS, to see which call "
    "differs. Settings such as NCCL_PROTO must be the same on all ranks too. Do not drain a host."
)


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    if errors := [event for event in failure.of(Kind.SIZE_MISMATCH) if not failure.timeout.precedes(event)]:
        message = f"Two ranks disagree about the size of a call: {quote(errors[0])}."
        rows = [event.row for event in errors]
        yield Hypothesis(
            "mismatch", message, cause="mismatch", weight=Weight.CONFLICT, events=rows, advice=_ADVICE
        )
