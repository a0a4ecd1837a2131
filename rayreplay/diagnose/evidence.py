"""What the diagnosis works from, and how it names calls, ranks and places."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rayreplay.collectives import DataType, Func, Op
from rayreplay.columns.arrays import runs
from rayreplay.columns.tables import array
from rayreplay.findings import Finding, FindingKind, Location, Severity, name_ranks, rank_ranges
from rayreplay.match.matching import Operations
from rayreplay.match.ordering import Order
from rayreplay.match.rows import TaskColumns
from rayreplay.units import plural

MOST_LINES = 8
"""Of one sort in a finding: locations, steps of a cycle, warnings, stack frames."""
SHOWS_GROUPS = "NCCL_DEBUG=TRACE with CALL in NCCL_DEBUG_SUBSYS logs the true groups."


@dataclass(kw_only=True)
class Fault:
    """A finding in the making."""

    rule: str
    kind: FindingKind
    severity: Severity = "error"
    message: str
    row: int
    """A task of the call at which it shows."""
    culprits: Collection[int]
    tie: bool = False
    """Only some of the culprits are at fault, and the log does not show which."""
    disputed: list[int] = field(default_factory=list)
    """The operations at issue, where the blame could lie with another of their ranks."""
    cut_short: bool = False
    """The culprits' logs simply end."""
    waiting: set[int] = field(default_factory=set)
    shown: list[int]
    """The rows to point at, the most telling first."""
    details: list[str] = field(default_factory=list)


class Evidence:
    def __init__(self, rows: TaskColumns, operations: Operations, order: Order) -> None:
        self.rows, self.operations, self.order = rows, operations, order
        self.rank_ends = np.cumsum(np.bincount(rows.rank, minlength=len(rows.job.ranks)))
        self.rank_starts = np.append(0, self.rank_ends[:-1])

    def last_row(self, rank: int) -> int | None:
        return int(self.rank_ends[rank]) - 1 if self.rank_ends[rank] > self.rank_starts[rank] else None

    def ranks_of(self, held: Iterable[int] | np.ndarray) -> list[int]:
        return np.unique(self.rows.rank[np.fromiter(held, np.int64)]).tolist()

    @cached_property
    def group(self) -> np.ndarray:
        """By row: its group, numbered through all ranks."""
        return runs(~self.order.joined)

    @cached_property
    def _hosts(self) -> list[str | None]:
        return self.rows.job.ranks["host"].to_pylist()

    @cached_property
    def _types(self) -> tuple[np.ndarray, np.ndarray]:
        return array(self.rows.job.tasks, "datatype"), array(self.rows.job.tasks, "op")

    def who(self, ranks: Collection[int]) -> str:
        """`Ranks 8-15 (host n2)`, to start a sentence."""
        hosts = list(dict.fromkeys(filter(None, (self._hosts[rank] for rank in sorted(ranks)))))
        named = ", ".join(hosts[:3]) + (f" and {len(hosts) - 3:,} more" if len(hosts) > 3 else "")
        return name_ranks(ranks).capitalize() + (f" (host{'s' * (len(hosts) > 1)} {named})" if hosts else "")

    def communicator(self, row: int) -> str:
        """`communicator 2 "tp" (ranks 4-7)`."""
        comm = int(self.rows.comm[row])
        listed = self.rows.job.communicators.slice(comm, 1).to_pylist()[0]
        name = f' "{listed["name"]}"' if listed["name"] else ""
        ranks = listed["ranks"]
        members = plural(len(ranks), "rank")
        if None not in ranks:
            members = f"rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks, most=4)}"
        return f"communicator {comm}{name} ({members})"

    def arguments(self, row: int) -> dict[str, str]:
        """What the tasks of an operation have to agree on, as far as this one's function uses it."""
        rows, (datatype, op) = self.rows, self._types
        found = {
            "function": Func(rows.func[row]).name,
            "count": f"{rows.count[row]:,}",
            "type": DataType(datatype[row]).name,
        }
        if op[row] >= 0:
            found["operator"] = Op(op[row]).name
        if rows.root[row] >= 0 and not rows.p2p[row]:
            found["root"] = str(rows.root[row])
        return found

    def operation(self, row: int) -> str:
        """`AllReduce of 4,096 float32`."""
        return "{function} of {count} {type}".format_map(self.arguments(row))

    def call(self, row: int) -> str:
        """The same with its peer: `Send of 8 int8 to rank 3`."""
        rows, text = self.rows, self.operation(row)
        if not rows.p2p[row]:
            return text
        peer = f"rank {rows.peer[row]}" if rows.peer[row] >= 0 else f"member {rows.root[row]}"
        return f"{text} {'from' if rows.receives[row] else 'to'} {peer}"

    def place(self, row: int) -> str:
        """`collective 9 on communicator 0 (ranks 0-3)`, counting from 1."""
        number = self.operations.position[self.operations.of_row[row]] + 1
        return f"{'message' if self.rows.p2p[row] else 'collective'} {number:,} on {self.communicator(row)}"

    def finding(self, fault: Fault) -> Finding:
        """The fault with its places, its ranks' warnings and its culprit's stack."""
        culprits = sorted(int(rank) for rank in fault.culprits)
        waiting = sorted(fault.waiting.difference(culprits))
        shown = list(dict.fromkeys(fault.shown))[:MOST_LINES]
        names = ["rank", "host", "pid", "file", "line"]
        locations = [
            Location(**self.rows.job.tasks.select(names).slice(row, 1).to_pylist()[0]) for row in shown
        ]
        # A culprit with no call to point at still has a host and a process.
        silent = [rank for rank in culprits if self.last_row(rank) is None][: MOST_LINES // 2]
        processes = self.rows.job.ranks.select(names[:3])
        locations[:0] = [Location(**processes.slice(rank, 1).to_pylist()[0]) for rank in silent]
        return Finding(
            rule=fault.rule,
            kind=fault.kind,
            severity=fault.severity,
            message=fault.message,
            culprits=tuple(culprits),
            waiting=tuple(waiting),
            locations=tuple(locations[:MOST_LINES]),
            details=(*fault.details, *self._warnings(culprits, waiting), *self._stack(shown)),
        )

    def _warnings(self, culprits: list[int], waiting: list[int]) -> list[str]:
        """The library's WARN lines, each text once, the culprits' first."""
        table = self.rows.job.events
        ranks = array(table, "rank")
        said: dict[str, list[int]] = {}
        for involved in culprits, waiting:
            own = np.isin(ranks, involved)
            for rank, text in zip(ranks[own].tolist(), table["text"].filter(own).to_pylist(), strict=True):
                said.setdefault(text, []).append(rank)
        lines = [f"WARN from {name_ranks(ranks)}: {text}" for text, ranks in list(said.items())[:MOST_LINES]]
        return lines + [f"and {plural(len(said) - len(lines), 'other WARN line')}"] * (len(said) > len(lines))

    def _stack(self, shown: list[int]) -> list[str]:
        for row in shown:
            if stack := self.rows.job.tasks["stack"][int(row)].as_py():
                frames = [f"  {frame}" for frame in stack.splitlines()[:MOST_LINES]]
                return [f"rank {self.rows.rank[row]} called {self.call(row)} from:", *frames]
        return []


def verb(ranks: Collection[int], plain: str) -> str:
    """`makes` for one rank, `make` for several."""
    return plain if len(ranks) > 1 else f"{plain}{'es' if plain.endswith('s') else 's'}"


def side_by_side(lines: list[list[str]]) -> list[str]:
    """Rows of cells as aligned text."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines]
