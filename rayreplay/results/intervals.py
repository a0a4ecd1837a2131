"""The typical time of each kind of call in one run, and its sampling error.

A kind is a collective with one size, data type and communicator. Timings have occasional spikes, and long
calls vary by more microseconds than short ones. So a kind's time is the mean of the logarithms of its
samples, without the fastest and the slowest 20%.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import GroupedValues
from rayreplay.columns.tables import array

_TRIM = 0.2
_MIN_SAMPLES = 3
# With fewer samples, the logarithm is assumed to have this standard deviation. One sample in twenty is then
# off by a factor of 2.7 or more.
_ASSUMED_DEVIATION = 0.5
_ASSUMED_DOF = 30
_SHORTEST_US = 0.01
_MAX_BATCHES = 10


@dataclass(frozen=True, kw_only=True)
class TrimmedMeans:
    """`time_us`, `variance` and `dof` have a value for each kind. The others have one for each sample."""

    time_us: np.ndarray
    variance: np.ndarray
    """Of the logarithm of `time_us`."""
    dof: np.ndarray
    """The degrees of freedom of that variance."""
    kind: np.ndarray
    influence: np.ndarray
    """How far the sample moved that logarithm."""
    repeat: np.ndarray


def trimmed_means(calls: pa.Table, kinds: np.ndarray) -> TrimmedMeans:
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
    return TrimmedMeans(
        time_us=np.exp((total - cut * (low + high)) / kept),
        variance=np.where(few, np.maximum(variance, _ASSUMED_DEVIATION**2 / logs.sizes), variance),
        dof=np.where(few, _ASSUMED_DOF, kept - 1),
        kind=logs.labels,
        influence=deviation / kept[logs.labels],
        repeat=array(calls, "repeat")[used][logs.order],
    )


def sampling_error(run: TrimmedMeans, calls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the logarithm of the trace's total time, and its degrees of freedom.

    Samples are not always independent: if the network is busy during repetitions 4 and 5, every call in
    them is slow. So the variance is also estimated from up to ten batches of consecutive repetitions, and
    the larger of the two estimates is returned.
    """
    share = calls * run.time_us / (calls @ run.time_us)
    parts = share**2 * run.variance
    variance = parts.sum()
    repeats = int(run.repeat.max()) + 1
    batches = min(repeats, _MAX_BATCHES)
    if batches >= _MIN_SAMPLES:
        moves = np.bincount(run.repeat.astype(np.int64) * batches // repeats, share[run.kind] * run.influence)
        if (between := (moves**2).sum() * batches / (batches - 1)) > variance:
            return between, np.asarray(batches - 1)
    return variance, np.maximum(variance**2 / max((parts**2 / run.dof).sum(), 1e-300), 2)


def student_t(alpha: float, dof: Any) -> Any:
    """The two-sided critical value of Student's t: 2.228 for an `alpha` of 0.05 and 10 degrees of freedom."""
    from scipy.special import stdtrit  # takes 0.3 s, and only `compare` needs it

    return -stdtrit(dof, alpha / 2)
