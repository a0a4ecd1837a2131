"""Joins a rank's timings with their check results, which the device delivers later, into result rows."""

import threading
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.rank.backend import TICKETS
from rayreplay.rank.data import Regions
from rayreplay.results.schema import RANK_ROWS

Timing = tuple[int, int, float, float, float, bool]
"""`call`, `repeat`, `start_us`, `time_us`, `wait_us` and `host_bound`."""
Checked = tuple[Regions, int, pa.Array, int]
"""What explains a check result: the regions, the salt, each call's `operations`, and this call's row."""

_TIMING = ("call", "repeat", "start_us", "time_us", "wait_us", "host_bound")


class RowCollector:
    """One thread adds rows while any other collects them, with no call to the device."""

    def __init__(self, rank: int, check_results: np.ndarray) -> None:
        self._rank = rank
        self._check_results = check_results
        self._lock = threading.Lock()
        self._pending: list[tuple[Timing, int, Checked | None]] = []
        self._ready: list[pa.Table] = []
        self._tickets = 0

    def ticket(self) -> int:
        """A number for the next check."""
        self._tickets += 1
        return self._tickets

    def add(self, timing: Timing, ticket: int, checked: Checked | None) -> None:
        self._pending.append((timing, ticket, checked))
        # Of the rows pending, only the last window's can still lack their check results.
        if len(self._pending) >= TICKETS // 2:
            self._settle()

    def drain(self) -> pa.Table:
        """The rows that have become complete since the last call."""
        self._settle()
        with self._lock:
            ready, self._ready = self._ready, []
        return pa.concat_tables(ready) if ready else RANK_ROWS.empty_table()

    def _settle(self) -> None:
        with self._lock:
            pending = self._pending[:]
            tickets = np.array([ticket for _, ticket, _ in pending], np.int64)
            published = self._check_results[tickets % TICKETS, 0].astype(np.int64)
            delivered = (tickets == 0) | (published == tickets)
            complete = len(pending) if delivered.all() else int(delivered.argmin())
            if complete:
                check_results = self._check_results[tickets[:complete] % TICKETS, 1:]
                self._ready.append(self._rows(pending[:complete], check_results))
                del self._pending[:complete]

    def _rows(self, entries: list[tuple[Timing, int, Checked | None]], check_results: np.ndarray) -> pa.Table:
        timings, _, checks = zip(*entries, strict=True)
        columns: dict[str, Any] = {name: [None] * len(entries) for name in RANK_ROWS.names}
        columns |= dict(zip(_TIMING, zip(*timings, strict=True), strict=True))
        columns["rank"] = np.full(len(entries), self._rank, np.int32)
        columns["checked"] = [check[0].checked if check else 0 for check in checks]
        columns["weak"] = [bool(check and check[0].weak) for check in checks]
        columns["wrong"] = np.zeros(len(entries), np.int64)
        for row in np.flatnonzero(check_results.any(axis=1)):
            if checks[row]:
                regions, salt, operations, index = checks[row]
                wrong = regions.explain(check_results[row], salt)
                columns["wrong"][row] = wrong.elements
                columns["wrong_operation"][row] = operations[index].as_py()[wrong.task]
                columns["wrong_index"][row] = wrong.index
                columns["expected"][row], columns["actual"][row] = wrong.expected, wrong.actual
        return pa.table(columns, schema=RANK_ROWS)
