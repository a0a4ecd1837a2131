"""How each host was set up, for the rules that warn of a slow set-up. None of them blames anybody."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind
from rayreplay.units import first_few

_SOCKETS_BY_CHOICE = {("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "socket")}
_MOST_HOSTS, _MOST_VALUES = 3, 4


def by_host(events: Iterable[Event]) -> dict[str, list[Event]]:
    """The events whose host is known."""
    grouped = defaultdict(list)
    for event in events:
        if event.host:
            grouped[event.host].append(event)
    return dict(grouped)


def name_hosts(hosts: Collection[str]) -> str:
    """`host n1`, or `hosts n1, n2, n3 and 5 more`."""
    return f"host{'s' * (len(hosts) > 1)} {first_few(sorted(hosts), _MOST_HOSTS)}"


def uses_network(facts: EventFacts) -> bool:
    """Whether traffic crosses the network. On one host, or within one NVLink domain, it does not."""
    nodes = {event.fields["nodes"] for event in facts.of(EventKind.COMM_LAYOUT) if "nodes" in event.fields}
    if nodes == {"1"}:
        return False
    if len(by_host(facts.of(EventKind.TRANSPORT))) > 1:
        return True
    # With one host's log, only the library's count of nodes shows the others. NCCL_HOSTID can fake that.
    has_all_ranks = all(facts.job.ranks["logged"].to_pylist())
    return bool(nodes) and not has_all_ranks and not settings(facts, "NCCL_HOSTID")


def hosts_on_sockets(facts: EventFacts) -> dict[str, Event]:
    """The hosts that chose no network but TCP sockets, each with the line that says so."""
    return {
        host: events[0]
        for host, events in by_host(facts.of(EventKind.TRANSPORT)).items()
        if all(event.fields.get("name") == "Socket" for event in events)
    }


def socket_setting(facts: EventFacts) -> Event | None:
    """The line of a setting that asks for TCP sockets, such as `NCCL_IB_DISABLE=1`."""
    for event in facts.of(EventKind.SETTING):
        if (event.fields.get("name"), event.fields.get("value", "").lower()) in _SOCKETS_BY_CHOICE:
            return event
    return None


def settings(facts: EventFacts, name: str) -> list[Event]:
    return [event for event in facts.of(EventKind.SETTING) if event.fields.get("name") == name]


def values_by_name(events: Iterable[Event], field: str) -> dict[str, dict[str, dict[str, Event]]]:
    """For each `name`, and each value of `field`, the hosts that have it with their first such event."""
    found: dict[str, dict[str, dict[str, Event]]] = defaultdict(lambda: defaultdict(dict))
    for event in events:
        if event.host and "name" in event.fields and field in event.fields:
            found[event.fields["name"]][event.fields[field]].setdefault(event.host, event)
    return found


def difference(what: str, hosts_by_value: dict[str, dict[str, Event]]) -> Iterator[Hypothesis]:
    """A warning that lists the values with their hosts, the rarest first, unless all hosts agree."""
    if len({frozenset(hosts) for hosts in hosts_by_value.values()}) < 2:
        return
    rarest_first = sorted(hosts_by_value.items(), key=lambda item: len(item[1]))
    listed = [f"{value} on {name_hosts(hosts)}" for value, hosts in rarest_first[:_MOST_VALUES]]
    if (more := len(rarest_first) - _MOST_VALUES) > 0:
        listed.append(f"and {more:,} more")
    lines = [hosts[min(hosts)] for _, hosts in rarest_first]
    yield warning(f"{what} differs between hosts: {'; '.join(listed)}.", lines)


def warning(message: str, events: Iterable[Event]) -> Hypothesis:
    return Hypothesis(
        "slow", message, severity="warning", events=[event.row for event in events][:MOST_LINES]
    )
