"""A kind of call's typical time in one run, and how well that run's samples determine it.

Timings have a long tail and their noise grows with them, so this works on trimmed means of logarithms.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.tables import array

_TRIM = 0.2
_MIN_SAMPLES = 3
_UNKNOWN_NOISE = 0.5  # assumed for fewer samples than that: one in twenty is off by a factor of 2.7
_ASSUMED_FREEDOM = 30
_SHORTEST_US = 0.01
_STRETCHES = 10


@dataclass(frozen=True, kw_only=True)
class Typical:
    """The first three have a value for each kind, the others for each sample."""

    time_us: np.ndarray
    variance: np.ndarray
    """Of the logarithm of `time_us`."""
    freedom: np.ndarray
    kind: np.ndarray
    influence: np.ndarray
    """How far the sample moved that logarithm."""
    repeat: np.ndarray


def typical(calls: pa.Table, kinds: np.ndarray) -> Typical:
    """Trimmed means with Yuen's variance, for the calls whose kind is not negative."""
    used = kinds >= 0
    logs = GroupedValues(kinds[used], np.log(np.maximum(array(calls, "time_us")[used], _SHORTEST_US)))
    cut = (logs.sizes * _TRIM).astype(np.int64)
    kept = logs.sizes - 2 * cut
    low, high = logs.nth(cut), logs.nth(logs.sizes - 1 - cut)
    clipped = np.clip(logs.values, low[logs.labels], high[logs.labels])
    total = logs.sum(clipped)
    deviation = clipped - (total / logs.sizes)[logs.labels]
    variance = logs.sum(deviation**2) / (kept * np.maximum(kept - 1, 1))
    few = logs.sizes < _MIN_SAMPLES
    return Typical(
        time_us=np.exp((total - cut * (low + high)) / kept),
        variance=np.where(few, np.maximum(variance, _UNKNOWN_NOISE**2 / logs.sizes), variance),
        freedom=np.where(few, _ASSUMED_FREEDOM, kept - 1),
        kind=logs.labels,
        influence=deviation / kept[logs.labels],
        repeat=array(calls, "repeat")[used][logs.order],
    )


def sampling_error(run: Typical, calls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the logarithm of the trace's total time, and its degrees of freedom.

    A slow spell hits every call of a few repetitions, which samples taken as independent would hide.
    So the total is also followed over stretches of the run, and the larger variance is the one used.
    """
    share = calls * run.time_us / (calls @ run.time_us)
    parts = share**2 * run.variance
    variance = parts.sum()
    repeats = int(run.repeat.max()) + 1
    stretches = min(repeats, _STRETCHES)
    if stretches >= _MIN_SAMPLES:
        moves = np.bincount(
            run.repeat.astype(np.int64) * stretches // repeats, share[run.kind] * run.influence
        )
        if (between := (moves**2).sum() * stretches / (stretches - 1)) > variance:
            return between, np.asarray(stretches - 1)
    return variance, np.maximum(variance**2 / max((parts**2 / run.freedom).sum(), 1e-300), 2)


def student_t(risk: float, freedom: Any) -> Any:
    """The two-sided critical value of Student's t, by Peizer and Pratt's approximation."""
    normal = NormalDist().inv_cdf(1 - risk / 2)
    exponent = normal**2 * (freedom - 5 / 6) / (freedom - 2 / 3 + 0.1 / freedom) ** 2
    return np.sqrt(freedom * np.expm1(exponent))
