"""`crash`: a rank reports a fatal signal of its own.

    [n1:4242] *** Process received signal ***  Signal: Segmentation fault (11)

SIGABRT is not among these, because PyTorch's watchdog ends a rank that merely waited in that way.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreplay.diagnose.advice import DEBUG_A_CRASH
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.local_errors import blame, local_errors
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    if errors := local_errors(facts, Kind.CRASH):
        found = blame(
            facts, errors, "killed", lambda event: f"died of {event.fields.get('signal', 'a signal')}"
        )
        yield replace(found, action="fix_job", advice=DEBUG_A_CRASH)
