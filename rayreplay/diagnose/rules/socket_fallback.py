"""`socket-fallback`: traffic between hosts goes over TCP sockets, which are many times slower than RDMA.

NCCL INFO NET/IB : No device found.
NCCL INFO Using network Socket
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.host_setup import hosts_on_sockets, name_hosts, socket_setting, uses_network, warning
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.model.events import EventKind as Kind


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    hosts = hosts_on_sockets(facts)
    if not hosts or not uses_network(facts):
        return
    message = f"The library uses TCP sockets on {name_hosts(hosts)}, which are far slower than RDMA."
    if setting := socket_setting(facts):
        reasons = [setting]
        message += f" {setting.fields['name']}={setting.fields['value']} asks for that."
    else:
        reasons = [event for event in facts.of(Kind.TRANSPORT_MISSING) if event.host in hosts][:1]
        message += " If there are RDMA adapters, check that the job can see them and their libraries."
    yield warning(message, [*reasons, *hosts.values()])
