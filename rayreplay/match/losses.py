"""Where, among one rank's calls, the log may have lost records."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import marked, pair
from rayreplay.columns.tables import array
from rayreplay.match.channels import RankQueue
from rayreplay.match.gaps import Gapped
from rayreplay.match.rows import TaskColumns

_ANY_NUMBER = 2**40


@dataclass
class Holes:
    """The places where one lane may have lost records, in order. Each array has a value per place."""

    at: np.ndarray
    """How many of the lane's calls precede it."""
    records: np.ndarray
    """How many of its records no gap has claimed yet."""
    owned: np.ndarray
    """It is known to be this rank's."""
    likely: np.ndarray
    """The rank's calls on either side of it are like those around one of the lane's calls."""


class Losses:
    def __init__(self, rows: TaskColumns) -> None:
        self._rows = rows
        table = rows.job.losses
        self.size = len(table)
        self.rank, self.comm = array(table, "rank"), array(table, "comm")
        self._records = array(table, "records", _ANY_NUMBER)
        self._line = array(table, "line", 0)
        self._by_rank: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._takers: dict[int, set[int]] = defaultdict(set)
        """By loss that is settled: the first row of each lane that it may belong to."""
        self.unreliable = np.zeros(len(rows.job.ranks), bool)
        """By rank: its file lost many records that nobody can place, so nothing amiss in it is proof."""
        if self.size:
            files = rows.job.tasks["file"].combine_chunks()
            numbers = {name: number for number, name in enumerate(files.dictionary.to_pylist())}
            self._file = np.array([numbers.get(name, -1) for name in table["file"].to_pylist()])
            self._row_file, self._row_line = array(rows.job.tasks, "file"), array(rows.job.tasks, "line", 0)
            bulk = self._file[(self.rank < 0) & (self._records > 1)]
            self.unreliable = marked(rows.rank[np.isin(self._row_file, bulk)], len(self.unreliable))
            if len(bulk):  # a rank may have lost every one of its calls
                self.unreliable |= ~marked(rows.rank, len(self.unreliable)) | (bulk < 0).any()

    def holes(self, rank: int, comm: int, lane: np.ndarray) -> Holes:
        """The losses that could belong among these rows."""
        if not self.size:
            return Holes(lane[:0], lane[:0], *np.zeros((2, 0), bool))
        losses, before = self._placed(rank)
        fits = (self.comm[losses] < 0) | (self.comm[losses] == comm)
        if self._takers:
            name = lane[0] if len(lane) else -1
            fits &= np.array([name in self._takers.get(loss, [name]) for loss in losses.tolist()], bool)
        losses = losses[fits]
        # Losses with none of the lane's calls between them are one hole.
        places, hole = np.unique(
            2 * np.searchsorted(lane, before[fits]) + (self.rank[losses] >= 0), return_inverse=True
        )
        records = np.zeros(len(places), np.int64)
        np.add.at(records, hole, self._records[losses])
        likely = np.zeros(len(places), bool)
        if len(places):
            likely[hole[self._like_calls_of(lane, before[fits])]] = True
        return Holes(places // 2, records, places % 2 > 0, likely)

    def settle(self, gapped: Gapped) -> bool:
        """Keep from other lanes the torn records that sit in this one's gaps, where its calls usually do."""
        _, lane, gaps = gapped
        if lane.rank not in self.rank:
            return False
        losses, before = self._placed(lane.rank)
        fits = (
            (self.rank[losses] >= 0) & (self._records[losses] == 1) & self._like_calls_of(lane.rows, before)
        )
        losses, at = losses[fits], np.searchsorted(lane.rows, before[fits])
        room = np.zeros(len(lane.rows) + 1, np.int64)
        for gap in gaps:
            room[gap.at] += gap.length * gap.lost
        settled = losses[np.bincount(at)[at] <= room[at]].tolist()
        for loss in settled:
            self._takers[loss].add(int(lane.rows[0]))
        return bool(settled)

    @cached_property
    def _form(self) -> np.ndarray:
        """By row, and once more at the end: a hash of the call and its lane."""
        rows = self._rows
        lane = pair(pair(rows.comm, rows.root + 1), rows.receives)
        return np.append(rows.signature + (lane.astype(np.uint64) << np.uint64(8)), np.uint64(0))

    def _like_calls_of(self, lane: np.ndarray, before: np.ndarray) -> np.ndarray:
        """Whether a loss before each of these rows has the same neighbours as a call of the lane."""
        form = self._form
        return np.isin(3 * form[before - 1] + form[before], 3 * form[lane - 1] + form[lane + 1])

    def ends_log(self, rank: int) -> bool:
        """Whether a rank's log lost a record after its last call."""
        end = int(np.searchsorted(self._rows.rank, np.int32(rank), "right"))
        return self.within(rank, end, end) > 0

    def within(self, rank: int, first: int, last: int) -> int:
        """How many records a rank is known to have lost just before these rows or among them."""
        if rank not in self.rank:
            return 0
        losses, before = self._placed(rank)
        return int(
            self._records[losses[(self.rank[losses] == rank) & (first <= before) & (before <= last)]].sum()
        )

    def after_last(self, rank: int) -> int | None:
        """The rank's first collective after its last loss, unless some possible loss has no known owner.

        A message would not do: its order within a group means nothing to the other ranks.
        """
        losses, before = self._placed(rank)
        if not len(losses) or (self.rank[losses] < 0).any():
            return None
        later = np.arange(before[-1], np.searchsorted(self._rows.rank, rank, "right"))
        return next(iter(later[~self._rows.p2p[later]][:1].tolist()), None)

    def could_even_out(self, comm: int, lanes: Sequence[RankQueue]) -> bool:
        """Whether enough was lost for these lanes to have made each call equally often."""
        rows = self._rows
        forms = np.unique(rows.signature[np.concatenate([lane.rows for lane in lanes])])
        most = np.zeros(len(forms), np.int64)
        for lane in lanes:
            made = np.bincount(np.searchsorted(forms, rows.signature[lane.rows]), minlength=len(forms))
            most = np.maximum(most, made)
        steps = [np.diff(rows.op_count[lane.rows]) for lane in lanes]
        numbered = all((own > 0).all() for own in steps)  # each call has an `opCount` of its own
        needed = shared = 0
        for lane, own in zip(lanes, steps, strict=True):
            holes = self.holes(lane.rank, comm, lane.rows)
            unbroken = np.concatenate([[False], numbered & (own == 1), [False]])
            records = holes.records * ~unbroken[holes.at]
            needed += max(most.sum() - len(lane.rows) - records[holes.owned].sum(), 0)
            shared += records[~holes.owned].sum()
        return bool(needed <= min(shared, self._records[self.rank < 0].sum()))

    def _placed(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The losses that could be a rank's, and the row that follows each, in order."""
        if rank in self._by_rank:
            return self._by_rank[rank]
        start, end = np.searchsorted(self._rows.rank, np.array([rank, rank + 1], self._rows.rank.dtype))
        file, line = self._row_file[start:end], self._row_line[start:end]
        shared = (self.rank < 0) & (np.isin(self._file, file) | (self._file < 0) | (start == end))
        losses = np.flatnonzero((self.rank == rank) | shared)
        places = pair(np.append(file, self._file[losses]) + 1, np.append(line, self._line[losses]))
        before = start + np.searchsorted(np.maximum.accumulate(places[: end - start]), places[end - start :])
        order = np.argsort(before, kind="stable")
        return self._by_rank.setdefault(rank, (losses[order], before[order]))
