"""The statistics of `ab`: A and B are run in turn, and each round gives one ratio of B's time to A's.

Drift that is slower than a round is in both runs and cancels. What is left shows as the spread of the ratios,
so nothing has to be assumed. The method is in docs/compare.md.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import label_rows
from rayreplay.columns.tables import array
from rayreplay.results.comparison import ALPHA, KIND_KEYS, Change, conclude, kind_rows
from rayreplay.results.intervals import student_t, trimmed_means

ROUNDS = 20
REPEAT = 5
PRECISION_PCT = 1.5
_FIRST_LOOK = 4
_EARLY_ALPHA = 0.02
"""The share of `ALPHA` that all the looks before the last round have together."""
_LEAST_MARGIN = 0.001  # a coarse timer can give exactly the same ratio in every round


def looks(planned: int) -> range:
    """After how many rounds it may stop early. Each side has then gone first equally often."""
    return range(_FIRST_LOOK, planned, 2)


@dataclass
class RoundTimes:
    """The typical time of each kind of call, on each side, in each round so far."""

    planned: int
    a_us: list[np.ndarray] = field(default_factory=list)
    b_us: list[np.ndarray] = field(default_factory=list)
    kinds: pa.Table = field(default_factory=lambda: pa.table({}))
    calls: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """How often the trace makes each kind of call."""
    steps_us: list[tuple[float, float]] = field(default_factory=list)
    """In paced mode, A's and B's step time in each round."""

    def __len__(self) -> int:
        return len(self.a_us)

    def add(self, a_calls: pa.Table, b_calls: pa.Table) -> None:
        """Add a round: the `calls` of two complete replays of one plan, which have the same rows."""
        labels, first = label_rows(a_calls, KIND_KEYS)
        self.kinds = a_calls.select(KIND_KEYS).take(first)
        self.calls = np.bincount(labels[array(a_calls, "repeat") == 0])
        self.a_us.append(trimmed_means(a_calls, labels).time_us)
        self.b_us.append(trimmed_means(b_calls, labels).time_us)

    @property
    def alpha(self) -> float:
        """The chance of a false alarm that the intervals allow now.

        Each look at the data is another chance of one. With 20 rounds planned there are eight early looks
        at 0.25% each and the last at 3%, so that whichever ends the comparison, they add up to 5%.
        """
        early = len(looks(self.planned))
        if not early:
            return ALPHA
        return ALPHA - _EARLY_ALPHA if len(self) >= self.planned else _EARLY_ALPHA / early

    @property
    def drift_pct(self) -> float:
        """By how much the slowest run of a side exceeded the fastest of the same side."""
        totals = np.array([self.a_us, self.b_us]) @ self.calls
        return float(100 * (totals.max(axis=1) / totals.min(axis=1) - 1).max())

    def change(self, chosen: np.ndarray | bool = True, *, among: int = 1) -> Change:
        """For all calls, or the `chosen` kinds. `among` so many changes, the intervals all hold at once."""
        weights = self.calls * chosen
        found = _paired(np.array(self.a_us) @ weights, np.array(self.b_us) @ weights, self.alpha / among)
        return Change(**{name: value.item() for name, value in found.items()})

    def step_change(self) -> Change | None:
        if len(self.steps_us) < 2:
            return None
        a_us, b_us = np.array(self.steps_us).T
        return Change(**{name: value.item() for name, value in _paired(a_us, b_us, self.alpha).items()})

    def rows(self) -> pa.Table:
        changes = _paired(np.array(self.a_us), np.array(self.b_us), self.alpha / len(self.kinds))
        return kind_rows(self.kinds, self.calls, changes)


def _paired(a_us: np.ndarray, b_us: np.ndarray, alpha: float) -> dict[str, np.ndarray]:
    """Student's interval for the mean of log(B / A). The first axis is the round."""
    log_a, log_b, rounds = np.log(a_us), np.log(b_us), len(a_us)
    margin = student_t(alpha, rounds - 1) * (log_b - log_a).std(axis=0, ddof=1) / math.sqrt(rounds)
    a_mean, b_mean = np.exp(log_a.mean(axis=0)), np.exp(log_b.mean(axis=0))
    return conclude(a_mean, b_mean, np.maximum(margin, _LEAST_MARGIN), np.zeros_like(margin))


def narrow_enough(change: Change, precision_pct: float, fail_over_pct: float = 0.0) -> bool:
    """Whether more rounds would tell little more.

    That is so if the interval reaches at most `precision_pct` to each side. A large change needs less: +80%
    is clear enough with an interval from +65% to +96%, unless the run is to fail over, say, 70%.
    """
    reach_pct = (change.high_pct - change.low_pct) / 2
    clear = reach_pct <= abs(change.change_pct) / 4 and not change.low_pct <= fail_over_pct <= change.high_pct
    return reach_pct <= precision_pct or clear
