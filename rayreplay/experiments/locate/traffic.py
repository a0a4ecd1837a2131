"""The calls that `locate` replays: a trace's costliest kinds of call, remade for one or two nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay import collectives
from rayreplay.collectives import FACTS, DataType, Func, Op
from rayreplay.columns.tables import array
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.experiments.bench.points import Point
from rayreplay.identify import identify
from rayreplay.model.plan import Plan
from rayreplay.readers.stored.table import from_table

_MOST_KINDS = 6
_COST_COVERED = 0.95
_LATENCY_BYTES = 256 << 10  # an empty call takes about as long as it takes to move this much
_LEAST_BYTES_PER_RANK = 16


class CallKind(NamedTuple):
    """Calls with the same function, datatype and operator, whose sizes are within a factor of two."""

    func: Func
    """`Func.Send` stands for messages: each rank exchanges one with its counterpart on the other node."""
    datatype: DataType
    op: Op | None
    in_place: bool
    size_bytes: int
    """The largest among them, as nccl-tests counts sizes."""
    weight: float
    """How often the trace makes such calls, relative to the other kinds."""


def standard_mix() -> Plan:
    """A trace to use where there is none: the large calls of a typical training step."""
    kinds = [
        CallKind(Func.AllReduce, DataType.float32, Op.sum, True, 256 << 20, 1),
        CallKind(Func.AllGather, DataType.bfloat16, None, False, 256 << 20, 1),
        CallKind(Func.ReduceScatter, DataType.float32, Op.sum, False, 256 << 20, 1),
        CallKind(Func.AllToAll, DataType.bfloat16, None, False, 128 << 20, 1),
    ]
    return Traffic(kinds, ranks=2).plan


def costliest_kinds(plan: Plan) -> list[CallKind]:
    """The few kinds of call that make up nearly all of a trace's cost, the costliest first.

    The cost is estimated from the sizes. Recorded times would not do, since they include waiting.
    """
    replayable = array(plan.group_calls, "call")[array(plan.group_calls, "skipped") < 0]
    tasks = plan.tasks.select(["call", "func", "datatype", "op", "in_place", "count", "nranks"])
    tasks = tasks.filter(
        np.isin(array(tasks, "call"), replayable)
        & (array(tasks, "func") != Func.Recv)
        & (array(tasks, "count") > 0)
    )
    if not len(tasks):
        raise InputError(
            "the input has no call that moves data and can be replayed: leave it out to use a standard mix"
        )
    func, nranks = array(tasks, "func"), array(tasks, "nranks")
    sizes = collectives.size_bytes(func, array(tasks, "count"), array(tasks, "datatype"), nranks)
    keys = {name: array(tasks, name) for name in ("func", "datatype", "op")}
    keys |= {"in_place": array(tasks, "in_place", False), "log_size": np.ceil(np.log2(sizes))}
    costs = np.where(nranks > 1, sizes * collectives.bus_factor(func, nranks), 0) + _LATENCY_BYTES
    rows = (
        pa.table(keys | {"size": sizes, "cost": costs})
        .group_by(list(keys), use_threads=False)
        .aggregate([("size", "max"), ("size", "count"), ("cost", "sum")])
        .sort_by([("cost_sum", "descending")])
    )
    needed = int(np.searchsorted(np.cumsum(array(rows, "cost_sum")), _COST_COVERED * costs.sum())) + 1
    return [
        CallKind(
            Func(row["func"]),
            DataType(row["datatype"]),
            Op(row["op"]) if FACTS[Func(row["func"])].reduces else None,
            row["in_place"],
            row["size_max"],
            row["size_count"] / len(tasks),
        )
        for row in rows.slice(0, min(needed, _MOST_KINDS)).to_pylist()
    ]


class Traffic:
    """A plan that makes each kind of call on all of its ranks. Each half of them is meant for one node."""

    def __init__(self, kinds: Sequence[CallKind], ranks: int) -> None:
        points, in_place, weights = [], [], []
        for kind in kinds:
            # A Broadcast moves data one way only, so each node is the root once.
            roots = sorted({0, ranks // 2}) if FACTS[kind.func].rooted else [None]
            for root in roots:
                size_bytes = max(kind.size_bytes, _LEAST_BYTES_PER_RANK * ranks * ranks)
                arguments: dict[str, Any] = {"datatype": kind.datatype, "op": kind.op, "root": root}
                points.append(Point(func=kind.func, asked_bytes=size_bytes, ranks=ranks, **arguments))
                in_place.append(kind.in_place)
                weights.append(kind.weight / len(roots))
        rows = [
            {"rank": rank, "group": call, "in_place": in_place[call], **task}
            for rank in range(ranks)
            for call, point in enumerate(points)
            for task in _tasks(point, rank)
        ]
        # Unlike `Table.from_pylist`, this keeps the columns that the first row lacks.
        tasks = pa.Table.from_struct_array(pa.array(rows))
        self.plan = build_plan(identify(from_table(tasks)))
        self._weights = weights
        # Messages between different ranks are separate group calls, which run side by side in one step.
        self._steps = array(self.plan.group_calls, "step")
        bus_bytes = [point.size_bytes * collectives.bus_factor(point.func, ranks) for point in points]
        self.bus_bytes = float(np.average(bus_bytes, weights=weights))
        """Divided by `time_us`, this gives the bus bandwidth."""

    def time_us(self, calls: pa.Table, quantile: float) -> float:
        """The time of the trace's average call. Each call counts with this quantile of its repetitions."""
        numbers, times_us = array(calls, "call"), array(calls, "time_us")
        by_call = [np.quantile(times_us[numbers == call], quantile) for call in range(len(self._steps))]
        by_step = np.zeros(len(self._weights))
        np.maximum.at(by_step, self._steps, by_call)
        return float(np.average(by_step, weights=self._weights))


def _tasks(point: Point, rank: int) -> list[dict[str, Any]]:
    tasks = point.tasks(rank)
    if point.func == Func.Send:  # in a ring, most messages would stay within a node
        send, recv = tasks
        half = point.ranks // 2
        return [send | {"root": (rank + half) % point.ranks}, recv | {"root": (rank - half) % point.ranks}]
    return tasks
