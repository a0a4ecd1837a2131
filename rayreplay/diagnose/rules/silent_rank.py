"""`silent-rank`: every rank but one is seen to wait, and that one's host goes on printing.

    ranks 0-5 and 7:   Watchdog caught collective operation timeout: ...
    rank 6:            nothing, until its launcher kills it

Launchers often kill ranks before all have timed out, so silence singles a rank out only if all others spoke.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure, silent = facts.failure, facts.not_waiting
    first = failure.first_error
    if first is None or first is not failure.timeout.first or failure.beginning_lost or not facts.waiting:
        return
    if any(event.rank is None for event in failure.of(Kind.TIMEOUT) if "repeat" not in event.fields):
        return  # it may be the silent rank's
    own = [event for event in failure.errors if event.rank in silent[:1]]
    if len(silent) == 1 and facts.output_goes_on(silent[0]) and not facts.may_not_exist(silent[0]):
        yield Hypothesis(
            "missing",
            f"{facts.who(silent)} stopped making calls: it is the only rank that was not seen waiting.",
            culprits=silent,
            cause="stalled",
            weight=Weight.ABSENCE,
            events=[event.row for event in [*own[:1], first]],
            assumed=["Had that rank waited too, it would have printed a timeout before it was ended."],
        )
    elif (host := _host_that_fell_silent(facts)) is not None:
        yield Hypothesis(
            "missing",
            f"Every rank was seen waiting but those of host {host}, whose output ends before the failure.",
            suspects=silent,
            events=[first.row],
            advice=f"Check whether {host} went down. If it did not, the rest of its output would decide.",
        )


def _host_that_fell_silent(facts: EventFacts) -> str | None:
    silent = facts.not_waiting
    hosts = facts.hosts_of(silent)
    if len(hosts) != 1 or facts.ranks_on(*hosts) != silent or not facts.spoke.issuperset(silent):
        return None
    return hosts[0] if facts.output_goes_on(min(facts.waiting)) else None
