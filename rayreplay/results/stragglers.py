"""Which ranks and nodes are consistently slow.

The ranks of a collective end it together, so the one that enters late shows the shortest time and
those who wait for it show long ones. A long time alone therefore never counts against a rank.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import Func
from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.tables import array
from rayreplay.results.result import RunResult
from rayreplay.results.tables import call_starts

# In every other call the ranks have different parts, and so different times.
_SYMMETRIC = [func.name for func in (Func.AllReduce, Func.AllGather, Func.ReduceScatter, Func.AllToAll)]
_MIN_CALLS = 12
_CONSISTENT = 0.75
_SIZEABLE = 0.2
_GPU_FLOOR_US = 100.0  # the root of a tree is done this much before its leaves
_HOST_FLOOR_US = 5000.0  # an operating system's time slice


@dataclass(frozen=True, kw_only=True)
class SlowRank:
    rank: int
    late: int
    """In so many of the calls that could show it, the others waited for this rank."""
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


class _Evidence:
    """The ranks' rows, and which of their calls give all ranks the same part."""

    def __init__(self, result: RunResult) -> None:
        self._ranks, calls = result.ranks, result.calls
        self._starts = call_starts(self._ranks)
        sizes = np.diff(self._starts, append=len(self._ranks))
        self._call = np.repeat(np.arange(len(calls)), sizes)
        self._rank = array(self._ranks, "rank")
        named = pc.is_in(calls["name"].cast(pa.string()), pa.array(_SYMMETRIC)).to_numpy()
        self.symmetric = named & (sizes > 1) & (array(calls, "size_bytes") > 0)

    def after_equal_work(self) -> np.ndarray:
        """The symmetric calls whose ranks all came from one symmetric call."""
        order = np.argsort(self._rank, kind="stable")
        previous = np.full(len(order), -1)
        previous[order[1:]] = np.where(np.diff(self._rank[order]) == 0, self._call[order[:-1]], -1)
        earliest, latest = (extreme.reduceat(previous, self._starts) for extreme in (np.minimum, np.maximum))
        return self.symmetric & (earliest >= 0) & (earliest == latest) & self.symmetric[earliest]

    def delays(self, column: str, calls: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row of these calls: its rank, how much less it spent than its call's median, and that."""
        spent_us = array(self._ranks, column)
        groups = GroupedValues(self._call, spent_us)
        rows = calls[self._call]
        usual = groups.nth(groups.sizes // 2)[self._call[rows]]
        return self._rank[rows], usual - spent_us[rows], usual


def typical_delays(result: RunResult) -> tuple[np.ndarray, np.ndarray]:
    """The ranks that took part in symmetric calls, and the median of how late each was in them."""
    evidence = _Evidence(result)
    rank, delay, _ = evidence.delays("time_us", evidence.symmetric)
    ranks, labels = np.unique(rank, return_inverse=True)
    return ranks, GroupedValues(labels, delay).median()


def find_stragglers(result: RunResult) -> Stragglers:
    if result.info.shared_gpu:
        return Stragglers(not_checked="ranks that share a GPU wait for their turn on it")
    if result.info.mode == "overlap":
        return Stragglers(not_checked="ranks start their calls together only in lockstep mode")
    evidence = _Evidence(result)
    in_calls = evidence.delays("time_us", evidence.symmetric)
    if np.bincount(in_calls[0]).max(initial=0) < _MIN_CALLS:
        return Stragglers(
            not_checked=f"that takes {_MIN_CALLS} collectives in which several ranks do the same"
        )
    before_calls = evidence.delays("wait_us", evidence.after_equal_work())
    floor_us = _HOST_FLOOR_US if result.info.backend == "cpu" else _GPU_FLOOR_US
    slow = {
        found.rank: found
        for found in (
            *_waited_for(*before_calls, _HOST_FLOOR_US, at_barrier=True),
            *_waited_for(*in_calls, floor_us, at_barrier=False),
        )
    }
    hosts = [
        node[0].host
        for node in result.nodes
        if len(result.nodes) > 1 and 2 * sum(place.rank in slow for place in node) > len(node)
    ]
    return Stragglers(ranks=tuple(sorted(slow.values(), key=lambda one: -one.delay_us)), hosts=tuple(hosts))


def _waited_for(
    rank: np.ndarray, delay: np.ndarray, usual: np.ndarray, floor_us: float, *, at_barrier: bool
) -> list[SlowRank]:
    """Ranks that nearly always spent much less time than at least half of their call's ranks."""
    late = delay > np.maximum(floor_us, _SIZEABLE * usual)
    chances = np.bincount(rank)
    times = np.bincount(rank[late], minlength=len(chances))
    return [
        SlowRank(
            rank=int(one),
            late=int(times[one]),
            calls=int(chances[one]),
            delay_us=float(np.median(delay[late & (rank == one)])),
            at_barrier=at_barrier,
        )
        for one in np.flatnonzero((chances >= _MIN_CALLS) & (times >= _CONSISTENT * chances))
    ]
