"""`gpudirect-off`: a host uses an RDMA network, and none of its connections uses GPUDirect.

    NCCL INFO Channel 00/0 : 1[1] -> 8[0] [send] via NET/IB/0

With GPUDirect that line ends in `/GDRDMA`. It is normal for it to be off between a GPU and a far adapter.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.host_setup import by_host, hosts_on_sockets, name_hosts, uses_network, warning
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    on_rdma = by_host(facts.of(Kind.TRANSPORT)).keys() - hosts_on_sockets(facts).keys()
    off = {}
    for host, events in by_host(facts.of(Kind.CONNECTION, Kind.GPUDIRECT)).items():
        if host in on_rdma and not any(map(_shows_on, events)) and (lines := [*filter(_shows_off, events)]):
            off[host] = lines[0]
    if off and uses_network(facts):
        yield warning(
            f"GPUDirect RDMA is off on {name_hosts(off)}, so data is copied through host memory. "
            "Check the peer-memory or DMA-BUF driver, and NCCL_NET_GDR_LEVEL.",
            off.values(),
        )


def _shows_on(event: Event) -> bool:
    return event.fields.get("enabled") == "yes" or "GDRDMA" in event.fields.get("via", "")


def _shows_off(event: Event) -> bool:
    return event.fields.get("via", "").startswith("NET/") or event.fields.get("reason", "").startswith(
        "for HCA"
    )
