"""Which tasks, on different ranks, are the same operation."""

from functools import cached_property

import numpy as np

from rayreplay.plan.arrays import first_rows, marked, sort_order, spread
from rayreplay.plan.channels import Channels
from rayreplay.plan.rows import Rows


class Operations:
    """Collectives, and pairs of a Send and its Recv, numbered by channel and then in order.

    Arrays have a value per operation unless they say otherwise.
    """

    def __init__(self, rows: Rows, channels: Channels, position: np.ndarray) -> None:
        self._rows = rows
        self.channels = channels
        lengths = np.zeros(len(channels), np.int64)
        np.maximum.at(lengths, channels.of_row, position + 1)
        self.channel, self.position = spread(lengths)
        self.size = len(self.channel)
        self.of_row = (np.cumsum(lengths) - lengths)[channels.of_row] + position
        self.first_row = first_rows(self.of_row, self.size)
        self.tasks = np.bincount(self.of_row, minlength=self.size)
        self.incomplete = self.tasks < channels.logged[self.channel]
        """A rank that has a log does not make the call."""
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
        """The ranks that have a log and do not make the call."""
        if not self.incomplete[operation]:
            return []
        held = self.rows(operation)
        present = set(zip(self._rows.rank[held].tolist(), self._rows.receives[held].tolist(), strict=True))
        return sorted(side[0] for side in self.channels.sides(self.channel[operation]) if side not in present)
