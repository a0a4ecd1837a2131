"""What a sweep measures: its points, and for each a plan with the calls that nccl-tests would make."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from rayreplay import collectives
from rayreplay.collectives import FACTS, ITEM_BYTES, DataType, Func, Op
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.identify import identify
from rayreplay.model.plan import Plan
from rayreplay.readers.stored.table import from_table

SHARE_BYTES = 16  # nccl-tests rounds each rank's share of a size down to a multiple of this


class Method(NamedTuple):
    """How each point is measured: nccl-tests' options, under their long names."""

    iters: int
    agg_iters: int
    warmup_iters: int
    check: int
    blocking: int
    average: int
    cudagraph: int


@dataclass(frozen=True, kw_only=True)
class Point:
    """One row of a sweep. `Func.Send` stands for a ring: each rank sends to the next."""

    func: Func
    asked_bytes: int
    datatype: DataType
    op: Op | None
    root: int | None
    ranks: int

    @property
    def count(self) -> int:
        if self.func == Func.AllToAllv:
            return sum(self._by_distance())
        if FACTS[self.func].wide_send or FACTS[self.func].wide_recv:
            return self._share(1, self.ranks)
        return self._elements(self.asked_bytes)

    @property
    def size_bytes(self) -> int:
        return int(collectives.size_bytes(self.func, self.count, self.datatype, self.ranks))

    def plan(self, per_group: int) -> Plan:
        return plan_of([self], per_group)

    def tasks(self, rank: int) -> list[dict[str, Any]]:
        task = {
            "func": self.func.name,
            "count": self.count,
            "datatype": self.datatype.name,
            "root": self.root,
        }
        if self.func == Func.Send:
            return [
                task | {"root": (rank + 1) % self.ranks},
                task | {"func": Func.Recv.name, "root": (rank - 1) % self.ranks},
            ]
        if self.func == Func.AllToAllv:
            counts, peers = self._by_distance(), range(self.ranks)
            task["send_counts"] = [counts[peer - rank] for peer in peers]
            task["recv_counts"] = [counts[rank - peer] for peer in peers]
        return [task | {"op": None if self.op is None else self.op.name}]

    def _by_distance(self) -> list[int]:
        """AllToAllv's counts: the further round the ring a peer is, the more it gets."""
        weights = range(self.ranks) if self.ranks > 1 else [1]
        return [self._share(weight, sum(weights)) for weight in weights]

    def _share(self, parts: int, whole: int) -> int:
        """The elements in the fraction `parts / whole` of the size."""
        return self._elements(self.asked_bytes * parts // whole // SHARE_BYTES * SHARE_BYTES)

    def _elements(self, size_bytes: int) -> int:
        return size_bytes // int(ITEM_BYTES[self.datatype])


def plan_of(points: Sequence[Point], per_group: int) -> Plan:
    """Two calls for each point. The first is out of place. The second is in place, where it can be."""
    can_be_in_place = FACTS[points[0].func].allows_in_place
    rows = [
        task | {"rank": rank, "group": 2 * number + half, "in_place": half and can_be_in_place}
        for number, point in enumerate(points)
        for rank in range(point.ranks)
        for half in (False, True)
        for task in point.tasks(rank) * per_group
    ]
    return build_plan(identify(from_table(pa.Table.from_pylist(rows))))


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Which points to measure: nccl-tests' options, under their long names."""

    func: Func
    ranks: int
    minbytes: int
    maxbytes: int
    stepbytes: int
    stepfactor: int
    datatype: list[DataType]
    """One, or all of them."""
    op: list[Op]
    root: str
    """A rank, or `all`."""

    def __post_init__(self) -> None:
        root = self.root
        if self.minbytes > self.maxbytes:
            raise InputError(f"-b ({self.minbytes}) is above -e ({self.maxbytes})")
        if root != "all" and not (root.isdecimal() and len(root) < 10 and int(root) < self.ranks):
            raise InputError(f"-r must be all or a rank from 0 to {self.ranks - 1}, not {root!r}")
        if self.stepfactor == 1 and not self.stepbytes and self.minbytes < self.maxbytes:
            raise InputError("-i 0 never reaches -e: give a step, or a factor with -f")

    def points(self) -> Iterator[Point]:
        facts = FACTS[self.func]
        roots = range(self.ranks) if self.root == "all" else [int(self.root)]
        for datatype, op, root in itertools.product(
            self.datatype, self.op if facts.reduces else [None], roots if facts.rooted else [None]
        ):
            size = self.minbytes
            while size <= self.maxbytes:
                yield Point(
                    func=self.func, asked_bytes=size, datatype=datatype, op=op, root=root, ranks=self.ranks
                )
                size = max(size * self.stepfactor if self.stepfactor > 1 else size + self.stepbytes, size + 1)
