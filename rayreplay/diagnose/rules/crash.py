"""`crash`: a rank reports a fatal signal of its own.

    [n1:4242] *** Process received signal ***  Signal: Segmentation fault (11)

SIGABRT is not among these, because PyTorch's watchdog ends a rank that merely waited in that way.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreplay.diagnose.advice import DEBUG_A_CRASH, KEEP_THE_HOST
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.local_errors import blame, local_errors
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind

_LOADER_ADVICE = {
    "SIGKILL": f"The host probably ran out of memory: use fewer DataLoader workers. {KEEP_THE_HOST}",
    "SIGBUS": f"The usual cause is that /dev/shm is full. In a container, raise --shm-size. {KEEP_THE_HOST}",
}


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    if errors := local_errors(facts, Kind.CRASH):
        fields = errors[0].fields
        advice = _LOADER_ADVICE.get(fields.get("signal", "")) if "loader" in fields else None
        yield replace(blame(facts, errors, "killed", _died), action="fix_job", advice=advice or DEBUG_A_CRASH)


def _died(event: Event) -> str:
    signal = event.fields.get("signal", "a signal")
    return f"lost a DataLoader worker to {signal}" if "loader" in event.fields else f"died of {signal}"
