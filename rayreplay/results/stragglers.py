"""Which ranks and nodes are consistently slow.

The ranks of a collective finish it at about the same moment, so the rank that enters late shows the
shortest time. If ranks 0-2 take 2,100 us in an AllReduce and rank 3 takes 100 us, they waited 2,000 us for
rank 3. A long time alone therefore never counts against a rank.
"""

from dataclasses import dataclass

import numpy as np

from rayreplay.collectives import Func
from rayreplay.columns.arrays import previous_rows
from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.tables import array, text_in
from rayreplay.results.result import RunResult
from rayreplay.results.tables import call_starts

# In these all ranks do the same work. In others, a short time is normal: a Broadcast's root finishes early.
_SYMMETRIC = [func.name for func in (Func.AllReduce, Func.AllGather, Func.ReduceScatter, Func.AllToAll)]
_MIN_CALLS = 12
_MIN_LATE_SHARE = 0.75  # a slow rank is late in at least this share of its calls
# A rank is late in a call if the delay exceeds this share of the call's median time, and the floor.
_MIN_DELAY_SHARE = 0.2
_GPU_FLOOR_US = 100.0  # with the tree algorithm, the root can finish this much before the leaves
_HOST_FLOOR_US = 5000.0  # the operating system can keep any process off the CPU for this long


@dataclass(frozen=True, kw_only=True)
class SlowRank:
    rank: int
    late: int
    """In how many of `calls` the others waited for this rank."""
    calls: int
    delay_us: float
    """The median of that wait."""
    at_barrier: bool
    """They waited before the call rather than in it: the rank is slow to fill or check its buffers."""


@dataclass(frozen=True, kw_only=True)
class Stragglers:
    ranks: tuple[SlowRank, ...] = ()
    """The latest first."""
    hosts: tuple[str, ...] = ()
    """Nodes, among several, on which most ranks are slow."""
    not_checked: str | None = None
    """Why this run could not have shown a slow rank."""


class _RankTimes:
    """Each rank's time in each call. `symmetric` marks the calls in which all ranks do the same work."""

    def __init__(self, result: RunResult) -> None:
        self._ranks, calls = result.ranks, result.calls
        self._starts = call_starts(self._ranks)
        sizes = np.diff(self._starts, append=len(self._ranks))
        self._call = np.repeat(np.arange(len(calls)), sizes)
        self._rank = array(self._ranks, "rank")
        self.symmetric = text_in(calls, "name", *_SYMMETRIC) & (sizes > 1) & (array(calls, "size_bytes") > 0)

    def after_equal_work(self) -> np.ndarray:
        """The symmetric calls whose ranks all had the same symmetric call just before.

        Only there is a wait at the barrier a sign of a slow rank. If rank 0 alone makes a call on another
        communicator first, the others wait for it although it is not slow.
        """
        previous_row = previous_rows(self._rank)
        previous = np.where(previous_row < 0, -1, self._call[previous_row])
        earliest, latest = (extreme.reduceat(previous, self._starts) for extreme in (np.minimum, np.maximum))
        return self.symmetric & (earliest >= 0) & (earliest == latest) & self.symmetric[earliest]

    def delays(self, column: str, calls: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each rank of these calls: the rank, the call's median minus its time, and that median."""
        spent_us = array(self._ranks, column)
        groups = GroupedValues(self._call, spent_us)
        rows = calls[self._call]
        median_us = groups.nth(groups.sizes // 2)[self._call[rows]]
        return self._rank[rows], median_us - spent_us[rows], median_us


def typical_delays(result: RunResult) -> tuple[np.ndarray, np.ndarray]:
    """The ranks that took part in symmetric calls, and the median of how late each was in them."""
    times = _RankTimes(result)
    rank, delay, _ = times.delays("time_us", times.symmetric)
    ranks, labels = np.unique(rank, return_inverse=True)
    return ranks, GroupedValues(labels, delay).median()


def find_stragglers(result: RunResult) -> Stragglers:
    if result.info.shared_gpu:
        return Stragglers(not_checked="ranks that share a GPU wait for their turn on it")
    if result.info.mode != "lockstep":
        return Stragglers(not_checked="ranks start their calls together only in lockstep mode")
    times = _RankTimes(result)
    in_calls = times.delays("time_us", times.symmetric)
    if np.bincount(in_calls[0]).max(initial=0) < _MIN_CALLS:
        reason = f"that takes {_MIN_CALLS} collectives in which several ranks do the same"
        return Stragglers(not_checked=reason)
    before_calls = times.delays("wait_us", times.after_equal_work())
    floor_us = _HOST_FLOOR_US if result.info.backend == "cpu" else _GPU_FLOOR_US
    slow = _slow_ranks(*before_calls, _HOST_FLOOR_US, at_barrier=True)
    slow |= _slow_ranks(*in_calls, floor_us, at_barrier=False)
    hosts = [
        node[0].host
        for node in result.nodes
        if len(result.nodes) > 1 and 2 * sum(place.rank in slow for place in node) > len(node)
    ]
    return Stragglers(ranks=tuple(sorted(slow.values(), key=lambda one: -one.delay_us)), hosts=tuple(hosts))


def _slow_ranks(
    rank: np.ndarray, delay: np.ndarray, median_us: np.ndarray, floor_us: float, *, at_barrier: bool
) -> dict[int, SlowRank]:
    """Ranks that nearly always spent much less time than at least half of their call's ranks."""
    late = delay > np.maximum(floor_us, _MIN_DELAY_SHARE * median_us)
    calls = np.bincount(rank)
    late_calls = np.bincount(rank[late], minlength=len(calls))
    return {
        one: SlowRank(
            rank=one,
            late=int(late_calls[one]),
            calls=int(calls[one]),
            delay_us=float(np.median(delay[late & (rank == one)])),
            at_barrier=at_barrier,
        )
        for one in np.flatnonzero((calls >= _MIN_CALLS) & (late_calls >= _MIN_LATE_SHARE * calls)).tolist()
    }
