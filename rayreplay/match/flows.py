"""Flows: the sequences within which calls are matched by order.

A communicator's collectives are one flow. Its messages from one member to another are another flow.
A queue is one rank's calls in a flow, and the k-th calls of a flow's queues form one operation:

    flow "messages from 0 to 1"    operation 0    operation 1
    rank 0's queue                 Send of 8      Send of 16
    rank 1's queue                 Recv of 8      Recv of 16
"""

from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import changes, runs, sort_order
from rayreplay.match.rows import TaskColumns


class RankQueue(NamedTuple):
    """One rank's calls in a flow. A rank that sends to itself has two queues, told apart by `receives`."""

    rank: int
    receives: bool
    rows: np.ndarray


class Flows:
    """Arrays have a value per flow unless they say otherwise."""

    def __init__(self, rows: TaskColumns) -> None:
        self._rows = rows
        # A communicator of n ranks has one key for its collectives and n * n for its messages.
        room = rows.comm_sizes**2 + 1
        sender = np.where(rows.receives, rows.root, rows.comm_rank).astype(np.int64)
        receiver = np.where(rows.receives, rows.comm_rank, rows.root)
        key = (np.cumsum(room) - room)[rows.comm] + np.where(rows.p2p, 1 + sender * rows.nranks + receiver, 0)
        order = self._order = sort_order(2 * key + rows.receives)
        opens_flow = changes(key[order])
        opens_queue = opens_flow | changes(rows.rank[order], rows.receives[order])
        self._bounds = np.append(np.flatnonzero(opens_flow), rows.size)

        self.of_row, self.queue_of_row, self.position = np.empty((3, rows.size), np.int64)
        queue = runs(opens_queue)
        self.of_row[order] = runs(opens_flow)
        self.queue_of_row[order] = queue
        self.position[order] = np.arange(rows.size) - np.flatnonzero(opens_queue)[queue]
        """By row: how many calls precede it in its queue."""

        self.example = order[self._bounds[:-1]]
        """One of the flow's rows."""
        self.comm, self.p2p = rows.comm[self.example], rows.p2p[self.example]
        self.size = np.where(self.p2p, 2, rows.comm_sizes[self.comm])
        self.logged = np.where(self.p2p, 1 + (rows.peer[self.example] >= 0), rows.logged_members[self.comm])
        """How many of its `size` queues belong to ranks that have a log."""

    def __len__(self) -> int:
        return len(self.example)

    def queues(self, flow: int) -> list[RankQueue]:
        """Its queues that have a log, empty ones included."""
        rows, row = self._rows, self.example[flow]
        if rows.p2p[row]:
            receives = bool(rows.receives[row])
            sides = [(int(rows.rank[row]), receives), (int(rows.peer[row]), not receives)]
        else:
            sides = [(rank, False) for rank in rows.members(rows.comm[row]).tolist()]
        subset = self._order[self._bounds[flow] : self._bounds[flow + 1]]
        found = {
            (int(rows.rank[queue[0]]), bool(rows.receives[queue[0]])): queue
            for queue in np.split(subset, np.flatnonzero(changes(self.queue_of_row[subset]))[1:])
        }
        return [RankQueue(*side, found.get(side, subset[:0])) for side in sides if side[0] >= 0]
