"""Tracks which group calls have finished, so that each is recorded once even if the ranks restart."""

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.results.schema import RANK_ROWS


class FinishedCalls:
    """A call has finished when all its ranks have reported their rows.

    Calls are numbered through all repetitions: of 10 calls, the third has key 2, then 12, and so on. They
    finish nearly in order, so only the first unfinished key and the finished ones after it are stored.
    """

    def __init__(self, calls: np.ndarray, participants: np.ndarray, repeat: int) -> None:
        self.total = len(calls) * repeat
        self._calls = calls
        self._participants = participants
        self._first_open = 0  # the key of the first unfinished call
        self._later = np.zeros(0, np.int64)  # the keys of later calls that have finished
        self._partial = RANK_ROWS.empty_table()  # the rows of calls that only some ranks have reported

    @property
    def done(self) -> int:
        return self._first_open + len(self._later)

    @property
    def left(self) -> int:
        return self.total - self.done

    def mark(self, finished: pa.Table) -> None:
        """Note that the calls in a table of `repeat` and `call` have finished."""
        later = np.union1d(self._later, self._keys(finished))
        joined = int(np.count_nonzero(later == self._first_open + np.arange(len(later))))
        self._first_open, self._later = self._first_open + joined, later[joined:]

    def add(self, rows: list[pa.Table]) -> pa.Table:
        """Take some ranks' rows. Returns all rows of the calls that these have completed."""
        table = pa.concat_tables([self._partial, *rows])
        keys = self._keys(table)
        distinct, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        fresh = (distinct >= self._first_open) & ~np.isin(distinct, self._later)
        whole = counts == self._participants[distinct % len(self._calls)]
        self._partial = table.take(np.flatnonzero((fresh & ~whole)[inverse]))
        order = np.lexsort((array(table, "rank"), keys))
        complete = table.take(order[(fresh & whole)[inverse][order]])
        self.mark(complete)
        return complete

    def rewind(self) -> tuple[int, int]:
        """Forget calls that only some ranks have reported. Returns the first unfinished (repeat, call)."""
        self._partial = RANK_ROWS.empty_table()
        repeat, index = divmod(self._first_open, len(self._calls))
        return repeat, int(self._calls[index])

    def _keys(self, table: pa.Table) -> np.ndarray:
        index = np.searchsorted(self._calls, array(table, "call"))
        return array(table, "repeat").astype(np.int64) * len(self._calls) + index
