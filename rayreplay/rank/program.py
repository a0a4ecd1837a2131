"""A rank's share of one shape of group call, made ready to run."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.collectives import DataType, Func, Op
from rayreplay.columns.tables import array
from rayreplay.model.task import Task, Uneven
from rayreplay.rank.backend import MAIN, Backend
from rayreplay.rank.data import Regions

_KEPT = 4096  # keeps memory flat on a trace whose sizes never repeat


class Program:
    def __init__(self, rows: list[dict[str, Any]], backend: Backend) -> None:
        tasks = [_task(row) for row in rows]
        self.regions = Regions(tasks, backend.fp8)
        self.checker = backend.checker(self.regions)
        self.size_bytes: int = rows[0]["part_bytes"]
        self._backend = backend
        self._groups = []
        for _, members in itertools.groupby(range(len(rows)), lambda index: rows[index]["group"]):
            indices = list(members)
            self._groups.append((backend.bind([tasks[i] for i in indices]), rows[indices[0]]["stream"]))
        self.launches = len(self._groups)
        self.streams: list[int] = list(dict.fromkeys(stream for _, stream in self._groups))

    def issue(self, base: int) -> None:
        """Enqueue every group on `MAIN`."""
        for issue, _ in self._groups:
            issue(base, MAIN)

    def issue_mirrored(self, base: int, start: int, end: int) -> None:
        """Enqueue each group on the stream of its first task, between two events."""
        backend, (first, *others) = self._backend, self.streams
        backend.mark(start, first)
        for stream in others:
            backend.follow(stream, first)
        for issue, stream in self._groups:
            issue(base, stream)
        for stream in others:
            backend.follow(first, stream)
        backend.mark(end, first)


def programs(tasks: pa.Table, backend: Backend) -> Callable[[int], Program]:
    """The program of each shape in a `RankSchedule`'s tasks, built when it is first asked for."""
    shapes = array(tasks, "shape")

    @functools.lru_cache(_KEPT)
    def program(shape: int) -> Program:
        start, stop = np.searchsorted(shapes, [shape, shape + 1])
        return Program(tasks.slice(start, stop - start).to_pylist(), backend)

    return program


def _task(row: dict[str, Any]) -> Task:
    func = Func(row["func"])
    uneven = Uneven(*(tuple(row[name]) for name in Uneven._fields)) if func == Func.AllToAllv else None
    typed = {"func": func, "datatype": DataType(row["datatype"]), "op": Op(row["op"]), "uneven": uneven}
    return Task._make(map((row | typed).get, Task._fields))
