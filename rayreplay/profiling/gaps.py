"""Each rank's own time before each call: the time since its previous call, less the time it was blocked."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import changes, runs
from rayreplay.columns.intervals import Intervals
from rayreplay.model.plan import Plan
from rayreplay.profiling.blocking import Blocking, infer_blocking
from rayreplay.profiling.clocks import Clocks, align_clocks
from rayreplay.profiling.steps import Steps, find_steps
from rayreplay.profiling.timed_tasks import TimedTasks
from rayreplay.profiling.twins import find_twins

_ROUNDING_US = 1.0


@dataclass(frozen=True, kw_only=True)
class Gaps:
    """Arrays have a value for each row of `plan.tasks`. A task without a time has 0, 0 and -1.

    A rank starts call A at 0, computes until 3, is blocked in A until 10, and starts B at 12. B's `gap_us` is
    5, it `waits_for` A, and its `after_us` is 2.
    """

    gap_us: np.ndarray
    """The rank's own time since it started its previous call. 0 for its first."""
    after_us: np.ndarray
    """The part of `gap_us` that came after `waits_for` had ended."""
    waits_for: np.ndarray
    """The earlier task of the same rank in which it was last blocked during this gap, or -1."""
    includes_transfers: bool
    """The input has no durations. Waits for other ranks are taken out, but time on the wire is not."""
    steps: Steps


def own_gaps(plan: Plan) -> Gaps:
    """Raises `InputError`, which names the setting, if the input has no usable times."""
    recording = Recording(plan)
    rows, size = recording.timed.rows, len(plan.tasks)
    gap_us, after_us, waits_for = np.zeros(size), np.zeros(size), np.full(size, -1)
    waited, after_us[rows] = recording.last_blocked()
    gap_us[rows], waits_for[rows] = recording.gap_us, np.where(waited >= 0, rows[waited], -1)
    return Gaps(
        gap_us=gap_us,
        after_us=after_us,
        waits_for=waits_for,
        includes_transfers=recording.timed.basis == "enqueue",
        steps=recording.steps,
    )


class Recording:
    """A plan's times, and what follows from them. Arrays have a value for each of the timed tasks."""

    def __init__(self, plan: Plan) -> None:
        self.timed = TimedTasks(plan)
        self.steps = find_steps(self.timed)
        self.step = self.steps.of_call[self.timed.call]

    @cached_property
    def twins(self) -> np.ndarray:
        """By rank."""
        return find_twins(self.timed, self.steps)

    @cached_property
    def clocks(self) -> Clocks:
        """Only inputs without durations need them."""
        return align_clocks(self.timed, self.steps)

    @cached_property
    def blocking(self) -> Blocking:
        """Only inputs without durations need it."""
        return infer_blocking(self.timed, self.steps, self.twins, self.clocks)

    @cached_property
    def gap_us(self) -> np.ndarray:
        """As in `Gaps`."""
        timed = self.timed
        if timed.basis == "enqueue":
            return timed.elapsed_us - self.blocking.blocked_us
        own_us = self._own_time(np.maximum.accumulate(self._on_gpu[0]))
        return np.maximum(np.diff(own_us, prepend=0.0), 0) * ~timed.opens

    @cached_property
    def elapsed_us(self) -> np.ndarray:
        """The gap together with the time that the rank was blocked in it."""
        if self.timed.basis != "durations":
            return self.timed.elapsed_us
        return np.diff(self._on_gpu[0], prepend=0.0) * ~self.timed.opens

    def last_blocked(self) -> tuple[np.ndarray, np.ndarray]:
        """`waits_for`, as one of the timed tasks, and `after_us`."""
        timed, index = self.timed, np.arange(len(self.timed))
        if timed.basis == "enqueue":
            waits = self.blocking.synchronises & ~timed.opens
            return np.where(waits, index - 1, -1), self.gap_us * waits
        starts_us, ends_us, exposed_us = self._on_gpu
        # The short pauses between kernels do not make an overlapped call one that the rank waited for.
        blocking = np.flatnonzero(exposed_us > 0.1 * (ends_us - starts_us))
        blocking = blocking[np.argsort(ends_us[blocking], kind="stable")]
        starts_us = np.maximum.accumulate(starts_us)
        ended = np.searchsorted(ends_us[blocking], starts_us + _ROUNDING_US, side="right")
        last = np.append(-1, blocking)[ended]
        waits = (np.diff(ended, prepend=0) > 0) & ~timed.opens & (last < index)
        after_us = np.clip(self._own_time(starts_us) - self._own_time(ends_us[last]), 0, self.gap_us)
        return np.where(waits, last, -1), after_us * waits

    def _own_time(self, times_us: np.ndarray) -> np.ndarray:
        """Moments on the axis of `along_us`, by a clock that stops while the rank is blocked."""
        return times_us - self._blocked.before(times_us)

    @cached_property
    def _blocked(self) -> Intervals:
        """A GPU that computes during part of a call does so first, and waits for the rest."""
        _, ends_us, exposed_us = self._on_gpu
        return Intervals(ends_us - exposed_us, ends_us)

    @cached_property
    def _on_gpu(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """When each call started and ended, and for how much of that the GPU did nothing else."""
        timed = self.timed
        duration_us = np.nan_to_num(timed.duration_us)
        if timed.basis == "device":
            exposed_us = np.clip(duration_us - timed.column("overlapped_us", 0), 0, duration_us)
            return timed.along_us, timed.along_us + duration_us, exposed_us
        # Dumps give no start, so a call is taken to start once it is enqueued and the one before has ended.
        # The tasks of a group share one duration. Calls that overlapped are shortened to fit the steps.
        duration_us = duration_us * np.append(changes(timed.rank, timed.column("group"))[1:], True)
        whole = (self.step >= 0) & self.steps.repeats
        busy_us, span_us = (np.bincount(timed.rank, us * whole) for us in (duration_us, timed.elapsed_us))
        duration_us /= max(np.max(busy_us / np.maximum(span_us, 1)), 1)
        before_us = np.cumsum(duration_us) - duration_us
        # Leave room between the ranks, so that no rank's last calls delay the next rank's first.
        along_us = timed.along_us + before_us[timed.opens][runs(timed.opens)]
        starts_us = np.maximum.accumulate(along_us - before_us) + before_us
        return starts_us, starts_us + duration_us, duration_us
