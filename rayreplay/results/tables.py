"""The tables that derive from the ranks' rows: a row per call, and statistics over calls."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import changes
from rayreplay.columns.grouped import GroupedValues, label_rows
from rayreplay.columns.tables import array

_DESCRIPTION = ("name", "pattern", "comm", "nranks", "tasks", "count", "datatype", "op", "root", "in_place")
_ORIGIN = ("step", "op_count", "algorithm", "protocol", "recorded_us", "file", "line")


def in_order(rank_rows: pa.Table) -> pa.Table:
    """The rows by repetition, call and rank."""
    keys = [array(rank_rows, key) for key in ("rank", "call", "repeat")]
    rank, call, repeat = (np.diff(key) for key in keys)
    if np.all(np.where(repeat != 0, repeat, np.where(call != 0, call, rank)) > 0):
        return rank_rows
    return rank_rows.take(np.lexsort(keys))


def call_starts(ranks: pa.Table) -> np.ndarray:
    """The index of the first row of each repetition and call, in rows sorted by `in_order`."""
    return np.flatnonzero(changes(array(ranks, "repeat"), array(ranks, "call")))


def positions(group_calls: pa.Table, calls: np.ndarray) -> np.ndarray:
    """The rows of `group_calls` that have these call numbers. After `--calls 5:`, call 5 is row 0."""
    return np.searchsorted(array(group_calls, "call"), calls)


def describe_calls(group_calls: pa.Table, calls: np.ndarray, columns: Sequence[str]) -> pa.Table:
    """These columns of `group_calls`, with a row for each of the call numbers."""
    return group_calls.select(columns).take(positions(group_calls, calls))


def call_table(group_calls: pa.Table, ranks: pa.Table) -> pa.Table:
    """A row per group call and repetition, from the ranks' rows in order."""
    starts = call_starts(ranks)
    sizes = np.diff(starts, append=len(ranks))

    def over_ranks(combine: np.ufunc, name: str) -> np.ndarray:
        return combine.reduceat(array(ranks, name), starts)

    def rank_with(time_us: np.ndarray) -> np.ndarray:
        equal = array(ranks, "time_us") == np.repeat(time_us, sizes)
        return np.minimum.reduceat(np.where(equal, array(ranks, "rank"), np.iinfo(np.int32).max), starts)

    call = array(ranks, "call")[starts]
    described = describe_calls(group_calls, call, [*_DESCRIPTION, "size_bytes", "bus_factor", *_ORIGIN])
    longest, shortest = over_ranks(np.maximum, "time_us"), over_ranks(np.minimum, "time_us")
    return pa.table(
        {
            "call": call,
            "repeat": array(ranks, "repeat")[starts],
            **{name: described[name] for name in (*_DESCRIPTION, "size_bytes")},
            "time_us": longest,
            **_bandwidths(described, longest),
            "start_us": over_ranks(np.minimum, "start_us"),
            "min_time_us": shortest,
            "fastest_rank": rank_with(shortest),
            "slowest_rank": rank_with(longest),
            "host_bound": over_ranks(np.logical_or, "host_bound"),
            "checked": over_ranks(np.add, "checked"),
            "weak": over_ranks(np.logical_or, "weak"),
            "wrong": over_ranks(np.add, "wrong"),
            **{name: described[name] for name in ("bus_factor", *_ORIGIN)},
        }
    )


def _bandwidths(described: pa.Table, time_us: np.ndarray) -> dict[str, pa.Array]:
    """Decimal GB/s, or null where the time is 0."""
    untimed = time_us <= 0
    algbw = array(described, "size_bytes") / np.where(untimed, 1, time_us) / 1e3
    return {
        "algbw_gbps": pa.array(algbw, mask=untimed),
        "busbw_gbps": pa.array(algbw * array(described, "bus_factor"), mask=untimed),
    }


def statistics(calls: pa.Table, keys: Sequence[str], also: Sequence[str] = ()) -> pa.Table:
    """A row for each value of the keys, with the columns `also` taken from its first call.

    Bandwidth is that of the median time, and means something only if the keys fix the size.
    """
    labels, first = label_rows(calls, keys)
    times = GroupedValues(labels, array(calls, "time_us"))
    median = times.median()
    described = calls.take(first)
    sizes = array(calls, "size_bytes")[times.order]
    _, distinct = np.unique(array(calls, "call"), return_index=True)
    return pa.table(
        {
            **{name: described[name] for name in (*keys, *also)},
            "calls": np.bincount(labels[distinct], minlength=len(first)),
            "smallest_bytes": np.minimum.reduceat(sizes, times.starts),
            "largest_bytes": np.maximum.reduceat(sizes, times.starts),
            "samples": times.sizes,
            "total_us": times.sum(times.values),
            "median_us": median,
            "p95_us": times.percentile(95),
            "p99_us": times.percentile(99),
            "min_us": times.nth(0),
            "max_us": times.percentile(100),
            "spread_pct": 100 * times.spread(),
            **_bandwidths(described, median),
            "recorded_us": _median_where_known(labels, array(calls, "recorded_us"), len(first)),
            "wrong": np.bincount(labels, array(calls, "wrong"), minlength=len(first)).astype(np.int64),
        }
    )


def _median_where_known(labels: np.ndarray, values: np.ndarray, groups: int) -> pa.Array:
    known = values >= 0
    present, dense = np.unique(labels[known], return_inverse=True)
    medians = np.full(groups, -1.0)
    medians[present] = GroupedValues(dense, values[known]).median()
    return pa.array(medians, mask=medians < 0)


def per_call(calls: pa.Table) -> pa.Table:
    """Each group call's statistics over its repetitions."""
    also = ("name", "comm", "nranks", "datatype", "size_bytes", "file", "line")
    return statistics(calls, ["call"], also).drop_columns(["calls", "smallest_bytes", "largest_bytes"])


def per_size(calls: pa.Table) -> pa.Table:
    """Statistics by collective, number of ranks and size."""
    table = statistics(calls, ["name", "nranks", "size_bytes", "bus_factor"])
    return table.take(by_name_and_size(table))


def by_name_and_size(table: pa.Table) -> np.ndarray:
    """The order of the rows by collective, then number of ranks, then size."""
    names = np.array(table["name"].to_pylist(), str)
    return np.lexsort((array(table, "size_bytes"), array(table, "nranks"), names))


def costliest(table: pa.Table, most: int) -> pa.Table:
    """The rows of a table of statistics that took the most time, longest first."""
    return table.take(np.argsort(-array(table, "total_us"), kind="stable")[:most])
