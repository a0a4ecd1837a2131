"""Finds the job's step: the sequence of calls that repeats.

One rank's calls are cut at a *marker*, a call that comes once in each step. The cuts are then carried to all
ranks by the order of the group calls, which needs no clock.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import size_bytes
from rayreplay.columns.arrays import hash_runs, runs, scramble, spread
from rayreplay.columns.relations import group_rows, number
from rayreplay.columns.tables import array
from rayreplay.profiling.timed_tasks import TimedTasks

_MOST_MARKERS = 32
_LONGEST_STRIDE = 256
_LEAST_JUMP_US = 100e3
"""Time daemons correct a smaller error gradually."""
_OCCASIONAL_BYTES = 0.02
"""Calls that carry less than this share of the bytes, such as a metric every tenth step, need not repeat."""


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The job's whole steps. If nothing repeats, all of its calls count as one step."""

    repeats: bool
    times_us: np.ndarray
    """How long each step took."""
    of_call: np.ndarray
    """For each row of the group calls: its step, from 0, or -1 before the first and after the last."""
    from_start: bool
    """False if the steps come after a moment at which some clock was set."""
    clock_set_on: tuple[int, ...]
    """The ranks whose clock was set while the job ran."""

    def __len__(self) -> int:
        return len(self.times_us)

    @property
    def time_us(self) -> float:
        return typical_us(self.times_us)


def typical_us(steps_us: np.ndarray) -> float:
    """The median, which warm-up and checkpoints do not move. Of two steps, it is the shorter."""
    return float(np.median(steps_us) if len(steps_us) > 2 else steps_us.min())


class _Cuts(NamedTuple):
    places: np.ndarray
    """The last call of each step, among one rank's calls."""
    left_out: float
    """The share of the bytes in calls that do not come in every step."""


def find_steps(timed: TimedTasks) -> Steps:
    """The steps as the rank with the most calls shows them, in a stretch in which no clock was set."""
    steps = _steps_between(timed, timed.set_back)
    # Only inputs without durations compare clocks, so only they suffer from one that was set forward.
    if timed.basis == "enqueue" and (forward := _set_forward(timed, steps)).any():
        return _steps_between(timed, timed.set_back | forward)
    return steps


def _set_forward(timed: TimedTasks, steps: Steps) -> np.ndarray:
    """True on the tasks of a step from which on their rank seems to stay behind by more than a step."""
    step = steps.of_call[timed.call]
    ranks = np.count_nonzero(timed.has_times)
    # Only a long pause can hide such a jump, and most jobs have none.
    if len(steps) < 4 or ranks < 2 or timed.elapsed_us[step > 1].max(initial=0) < 1.2 * steps.time_us:
        return np.zeros(len(timed), bool)
    cell = runs(timed.opens) * (len(steps) + 1) + step + 1
    spans_us = np.bincount(cell, timed.elapsed_us, ranks * (len(steps) + 1)).reshape(ranks, -1)[:, 2:]
    ends_us = np.cumsum(spans_us, axis=1)
    behind_us = ends_us - np.quantile(ends_us, 0.5, axis=0, method="lower")
    stays_us = np.minimum.accumulate(behind_us[:, ::-1], axis=1)[:, ::-1]
    step_us = max(steps.time_us, float(np.median(steps.times_us[-3:])))
    jumps = np.diff(stays_us, axis=1) > max(1.2 * step_us, _LEAST_JUMP_US)
    jumps[:, -1] = False  # A rank may be that late once, and nothing follows to show whether it stays so.
    return np.pad(jumps, ((0, 0), (3, 0))).ravel()[cell]


def _steps_between(timed: TimedTasks, jumps: np.ndarray) -> Steps:
    """`jumps` is true on the tasks at which a clock was set."""
    low, high = _steady_levels(timed.level, jumps)
    steady = (timed.level >= low) & (timed.level <= high)
    rows = np.flatnonzero(steady & (timed.rank == np.bincount(timed.rank[steady]).argmax()))
    func, count, datatype, nranks, comm, root = (
        timed.column(name)[rows] for name in ("func", "count", "datatype", "nranks", "comm", "root")
    )
    sizes = size_bytes(func, count.astype(float), datatype, nranks)
    times_us = np.cumsum(timed.elapsed_us[rows])
    # Sizes that change from step to step, as in a mixture of experts, leave only the coarser signature.
    coarse = number(func, datatype, comm, root)
    found = [_best_cuts(signature, sizes, times_us) for signature in (number(coarse, count), coarse)]
    exact = next((cuts for cuts in found if cuts and cuts.left_out < _OCCASIONAL_BYTES), None)
    cuts = exact or found[1] or found[0]
    places = cuts.places if cuts else np.array([0, len(rows) - 1])
    bounds = np.maximum.accumulate(timed.level[rows])[places]
    if not cuts:
        bounds = np.array([low - 1, high])
    step = np.searchsorted(bounds, array(timed.plan.group_calls, "step")) - 1
    return Steps(
        repeats=cuts is not None,
        times_us=np.diff(times_us[places]),
        of_call=np.where(step < len(places) - 1, step, -1),
        from_start=bool(low == timed.level.min()),
        clock_set_on=tuple(np.unique(timed.rank[jumps]).tolist()),
    )


def _steady_levels(levels: np.ndarray, jumps: np.ndarray) -> tuple[int, int]:
    """The first and last level of a stretch in which no clock was set.

    The stretch at the start is preferred, because the Init lines that align the clocks hold only for it.
    """
    starts = np.unique(np.append(levels.min(), levels[jumps]))
    lengths = np.diff(starts, append=levels.max() + 1)
    chosen = 0 if 3 * lengths[0] >= lengths.max() else lengths.argmax()
    return int(starts[chosen]), int(starts[chosen] + lengths[chosen] - 1)


def _best_cuts(signature: np.ndarray, sizes: np.ndarray, times_us: np.ndarray) -> _Cuts | None:
    """The shortest step that leaves out next to no bytes, or else the step that leaves out the fewest.

    A step of `A A A B` with a large B is not cut after each A. With a tiny B it is, if the As are evenly
    spaced in time: B is then something that the job does every third step.
    """
    counts = np.bincount(signature)
    last = np.zeros(len(counts), np.int64)
    last[signature] = np.arange(len(signature))
    # Of the signatures that are equally frequent, try the one that comes last in a step.
    by_count = {int(counts[one]): one for one in np.argsort(last).tolist() if counts[one] > 1}
    found = []
    for _, marker in sorted(by_count.items())[:_MOST_MARKERS]:
        places = np.flatnonzero(signature == marker)
        for stride in range(1, min(max(len(places) // 4, 1), _LONGEST_STRIDE) + 1):
            cuts = places[(len(places) - 1) % stride :: stride]
            if _evenly_spaced(times_us[cuts]) and (left_out := _left_out(cuts, signature, sizes)) is not None:
                period = _period(np.diff(times_us[cuts]))
                found.append(_Cuts(cuts[(len(cuts) - 1) % period :: period], left_out))
                break
    # The broadcast of a model's weights repeats too, layer by layer, but only for a moment.
    spans_us = [np.ptp(times_us[cuts.places]) for cuts in found]
    found = [
        cuts
        for cuts, span_us in zip(found, spans_us, strict=True)
        if 2 * span_us >= max(spans_us)
        and (10 * span_us >= np.ptp(times_us) or 4 * np.ptp(cuts.places) >= len(signature))
    ]
    return min(
        found,
        key=lambda cuts: (
            max(cuts.left_out, _OCCASIONAL_BYTES),
            _mostly_pauses(np.diff(times_us[cuts.places])),
            -len(cuts.places),
        ),
        default=None,
    )


def _mostly_pauses(lengths_us: np.ndarray) -> bool:
    """Whether a few long steps take nearly all of the time."""
    return bool(np.median(lengths_us) * len(lengths_us) <= 0.2 * lengths_us.sum())


def _period(lengths_us: np.ndarray) -> int:
    """After how many of these lengths they repeat, if they differ widely and to a pattern. Otherwise 1.

    A pipeline's messages are all alike. But if eight come 2 ms apart, the next eight 4 ms apart, and so on in
    turn, then those are the forward and the backward pass of one step.
    """
    lengths_us = lengths_us[-8 * _LONGEST_STRIDE :]
    usual_us = np.median(lengths_us)
    if np.mean(np.abs(lengths_us - usual_us) > 0.2 * usual_us) <= 0.3:
        return 1
    for period in range(2, min(len(lengths_us) // 4, _LONGEST_STRIDE) + 1):
        table_us = lengths_us[len(lengths_us) % period :].reshape(-1, period)
        pattern_us = np.median(table_us, axis=0)
        # The pattern must explain far more of the differences than it leaves.
        if 10 * np.abs(table_us - pattern_us).mean() < np.abs(lengths_us - usual_us).mean():
            return period
    return 1


def _evenly_spaced(times_us: np.ndarray) -> bool:
    """Whether most steps take about as long as the next. The job may slow down, warm up and checkpoint."""
    lengths_us = np.diff(times_us)
    usual_us = np.median(lengths_us)
    changes_us = np.sort(np.abs(np.diff(lengths_us)))
    # `A A A` with a long pause before every third A is one step. Only a few pauses may be left over.
    pauses = np.count_nonzero(lengths_us > 4 * usual_us)
    few_pauses = pauses <= 2 or not _mostly_pauses(lengths_us)
    steady = len(changes_us) < 2 or changes_us[(len(changes_us) - 1) // 2] < 0.3 * usual_us
    return bool(usual_us > 0 and few_pauses and steady)


def _left_out(cuts: np.ndarray, signature: np.ndarray, sizes: np.ndarray) -> float | None:
    """The share of the bytes in calls that many steps lack, or None if the other calls do not repeat."""
    inside = slice(cuts[0] + 1, cuts[-1] + 1)
    signature, sizes, steps = signature[inside], sizes[inside], len(cuts) - 1
    step = spread(np.diff(cuts))[0]
    # Count the steps that have a call, not the calls: `A A A A B B B B` has no B in most cuts after an A.
    _, first = group_rows(signature, step)
    rare = (4 * np.bincount(signature[first]) < 3 * steps)[signature]
    _, _, contents = hash_runs(step[~rare], scramble(signature[~rare]))
    if 4 * np.unique(contents, return_counts=True)[1].max(initial=0) < 3 * steps:
        return None
    return float(sizes[rare].sum() / max(sizes.sum(), 1))
