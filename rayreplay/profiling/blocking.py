"""Works out where ranks waited for each other, for inputs that only say when each call was enqueued.

A call cannot end before its last member has enqueued it. But a host may run ahead of its GPU, and waits only
where it synchronises, as in `loss.item()`. The input does not show those places, so they are inferred.
"""

from typing import NamedTuple

import numpy as np

from rayreplay.collectives import ROOTED, Func
from rayreplay.columns.arrays import changes, largest, pair, previous_rows, runs, runs_within
from rayreplay.columns.relations import group_rows, number
from rayreplay.profiling.clocks import Clocks
from rayreplay.profiling.steps import Steps
from rayreplay.profiling.timed_tasks import TimedTasks

_MOST_HOPS = 64


class Blocking(NamedTuple):
    """Arrays have a value for each of the timed tasks."""

    wait_us: np.ndarray
    """How long the call had to wait for other ranks, beyond what the rank's earlier calls waited."""
    synchronises: np.ndarray
    """The times allow that the host waited for its earlier calls before it enqueued this one."""
    blocked_us: np.ndarray
    """How long other ranks held it up there."""
    surely_us: np.ndarray
    """The same, if it waits only where the jitter shows that it does, or else once in a step."""
    places: int
    """How many times in a step a host surely waits. An error in the clocks counts that many times."""


def infer_blocking(timed: TimedTasks, steps: Steps, twins: np.ndarray, clocks: Clocks) -> Blocking:
    arrival_us = timed.arrival_us - clocks.offset_us[timed.rank]
    arrival_us = np.rint(arrival_us - arrival_us.min())
    ready_us = _ready(timed, arrival_us)
    previous_us = np.where(timed.opens, 0, np.roll(ready_us, 1))
    wait_us = ready_us - np.maximum(arrival_us, previous_us)
    # From here on a row stands for the stretch from the rank's previous call to this one.
    behind_us = np.roll(ready_us - arrival_us, 1) * ~timed.opens
    fits_us = np.minimum(behind_us, timed.elapsed_us)

    step = steps.of_call[timed.call]
    index = runs_within(np.ones(len(timed), bool), changes(timed.rank, step))
    place, first = group_rows(twins[timed.rank], index, timed.kind + 3 * np.roll(timed.kind, 1))
    counted = (step >= (len(steps) > 4)) & ~timed.opens  # without the warm-up
    fitting_us, all_us = (np.bincount(place, values * counted) for values in (fits_us, behind_us))
    slope, error = _response(timed, behind_us, place, step, counted)
    possible = (2 * fitting_us >= all_us) & (slope + 3 * error > 0.35)
    sure = possible & (slope - 2 * error > 0.6)
    # Of the places that most steps have, the one with the longest waits is taken as sure too.
    owner, visits = twins[timed.rank[first]], np.bincount(place)
    usual = 2 * visits > largest(visits, owner, twins.max() + 1)[owner]
    waited_us = np.rint(fitting_us * (possible & usual)).astype(np.int64)
    sure |= possible & (~usual | (waited_us == largest(waited_us, owner, twins.max() + 1)[owner]))
    sure &= fitting_us > 0
    places = np.bincount(timed.rank, sure[place] & (step >= 0)).max() / len(steps)
    # Where no rank ever had to wait, as in a job of one rank, nothing shows that a host would.
    waits = (possible & (fitting_us > 0))[place]
    return Blocking(wait_us, waits, fits_us * waits, fits_us * sure[place], max(round(places), 1))


def _ready(timed: TimedTasks, arrival_us: np.ndarray) -> np.ndarray:
    """The earliest time at which each call can have ended: when it and all before it had all their members.

    Rank 0 waits for rank 1, whose previous call waits for rank 2. Each round follows one such hop.
    """
    # Adding more for each rank lets one running maximum serve all ranks.
    shift = runs(timed.opens) * (int(arrival_us.max()) + 1)
    own = arrival_us.astype(np.int64)
    # A Send or a rooted collective may end before all members have come. It did if the rank went on earlier.
    optional = np.flatnonzero(ROOTED[timed.func] | (timed.func == Func.Send))
    went_on = np.append(np.where(timed.opens[1:], own.max(), own[1:]), own.max())[optional]
    ready, latest = own, np.zeros(timed.operation.max() + 1, np.int64)
    reached = own
    for _ in range(_MOST_HOPS):
        np.maximum.at(latest, timed.operation, reached)
        ends = latest[timed.operation]
        ends[optional] = np.where(ends[optional] > went_on, own[optional], ends[optional])
        ready = np.maximum.accumulate(ends + shift) - shift
        before, reached = reached, np.maximum(own, np.roll(ready, 1) * ~timed.opens)
        if np.array_equal(before, reached):
            break
    return ready.astype(float)


def _response(
    timed: TimedTasks, behind_us: np.ndarray, place: np.ndarray, step: np.ndarray, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By place in the step: how much longer a rank takes there for each microsecond that its peers are later.

    That is 1 where the host waits and 0 where it runs ahead. Returns the slope and its standard error.
    Only a rank's changes from step to step count, less those that all ranks share. Clock offsets drop out.
    """
    size, rows = int(place.max()) + 1, np.flatnonzero(counted)
    earlier = previous_rows(pair(timed.rank[rows], place[rows]))
    rows, earlier = rows[earlier >= 0], rows[earlier[earlier >= 0]]
    place, cell = place[rows], number(pair(place[rows], step[rows]))
    counts = np.bincount(cell)
    cause_us, effect_us = (
        (change_us := times_us[rows] - times_us[earlier]) - (np.bincount(cell, change_us) / counts)[cell]
        for times_us in (behind_us, timed.elapsed_us)
    )
    # Two changes in a row share a step, so each is worth only two thirds of an independent sample.
    spare = np.bincount(place, 1 - 1 / counts[cell], size) * 2 / 3
    causes, both, effects = (
        np.bincount(place, product, size) for product in (cause_us**2, cause_us * effect_us, effect_us**2)
    )
    # Times are rounded to microseconds, so smaller jitter than a few of those shows nothing.
    known = (spare > 4) & (causes > 25 * spare)
    slope = both / np.where(known, causes, np.inf)
    variance = np.maximum(effects - slope * both, 0) / np.where(known, spare * causes, 1)
    return slope, np.where(known, np.sqrt(variance), np.inf)
