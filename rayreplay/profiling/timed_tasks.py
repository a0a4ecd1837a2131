"""The tasks that have times, as arrays, and which kind of times those are."""

import dataclasses
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from rayreplay.columns.arrays import changes, marked, runs, scramble
from rayreplay.columns.tables import array, take_rows, text_in
from rayreplay.errors import InputError
from rayreplay.model.plan import Plan

Basis = Literal["device", "durations", "enqueue"]
"""What the input says of a call: when it started on the GPU and how long it ran (profiler traces); when it
was enqueued and how long it ran (dumps with timing); or only when it was enqueued (logs, other dumps)."""

_HOW_TO_GET_TIMES = (
    "Run the job with NCCL_DEBUG_TIMESTAMP_LEVELS=ALL NCCL_DEBUG_TIMESTAMP_FORMAT='[%s.%6f] ' (NCCL 2.26 or "
    "later), or give PyTorch's profiler traces or Flight Recorder dumps"
)
_QUICK_TASKS, _QUICK_TASKS_PER_RANK = 200_000, 100
_SECOND_US = 1e6
_FARTHEST_US = 1e13
"""About 115 days. A time that is further from most others is damaged."""
_REORDERED_US = 5e3
"""Two threads of a process may print their calls this far out of order. More means that the clock was set."""


class TimedTasks:
    """Arrays have a value for each task that has a time. They are sorted by rank, then in the rank's order.

    Raises `InputError`, which names the setting, if the input has no times or only whole seconds.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.size = plan, len(plan.ranks)
        self.basis = _basis(plan)
        calls = plan.group_calls
        call = np.searchsorted(array(calls, "call"), array(plan.tasks, "call"))
        times_us = array(plan.tasks, "start_us" if self.basis == "device" else "time_us", np.nan)
        # A call that hung has no duration that means anything.
        hung = text_in(calls, "skipped", "missing", "mismatch", "deadlock")
        self.rows = np.flatnonzero(_usable(plan, times_us) & ~hung[call])
        """The rows of `plan.tasks`."""
        if not len(self.rows):
            raise InputError("no call of the job finished, so there is nothing to profile: see `check`")
        self.call = call[self.rows]
        """A row of `plan.group_calls`."""
        self.level = array(calls, "step")[self.call]
        """The group call's place in the order of the whole job. Calls that run side by side share it."""
        self.rank, self.func = self.column("rank"), self.column("func")
        self.operation = self.column("operation")
        self.opens = changes(self.rank)
        """True on each rank's first task."""
        self.has_times = marked(self.rank, self.size)
        """By rank: whether it has any task here."""
        self.kind = scramble(
            self.column("nranks").astype(np.int64) << 16 | self.column("datatype") * 16 + 256
        )
        self.kind += scramble(self.func)
        """A hash of the function, the data type and the size of the communicator."""

        self.arrival_us = times_us[self.rows]
        """When the rank reached the call, by its own clock: its start on the GPU, or else its enqueueing."""
        set_back_us = self._clock_set_back()
        self.set_back = set_back_us > 0
        """True on the first task after the rank's clock was set back."""
        self.duration_us = np.maximum(self.column("recorded_us", np.nan), 0)
        self.along_us = self._end_to_end(self.arrival_us + np.cumsum(set_back_us))
        """`arrival_us` on one axis that holds the ranks one after the other, so that it can be searched."""
        self.elapsed_us = np.diff(np.maximum.accumulate(self.along_us), prepend=0.0) * ~self.opens
        """The time since the rank reached its previous call."""

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str, null: float = -1) -> np.ndarray:
        """A column of the tasks."""
        values = array(self.plan.tasks, name, null)
        values = values.astype(np.int32) if values.dtype == np.int8 else values
        return values if len(values) == len(self.rows) else values[self.rows]

    def _clock_set_back(self) -> np.ndarray:
        """How far the clock went back before each task. Only enqueue times always rise."""
        enqueued_us = self.column("time_us", np.nan)
        back_us = -np.diff(enqueued_us, prepend=np.nan)
        return np.where((back_us > _REORDERED_US) & ~self.opens, back_us, 0.0)

    def _end_to_end(self, times_us: np.ndarray) -> np.ndarray:
        starts = np.flatnonzero(self.opens)
        first_us = np.minimum.reduceat(times_us, starts)
        spans_us = np.maximum.reduceat(times_us + np.nan_to_num(self.duration_us), starts) - first_us + 10
        own = runs(self.opens)
        return times_us - first_us[own] + (np.cumsum(spans_us) - spans_us)[own]


def last_part(plan: Plan) -> Plan:
    """The end of a long job, for a quick look: a tenth of it, but enough calls to hold several steps."""
    calls = plan.group_calls
    share = max(0.1, max(_QUICK_TASKS, _QUICK_TASKS_PER_RANK * len(plan.ranks)) / max(len(plan.tasks), 1))
    if share >= 1:
        return plan
    first = int(len(calls) * (1 - share))
    tasks = take_rows(plan.tasks, np.flatnonzero(array(plan.tasks, "call") >= array(calls, "call")[first]))
    return dataclasses.replace(plan, tasks=tasks, group_calls=calls.slice(first))


def _basis(plan: Plan) -> Basis:
    tasks = plan.tasks
    if not len(tasks):
        raise InputError(
            "the input has no calls to profile. Log them with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL. "
            + _HOW_TO_GET_TIMES
        )
    if all(tasks[name].null_count == len(tasks) for name in ("time_us", "start_us")):
        raise InputError(f"the calls have no timestamps, or only ones without a date. {_HOW_TO_GET_TIMES}")
    # A call on a communicator of one rank launches no kernel, so it has no duration in any input.
    launched = max(pc.sum(pc.greater(tasks["nranks"], 1)).as_py(), 1)
    started, lasted, enqueued = (
        len(tasks) - tasks[name].null_count for name in ("start_us", "recorded_us", "time_us")
    )
    if 2 * started >= launched or not enqueued:
        return "device"
    return "durations" if 2 * lasted >= launched else "enqueue"


def _usable(plan: Plan, times_us: np.ndarray) -> np.ndarray:
    """By task: it has a time, and its rank has times finer than a second on most of its calls."""
    rank, size = array(plan.tasks, "rank"), len(plan.ranks)
    known = np.isfinite(times_us)
    if known.any():
        known &= np.abs(times_us - np.median(times_us[known])) < _FARTHEST_US
    seconds = np.where(known, times_us, 0) / _SECOND_US
    fine = np.bincount(rank, seconds != np.floor(seconds), size) > 0
    # An anonymised trace counts from its first event, so its whole seconds may all have one fraction.
    if not fine.any() or (known.sum() > 1 and np.ptp(times_us[known] % _SECOND_US) == 0):
        raise InputError(f"the timestamps are whole seconds, which is too coarse. {_HOW_TO_GET_TIMES}")
    known_on = np.bincount(rank, known, size)
    usable = known & (fine & (4 * known_on >= known_on.max()))[rank]
    if not usable.any():
        raise InputError(f"too few calls have timestamps finer than a second. {_HOW_TO_GET_TIMES}")
    return usable
