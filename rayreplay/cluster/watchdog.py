"""From where the ranks stood when the watchdog fired, to findings that say who held whom up."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow.compute as pc

from rayreplay.collectives import FACTS, Func
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import LINE_UP_COMM, Position

_MOST_FINDINGS, _MOST_LOCATIONS, _MOST_STORIES = 5, 64, 4
_LOCATION = ("rank", "host", "pid", "file", "line")


@dataclass(kw_only=True, eq=False)
class WatchdogTimeout(Exception):
    """No rank has moved for too long. The lists are by rank."""

    waited_s: float
    positions: list[Position]
    arrivals: list[int]
    busy: frozenset[int]
    silent: frozenset[int]
    """Ranks whose process no longer answers. Their position is the last one that they gave."""
    hosts: list[str]

    def describe_set_up(self, doing: str) -> str:
        return "\n".join(
            [
                f"{doing} made no progress for {self.waited_s:g} s (--setup-timeout):",
                *(f"  {line}" for line in self.whereabouts(self.busy)),
                "If the nodes cannot reach each other, name the network with --env NCCL_SOCKET_IFNAME=...; "
                "--env NCCL_DEBUG=INFO shows what the library tries.",
            ]
        )

    def whereabouts(self, ranks: Collection[int]) -> list[str]:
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
        phase, _, call, entered = self.positions[rank]
        if rank in self.silent:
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


def findings(plan: Plan, standstill: WatchdogTimeout) -> list[Finding]:
    """One for the oldest call that hangs, and one for each other that hangs for a reason of its own."""
    inside: dict[tuple[int, int], set[int]] = {}
    for rank, position in enumerate(standstill.positions):
        if position.entered and rank not in standstill.silent:
            inside.setdefault((position.repeat, position.call), set()).add(rank)
    found: list[Finding] = []
    explained: set[int] = set()
    for (repeat, call), ranks in sorted(inside.items()):
        finding, members = _hung_call(plan, standstill, repeat, call, ranks)
        if not members & explained and len(found) < _MOST_FINDINGS:
            found.append(finding)
        explained |= members
    return found or [_hung_barrier(standstill)]


class _Unmet(NamedTuple):
    """An operation that some ranks have no task for."""

    name: str
    callers: set[int]
    absent: set[int]


def _hung_call(
    plan: Plan, standstill: WatchdogTimeout, repeat: int, call: int, inside: set[int]
) -> tuple[Finding, set[int]]:
    columns = ["comm", "func", "root", "operation", *_LOCATION]
    tasks = plan.tasks.select(columns).filter(pc.equal(plan.tasks["call"], call)).to_pylist()
    (facts,) = plan.group_calls.filter(pc.equal(plan.group_calls["call"], call)).to_pylist()
    callers = {task["rank"] for task in tasks}
    unmet = _unmet(plan, tasks)
    never = {rank for operation in unmet for rank in operation.absent}
    front = min(standstill.arrivals[rank] for rank in inside)

    def is_behind(rank: int) -> bool:
        position = standstill.positions[rank]
        if position.call < 0:
            return position.phase != "done" and standstill.arrivals[rank] < front
        return (position.repeat, position.call) <= (repeat, call)

    absent = never | {rank for rank in callers - inside if rank in standstill.silent or is_behind(rank)}
    stories = [
        f"{name_ranks(operation.callers)} entered {operation.name}, {name_ranks(operation.absent)} did not"
        for operation in unmet
    ]
    # A rank that itself waits for an absent one is part of a cycle, which shows no culprit. A frozen
    # rank holds everyone up at the barrier, member of this call or not.
    blocked = {rank for operation in unmet for rank in operation.callers}
    culprits = (absent - blocked) or set(standstill.silent)
    if absent & blocked:
        who = "; ".join(stories[:_MOST_STORIES])
    elif absent:
        who = f"{name_ranks(callers - absent)} entered it, {name_ranks(absent)} did not"
    else:
        who = f"all of {name_ranks(callers)} entered it"

    details = standstill.whereabouts(callers | never | culprits)
    if facts["skipped"]:
        blamed = set() if culprits else _diagnosed(plan, facts["skipped"], tasks)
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
        message=f"Group call {call} ({what}) did not finish within {standstill.waited_s:g} s{when}: {who}.",
        culprits=tuple(sorted(culprits)),
        waiting=tuple(sorted(inside - culprits)),
        locations=tuple(
            Location(**{key: firsts[rank][key] for key in _LOCATION})
            for rank in sorted(firsts, key=lambda rank: (rank not in culprits, rank))[:_MOST_LOCATIONS]
        ),
        details=tuple(details),
    )
    return finding, callers | never


def _unmet(plan: Plan, tasks: list[dict[str, Any]]) -> list[_Unmet]:
    operations: dict[int, list[dict[str, Any]]] = {}
    for task in tasks:
        operations.setdefault(task["operation"], []).append(task)
    members = dict(zip(*(plan.communicators[name].to_pylist() for name in ("comm", "ranks")), strict=True))
    unmet = []
    for first, *rest in operations.values():
        ranks, callers = members[first["comm"]], {task["rank"] for task in (first, *rest)}
        if FACTS[Func[first["func"]]].p2p:
            absent = set() if rest else {ranks[first["root"]]}
        else:
            absent = set(ranks) - callers
        if absent:
            unmet.append(_Unmet(f"{first['func']} on communicator {first['comm']}", callers, absent))
    return unmet


def _diagnosed(plan: Plan, kind: str, tasks: list[dict[str, Any]]) -> set[int]:
    """The culprits of the trace's own finding about these tasks."""
    lines = {(task["file"], task["line"]) for task in tasks if task["line"] is not None}
    for finding in plan.findings:
        if finding.kind == kind and any((place.file, place.line) in lines for place in finding.locations):
            return set(finding.culprits)
    return set()


def _hung_barrier(standstill: WatchdogTimeout) -> Finding:
    arrivals = standstill.arrivals
    front = max(arrivals)
    late = set(standstill.silent) or {rank for rank in standstill.busy if arrivals[rank] < front}
    who = f"{name_ranks(late)} did not come to the barrier" if late else "no rank is inside a call"
    return Finding(
        rule="stuck-barrier",
        kind="stuck",
        severity="error",
        message=f"The replay made no progress for {standstill.waited_s:g} s: {who}.",
        culprits=tuple(sorted(late)),
        waiting=tuple(sorted(standstill.busy - late)),
        details=tuple(standstill.whereabouts(standstill.busy)),
    )
