"""When each rank issues and waits for its calls in paced mode, by its own clock."""

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import changes
from rayreplay.columns.tables import array

_TIE_US = 1e-3


class SchedulePace:
    """`parts` has the columns of `PACE`, with a row for each rank's share of each group call that runs.

    The rows are sorted by rank and call.
    """

    def __init__(self, parts: pa.Table, rank: np.ndarray) -> None:
        self._own_us, self._awaited_us = (array(parts, name, np.nan) for name in ("own_us", "awaited_us"))
        # With `--calls 100:` the ranks' first calls had gaps too. A rank whose gap was 5 ms longer than the
        # shortest of those starts 5 ms after the others.
        timed = np.flatnonzero(np.isfinite(self._own_us))
        firsts = timed[changes(rank[timed])]
        gaps_us = array(parts, "gap_us", np.nan)[firsts]
        shifts_us = gaps_us - gaps_us.min(initial=np.inf) - self._own_us[firsts]
        self._shifts_us = dict(zip(rank[firsts].tolist(), shifts_us.tolist(), strict=True))

    def for_rank(self, rank: int, parts: np.ndarray, order: np.ndarray) -> dict[str, np.ndarray]:
        """`own_us` and `awaited_us` for the rank's rows, which it issues in this order.

        A call without a time follows the one before it at once.
        """
        shift_us, rows = self._shifts_us.get(rank, 0.0), parts[order]
        own_us = np.maximum.accumulate(np.maximum(np.nan_to_num(self._own_us[rows] + shift_us), 0))
        # The plan's order cannot deadlock, so a wait is safe if it holds up only calls that come later in
        # that order. One that was inferred wrongly might hold up others. It is put off until they are issued.
        lowest_left = np.minimum.accumulate(rows[::-1])[::-1]
        last_earlier = np.searchsorted(lowest_left, rows, side="right") - 1
        earliest_us = np.where(last_earlier > np.arange(len(rows)), own_us[last_earlier] + _TIE_US, own_us)
        awaited_us = np.maximum(self._awaited_us[rows] + shift_us, earliest_us)
        back = np.argsort(order)
        return {"own_us": own_us[back], "awaited_us": awaited_us[back]}
