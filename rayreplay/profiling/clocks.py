"""Estimates how far the hosts' clocks differ, from moments that all members of a communicator share.

In order of preference those are the ends of collectives, which dumps record, and the `Init COMPLETE` lines of
a log. Failing both, the hosts are assumed to have reached the first steps' collectives together. That hides a
host that was late from the start, but it never makes one look late.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import P2P, ROOTED
from rayreplay.columns.relations import encode, group_rows, number
from rayreplay.columns.tables import array
from rayreplay.model.events import EventKind
from rayreplay.profiling.steps import Steps
from rayreplay.profiling.timed_tasks import TimedTasks

_MOST_ROUNDS = 64
_USUAL_NOISE_US = 30e3
"""How far apart members notice one moment, for inputs with too few moments to show it."""
_SAME_POLL_US = 1e3
_POLL_NOISE_US = 20e3
"""Two watchdogs that look 40 ms apart may see every end 40 ms apart, which fits well and is still wrong."""


@dataclass(frozen=True, kw_only=True)
class Clocks:
    """Arrays have a value for each rank."""

    clock: np.ndarray
    """Equal on the ranks of a host. A rank whose host is unknown has a clock of its own."""
    offset_us: np.ndarray
    """How far its clock is ahead of most."""
    error_us: float
    """How wrong an offset may be. Infinite if the offsets rest on the assumption that no host was late."""
    drift_us: np.ndarray | None = None
    """How much its offset seems to have changed from the first steps to the last, if the input shows that."""


class _Moments(NamedTuple):
    """A row for each time that a clock shows for a shared moment."""

    moment: np.ndarray
    clock: np.ndarray
    time_us: np.ndarray
    least_noise_us: float = 0.0
    """How far off a time is, even where all of them fit together."""


def align_clocks(timed: TimedTasks, steps: Steps) -> Clocks:
    ranks = timed.plan.ranks
    host = encode(ranks["host"].combine_chunks().fill_null(""))[0]
    known = np.asarray(ranks["host"].is_valid()) & ~array(ranks, "host_assumed", False)
    clock = number(np.where(known, host, -1 - np.arange(timed.size)))
    used = np.unique(clock[timed.has_times])
    if len(used) == 1:
        return Clocks(clock=clock, offset_us=np.zeros(timed.size), error_us=0.0)

    step, size = steps.of_call[timed.call], int(clock.max()) + 1
    # A root or a sender may finish long before the others do.
    together = (step >= 0) & ~(P2P | ROOTED)[timed.func]
    assumed_us = _from_arrivals(timed, steps, clock, together)
    assumed_us -= _middle(assumed_us[used])
    # A watchdog that looks every 100 ms errs alike in steps of about 200 ms, so errors average out slowly.
    completions = _completions(timed, clock, together)
    for moments, caution in (completions, 3), (_init_lines(timed, steps, clock), 1):
        offset_us, error_us = _solve(moments, size)
        error_us *= caution
        if np.isnan(offset_us[used]).any():
            continue
        offset_us -= _middle(offset_us[used])
        # No host stays behind by more than a step. If one seems to, its clock changed after those moments.
        if np.ptp((offset_us - assumed_us)[used]) > 1.5 * steps.times_us.max() + 2 * error_us:
            continue
        drift_us = None
        if moments is completions:
            offset_us, error_us = _refine(timed, clock, together, offset_us, error_us)
            early_us, late_us = (
                _solve(_completions(timed, clock, together & (4 * step // len(steps) == quarter)), size)[0]
                for quarter in (0, 3)
            )
            drift_us = np.nan_to_num(
                np.abs(late_us - early_us - _middle((late_us - early_us)[used])), nan=np.inf
            )[clock]
        scatter_us = float(np.std(offset_us[used]))
        if scatter_us < error_us / 2:  # The clocks agree as well as can be told, so leave them as they are.
            offset_us, error_us = np.zeros(size), 2 * scatter_us
        return Clocks(
            clock=clock, offset_us=np.nan_to_num(offset_us)[clock], error_us=error_us, drift_us=drift_us
        )
    return Clocks(clock=clock, offset_us=assumed_us[clock], error_us=np.inf)


def _middle(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _from_arrivals(timed: TimedTasks, steps: Steps, clock: np.ndarray, together: np.ndarray) -> np.ndarray:
    """By clock, the offsets that make the hosts' first ranks reach the early collectives together."""
    step = steps.of_call[timed.call]
    # The first step is left out if there are enough others, because it is often a warm-up.
    early = (step >= (len(steps) > 4)) & (step <= max(len(steps) // 4, 1))
    size = int(clock.max()) + 1
    for rows in (early & together, early):
        entry, first = group_rows(timed.operation[rows], clock[timed.rank[rows]])
        earliest_us = np.full(len(first), np.inf)
        np.minimum.at(earliest_us, entry, timed.arrival_us[rows])
        first = np.flatnonzero(rows)[first]
        offset_us, _ = _solve(_Moments(timed.operation[first], clock[timed.rank[first]], earliest_us), size)
        if not np.isnan(offset_us[clock[timed.has_times]]).any():
            break
    return np.nan_to_num(offset_us)


def _completions(timed: TimedTasks, clock: np.ndarray, together: np.ndarray) -> _Moments:
    """The ends of collectives. Those that the watchdog noticed at once count as one."""
    completed_us = timed.column("completed_us", np.nan)
    again = np.abs(np.diff(completed_us, append=np.nan)) < _SAME_POLL_US
    rows = np.flatnonzero(together & np.isfinite(completed_us) & ~again)
    return _Moments(timed.operation[rows], clock[timed.rank[rows]], completed_us[rows], _POLL_NOISE_US)


def _refine(
    timed: TimedTasks, clock: np.ndarray, together: np.ndarray, offset_us: np.ndarray, error_us: float
) -> tuple[np.ndarray, float]:
    """Better offsets and their error, if the hosts wait for a collective and then call the next at once.

    The members then enqueue that next call at the same moment, which is far more exact than a watchdog.
    """
    arrival_us = timed.arrival_us - timed.arrival_us.min() - offset_us[clock[timed.rank]]
    rows = np.flatnonzero(together[:-1] & ~timed.opens[1:])
    moment = number(timed.operation[rows])
    last_us, first_us, latest_us = (np.full(len(rows), start) for start in (-np.inf, np.inf, -np.inf))
    np.maximum.at(last_us, moment, arrival_us[rows])
    np.minimum.at(first_us, moment, arrival_us[rows + 1])
    np.maximum.at(latest_us, moment, arrival_us[rows + 1])
    at_once = ((first_us > last_us - error_us) & (latest_us < last_us + 2 * error_us))[moment]
    rows, moment = rows[at_once], number(moment[at_once])
    own, size = clock[timed.rank[rows]], len(offset_us)
    if not np.bincount(own, minlength=size)[clock[timed.has_times]].all():
        return offset_us, error_us
    fits = []
    for times_us in (arrival_us[rows], arrival_us[rows + 1]):
        change_us = np.zeros(size)
        for _ in range(4):
            misfit_us = times_us - _means(moment, times_us - change_us[own], len(rows))[moment]
            change_us = np.nan_to_num(_means(own, misfit_us, size))
        fits.append(float(np.median(np.abs(misfit_us - change_us[own]))))
    # Hosts that run ahead also make two calls in a row, but the second is no better in step than the first.
    if 4 * fits[1] >= fits[0]:
        return offset_us, error_us
    # The members of a moment now share one error, which is the mean of those that they had.
    return offset_us + change_us, error_us / float(np.median(np.bincount(moment))) ** 0.5 + 3 * fits[1]


def _init_lines(timed: TimedTasks, steps: Steps, clock: np.ndarray) -> _Moments:
    """When each host finished setting up each communicator. Its ranks finish together, so they count once."""
    events = timed.plan.events.select(["kind", "rank", "time_us", "fields"])
    events = events.filter(pc.equal(events["kind"], EventKind.INIT_COMPLETE.value)).drop_null()
    if not len(events) or not steps.from_start:
        return _Moments(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    fields = {
        name: pc.map_lookup(events["fields"], pa.scalar(name), "first").combine_chunks().fill_null("")
        for name in ("comm_id", "nranks")
    }
    # A split has no commId, and its colour does not tell the children of different parents apart.
    rows = np.asarray(pc.not_equal(fields["comm_id"], ""))
    moment = number(*(encode(values)[0] for values in fields.values()))[rows]
    own, times_us = clock[array(events, "rank")[rows]], array(events, "time_us")[rows]
    entry, first = group_rows(moment, own)
    latest_us = np.full(len(first), -np.inf)
    np.maximum.at(latest_us, entry, times_us)
    return _Moments(moment[first], own[first], latest_us)


def _solve(moments: _Moments, size: int) -> tuple[np.ndarray, float]:
    """Each clock's offset, or NaN if no chain of moments links it to the first; and three standard errors."""
    shared = (np.bincount(moments.moment) > 1)[moments.moment]
    offset_us = np.full(size, np.nan)
    if not shared.any():
        return offset_us, np.inf
    moment, clock = number(moments.moment[shared]), moments.clock[shared]
    times_us = moments.time_us[shared] - moments.time_us[shared][0]
    count = int(moment.max()) + 1
    offset_us[clock[0]] = 0
    for _ in range(_MOST_ROUNDS):  # Each round reaches the clocks that share a moment with a known one.
        unknown = np.isnan(offset_us)
        true_us = _means(moment, times_us - offset_us[clock], count)
        offset_us = np.where(unknown, _means(clock, times_us - true_us[moment], size), offset_us)
        if np.array_equal(np.isnan(offset_us), unknown):
            break
    linked = np.isfinite(offset_us[clock])
    kept_us = times_us
    for _ in range(4):  # Refine, without outliers such as a watchdog that stalled.
        true_us = _means(moment, kept_us - offset_us[clock], count)
        refined_us = _means(clock, kept_us - true_us[moment], size)
        offset_us = np.where(np.isnan(refined_us), offset_us, refined_us)
        misfit_us = np.nan_to_num(np.abs(times_us - offset_us[clock] - true_us[moment]))
        kept_us = np.where(misfit_us <= 4 * np.quantile(misfit_us, 0.8) + 1, times_us, np.nan)
    clocks = np.count_nonzero(np.isfinite(offset_us))
    spare = np.count_nonzero(linked) - count - clocks + 1
    noise_us = np.sqrt(np.sum(misfit_us[np.isfinite(kept_us)] ** 2) / spare) if spare > 2 else _USUAL_NOISE_US
    return offset_us, float(
        3 * max(noise_us, moments.least_noise_us) * np.sqrt(clocks / np.count_nonzero(linked))
    )


def _means(keys: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """The mean of the values that are not NaN under each key, or NaN if it has none."""
    known = ~np.isnan(values)
    counts = np.bincount(keys, known, size)
    return np.bincount(keys, np.where(known, values, 0), size) / np.where(counts > 0, counts, np.nan)
