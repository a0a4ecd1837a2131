"""Each rank's own time before each call: the time since its previous call, less the time it was blocked."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import Func
from rayreplay.columns.arrays import changes, runs
from rayreplay.columns.intervals import Intervals
from rayreplay.model.plan import Plan
from rayreplay.profiling.blocking import Blocking, infer_blocking
from rayreplay.profiling.clocks import Clocks, align_clocks
from rayreplay.profiling.steps import find_steps
from rayreplay.profiling.timed_tasks import TimedTasks
from rayreplay.profiling.twins import find_twins

_ROUNDING_US = 1.0
_TIE_US = 1e-3
_BLOCKING_SHARE = 0.1
"""A rank waited for a call if its GPU did nothing else for this share of it. Less is just short pauses."""


class OwnTimes(NamedTuple):
    """Moments by each rank's own clock, which stops while the rank is blocked. A value for each timed task.

    A rank starts call A at 0, computes until 3, is blocked in A until 10, and starts B at 12. By its own
    clock A starts at 0 and is awaited at 3, and B starts at 5.
    """

    start_us: np.ndarray
    awaited_us: np.ndarray
    """NaN if the rank did not wait. The calls that it started after the wait are those from this time on."""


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
        """The rank's own time since it started its previous call. 0 for its first."""
        timed = self.timed
        if timed.basis == "enqueue":
            return timed.elapsed_us - self.blocking.blocked_us
        _, ends_us, exposed_us = self._on_gpu
        return self._gaps(_blocked(ends_us, exposed_us))

    @cached_property
    def elapsed_us(self) -> np.ndarray:
        """The gap together with the time that the rank was blocked in it."""
        if self.timed.basis != "durations":
            return self.timed.elapsed_us
        return np.diff(self._on_gpu[0], prepend=0.0) * ~self.timed.opens

    def own_times(self) -> OwnTimes:
        """What a paced replay follows."""
        timed, index = self.timed, np.arange(len(self.timed))
        # `following` is the first task after the wait for a call, and `after_us` the own time in between.
        if timed.basis == "enqueue":
            # A host that synchronises waits for all its calls, except perhaps for earlier Sends.
            stops = np.append(np.flatnonzero(self.blocking.synchronises), len(timed))
            following = stops[np.searchsorted(stops, index, side="right")]
            awaited = (timed.func != Func.Send) | (following == index + 1)
            gap_us, after_us = self.gap_us, np.inf
        else:
            starts_us, ends_us, exposed_us = self._on_gpu
            awaited = exposed_us > _BLOCKING_SHARE * (ends_us - starts_us)
            blocked, starts_us = _blocked(ends_us, exposed_us * awaited), np.maximum.accumulate(starts_us)
            following = np.maximum(np.searchsorted(starts_us, ends_us - _ROUNDING_US), index + 1)
            next_us = starts_us[np.minimum(following, index[-1])]
            gap_us = self._gaps(blocked)
            after_us = np.maximum(next_us - blocked.before(next_us) - ends_us + blocked.before(ends_us), 0)
        awaited &= np.append(timed.rank, -1)[following] == timed.rank
        following = np.minimum(following, index[-1])
        # No two tasks start at the same time, so that a wait between them has a time of its own.
        start_us = np.cumsum(gap_us + 2 * _TIE_US)
        start_us -= start_us[timed.opens][runs(timed.opens)]
        awaited_us = np.maximum(start_us[following] - after_us, start_us[following - 1] + _TIE_US)
        return OwnTimes(start_us, np.where(awaited, awaited_us, np.nan))

    def _gaps(self, blocked: Intervals) -> np.ndarray:
        """The time from each call's start on the GPU to the next one's, less what is `blocked` of it."""
        starts_us = np.maximum.accumulate(self._on_gpu[0])
        return np.maximum(np.diff(starts_us - blocked.before(starts_us), prepend=0.0), 0) * ~self.timed.opens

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


def _blocked(ends_us: np.ndarray, exposed_us: np.ndarray) -> Intervals:
    """A GPU that computes during part of a call does so first, and waits for the rest."""
    return Intervals(ends_us - exposed_us, ends_us)
