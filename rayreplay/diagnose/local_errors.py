"""Who had a local error. The rules on exceptions, memory, GPUs, crashes and set-up share this."""

import re
import textwrap
from collections.abc import Callable

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.symptoms import is_symptom, signal_of
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.verdict import Cause

_GLOO_PLACE = re.compile(r"\[(?:enforce fail at \S+\] .{0,200}?\.|\S+\.cc:\d+\]) (?=\S)")
"""Gloo starts a message with the place in its source, and the condition that failed."""


def local_errors(facts: EventFacts, kind: Kind) -> list[Event]:
    return [event for event in facts.failure.local_errors if event.kind == kind]


def quote(event: Event) -> str:
    """The first sentence of an event's text, short enough for a verdict."""
    sentence = event.text.partition("terminated with exception: ")[2] or event.text
    sentence = _GLOO_PLACE.sub("", sentence)
    if sentence.rstrip(": ") == event.fields.get("type"):  # its message is empty, or on the next lines
        sentence = event.fields.get("cause", sentence)
    return textwrap.shorten(
        sentence[:1000].split("\n")[0].split(". ")[0].rstrip(".:! "), 160, placeholder="…"
    )


def blame(facts: EventFacts, errors: list[Event], cause: Cause, what: Callable[[Event], str]) -> Hypothesis:
    """Blame those who printed these errors. `what` words the first of them, as in `ran out of memory`.

    A line without a rank, such as ROCm's `Memory access fault`, belongs to the worker that its launcher then
    reports dead.
    """
    ranked = [event for event in errors if event.rank is not None]
    first = facts.timeline.earliest(ranked or errors) or errors[0]
    found = Hypothesis("crashed", "", cause=cause, weight=Weight.LOCAL_ERROR)
    exits = [] if ranked else _exits_after(facts, first)
    ranks = {event.rank for event in ranked or exits if event.rank is not None}
    # If as many workers died as printed this error, each of them printed it.
    if ranked or len(ranks) == 1 or len(ranks) == sum(each.text == first.text for each in errors):
        found.culprits = ranks
    else:
        hosts = {each.host for each in errors if each.host} or {each.host for each in exits if each.host}
        found.hosts = sorted(hosts) if len(hosts) == 1 or first.host else []
        found.suspects = ranks or facts.ranks_on(*found.hosts)
    if exits and found.culprits:
        found.assumed = ["The error names no rank. It is put down to whoever died without being signalled."]
    found.events = [first.row, *(event.row for event in [*errors, *exits] if event is not first)]
    found.message = f"{facts.who(found.culprits, found.hosts, first)} {what(first)}."
    if frame := first.fields.get("frame"):
        found.details.append(f"raised at {frame}")
    if earlier := first.fields.get("cause"):
        found.details.append(f"raised from {earlier}")
    if len(found.culprits) > 1 and len(found.culprits) == facts.nranks:
        found.details.append("Every rank fails in this way, so the cause is something that they share.")
    return found


def _exits_after(facts: EventFacts, error: Event) -> list[Event]:
    """The exits that may be those of the process that printed this error."""
    failure = facts.failure
    explained = {event.rank for event in failure.local_errors} - {None}
    exits = [
        event
        for event in failure.own_exits
        if event.rank not in explained
        and (error.host is None or event.host in (None, error.host))
        and (error.source == "kernel" or (event.file == error.file and event.label in (None, error.label)))
    ]
    if error.kind == Kind.OUT_OF_MEMORY and error.source in ("kernel", "slurm", "scheduler", "kubernetes"):
        killed = [event for event in failure.own_exits if signal_of(event) == "SIGKILL"]
        return [event for event in killed if error.host is None or event.host == error.host]
    # Where victims' lines name no rank either, any worker that exits after such a line may be a victim.
    symptom = next((event for event in failure.errors if event.rank is None and is_symptom(event)), None)
    if symptom is None:
        return exits
    first_exits = {event.rank for event in exits if facts.timeline.before(event, symptom)}
    return [event for event in exits if event.rank in first_exits]
