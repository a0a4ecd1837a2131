"""Which ranks take longer than the others of their group, step after step, by more than jitter explains."""

import math

import numpy as np

from rayreplay.columns.arrays import marked
from rayreplay.columns.grouped import GroupedValues

LEAST_SHARE = 0.03
"""A rank that is late by less than this share of a step is never named."""
LARGE_SHARE = 0.25
FEWEST_LATE_STEPS = 4
_LEAST_US = 100.0
_CHANCE = 0.005


def low_median(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Of four values it is the second smallest, so three must be high to raise it."""
    middle = (values.shape[-1] - 1) // 2
    return np.partition(values, middle, axis=-1)[..., middle]


def excess(times_us: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A row for each rank and a column for each step: its time less its group's median in that step."""
    grouped = GroupedValues(groups, np.zeros(len(groups)))
    result = np.zeros_like(times_us)
    for size in np.unique(grouped.sizes[grouped.sizes > 1]).tolist():  # all groups of one size at once
        members = grouped.order[grouped.starts[grouped.sizes == size, None] + np.arange(size)]
        own_us = times_us[members]
        result[members] = own_us - low_median(own_us.swapaxes(1, 2))[:, None, :]
    return result


def late_by(excess_us: np.ndarray, groups: np.ndarray, step_us: float, fewest_others: int = 0) -> np.ndarray:
    """By rank: its usual excess if that stands out, and otherwise 0.

    It may stand out in all steps, or in the last half, quarter and so on. Where fewer than `fewest_others`
    ranks show how much healthy ranks differ, only a large excess counts.
    """
    late_us, steps = np.zeros(len(excess_us)), excess_us.shape[1]
    compared = np.bincount(groups)[groups] > 1
    if steps < 2 or not compared.any():
        return late_us
    # The median absolute difference of two normal values is 0.95 of their standard deviation.
    jitter_us = float(np.median(np.abs(np.diff(excess_us[compared], axis=1)))) / 0.95
    lengths = {steps, min(steps, FEWEST_LATE_STEPS)}
    lengths |= {steps >> halvings for halvings in range((steps // FEWEST_LATE_STEPS).bit_length())}
    for length in sorted(lengths, reverse=True):
        window_us = excess_us[:, -length:]
        grouped = GroupedValues(groups, low_median(window_us))
        middle = (grouped.sizes - 1) // 2
        level_us = low_median(window_us) - grouped.nth(middle)[groups]
        # Each group's middle rank is at 0 by construction, so it says nothing about the spread.
        others = np.flatnonzero(~marked(grouped.order[grouped.starts + middle], len(groups)))
        error_us = 1.25 * jitter_us / math.sqrt(length)
        found = others[_standing_out(level_us[others], error_us, step_us, fewest_others)]
        if len(found):
            usual_us = excess_us[compared & ~marked(found, len(groups)) & (late_us == 0)]
            found = found[_too_often(window_us[found], level_us[found], usual_us, len(groups))]
            late_us[found] = np.maximum(late_us[found], level_us[found])
    return late_us


def _standing_out(level_us: np.ndarray, error_us: float, step_us: float, fewest_others: int) -> np.ndarray:
    """The indices of the highest levels, as many as lie far above the spread of the rest.

    Of 250, 240, 9, -5, 12 and 3 those are the first two. Of 28, 23, 20, 16, 11 and 0 there are none.
    """
    order = np.argsort(-level_us, kind="stable")
    sorted_us = level_us[order]
    rest = len(order) - 1 - np.arange(len(order))
    squares = np.append(np.cumsum(sorted_us[::-1] ** 2)[::-1][1:], 0)
    spread_us = np.maximum(np.sqrt(squares / np.maximum(rest, 1)), error_us)
    large = sorted_us >= LARGE_SHARE * step_us
    # Few others give a poor estimate of the spread, so more is asked. With none, only the jitter is known.
    needed = np.where(large, 4, 4.5 + np.where(rest > 0, 8 / np.maximum(rest, 1), 1))
    passes = (sorted_us > needed * spread_us) & (0.7 * sorted_us > np.append(sorted_us[1:], 0))
    passes &= sorted_us > max(LEAST_SHARE * step_us, _LEAST_US)
    passes &= (rest >= fewest_others) | large
    passes[1:] &= (rest[1:] >= 0.4 * len(order)) | (large[1:] & (rest[1:] > 0))
    return order[: np.flatnonzero(passes).max(initial=-1) + 1]


def _too_often(window_us: np.ndarray, level_us: np.ndarray, usual_us: np.ndarray, ranks: int) -> np.ndarray:
    """Whether each rank is late in more steps than the other ranks' pauses make likely.

    If every rank pauses in one step of twenty, some rank in a thousand will pause in three of the last four.
    """
    usual_us, steps = np.sort(usual_us, axis=None), window_us.shape[1]
    rate = (len(usual_us) - np.searchsorted(usual_us, level_us / 2) + 0.25) / (len(usual_us) + 0.25)
    late = np.count_nonzero(window_us >= level_us[:, None] / 2, axis=1)
    log_factorial = np.append(0, np.cumsum(np.log(np.arange(1, steps + 1))))
    ways = log_factorial[steps] - log_factorial[late] - log_factorial[steps - late]
    chance = ways + late * np.log(rate) + (steps - late) * np.log1p(-np.minimum(rate, 0.5))
    return (chance < math.log(_CHANCE / ranks)) & (late > rate * steps)


def onset(excess_us: np.ndarray, late_us: np.ndarray) -> np.ndarray:
    """By rank: the step from which it is mostly late. One ordinary step at the start is taken for chance."""
    votes = np.where(excess_us >= late_us[:, None] / 2, 1, -1)
    first = np.argmax(np.cumsum(votes[:, ::-1], axis=1)[:, ::-1], axis=1)
    return np.where(first > 1, first, 0)
