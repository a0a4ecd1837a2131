"""The sequences within which calls are matched by order.

A channel is a communicator's collectives, or its messages from one member to another. A lane is one
rank's side of a channel. The k-th calls of a channel's lanes form one operation.
"""

from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import changes, runs, sort_order
from rayreplay.match.rows import TaskColumns


class RankQueue(NamedTuple):
    rank: int
    receives: bool
    rows: np.ndarray


class Channels:
    """Arrays have a value per channel unless they say otherwise."""

    def __init__(self, rows: TaskColumns) -> None:
        self._rows = rows
        room = rows.comm_sizes**2 + 1
        sender = np.where(rows.receives, rows.root, rows.comm_rank).astype(np.int64)
        receiver = np.where(rows.receives, rows.comm_rank, rows.root)
        key = (np.cumsum(room) - room)[rows.comm] + np.where(rows.p2p, 1 + sender * rows.nranks + receiver, 0)
        order = self._order = sort_order(2 * key + rows.receives)
        opens_channel = changes(key[order])
        opens_lane = opens_channel | changes(rows.rank[order], rows.receives[order])
        self._bounds = np.append(np.flatnonzero(opens_channel), rows.size)

        self.of_row, self.lane_of_row, self.position = np.empty((3, rows.size), np.int64)
        lane = runs(opens_lane)
        self.of_row[order] = runs(opens_channel)
        self.lane_of_row[order] = lane
        self.position[order] = np.arange(rows.size) - np.flatnonzero(opens_lane)[lane]
        """By row: how many calls precede it in its lane."""

        self.example = order[self._bounds[:-1]]
        """One of the channel's rows."""
        self.comm, self.p2p = rows.comm[self.example], rows.p2p[self.example]
        self.size = np.where(self.p2p, 2, rows.comm_sizes[self.comm])
        self.logged = np.where(self.p2p, 1 + (rows.peer[self.example] >= 0), rows.logged_members[self.comm])
        """How many of its `size` lanes belong to ranks that have a log."""

    def __len__(self) -> int:
        return len(self.example)

    def lanes(self, channel: int) -> list[RankQueue]:
        """Its lanes that have a log, empty ones included."""
        rows, row = self._rows, self.example[channel]
        if rows.p2p[row]:
            receives = bool(rows.receives[row])
            sides = [(int(rows.rank[row]), receives), (int(rows.peer[row]), not receives)]
        else:
            sides = [(rank, False) for rank in rows.members(rows.comm[row]).tolist()]
        held = self._order[self._bounds[channel] : self._bounds[channel + 1]]
        found = {
            (int(rows.rank[lane[0]]), bool(rows.receives[lane[0]])): lane
            for lane in np.split(held, np.flatnonzero(changes(self.lane_of_row[held]))[1:])
        }
        return [RankQueue(*side, found.get(side, held[:0])) for side in sides if side[0] >= 0]
