"""`nic-error`: a host's network adapter reports a fatal event.

    NCCL WARN NET/IB : mlx5_3:1 async fatal event: local catastrophic error

If the adapters of several hosts do, one may have caused the others' errors, and no host is blamed.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreplay.diagnose.advice import TEST_THE_LINKS
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.local_errors import blame, local_errors, quote
from rayreplay.model.events import EventKind as Kind
from rayreplay.units import first_few


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    if not (errors := local_errors(facts, Kind.NIC_ERROR)):
        return
    hosts = list(dict.fromkeys(event.host for event in errors if event.host))
    if len(hosts) <= 1:
        found = blame(facts, errors, "network", lambda event: f"had a fatal network error: {quote(event)}")
        yield replace(found, kind="network")
        return
    yield Hypothesis(
        "network",
        f"The adapters of hosts {first_few(hosts, 3)} report fatal errors: {quote(errors[0])}.",
        suspects=facts.ranks_on(*hosts),
        cause="network",
        weight=Weight.POINTER,
        events=[event.row for event in errors],
        action="investigate",
        advice=TEST_THE_LINKS,
    )
