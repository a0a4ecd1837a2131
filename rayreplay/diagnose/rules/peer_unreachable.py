"""`peer-unreachable`: hosts get no answer from each other.

    n1 ... NCCL WARN NET/IB : Got completion from peer 192.0.2.13<53485> with status=12 ...
    n2 ... NCCL WARN NET/IB : Got completion from peer 192.0.2.13<48113> with status=12 ...

One line cannot say which end of its link is at fault. A host is blamed if it is an end of every failing link
and there are several, or if it is the one end that reports its port going down.
"""

from collections.abc import Iterator

from rayreplay.diagnose.advice import TEST_THE_LINKS
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import EventKind as Kind
from rayreplay.units import first_few

_CHECK_THE_ROUTE = (
    "Check that the host is up, that no firewall blocks it, and that NCCL_SOCKET_IFNAME names an interface "
    "that all hosts can reach."
)


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    if not (errors := _first_errors(facts)):
        return
    links = {frozenset(filter(None, (event.host, event.peer))) for event in errors}
    ends = sorted(frozenset.union(*links))
    shared = frozenset.intersection(*links)
    ports = [
        event
        for event in facts.of(Kind.PORT_EVENT)
        if event.fields.get("state") == "down" and event.host in (shared or ends)
    ]
    down = {event.host for event in ports if event.host}
    found = Hypothesis("network", "", cause="network", weight=Weight.POINTER)
    found.events = [event.row for event in [*ports[:1], *errors]]
    if len(down) == 1:
        found.hosts = list(down)
        found.message = f"A port of host {min(down)} went down, and traffic to it failed."
    elif len(links) > 1 and len(shared) == 1:
        found.hosts = list(shared)
        found.message = f"The links between host {min(shared)} and {len(ends) - 1:,} other hosts failed."
    else:
        found.message = f"Traffic between hosts {first_few(ends, 4)} failed, and no one end stands out."
        found.action, found.advice = "investigate", TEST_THE_LINKS
    if all(facts.ranks_on(host) for host in found.hosts or ends):
        found.suspects = facts.ranks_on(*(found.hosts or ends))
    if not down and all(event.fields.get("during") == "connect" for event in errors):
        found.action, found.advice = "investigate", _CHECK_THE_ROUTE
    yield found


def _first_errors(facts: EventFacts) -> list[Event]:
    """Once a rank has aborted, others fail to reach it too. So only what ranks say first counts."""
    failure = facts.failure
    aborted = {event.host: event for event in reversed(failure.of(Kind.COMM_ERROR, Kind.WORKER_EXIT))}
    found: list[Event] = []
    for event in failure.of(Kind.PEER_UNREACHABLE):
        own = failure.first_of_rank.get(event.rank) if event.rank is not None else None
        peers = aborted.get(event.peer)
        if (own and own.kind == Kind.TIMEOUT) or failure.timeout.precedes(event) or not event.peer:
            continue
        if not (found and peers and facts.timeline.before(peers, event)):
            found.append(event)
    return found
