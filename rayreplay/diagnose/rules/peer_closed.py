"""`peer-closed`: the job's first error is that a host closed its connections, and that host does not say why.

    n1:750:1001 [0] NCCL WARN socketProgress: Connection closed by remote peer n7<47262>

Only the first such line counts. Victims close their connections too, when they abort or exit.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.timeline import Event
from rayreplay.model.events import WARN_SOURCE
from rayreplay.model.events import EventKind as Kind

_ADD_STANDARD_ERROR = (
    "The input has only the library's own errors. Add the job's standard error: it shows whether a process "
    "there crashed, the host went down, or the job was cancelled."
)


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    # A set-up that lacks a member ends in closed connections between those that came.
    in_setup = any(len(setup["started"]) < setup["nranks"] for setup in facts.job.setups.to_pylist())
    if failure.beginning_lost or in_setup or failure.timeout.first is failure.first_error:
        return
    closed = [event for event in failure.of(Kind.PEER_CLOSED) if not failure.timeout.precedes(event)]
    firsts = facts.timeline.first_in_each_file(event for event in closed if event.peer)
    if (first := facts.timeline.earliest(firsts.values())) is None:
        return
    # Of hosts that are named at about the same time, those whose ranks all say they are victims are cleared.
    named = {event.peer for event in firsts.values() if not facts.timeline.before(first, event)}
    hosts = [host for host in named if not _has_only_victims(facts, host)]
    if len(hosts) != 1 or _another_host_is_silent(facts, hosts[0]):
        return
    naming = [event for event in closed if event.peer == hosts[0]]
    # Gloo connects all pairs of ranks, and a rank that times out closes its connections too.
    if first.fields.get("backend") != "gloo" or len({event.rank for event in naming}) > 1:
        yield _blame(facts, hosts[0], naming)


def _has_only_victims(facts: EventFacts, host: str) -> bool:
    """A name that no rank's host has may stand for any host, so then all ranks count."""
    ranks = facts.ranks_on(host) or range(facts.nranks)
    return facts.job.size_known and all(rank in facts.failure.victims for rank in ranks)


def _another_host_is_silent(facts: EventFacts, host: str) -> bool:
    """If the named host's output is lost, it may have been the victim of one that went down before it."""
    if host in facts.heard_hosts:
        return False
    failing = {event.host for event in facts.failure.errors}
    return bool(facts.ranks_on(host)) and not failing.issuperset(facts.heard_hosts)


def _blame(facts: EventFacts, host: str, closed: list[Event]) -> Hypothesis:
    failure = facts.failure
    found = Hypothesis("crashed", "", hosts=[host], weight=Weight.POINTER)
    found.events = [event.row for event in closed]
    # Those that go on to report the failure, or that their launcher has to end, did not leave first.
    signalled = {event.rank for event in facts.of(Kind.WORKER_SIGNALLED)}
    alive = signalled.union(failure.victims, (event.rank for event in failure.of(Kind.DUMP_SIGNAL)))
    left = [rank for rank in facts.ranks_on(host) if rank not in alive]
    if not any(event.host == host for event in failure.errors):
        found.cause, found.suspects = "node_lost", left
        if host in facts.heard_hosts:
            found.message = f"Host {host} closed its connections and printed nothing more."
            found.assumed = [f"The input holds all the output of {host}."]
            if all(event.source == WARN_SOURCE for event in failure.errors):
                found.cause, found.action, found.advice = "unknown", "investigate", _ADD_STANDARD_ERROR
            return found
        found.message = f"Host {host} closed its connections first, and no line is known to be from it."
        found.action = "investigate"
        found.advice = f"Check the output of {host} too. If it has no error, see whether the host went down."
        if not left and len(silent := [rank for rank in facts.not_waiting if rank not in alive]) == 1:
            found.cause, found.details = "killed", [f"Only rank {silent[0]} is not seen to outlive it."]
        return found
    found.cause = "killed"
    if len(left) == 1 and facts.job.size_known and None not in facts.host_of:
        found.culprits = left
    elif None not in facts.host_of:
        found.suspects = left
    found.message = f"{facts.who(found.culprits, [host])} left the job first, and printed no error."
    found.advice = "Find how the process ended: see its exit status, and `dmesg` on that host."
    return found
