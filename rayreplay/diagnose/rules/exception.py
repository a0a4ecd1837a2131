"""`exception`: a rank ends with an exception of its own.

    [rank3]: KeyError: 'tokens'

One that it raises after its call has timed out or was aborted is a consequence, and is not among these.
"""

from collections.abc import Iterator

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.local_errors import blame, local_errors, quote
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    errors = [
        event for event in local_errors(facts, Kind.EXCEPTION) if not _may_be_about_a_peer(facts, event)
    ]
    for alike in group_by(errors, lambda event: event.fields.get("type")).values():
        yield blame(facts, alike, "exception", lambda event: f"raised {quote(event)}")


def _may_be_about_a_peer(facts: EventFacts, event: Event) -> bool:
    """Libraries raise RuntimeError, in many wordings, once a connection has closed."""
    symptom = facts.failure.victims.get(event.rank) if event.rank is not None else None
    general = event.fields.get("type", "RuntimeError").endswith(
        ("RuntimeError", "runtime_error", "Exception")
    )
    return general and symptom is not None and facts.timeline.before(symptom, event)
