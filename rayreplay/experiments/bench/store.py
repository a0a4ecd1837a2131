"""`bench --out`: a sweep as the result folder of one replay, which `report` and `compare` read."""

import contextlib
import dataclasses
import os
import time

import numpy as np
import pyarrow as pa

from rayreplay.cluster.engine import Engine
from rayreplay.columns.tables import array, replace
from rayreplay.experiments.bench.points import Method, Point, plan_of
from rayreplay.model.plan import Plan
from rayreplay.model.run_info import INTERRUPTED
from rayreplay.results.files import check_unused
from rayreplay.results.folder import Folder
from rayreplay.results.writer import ResultWriter, new_run_info

_CHECK_COLUMNS = ("checked", "weak", "wrong", "wrong_operation", "wrong_index", "expected", "actual")


class SweepStore(contextlib.AbstractContextManager["SweepStore"]):
    """Claims the folder at once, and writes the points that have finished however the sweep ends."""

    def __init__(self, out: str | os.PathLike[str], engine: Engine, method: Method) -> None:
        check_unused(out)
        folder = Folder(out)
        self.location = folder.location
        self._claim = contextlib.ExitStack()
        self._claim.enter_context(folder.claimed())
        self._engine, self._per_group = engine, method.agg_iters
        self._points: list[Point] = []
        self._rows: list[pa.Table] = []
        self._began = time.perf_counter()

    def add(self, point: Point, timed: pa.Table, checked: pa.Table | None) -> None:
        self._points.append(point)
        self._rows.append(timed if checked is None else _with_checks(timed, checked, point.ranks))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._claim:
            if not self._points:
                return
            plan = plan_of(self._points, self._per_group)
            info = dataclasses.replace(
                new_run_info(plan, self._engine.describe(), "lockstep"),
                execution_s=time.perf_counter() - self._began,
                error=None if error is None else str(error) or INTERRUPTED,
            )
            writer = ResultWriter(plan, info, out=self.location)
            writer.crashes = tuple(crash.finding for crash in self._engine.crashes)
            writer.append(pa.concat_tables(self._renumbered(plan, *each) for each in enumerate(self._rows)))
            writer.finish([], complete=error is None)

    def _renumbered(self, whole: Plan, number: int, rows: pa.Table) -> pa.Table:
        """A point's rows, with the numbers that its calls and operations have in the whole sweep."""
        rows = replace(rows, call=array(rows, "call") + 2 * number)
        wrong = array(rows, "wrong_operation")
        if (wrong < 0).all():
            return rows
        own = array(self._points[number].plan(self._per_group).tasks, "operation")
        operations = np.full(own.max() + 2, -1)  # the last is for rows without a wrong element
        operations[own] = array(whole.tasks, "operation")[array(whole.tasks, "call") // 2 == number]
        return replace(rows, wrong_operation=operations[wrong])


def _with_checks(timed: pa.Table, checked: pa.Table, ranks: int) -> pa.Table:
    """Calls are checked apart from their timing. The first timed round gets each rank's worst check."""
    keys = array(checked, "call") * ranks + array(checked, "rank")
    worst = np.lexsort((-array(checked, "wrong"), keys)).reshape(2 * ranks, -1)[:, 0]
    own = len(checked) + np.arange(len(timed))
    source = np.where(array(timed, "repeat"), own, worst[array(timed, "call") * ranks + array(timed, "rank")])
    taken = pa.concat_tables([checked, timed]).take(source)
    return replace(timed, **{name: taken[name] for name in _CHECK_COLUMNS})
