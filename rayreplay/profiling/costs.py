"""What the calls cost: time on the wire, apart from time spent waiting for the last rank.

All members of a collective end at about the same time. The one that came last has the shortest duration, and
that is the *transfer*. What the others took beyond it is their *wait*. No clocks are compared.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import changes
from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.relations import group_rows
from rayreplay.columns.tables import array
from rayreplay.profiling.gaps import Recording

_KIND = ("name", "comm", "nranks", "datatype", "size_bytes")


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Each step's time on the average rank, in parts that add up to it."""

    transfer_us: np.ndarray | None
    """Blocked in calls while data moved. None without durations: `between_us` then includes it."""
    wait_us: np.ndarray
    """Blocked in calls until the last rank had come."""
    between_us: np.ndarray
    """Not blocked: computing, loading data or idle."""

    @property
    def by_name(self) -> dict[str, np.ndarray | None]:
        return {"transfers": self.transfer_us, "waiting": self.wait_us, "between": self.between_us}

    def usual(self) -> dict[str, float | None]:
        """Each part's mean, without the shortest fifth and the longest fifth of the steps."""
        order = np.argsort(sum(part for part in self.by_name.values() if part is not None))
        cut = round(len(order) / 5)
        middle = order[:1] if len(order) == 2 else order[cut : len(order) - cut]
        return {
            name: None if part is None else float(part[middle].mean()) for name, part in self.by_name.items()
        }


def call_costs(recording: Recording) -> tuple[pa.Table, Breakdown]:
    """A row for each group call that has times, and how the steps divide."""
    timed = recording.timed
    starts = np.flatnonzero(changes(timed.rank, timed.call))  # of each rank's part in a group call
    if timed.basis == "enqueue":
        call, rank = timed.call[starts], timed.rank[starts]
        wait_us, transfer_us = np.add.reduceat(recording.blocking.wait_us, starts), None
        waiting_share = np.ones(len(recording.steps))
    else:
        duration_us = np.fmax.reduceat(timed.duration_us, starts)
        overlapped_us = np.maximum.reduceat(timed.column("overlapped_us", 0), starts)
        known = np.isfinite(duration_us)
        call, rank, duration_us = timed.call[starts][known], timed.rank[starts][known], duration_us[known]
        transfer_us = np.full(len(timed.plan.group_calls), np.inf)
        np.minimum.at(transfer_us, call, duration_us)
        wait_us = duration_us - transfer_us[call]
        exposed_us = np.maximum(duration_us - overlapped_us[known], 0)
        # Where computing hides part of a call, a rank is blocked only because it waited, if it waited at all.
        step = recording.steps.of_call[call] + 1
        exposed_wait_us, all_exposed_us = (
            np.bincount(step, values, len(recording.steps) + 1)[1:]
            for values in (np.minimum(wait_us, exposed_us), exposed_us)
        )
        waiting_share = exposed_wait_us / np.maximum(all_exposed_us, 1e-9)
    return _call_table(recording, call, rank, wait_us, transfer_us), _breakdown(recording, waiting_share)


def _breakdown(recording: Recording, waiting_share: np.ndarray) -> Breakdown:
    """`waiting_share` is by step: how much of the time that ranks were blocked was not transfer."""
    timed, bins = recording.timed, len(recording.steps) + 1
    step = recording.step + 1
    ranks = np.maximum(np.bincount(step[changes(timed.rank, step)], minlength=bins)[1:], 1)
    between_us, all_us = (
        np.bincount(step, values, bins)[1:] / ranks for values in (recording.gap_us, recording.elapsed_us)
    )
    blocked_us = np.maximum(all_us - between_us, 0)
    if timed.basis == "enqueue":
        return Breakdown(transfer_us=None, wait_us=blocked_us, between_us=between_us)
    wait_us = blocked_us * waiting_share
    return Breakdown(transfer_us=blocked_us - wait_us, wait_us=wait_us, between_us=between_us)


def _call_table(
    recording: Recording,
    call: np.ndarray,
    rank: np.ndarray,
    wait_us: np.ndarray,
    transfer_us: np.ndarray | None,
) -> pa.Table:
    """The first three arrays have a value for each rank's part in a call, and `transfer_us` for each call."""
    group_calls = recording.timed.plan.group_calls
    size = len(group_calls)
    ranks = np.bincount(call, minlength=size)
    longest_us, shortest_us, last = np.zeros(size), np.full(size, np.inf), np.full(size, -1)
    np.maximum.at(longest_us, call, wait_us)
    np.minimum.at(shortest_us, call, wait_us)
    came_last = (wait_us == shortest_us[call]) & (wait_us < longest_us[call])
    last[call[came_last]] = rank[came_last]
    lowest, highest = np.full(size, recording.timed.size), np.zeros(size, np.int64)
    np.minimum.at(lowest, call, rank.astype(np.int64))
    np.maximum.at(highest, call, rank.astype(np.int64))
    rows = np.flatnonzero(ranks)
    described = group_calls.select(["call", *_KIND, "bus_factor", "file", "line"]).take(rows)
    step = recording.steps.of_call[rows]
    return pa.table(
        {
            "call": described["call"],
            "step": pa.array(step, mask=step < 0),
            **{name: described[name] for name in _KIND},
            "ranks": ranks[rows],
            "lowest_rank": lowest[rows],
            "highest_rank": highest[rows],
            "transfer_us": _floats(None if transfer_us is None else transfer_us[rows], len(rows)),
            "wait_us": np.bincount(call, wait_us, size)[rows] / ranks[rows],
            "longest_wait_us": longest_us[rows],
            "last_rank": pa.array(last[rows], mask=last[rows] < 0),
            **{name: described[name] for name in ("bus_factor", "file", "line")},
        }
    )


def cost_table(calls: pa.Table, steps: int, ranks: int, keys: tuple[str, ...] = _KIND) -> pa.Table:
    """A row for each kind of call in the whole steps, the costliest first.

    `per_step_us` is the time that it takes on the average of `ranks` ranks, overlapped or not.
    """
    calls = calls.filter(calls["step"].is_valid())
    kind, first = group_rows(*(array(calls, key) for key in keys))
    wait_us, transfer_us = array(calls, "wait_us"), array(calls, "transfer_us", 0.0)
    weight = array(calls, "ranks") / ranks / steps
    usual_us = GroupedValues(kind, transfer_us).median()
    measured = calls["transfer_us"].null_count == 0
    bus_bytes = (array(calls, "size_bytes") * array(calls, "bus_factor"))[first]
    busbw_gbps = bus_bytes / np.where(usual_us > 0, usual_us, np.nan) / 1e3
    table = pa.table(
        {
            **{key: calls[key].take(first) for key in keys},
            "calls": np.bincount(kind),
            "transfer_us": _floats(usual_us if measured else None, len(first)),
            "wait_us": GroupedValues(kind, wait_us).median(),
            "busbw_gbps": _floats(busbw_gbps, len(first)),
            "per_step_us": np.bincount(kind, (wait_us + transfer_us) * weight),
            "wait_per_step_us": np.bincount(kind, wait_us * weight),
        }
    )
    return table.take(np.argsort(-array(table, "per_step_us"), kind="stable"))


def _floats(values: np.ndarray | None, rows: int) -> pa.Array:
    return pa.nulls(rows, pa.float64()) if values is None else pa.array(values, mask=np.isnan(values))
