"""A plan, cut into what each rank needs in order to run it with no further word from the driver.

Group calls that are alike on every rank share a *shape*. A shape is laid out, compiled and warmed up
once, however often the trace repeats it. In overlap and paced mode, consecutive steps form a *window*:
calls that have buffers in the pool at the same time.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import Func
from rayreplay.columns.arrays import changes, largest, marked, runs, runs_within, scramble
from rayreplay.columns.relations import group_rows
from rayreplay.columns.tables import array, take_rows
from rayreplay.model.plan import PACE, Plan
from rayreplay.model.task import Uneven
from rayreplay.rank.buffers import ALIGNMENT, place, separate_blocks
from rayreplay.rank.contract import Settings
from rayreplay.rank.pace import SchedulePace
from rayreplay.results.schema import FAULTY

WINDOW_BYTES = 1 << 30
"""The pool grows past this only for a single group call that needs more."""
WINDOW_STEPS = 128
PACED_WINDOWS = 3
"""In paced mode the pool holds this many windows: while one runs, one is checked and one is filled."""

_SHAPE_COLUMNS = (
    *("rank", "comm", "comm_rank", "nranks", "func", "count", "datatype", "op", "root"),
    *("in_place", "scalar_on_device", "grouped", "stream"),
)


@dataclass(frozen=True, kw_only=True)
class RankSchedule:
    steps: pa.Table
    """Every step of the replay, this rank's or not: `last_call`, `warms`, `window`, `window_shape`."""
    calls: pa.Table
    """This rank's group calls: `call`, `step`, `shape`, `warms`, `faulty`, `logged`, `operations`.

    A plan with the job's pace adds `own_us` and `awaited_us`, which is NaN if the rank does not wait.
    """
    tasks: pa.Table
    """This rank's tasks, by `shape`: `part_bytes`, `group`, `stream` and the fields of `Task`."""
    call_bytes: int
    window_bytes: int
    windows: int
    """How many windows hold a call of this rank."""

    def pool_bytes(self, settings: Settings) -> int:
        return int(_pool_bytes(self.call_bytes, self.window_bytes, self.windows, settings))


class Schedule:
    """The group calls of a plan that will run, with their buffers placed."""

    def __init__(self, plan: Plan, *, include_faulty: bool = False) -> None:
        skipped = plan.group_calls["skipped"].cast(pa.string())
        wanted = pa.array(FAULTY if include_faulty else (), pa.string())
        self.calls = plan.group_calls.filter(pc.or_(skipped.is_null(), pc.is_in(skipped, wanted)))
        self._numbers = array(self.calls, "call")
        self._faulty = self.calls["skipped"].is_valid().to_numpy()
        self._step = np.unique(array(self.calls, "step"), return_inverse=True)[1]

        # From here on the rows are sorted by rank and call. A *part* is one rank's run of them in a call.
        logged = np.flatnonzero(np.isin(array(plan.tasks, "call"), self._numbers))
        logged = logged[np.lexsort((array(plan.tasks, "call")[logged], array(plan.tasks, "rank")[logged]))]
        tasks = separate_blocks(take_rows(plan.tasks, logged))
        rank, call = array(tasks, "rank"), np.searchsorted(self._numbers, array(tasks, "call"))
        opens_part = changes(rank, call)
        starts, part = np.flatnonzero(opens_part), runs(opens_part)
        self._rank, self._call, self._logged = rank[starts], call[starts], logged[starts]
        self._operations = pa.LargeListArray.from_arrays(
            np.append(starts, len(tasks)), pa.array(array(tasks, "operation"))
        )
        self.participants: np.ndarray = np.bincount(self._call, minlength=len(self.calls))
        self.communicators = plan.communicators.filter(
            np.isin(array(plan.communicators, "comm"), array(tasks, "comm"))
        )

        group = runs_within(changes(array(tasks, "group")), opens_part)
        derived = {"group": group, "tag": _tags(call, array(tasks, "operation"))}
        place_in_part = np.arange(len(tasks)) - starts[part]
        digests = _digests(tasks, [*derived.values(), place_in_part, self._faulty[call]])
        self._shape, first = _classes(digests, call, len(self.calls))
        self._warms = first & ~self._faulty

        buffers, part_bytes = place(tasks, starts)
        columns = {name: array(tasks, name, 0) for name in _SHAPE_COLUMNS} | derived | buffers
        uneven = {name: tasks[name] for name in Uneven._fields}
        whole = {"shape": self._shape[call], "part_bytes": part_bytes[part]}
        self._tasks = pa.table(columns | uneven | whole).filter(first[call]).combine_chunks()
        # Where each rank's rows begin and end. A search for each rank would take time quadratic in the ranks.
        ranks = np.arange(len(plan.ranks) + 1)
        self._part_starts = np.searchsorted(self._rank, ranks)
        self._task_starts = np.searchsorted(array(self._tasks, "rank"), ranks)

        self._steps = self._describe_steps(part_bytes)
        window = array(self._steps, "window")[self._step[self._call]]
        windows = np.flatnonzero(changes(self._rank, window))
        self._call_bytes = largest(part_bytes, self._rank, len(plan.ranks))
        window_bytes = np.add.reduceat(part_bytes, windows)
        self._window_bytes = largest(window_bytes, self._rank[windows], len(plan.ranks))
        self._windows = np.bincount(self._rank[windows], minlength=len(plan.ranks))
        paced = "own_us" in tasks.column_names
        self._pace = SchedulePace(tasks.select(PACE.names).take(starts), self._rank) if paced else None

    def for_rank(self, rank: int) -> RankSchedule:
        parts = np.arange(*self._part_starts[rank : rank + 2])
        call = self._call[parts]
        calls = {
            "call": self._numbers[call],
            "step": self._step[call],
            "shape": self._shape[call],
            "warms": self._warms[call],
            "faulty": self._faulty[call],
            "logged": self._logged[parts],
            "operations": self._operations.take(parts),
        }
        if self._pace:
            order = np.lexsort((self._logged[parts], array(self._steps, "window")[self._step[call]]))
            calls |= self._pace.for_rank(rank, parts, order)
        # `take` copies: a slice would carry every rank's rows along when it is pickled.
        rows = np.arange(*self._task_starts[rank : rank + 2])
        return RankSchedule(
            steps=self._steps,
            calls=pa.table(calls),
            tasks=self._tasks.take(rows),
            call_bytes=int(self._call_bytes[rank]),
            window_bytes=int(self._window_bytes[rank]),
            windows=int(self._windows[rank]),
        )

    def memory_bytes(self, settings: Settings) -> np.ndarray:
        """The size of each rank's pool."""
        return _pool_bytes(self._call_bytes, self._window_bytes, self._windows, settings)

    def _describe_steps(self, part_bytes: np.ndarray) -> pa.Table:
        starts = np.flatnonzero(changes(self._step))
        step_bytes = largest(part_bytes, self._step[self._call], len(starts))
        window = _windows(step_bytes, np.logical_or.reduceat(self._faulty, starts))
        call_window = window[self._step]
        place_in_window = np.arange(len(self.calls)) - np.searchsorted(call_window, call_window)
        digests = _mix([self._shape, place_in_window])
        return pa.table(
            {
                "last_call": np.maximum.reduceat(self._numbers, starts),
                "warms": np.logical_or.reduceat(self._warms, starts),
                "window": window,
                "window_shape": _classes(digests, call_window, window.max(initial=-1) + 1)[0][window],
            }
        )


def _pool_bytes(
    call_bytes: np.ndarray | int,
    window_bytes: np.ndarray | int,
    windows: np.ndarray | int,
    settings: Settings,
) -> np.ndarray:
    if settings.mode == "paced":
        return np.maximum(window_bytes * np.minimum(windows, PACED_WINDOWS), ALIGNMENT)
    if settings.mode == "overlap":
        return np.maximum(window_bytes, ALIGNMENT)
    # Each call of a burst uses other addresses, so that cache hits do not shorten its time.
    rotating = np.minimum(np.multiply(call_bytes, settings.burst), WINDOW_BYTES)
    return np.maximum(np.maximum(call_bytes, rotating), ALIGNMENT)


def _windows(step_bytes: np.ndarray, faulty: np.ndarray) -> np.ndarray:
    """Each step's window. A faulty step opens one, so that what precedes it is checked before it hangs."""
    windows, window, used, steps = [], -1, 0, WINDOW_STEPS
    for size, opens in zip(step_bytes.tolist(), faulty.tolist(), strict=True):
        if opens or steps == WINDOW_STEPS or used + size > WINDOW_BYTES:
            window, used, steps = window + 1, 0, 0
        used, steps = used + size, steps + 1
        windows.append(window)
    return np.array(windows, np.int64)


def _tags(call: np.ndarray, operation: np.ndarray) -> np.ndarray:
    """Each task's operation, numbered from 0 within its call."""
    order = np.lexsort((operation, call))
    tags = np.empty_like(order)
    tags[order] = runs_within(changes(operation[order]), changes(call[order]))
    return tags


def _digests(tasks: pa.Table, more: list[np.ndarray]) -> np.ndarray:
    uneven = np.zeros(len(tasks), np.int64)
    rows = np.flatnonzero(array(tasks, "func") == Func.AllToAllv)
    lists = (tasks[name].take(rows).to_pylist() for name in Uneven._fields)
    uneven[rows] = [hash(tuple(map(tuple, row))) for row in zip(*lists, strict=True)]
    return _mix([*(array(tasks, name) for name in _SHAPE_COLUMNS), uneven, *more])


def _mix(columns: list[np.ndarray]) -> np.ndarray:
    """A 64-bit hash of each row."""
    digest = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        digest = scramble(digest + column.astype(np.uint64))
    return digest


def _classes(digests: np.ndarray, owner: np.ndarray, owners: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the owners, by first appearance, so that those with equal digests share a number.

    Also returns which owners are the first of their number.
    """
    totals = np.zeros(owners, np.uint64)
    np.add.at(totals, owner, digests)
    numbers, firsts = group_rows(totals)
    return numbers.astype(np.int64), marked(firsts, owners)
