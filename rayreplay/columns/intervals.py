"""The union of stretches of time."""

import numpy as np


class Intervals:
    """Stretches that may overlap. 0 to 3, 2 to 4 and 7 to 8 cover 5 in all, and 4 before the time 6."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        self._ends = np.maximum.accumulate(ends[order])
        # Cut from each stretch what the earlier ones cover, so that none overlap.
        self._starts = np.maximum(starts[order], np.append(-np.inf, self._ends)[:-1])
        self._covered = np.append(0.0, np.cumsum(self._ends - self._starts))

    def before(self, times: np.ndarray) -> np.ndarray:
        """How much is covered before each of these times."""
        ended = np.searchsorted(self._ends, times, side="right")
        return self._covered[ended] + np.maximum(times - np.append(self._starts, np.inf)[ended], 0)
