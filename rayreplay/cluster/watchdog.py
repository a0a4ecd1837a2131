"""Explains a replay that hangs: from each rank's position, which call is stuck and who has not entered it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow.compute as pc

from rayreplay.collectives import FACTS, Func
from rayreplay.errors import ReplayError
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import LINE_UP_COMM, Position
from rayreplay.units import plural

_MOST_FINDINGS, _MOST_LOCATIONS, _MOST_CLAUSES = 5, 64, 4
_LOCATION = ("rank", "host", "pid", "file", "line")


class SetupTimeout(ReplayError):
    """The ranks did not start, or did not create a communicator, within `--setup-timeout`."""


@dataclass(kw_only=True, eq=False)
class WatchdogTimeout(Exception):
    """No rank has made progress for too long. The lists are by rank."""

    waited_s: float
    positions: list[Position]
    arrivals: list[int]
    """How often each rank has come to the barrier."""
    busy: frozenset[int]
    """Ranks that have not finished."""
    unresponsive: frozenset[int]
    """Ranks whose process no longer answers. Their position is the last one that they gave."""
    hosts: list[str]
    silent_peers: Sequence[Sequence[int]] = ()
    """For each rank, the ranks on other nodes whose host has stopped answering its connections."""

    def cut_links(self) -> list[str]:
        """Such as `between a (rank 0) and b (rank 8)`, once for each link that has stopped carrying data."""
        pairs = {
            (min(rank, peer), max(rank, peer))
            for rank, peers in enumerate(self.silent_peers)
            for peer in peers
        }
        return [
            f"between {self.hosts[one]} (rank {one}) and {self.hosts[other]} (rank {other})"
            for one, other in sorted(pairs)
        ]

    def describe_set_up(self, doing: str) -> str:
        return "\n".join(
            [
                f"{doing} made no progress for {self.waited_s:g} s (--setup-timeout):",
                *(f"  {line}" for line in self.describe_ranks(self.busy)),
                *(f"  the network is down {link}" for link in self.cut_links()[:_MOST_CLAUSES]),
                "If the nodes cannot reach each other, name the network with --env NCCL_SOCKET_IFNAME=...; "
                "--env NCCL_DEBUG=INFO shows what the library tries.",
            ]
        )

    def describe_ranks(self, ranks: Collection[int]) -> list[str]:
        """A line for each set of ranks that are in the same state."""
        states: dict[str, list[int]] = {}
        for rank in sorted(ranks):
            states.setdefault(self._state(rank), []).append(rank)
        lines = []
        for state, alike in states.items():
            hosts = list(dict.fromkeys(self.hosts[rank] for rank in alike))
            where = hosts[0] if len(hosts) == 1 else f"{len(hosts):,} hosts"
            lines.append(f"{name_ranks(alike)} on {where}: {state}")
        return lines

    def _state(self, rank: int) -> str:
        phase, _, call, entered, _ = self.positions[rank]
        if rank in self.unresponsive:
            return "the process does not answer"
        if phase == "connect":
            return (
                "creating the barrier's communicator"
                if call == LINE_UP_COMM
                else f"creating communicator {call}"
            )
        if phase in ("warmup", "replay"):
            if call < 0:
                return "between group calls"
            return f"inside group call {call}" if entered else f"before group call {call}"
        return {"idle": "starting", "prepare": "allocating buffers", "done": "finished"}[phase]


def hang_findings(plan: Plan, timeout: WatchdogTimeout) -> list[Finding]:
    """A finding for the oldest call that hangs, and one for each that shares no rank with an older one."""
    inside: dict[tuple[int, int], set[int]] = {}
    for rank, position in enumerate(timeout.positions):
        if position.entered and rank not in timeout.unresponsive:
            inside.setdefault((position.repeat, position.call), set()).add(rank)
    found: list[Finding] = []
    explained: set[int] = set()
    for (repeat, call), ranks in sorted(inside.items()):
        finding, members = _hung_call(plan, timeout, repeat, call, ranks)
        if not members & explained and len(found) < _MOST_FINDINGS:
            found.append(finding)
        explained |= members
    found = found or [_hung_barrier(timeout)]
    return [_cut_link(timeout, found[0])] if timeout.cut_links() else found


def _cut_link(timeout: WatchdogTimeout, hang: Finding) -> Finding:
    """The hang, put down to the network.

    A rank that waits behind a cut link looks late, but is not to blame. If the driver cannot reach it either,
    then its own node is cut off or dead.
    """
    links = timeout.cut_links()
    more = f", and on {plural(len(links) - _MOST_CLAUSES, 'more link')}" if links[_MOST_CLAUSES:] else ""
    return replace(
        hang,
        rule="cut-link",
        message=(
            f"The replay made no progress for {timeout.waited_s:g} s: "
            f"the network is down {', '.join(links[:_MOST_CLAUSES])}{more}."
        ),
        culprits=tuple(sorted(timeout.unresponsive)),
        waiting=tuple(sorted(timeout.busy - timeout.unresponsive)),
        details=tuple(timeout.describe_ranks(timeout.busy)),
    )


class _IncompleteOperation(NamedTuple):
    """An operation that some of its ranks never call, because the log has no such call for them."""

    name: str
    callers: set[int]
    absent: set[int]


def _hung_call(
    plan: Plan, timeout: WatchdogTimeout, repeat: int, call: int, inside: set[int]
) -> tuple[Finding, set[int]]:
    columns = ["comm", "func", "root", "operation", *_LOCATION]
    tasks = plan.tasks.select(columns).filter(pc.equal(plan.tasks["call"], call)).to_pylist()
    (facts,) = plan.group_calls.filter(pc.equal(plan.group_calls["call"], call)).to_pylist()
    callers = {task["rank"] for task in tasks}
    incomplete = _incomplete_operations(plan, tasks)
    never_call = {rank for operation in incomplete for rank in operation.absent}
    arrivals_needed = min(timeout.arrivals[rank] for rank in inside)

    def is_behind(rank: int) -> bool:
        """Whether the rank has yet to enter the call. One that has already left it is not to blame."""
        position = timeout.positions[rank]
        if position.call < 0:
            return position.phase != "done" and timeout.arrivals[rank] < arrivals_needed
        return (position.repeat, position.call) <= (repeat, call)

    behind = {rank for rank in callers - inside if rank in timeout.unresponsive or is_behind(rank)}
    absent = never_call | behind
    clauses = [
        f"{name_ranks(operation.callers)} entered {operation.name}, {name_ranks(operation.absent)} did not"
        for operation in incomplete
    ]
    # If rank 2 waits for rank 3 on one communicator and rank 3 for rank 2 on another, both are absent and
    # both are blocked, so neither is a culprit. A process that does not answer holds everyone up at the
    # barrier, so it is a culprit even if it has no part in this call.
    blocked = {rank for operation in incomplete for rank in operation.callers}
    culprits = (absent - blocked) or set(timeout.unresponsive)
    if absent & blocked:
        who = "; ".join(clauses[:_MOST_CLAUSES])
    elif absent:
        who = f"{name_ranks(callers - absent)} entered it, {name_ranks(absent)} did not"
    else:
        who = f"all of {name_ranks(callers)} entered it"

    details = timeout.describe_ranks(callers | never_call | culprits)
    if facts["skipped"]:
        blamed = set() if culprits else _logged_culprits(plan, facts["skipped"], tasks)
        culprits |= blamed
        names = f", for which its diagnosis blames {name_ranks(blamed)}" if blamed else ""
        details.append(f"this reproduces the trace's `{facts['skipped']}` fault{names}")
    elif not culprits:
        details.append("the calls agree: suspect the library or the network, or raise --timeout")

    when = " while warming up" if repeat < 0 else f" in repetition {repeat}" if repeat else ""
    what = facts["name"] + ("" if facts["comm"] is None else f" on communicator {facts['comm']}")
    firsts = {task["rank"]: task for task in reversed(tasks)}
    finding = Finding(
        rule="stuck-call",
        kind="stuck",
        severity="error",
        message=f"Group call {call} ({what}) did not finish within {timeout.waited_s:g} s{when}: {who}.",
        culprits=tuple(sorted(culprits)),
        waiting=tuple(sorted(inside - culprits)),
        locations=tuple(
            Location(**{key: firsts[rank][key] for key in _LOCATION})
            for rank in sorted(firsts, key=lambda rank: (rank not in culprits, rank))[:_MOST_LOCATIONS]
        ),
        details=tuple(details),
    )
    return finding, callers | never_call


def _incomplete_operations(plan: Plan, tasks: list[dict[str, Any]]) -> list[_IncompleteOperation]:
    operations: dict[int, list[dict[str, Any]]] = {}
    for task in tasks:
        operations.setdefault(task["operation"], []).append(task)
    members = dict(zip(*(plan.communicators[name].to_pylist() for name in ("comm", "ranks")), strict=True))
    incomplete = []
    for first, *rest in operations.values():
        ranks, callers = members[first["comm"]], {task["rank"] for task in (first, *rest)}
        if FACTS[Func[first["func"]]].p2p:
            absent = set() if rest else {ranks[first["root"]]}
        else:
            absent = set(ranks) - callers
        if absent:
            name = f"{first['func']} on communicator {first['comm']}"
            incomplete.append(_IncompleteOperation(name, callers, absent))
    return incomplete


def _logged_culprits(plan: Plan, kind: str, tasks: list[dict[str, Any]]) -> set[int]:
    """The culprits of the trace's own finding about these tasks."""
    lines = {(task["file"], task["line"]) for task in tasks if task["line"] is not None}
    for finding in plan.findings:
        if finding.kind == kind and any((place.file, place.line) in lines for place in finding.locations):
            return set(finding.culprits)
    return set()


def _hung_barrier(timeout: WatchdogTimeout) -> Finding:
    arrivals = timeout.arrivals
    arrivals_needed = max(arrivals)
    late = set(timeout.unresponsive) or {rank for rank in timeout.busy if arrivals[rank] < arrivals_needed}
    who = f"{name_ranks(late)} did not come to the barrier" if late else "no rank is inside a call"
    return Finding(
        rule="stuck-barrier",
        kind="stuck",
        severity="error",
        message=f"The replay made no progress for {timeout.waited_s:g} s: {who}.",
        culprits=tuple(sorted(late)),
        waiting=tuple(sorted(timeout.busy - late)),
        details=tuple(timeout.describe_ranks(timeout.busy)),
    )
