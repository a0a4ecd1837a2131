"""`survived-error`: an error was caught, or the job is seen to go on after it. This is a warning.

WARNING: ran out of memory, retrying with a smaller batch: torch.OutOfMemoryError: CUDA out of memory.

A WARN line of the library that no pattern knows is reported in the same way.
"""

from collections.abc import Iterator

from rayreplay.columns.grouped import group_by
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.local_errors import quote
from rayreplay.diagnose.symptoms import LOCAL_KINDS
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    errors = [event for event in facts.failure.survived if event.kind in LOCAL_KINDS]
    errors += [event for event in facts.of(Kind.PORT_EVENT) if event.fields.get("state") == "down"]
    if not len(facts.job.tasks):  # with calls, these lines are listed under the fault that they go with
        errors += facts.of(Kind.LIBRARY_WARNING)
    for alike in group_by(errors, lambda event: event.kind).values():
        ranks = {event.rank for event in alike if event.rank is not None}
        who = facts.who(ranks, [event.host for event in alike if event.host])
        times = sum(event.count for event in alike)
        how_often = f" {times:,} times" * (times > 1)
        message = f"{who} reported{how_often} an error that need not end a job: {quote(alike[0])}."
        yield Hypothesis("assumed", message, severity="warning", events=[event.row for event in alike])
