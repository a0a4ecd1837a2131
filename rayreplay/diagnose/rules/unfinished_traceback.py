"""`unfinished-traceback`: the only sign of a failure is an uncaught exception whose last line is missing.

    [rank2]: Traceback (most recent call last):
    [rank2]:   File "train.py", line 88, in <module>
    (end of the file)

That line would have told a rank's own error from that of a victim, so nobody is blamed.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    if failure.errors or failure.stop:
        return
    if tracebacks := [one for one in facts.of(Kind.UNFINISHED_TRACEBACK) if not failure.was_survived(one)]:
        who = facts.who({event.rank for event in tracebacks if event.rank is not None}, (), tracebacks[0])
        yield Hypothesis(
            "crashed",
            f"{who} ended with an uncaught exception, and the line that names it was not found.",
            weight=Weight.NONE,
            events=[event.row for event in tracebacks],
            advice="Check the whole output of every host. The traceback's last line names the exception.",
        )
