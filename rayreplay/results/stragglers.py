"""Which ranks and nodes are consistently slow.

The ranks of a collective end it together, so the one that enters late shows the shortest time and
those who wait for it show long ones. A long time alone therefore never counts against a rank.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import Func
from rayreplay.results.groups import Groups
from rayreplay.results.record import Record
from rayreplay.results.tables import call_starts
from rayreplay.trace.columns import array

# In every other call the ranks have different parts, and so different times.
_SYMMETRIC = [func.name for func in (Func.AllReduce, Func.AllGather, Func.ReduceScatter, Func.AllToAll)]
FEWEST_CALLS = 12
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
    unjudged: str | None = None
    """Why this run could not have shown a slow rank."""


def find_stragglers(record: Record) -> Stragglers:
    if record.run.get("shared_gpu"):
        return Stragglers(unjudged="ranks that share a GPU wait for their turn on it")
    if record.run.get("mode") == "overlap":
        return Stragglers(unjudged="ranks start their calls together only in lockstep mode")
    ranks, calls = record.ranks, record.calls
    sizes = np.diff(call_starts(ranks), append=len(ranks))
    call = np.repeat(np.arange(len(calls)), sizes)
    named = pc.is_in(calls["name"].cast(pa.string()), pa.array(_SYMMETRIC)).to_numpy()
    symmetric = named & (sizes > 1) & (array(calls, "size_bytes") > 0)
    rank = array(ranks, "rank")
    if np.bincount(rank[symmetric[call]]).max(initial=0) < FEWEST_CALLS:
        return Stragglers(
            unjudged=f"it takes {FEWEST_CALLS} calls in which several ranks have the same part to play"
        )
    floor_us = _HOST_FLOOR_US if record.run.get("backend") == "cpu" else _GPU_FLOOR_US
    level = symmetric & _after_equal_work(rank, call, symmetric)
    slow = {
        found.rank: found
        for found in (
            *_waited_for(rank, call, array(ranks, "wait_us"), level, _HOST_FLOOR_US, at_barrier=True),
            *_waited_for(rank, call, array(ranks, "time_us"), symmetric, floor_us, at_barrier=False),
        )
    }
    hosts = [
        str(node[0].get("host"))
        for node in record.nodes
        if len(record.nodes) > 1 and 2 * sum(place["rank"] in slow for place in node) > len(node)
    ]
    return Stragglers(ranks=tuple(sorted(slow.values(), key=lambda one: -one.delay_us)), hosts=tuple(hosts))


def _after_equal_work(rank: np.ndarray, call: np.ndarray, symmetric: np.ndarray) -> np.ndarray:
    """For each call, whether all its ranks came from one symmetric call."""
    order = np.argsort(rank, kind="stable")
    previous = np.full(len(rank), -1)
    previous[order[1:]] = np.where(np.diff(rank[order]) == 0, call[order[:-1]], -1)
    starts = np.searchsorted(call, np.arange(len(symmetric)))
    earliest = np.minimum.reduceat(previous, starts)
    return (earliest >= 0) & (earliest == np.maximum.reduceat(previous, starts)) & symmetric[earliest]


def _waited_for(
    rank: np.ndarray,
    call: np.ndarray,
    spent_us: np.ndarray,
    usable: np.ndarray,
    floor_us: float,
    *,
    at_barrier: bool,
) -> list[SlowRank]:
    """Ranks that nearly always spent much less time than at least half of their call's ranks."""
    groups = Groups(call, spent_us)
    rows = usable[call]
    usual = groups.nth(groups.sizes // 2)[call[rows]]
    rank, delay = rank[rows], usual - spent_us[rows]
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
        for one in np.flatnonzero((chances >= FEWEST_CALLS) & (times >= _CONSISTENT * chances))
    ]
