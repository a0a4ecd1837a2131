"""Where, among one rank's calls, the log may have lost records.

A loss is a torn line, or lines that Ray folded into `[repeated 3x across cluster]`. It has a file and a
line number, and a rank only if the pid survived. A site is the place of a loss within one queue: a torn
line between a rank's second and third call on a communicator is a site with `at` 2 in that queue.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import marked, pair
from rayreplay.columns.tables import array
from rayreplay.match.flows import RankQueue
from rayreplay.match.gaps import GappedQueue
from rayreplay.match.rows import TaskColumns

_ANY_NUMBER = 2**40


@dataclass
class LossSites:
    """The places where one queue may have lost records, in order. Each array has a value per place."""

    at: np.ndarray
    """How many of the queue's calls precede it."""
    records: np.ndarray
    """How many of its records no gap has claimed yet."""
    owned: np.ndarray
    """The loss is known to be this rank's, and not just from the file that it shares with others."""
    likely: np.ndarray
    """The loss lies where the queue's calls usually do: between the same two calls of the rank."""


class Losses:
    def __init__(self, rows: TaskColumns) -> None:
        self._rows = rows
        table = rows.job.losses
        self.size = len(table)
        self.rank, self.comm = array(table, "rank"), array(table, "comm")
        self._records = array(table, "records", _ANY_NUMBER)
        self._line = array(table, "line", 0)
        self._by_rank: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._claimed_by: dict[int, set[int]] = defaultdict(set)
        """For each loss that `settle` reserved: the queues that may use it, each named by its first row."""
        self.unreliable = np.zeros(len(rows.job.ranks), bool)
        """By rank: its file lost many records that nobody can place, so its calls may be matched wrongly."""
        if self.size:
            files = rows.job.tasks["file"].combine_chunks()
            numbers = {name: number for number, name in enumerate(files.dictionary.to_pylist())}
            self._file = np.array([numbers.get(name, -1) for name in table["file"].to_pylist()])
            self._row_file, self._row_line = array(rows.job.tasks, "file"), array(rows.job.tasks, "line", 0)
            bulk = self._file[(self.rank < 0) & (self._records > 1)]
            self.unreliable = marked(rows.rank[np.isin(self._row_file, bulk)], len(self.unreliable))
            if len(bulk):  # a rank may have lost every one of its calls
                self.unreliable |= ~marked(rows.rank, len(self.unreliable)) | (bulk < 0).any()

    def sites(self, rank: int, comm: int, queue: np.ndarray) -> LossSites:
        """The losses that could belong in a queue, given as its rows."""
        if not self.size:
            return LossSites(queue[:0], queue[:0], *np.zeros((2, 0), bool))
        losses, before = self._placed(rank)
        fits = (self.comm[losses] < 0) | (self.comm[losses] == comm)
        if self._claimed_by:
            name = queue[0] if len(queue) else -1
            fits &= np.array([name in self._claimed_by.get(loss, [name]) for loss in losses.tolist()], bool)
        losses = losses[fits]
        # Losses with none of the queue's calls between them are one site.
        at, owned = np.searchsorted(queue, before[fits]), self.rank[losses] >= 0
        places, site = np.unique(2 * at + owned, return_inverse=True)
        records = np.zeros(len(places), np.int64)
        np.add.at(records, site, self._records[losses])
        likely = np.zeros(len(places), bool)
        if len(places):
            likely[site[self._like_calls_of(queue, before[fits])]] = True
        return LossSites(places // 2, records, places % 2 > 0, likely)

    def settle(self, gapped: GappedQueue) -> bool:
        """Reserve for this queue the torn records that lie in its gaps. Returns whether there were any.

        A rank with one torn line may lack a call on two communicators, and the line explains only one. It
        goes to the queue whose other calls have the same neighbours in the log as the torn line has.
        """
        _, queue, gaps = gapped
        if queue.rank not in self.rank:
            return False
        losses, before = self._placed(queue.rank)
        torn = (self.rank[losses] >= 0) & (self._records[losses] == 1)
        fits = torn & self._like_calls_of(queue.rows, before)
        losses, at = losses[fits], np.searchsorted(queue.rows, before[fits])
        room = np.zeros(len(queue.rows) + 1, np.int64)
        for gap in gaps:
            room[gap.at] += gap.length * gap.lost
        settled = losses[np.bincount(at)[at] <= room[at]].tolist()
        for loss in settled:
            self._claimed_by[loss].add(int(queue.rows[0]))
        return bool(settled)

    @cached_property
    def _fingerprint(self) -> np.ndarray:
        """By row, and once more at the end: a hash of the call and its queue."""
        rows = self._rows
        queue = pair(pair(rows.comm, rows.root + 1), rows.receives)
        return np.append(rows.signature + (queue.astype(np.uint64) << np.uint64(8)), np.uint64(0))

    def _like_calls_of(self, queue: np.ndarray, before: np.ndarray) -> np.ndarray:
        """Whether a loss before each of these rows has the same neighbours as a call of the queue."""
        call = self._fingerprint
        return np.isin(3 * call[before - 1] + call[before], 3 * call[queue - 1] + call[queue + 1])

    def ends_log(self, rank: int) -> bool:
        """Whether a rank's log lost a record after its last call."""
        return self.within(rank, self._rows.rank_ends[rank], self._rows.rank_ends[rank]) > 0

    def within(self, rank: int, first: int, last: int) -> int:
        """How many records a rank is known to have lost just before these rows or among them."""
        if rank not in self.rank:
            return 0
        losses, before = self._placed(rank)
        inside = (self.rank[losses] == rank) & (first <= before) & (before <= last)
        return int(self._records[losses[inside]].sum())

    def after_last(self, rank: int) -> int | None:
        """The rank's first collective after its last loss, unless some possible loss has no known owner.

        A message would not do: its order within a group means nothing to the other ranks.
        """
        losses, before = self._placed(rank)
        if not len(losses) or (self.rank[losses] < 0).any():
            return None
        later = np.arange(before[-1], self._rows.rank_ends[rank])
        return next(iter(later[~self._rows.p2p[later]][:1].tolist()), None)

    def could_even_out(self, comm: int, queues: Sequence[RankQueue]) -> bool:
        """Whether enough was lost for these queues to have made each call equally often.

        If rank 0 has 5 AllReduce and 2 Broadcast, and rank 1 has 4 and 3, each must have lost a record.
        """
        rows = self._rows
        signatures = np.unique(rows.signature[np.concatenate([queue.rows for queue in queues])])
        most = np.zeros(len(signatures), np.int64)
        for queue in queues:
            made = np.searchsorted(signatures, rows.signature[queue.rows])
            most = np.maximum(most, np.bincount(made, minlength=len(signatures)))
        steps = [np.diff(rows.op_count[queue.rows]) for queue in queues]
        numbered = all((own > 0).all() for own in steps)  # each call has an `opCount` of its own
        needed = shared = 0
        for queue, own in zip(queues, steps, strict=True):
            sites = self.sites(queue.rank, comm, queue.rows)
            unbroken = np.concatenate([[False], numbered & (own == 1), [False]])
            records = sites.records * ~unbroken[sites.at]
            needed += max(most.sum() - len(queue.rows) - records[sites.owned].sum(), 0)
            shared += records[~sites.owned].sum()
        return bool(needed <= min(shared, self._records[self.rank < 0].sum()))

    def _placed(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The losses that could be a rank's, and the row that follows each, in order."""
        if rank in self._by_rank:
            return self._by_rank[rank]
        start, end = self._rows.rank_starts[rank], self._rows.rank_ends[rank]
        file, line = self._row_file[start:end], self._row_line[start:end]
        shared = (self.rank < 0) & (np.isin(self._file, file) | (self._file < 0) | (start == end))
        losses = np.flatnonzero((self.rank == rank) | shared)
        places = pair(np.append(file, self._file[losses]) + 1, np.append(line, self._line[losses]))
        before = start + np.searchsorted(np.maximum.accumulate(places[: end - start]), places[end - start :])
        order = np.argsort(before, kind="stable")
        return self._by_rank.setdefault(rank, (losses[order], before[order]))
