"""Explains a crash: which of the dead ranks is to blame, where it was, and what it printed. Needs no Ray."""

import math
import re
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from rayreplay.cluster.rank_files import PostMortem
from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import Position
from rayreplay.units import printable

_MOST_LINES, _LONGEST_LINE, _MOST_LOCATIONS = 8, 500, 64
_LONGEST_SHUTDOWN_S = 150.0  # clouds give up to two minutes' notice, and Ray needs time to see the loss
# Ray and Python answer a fatal signal with pages of stack frames, which begin with one of these lines.
_STACK_DUMP = re.compile(r"\*\*\* (SIG\w+) received at time|Fatal Python error: ")
_PEER_IS_GONE = re.compile(r"remote process exited|(closed|reset) by (remote )?peer|broken pipe", re.I)


class DeadRank(NamedTuple):
    """A rank whose process has died on a node that still works."""

    rank: int
    node: str
    host: str
    reason: str
    """In Ray's words."""
    died_ms: float | None
    """On the clock of Ray's head."""
    post_mortem: PostMortem

    @property
    def signal(self) -> str | None:
        """The signal that the process reported as it died. SIGKILL leaves it no time for that."""
        return next(filter(None, _STACK_DUMP.findall(self.post_mortem.stderr)), None)

    @property
    def killed(self) -> bool:
        """Whether it may have been ended from outside, as happens to a node that shuts down."""
        return self.signal in (None, "SIGTERM")

    @property
    def last_lines(self) -> list[str]:
        """The end of its stderr, before any stack dump."""
        text = _STACK_DUMP.split(self.post_mortem.stderr, maxsplit=1)[0]
        return [line.rstrip()[:_LONGEST_LINE] for line in text.splitlines() if line.strip()][-_MOST_LINES:]


class Crash(NamedTuple):
    """One crash in a replay."""

    finding: Finding
    culprit: DeadRank
    noticed: float
    """By `time.monotonic`."""

    @classmethod
    def of(cls, plan: Plan, dead: Sequence[DeadRank]) -> "Crash":
        return cls(_crash_finding(plan, dead), first_to_crash(dead)[0], time.monotonic())

    def was_shutdown(self, lost_nodes: Collection[str]) -> bool:
        """Whether the loss of these nodes, just now, shows that the rank was killed by their shutdown."""
        recent = time.monotonic() - self.noticed < _LONGEST_SHUTDOWN_S
        return recent and self.culprit.killed and self.culprit.node in lost_nodes


def lost_a_peer(text: str) -> bool:
    """Whether a message says that another process has gone, which makes it a consequence."""
    return bool(_PEER_IS_GONE.search(text))


def first_to_crash(dead: Sequence[DeadRank]) -> list[DeadRank]:
    """The ranks to blame. The others may have died because these did.

    That is the rank that died first, passing over any that complained of a lost peer. Ranks that printed
    the same last line are blamed with it, since a faulty kernel faults on every GPU.
    """

    def complained(one: DeadRank) -> bool:
        return any(map(lost_a_peer, [*one.last_lines, *one.post_mortem.library_errors[-1:]]))

    def last_line_without_numbers(one: DeadRank) -> str:
        return re.sub(r"0x[0-9a-f]+|\d+", "", "".join(one.last_lines[-1:]))

    # Where Ray does not give the times, `dead` is in the order in which the driver noticed.
    first = min(dead, key=lambda one: (complained(one), one.died_ms or math.inf))
    words = last_line_without_numbers(first)
    alike = [one for one in dead if one is not first and words and last_line_without_numbers(one) == words]
    return [first, *alike]


def _crash_finding(plan: Plan, dead: Sequence[DeadRank]) -> Finding:
    culprits = first_to_crash(dead)
    first, blamed = culprits[0], {one.rank for one in culprits}
    position = first.post_mortem.position
    how = f" with {first.signal}" if first.signal else ""
    message = f"Rank {first.rank} on {first.host} crashed{how} {_where(plan, position)}."
    if culprits[1:]:
        message += f" So did {name_ranks(blamed - {first.rank})}, with the same last line on stderr."

    details = [f"stderr: {line}" for line in first.last_lines]
    details += [f"library: {line[:_LONGEST_LINE]}" for line in first.post_mortem.library_errors]
    if not first.signal:
        details.append(f"Ray: {first.reason}")
        details.append("it reported no signal: if the kernel killed it for lack of memory, `dmesg` says so")
    if others := {one.rank for one in dead} - blamed:
        details.append(f"{name_ranks(others)} died too, perhaps as a result")
    return Finding(
        rule="crashed-rank",
        kind="crashed",
        severity="error",
        message=message,
        culprits=tuple(sorted(blamed)),
        locations=tuple(_location(plan, one) for one in culprits[:_MOST_LOCATIONS]),
        details=tuple(map(printable, details)),
    )


def _where(plan: Plan, position: Position | None) -> str:
    if position is None:
        return "at an unknown point"
    phase, repeat, call, entered, _ = position
    if phase == "connect":
        return f"while creating communicator {call}" if call >= 0 else "while creating a communicator"
    if phase not in ("warmup", "replay"):
        return "while allocating buffers" if phase == "prepare" else "before or after its calls"
    if call < 0:
        return "between group calls"
    (facts,) = plan.group_calls.filter(pc.equal(plan.group_calls["call"], call)).to_pylist()
    what = facts["name"] + ("" if facts["comm"] is None else f" on communicator {facts['comm']}")
    when = " while warming up" if repeat < 0 else f" in repetition {repeat}" if repeat else ""
    return f"{'in' if entered else 'just before'} group call {call} ({what}){when}"


def _location(plan: Plan, dead: DeadRank) -> Location:
    """The host on which the rank crashed, and the line of the log that it was replaying."""
    position, tasks = dead.post_mortem.position, plan.tasks.select(["call", "rank", "file", "line"])
    call = position.call if position and position.phase in ("warmup", "replay") else -1
    own = tasks.filter((pc.field("call") == call) & (pc.field("rank") == dead.rank))
    task = own.slice(0, 1).to_pylist()[0] if len(own) else {}
    return Location(rank=dead.rank, host=dead.host, file=task.get("file"), line=task.get("line"))
