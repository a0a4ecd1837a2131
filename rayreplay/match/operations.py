"""Which tasks, on different ranks, are the same operation."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rayreplay.columns.arrays import coverage, first_rows, largest, marked, sort_order, spread
from rayreplay.match.flows import Flows
from rayreplay.match.gaps import GappedQueue, queue_positions
from rayreplay.match.rows import TaskColumns


class Operations:
    """Collectives, and pairs of a Send and its Recv, numbered by flow and then in order.

    Arrays have a value per operation unless they say otherwise.
    """

    def __init__(self, rows: TaskColumns, flows: Flows, gapped: Sequence[GappedQueue] = ()) -> None:
        self._rows = rows
        self.flows, self.gapped = flows, gapped
        place = flows.position.copy() if gapped else flows.position  # by row: its position in its flow
        for each in gapped:
            place[each.queue.rows] = queue_positions(len(each.queue.rows), each.gaps)
        lengths = largest(place + 1, flows.of_row, len(flows))
        flow, position = spread(lengths)
        first = np.cumsum(lengths) - lengths
        slot = first[flows.of_row] + place

        gaps = [
            (each.flow, start, start + gap.length, each.queue.rank, gap.lost)
            for each in gapped
            for start, gap in zip(each.starts(), each.gaps, strict=True)
        ]
        owner, starts, ends, ranks, lost = np.array(gaps, np.int64).reshape(-1, 5).T
        tasks = np.bincount(slot, minlength=len(flow))
        # Where every queue has a gap there is no operation.
        number = np.concatenate([[0], np.cumsum(tasks > 0)])
        starts, ends = (number[first[owner] + np.minimum(at, lengths[owner])] for at in (starts, ends))
        self._lost_gaps = np.stack([starts, ends, ranks])[:, lost > 0]

        self.of_row = number[slot]
        self.flow, self.position, self.tasks = flow[tasks > 0], position[tasks > 0], tasks[tasks > 0]
        self.size = len(self.flow)
        self.first_row = first_rows(self.of_row, self.size)
        torn, skipped = (coverage(starts[kind], ends[kind], self.size) for kind in (lost > 0, lost == 0))
        absent = flows.logged[self.flow] - self.tasks - torn
        self.damaged = torn > 0
        """The log lost one of its tasks."""
        self.incomplete = absent > 0
        """A rank that has a log does not make the call."""
        self.stalled = absent > skipped
        """Such a rank makes no later call in the flow either."""
        self.partial = (flows.logged < flows.size)[self.flow]
        """It needs a rank that has no log."""
        odd = rows.signature != rows.signature[self.first_row][self.of_row]
        self.differs = self.holding(odd)
        """Its tasks disagree on the function, count, type, operator or root."""

    def holding(self, tasks: np.ndarray | list[int]) -> np.ndarray:
        """By operation: it has one of these tasks, given as rows or as a mask."""
        return marked(self.of_row[tasks], self.size)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        return sort_order(self.of_row), np.cumsum(self.tasks) - self.tasks

    def rows(self, operation: int) -> np.ndarray:
        """Its tasks, by ascending rank."""
        order, starts = self._index
        return order[starts[operation] :][: self.tasks[operation]]

    def rows_of(self, operations: list[int]) -> np.ndarray:
        """The tasks of several operations."""
        return np.concatenate([self.rows(operation) for operation in operations])

    def lacking(self, operation: int) -> list[int]:
        """The ranks that have a log and do not make the call, rather than having lost its record."""
        rows, row = self._rows, self.first_row[operation]
        if not self.incomplete[operation]:
            return []
        if rows.p2p[row]:
            return [int(rows.peer[row])]
        accounted = [-1, *self.lost_by(operation), *rows.rank[self.rows(operation)]]
        return np.setdiff1d(rows.members(rows.comm[row]), accounted).tolist()

    def lost_by(self, operation: int) -> list[int]:
        """The ranks whose record of the call is taken to be lost."""
        starts, ends, ranks = self._lost_gaps
        return ranks[(starts <= operation) & (operation < ends)].tolist()
