"""Where, among one rank's calls, the log may have lost records.

A loss is a torn line, or lines that Ray folded into `[repeated 3x across cluster]`. It has a file and a
line number, and a rank only if the pid survived. A site is the place of a loss within one queue: a torn
line between a rank's second and third call on a communicator is a site with `at` 2 in that queue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import marked, pair, scramble
from rayreplay.columns.tables import array
from rayreplay.match.flows import Flows, RankQueue
from rayreplay.match.rows import TaskColumns

_ANY_NUMBER = 2**40


@dataclass
class LossSites:
    """The losses that could belong in one queue, in order. Arrays have a value per loss unless they say."""

    loss: np.ndarray
    at: np.ndarray
    """How many of the queue's calls precede it."""
    owned: np.ndarray
    """The loss is known to be this rank's, and not just from the file that it shares with others."""
    likely: np.ndarray
    """The calls around it say that it was a call of this queue."""
    unused: np.ndarray
    """How many of its records no gap of this queue has used."""
    unplaced: np.ndarray
    """`Losses.unplaced`, which all queues share."""

    def records(self, sites: np.ndarray) -> np.ndarray:
        """How many records are left at these sites."""
        return np.minimum(self.unused[sites], self.unplaced[self.loss[sites]])

    def between(self, first: int, last: int) -> np.ndarray:
        """The sites with records left whose `at` is in this range."""
        sites = np.arange(*np.searchsorted(self.at, [first, last + 1]))
        return sites[self.records(sites) > 0]

    def use(self, sites: np.ndarray, most: int, *, certain: bool) -> np.ndarray:
        """Take up to `most` records from these sites, in this order. Returns how many each gave.

        A rank's own record that is `certain` to be this queue's explains no gap in another.
        """
        taken = np.diff(np.minimum(np.cumsum(self.records(sites)), most), prepend=0)
        self.unused[sites] -= taken
        self.unplaced[self.loss[sites]] -= taken * self.owned[sites] * certain
        return taken


class Losses:
    """Arrays have a value per loss unless they say otherwise."""

    def __init__(self, rows: TaskColumns, flows: Flows) -> None:
        self._rows, self._flows = rows, flows
        table = rows.job.losses
        self.size = len(table)
        self.rank, self.comm = array(table, "rank"), array(table, "comm")
        self._records = array(table, "records", _ANY_NUMBER)
        self.unplaced = self._records.copy()
        """How many of its records are not known to be a certain call."""
        self._line = array(table, "line", 0)
        self._by_rank: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.owners = marked(self.rank[self.rank >= 0], len(rows.job.ranks))
        """By rank: it is known to have lost a record."""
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

    def sites(self, comm: int, queue: RankQueue) -> LossSites:
        losses, before = self._placed(queue.rank)
        fits = (self.comm[losses] < 0) | (self.comm[losses] == comm)
        losses, like = losses[fits], self.like_row[losses[fits]]
        likely = (like >= 0) & np.isin(
            self._flows.queue_of_row[like], self._flows.queue_of_row[queue.rows[:1]]
        )
        at, owned = np.searchsorted(queue.rows, before[fits]), self.rank[losses] >= 0
        return LossSites(losses, at, owned, likely, self._records[losses], self.unplaced)

    @cached_property
    def like_row(self) -> np.ndarray:
        """A row with the call that a rank's torn line most likely was, or -1.

        In `A B C A ? C` it is the B, because that has the same calls around it.
        """
        rows, found = self._rows, np.full(self.size, -1)
        for rank in np.flatnonzero(self.owners).tolist():
            own = slice(rows.rank_starts[rank], rows.rank_ends[rank])
            queue = self._flows.queue_of_row[own]
            # The sizes of messages often depend on the data.
            calls = scramble(queue) + np.where(rows.p2p[own], 0, rows.signature[own])
            searches: dict[int, _LikeCalls] = {}
            for loss, before in zip(*self._placed(rank), strict=True):
                if self.rank[loss] >= 0 and self._records[loss] == 1 and len(calls):
                    if (comm := int(self.comm[loss])) not in searches:
                        searches[comm] = _LikeCalls(
                            np.flatnonzero((rows.comm[own] == comm) | (comm < 0)), queue
                        )
                    like = searches[comm].best(calls, int(before - own.start))
                    found[loss] = -1 if like is None else own.start + like
        return found

    def ends_log(self, rank: int) -> bool:
        """Whether a rank's log lost a record after its last call."""
        return self.within(rank, self._rows.rank_ends[rank], self._rows.rank_ends[rank]) > 0

    def within(self, rank: int, first: int, last: int) -> int:
        """How many records a rank is known to have lost just before these rows or among them."""
        if not self.owners[rank]:
            return 0
        losses, before = self._placed(rank)
        inside = (self.rank[losses] == rank) & (first <= before) & (before <= last)
        return int(self._records[losses[inside]].sum())

    def may_shift(self, rank: int) -> bool:
        """Whether a rank's calls may be matched a place early, after a record that could not be placed."""
        if not self.owners[rank]:
            return False
        losses, before = self._placed(rank)
        return bool(
            self.unplaced[losses[(self.rank[losses] == rank) & (before < self._rows.rank_ends[rank])]].any()
        )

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
            sites = self.sites(comm, queue)
            unbroken = np.concatenate([[False], numbered & (own == 1), [False]])
            records = self._records[sites.loss] * ~unbroken[sites.at]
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


class _LikeCalls:
    """Calls of one rank that a torn line may have been like. Each narrowing is kept for later torn lines."""

    def __init__(self, indices: np.ndarray, queue: np.ndarray) -> None:
        self._indices, self._queue = indices, queue
        self._in_one_queue = len(indices) > 0 and not np.ptp(queue[indices])
        self._narrowed: dict[tuple[int, int], _LikeCalls] = {}

    def best(self, calls: np.ndarray, before: int) -> int | None:
        """Compare ever more calls on both sides of the torn line, until all that fit are in one queue."""
        found = self
        for distance in range(1, len(calls) + 1):
            for offset, neighbour in (-distance, before - distance), (distance, before + distance - 1):
                if 0 <= neighbour < len(calls):
                    found = found._with(calls, offset, calls[neighbour])
            if found._in_one_queue or not len(found._indices):
                break
        return int(found._indices[0]) if found._in_one_queue else None

    def _with(self, calls: np.ndarray, offset: int, call: int) -> "_LikeCalls":
        """Those that have this call at this distance."""
        if (offset, call) not in self._narrowed:
            inside = self._indices[(self._indices + offset >= 0) & (self._indices + offset < len(calls))]
            self._narrowed[offset, call] = _LikeCalls(inside[calls[inside + offset] == call], self._queue)
        return self._narrowed[offset, call]
