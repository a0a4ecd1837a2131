"""Which tasks, on different ranks, are the same operation."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import coverage, first_rows, marked, sort_order, spread
from rayreplay.match.channels import Channels
from rayreplay.match.gaps import Gapped, positions
from rayreplay.match.rows import TaskColumns


class Operations:
    """Collectives, and pairs of a Send and its Recv, numbered by channel and then in order.

    Arrays have a value per operation unless they say otherwise.
    """

    def __init__(self, rows: TaskColumns, channels: Channels, gapped: Sequence[Gapped] = ()) -> None:
        self._rows = rows
        self.channels, self.gapped = channels, gapped
        place = positions(channels, gapped) if gapped else channels.position
        lengths = np.zeros(len(channels), np.int64)
        np.maximum.at(lengths, channels.of_row, place + 1)
        channel, position = spread(lengths)
        first = np.cumsum(lengths) - lengths
        slot = first[channels.of_row] + place

        gaps = [
            (lane.channel, start, start + gap.length, lane.lane.rank, gap.lost)
            for lane in gapped
            for start, gap in zip(lane.starts(), lane.gaps, strict=True)
        ]
        owner, starts, ends, ranks, lost = np.array(gaps, np.int64).reshape(-1, 5).T
        tasks = np.bincount(slot, minlength=len(channel))
        # Where every lane has a gap there is no operation.
        number = np.concatenate([[0], np.cumsum(tasks > 0)])
        starts, ends = (number[first[owner] + np.minimum(at, lengths[owner])] for at in (starts, ends))
        self._lost_gaps = np.stack([starts, ends, ranks])[:, lost > 0]

        self.of_row = number[slot]
        self.channel, self.position, self.tasks = channel[tasks > 0], position[tasks > 0], tasks[tasks > 0]
        self.size = len(self.channel)
        self.first_row = first_rows(self.of_row, self.size)
        torn, passed = (coverage(starts[kind], ends[kind], self.size) for kind in (lost > 0, lost == 0))
        absent = channels.logged[self.channel] - self.tasks - torn
        self.damaged = torn > 0
        self.incomplete = absent > 0
        """A rank that has a log does not make the call."""
        self.stalled = absent > passed
        """Such a rank makes no later call in the channel either."""
        self.partial = (channels.logged < channels.size)[self.channel]
        """It needs a rank that has no log."""
        odd = rows.signature != rows.signature[self.first_row][self.of_row]
        self.differs = marked(self.of_row[odd], self.size)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        return sort_order(self.of_row), np.cumsum(self.tasks) - self.tasks

    def rows(self, operation: int) -> np.ndarray:
        """Its tasks, by ascending rank."""
        order, starts = self._index
        return order[starts[operation] :][: self.tasks[operation]]

    def lacking(self, operation: int) -> list[int]:
        """The ranks that have a log and do not make the call, rather than having lost its record."""
        rows, row = self._rows, self.first_row[operation]
        if not self.incomplete[operation]:
            return []
        if rows.p2p[row]:
            return [int(rows.peer[row])]
        accounted = [-1, *self.excused(operation), *rows.rank[self.rows(operation)]]
        return np.setdiff1d(rows.members(rows.comm[row]), accounted).tolist()

    def excused(self, operation: int) -> list[int]:
        """The ranks that are taken to have lost its record."""
        starts, ends, ranks = self._lost_gaps
        return ranks[(starts <= operation) & (operation < ends)].tolist()
