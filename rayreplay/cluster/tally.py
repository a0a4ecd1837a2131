"""Which group calls have finished, so that each is passed on exactly once, whatever restarts in between."""

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.results.schema import RANK_ROWS


class FinishedCalls:
    """Calls are counted through all repetitions. Only those near the front are held in memory."""

    def __init__(self, calls: np.ndarray, participants: np.ndarray, repeat: int) -> None:
        self.total = len(calls) * repeat
        self._calls = calls
        self._participants = participants
        self._front = 0  # every call before it has finished
        self._ahead = np.zeros(0, np.int64)  # so have these, which ran beside an unfinished one
        self._partial = RANK_ROWS.empty_table()

    @property
    def done(self) -> int:
        return self._front + len(self._ahead)

    @property
    def left(self) -> int:
        return self.total - self.done

    def mark(self, finished: pa.Table) -> None:
        """Take a table of `repeat` and `call` as finished."""
        ahead = np.union1d(self._ahead, self._keys(finished))
        joined = int(np.count_nonzero(ahead == self._front + np.arange(len(ahead))))
        self._front, self._ahead = self._front + joined, ahead[joined:]

    def add(self, rows: list[pa.Table]) -> pa.Table:
        """Take some ranks' rows. Returns all rows of the calls that these have completed."""
        table = pa.concat_tables([self._partial, *rows])
        keys = self._keys(table)
        distinct, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        fresh = (distinct >= self._front) & ~np.isin(distinct, self._ahead)
        whole = counts == self._participants[distinct % len(self._calls)]
        self._partial = table.take(np.flatnonzero((fresh & ~whole)[inverse]))
        order = np.lexsort((array(table, "rank"), keys))
        complete = table.take(order[(fresh & whole)[inverse][order]])
        self.mark(complete)
        return complete

    def rewind(self) -> tuple[int, int]:
        """Forget calls that only some ranks have reported. Returns the first unfinished (repeat, call)."""
        self._partial = RANK_ROWS.empty_table()
        repeat, index = divmod(self._front, len(self._calls))
        return repeat, int(self._calls[index])

    def _keys(self, table: pa.Table) -> np.ndarray:
        index = np.searchsorted(self._calls, array(table, "call"))
        return array(table, "repeat").astype(np.int64) * len(self._calls) + index
