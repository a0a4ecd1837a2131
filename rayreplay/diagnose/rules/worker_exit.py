"""`worker-exit`: a worker dies without a word, and its launcher did not signal it.

    failed (exitcode: -9) local_rank: 0 (pid: 754) of binary: /usr/bin/python3

torchrun's "Root Cause" is only the first exit on its own host, and victims exit too: by SIGABRT from their
watchdog, or with status 1 after an error. So those two count only if nothing else explains them.
"""

from collections.abc import Iterator

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.advice import DEBUG_A_CRASH
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.symptoms import is_symptom, signal_of
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind

_FIND_THE_ERROR = "Its error is not in the input. Look for that rank's own output, or for a call of sys.exit."


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    explained = {event.rank for event in failure.local_errors}
    exits = [
        event
        for event in failure.own_exits
        if (event.rank is None or event.rank not in explained) and not failure.timeout.precedes(event)
    ]
    # Without the lines before it, a later exit in a summary may have been the launcher's doing.
    root_signals = {(each.host, signal_of(each)) for each in exits if each.fields.get("summary") != "other"}
    exits = [event for event in exits if (event.host, signal_of(event)) in root_signals]
    if any(event.rank is not None for event in exits):
        exits = [event for event in exits if event.rank is not None]
    by_signal = group_by(exits, signal_of)
    unclear = [*by_signal.pop(None, []), *by_signal.pop("SIGABRT", [])]
    for signal, alike in by_signal.items():
        if not (signal == "SIGKILL" and _is_killed_for_memory(facts)):
            yield _killed(facts, alike, signal or "")
    if unclear and not failure.local_errors and not by_signal and _shows_no_victim(facts, unclear):
        yield _exited(facts, unclear)


def _is_killed_for_memory(facts: EventFacts) -> bool:
    """Then the `out-of-memory` rule has the better account of the same exit."""
    errors = facts.failure.local_errors
    return any(event.kind == Kind.OUT_OF_MEMORY and event.fields.get("memory") == "host" for event in errors)


def _killed(facts: EventFacts, exits: list[Event], signal: str) -> Hypothesis:
    ranks = {event.rank for event in exits if event.rank is not None}
    hosts = sorted({event.host for event in exits if event.host})
    message = f"{facts.who(ranks, hosts, exits[0])} {'were' if len(ranks) > 1 else 'was'} killed by {signal}."
    found = Hypothesis("crashed", message, cause="killed", events=[event.row for event in exits])
    if signal in ("SIGKILL", "SIGTERM") and len(hosts) > 1 and len(ranks) != len(hosts):
        return found  # a scheduler that cleans up kills all the workers of many hosts
    if signal not in ("SIGKILL", "SIGTERM"):
        found.action, found.advice = "fix_job", DEBUG_A_CRASH
    found.weight, found.culprits, found.hosts = Weight.LOCAL_ERROR, ranks, hosts
    found.suspects = [] if ranks else facts.ranks_on(*hosts)
    return found


def _shows_no_victim(facts: EventFacts, exits: list[Event]) -> bool:
    """Whether a victim's error would have been seen and put down to its rank, and only one worker is left."""
    failure = facts.failure
    if failure.beginning_lost or failure.first_error is failure.timeout.first:
        return False
    if any(event.rank is None and is_symptom(event) for event in failure.errors):
        return False
    return len({event.rank for event in exits}) == 1 and exits[0].rank is not None


def _exited(facts: EventFacts, exits: list[Event]) -> Hypothesis:
    first = exits[0]
    ranks = [event.rank for event in exits[:1] if event.rank is not None]
    how = "aborted" if signal_of(first) else f"exited with status {first.fields.get('exit_code', 'above 0')}"
    return Hypothesis(
        "crashed",
        f"{facts.who(ranks)} {how} and printed no error.",
        culprits=ranks,
        cause="killed" if signal_of(first) else "exception",
        weight=Weight.POINTER,
        events=[event.row for event in exits],
        action="investigate",
        advice=_FIND_THE_ERROR,
        assumed=["Had that rank waited for another, its error would be in the input."],
    )
