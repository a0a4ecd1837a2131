"""Finds all-to-all, gather and scatter in a run of Send and Recv calls whose groups the log does not show.

Among three ranks, rank 0's part in an all-to-all is `Send to 1, Recv from 1, Send to 2, Recv from 2`.
A *window* is a stretch of one rank's calls that has such a shape. It becomes a group if the other ends of
its messages fit: in windows on the other ranks for an all-to-all, and in no window for a gather or scatter.
"""

import numpy as np

from rayreplay.columns.arrays import changes, distinct, marked, pair, previous_rows, spread
from rayreplay.columns.graph import components
from rayreplay.match.grouping import GroupLinks
from rayreplay.match.operations import Operations
from rayreplay.match.rows import TaskColumns

FEWEST_WITHOUT_SELF = 3
"""Between two ranks, messages form a pattern only if they include the transfer to self."""


def recognise_patterns(rows: TaskColumns, operations: Operations, links: GroupLinks) -> np.ndarray:
    """By row: a pattern puts the task in one group with the task before it."""
    joined = np.zeros(rows.size, bool)
    if not links.unknown_p2p.any():
        return joined
    search = _PatternSearch(rows, operations, links)
    # Libraries and frameworks go through the peers in ascending order. Trying that first keeps a
    # neighbouring message from being taken for part of the pattern.
    for ascending in (True, False):
        for shape, holds in (search.all_to_all, search.closed), (search.rooted, search.answered):
            for with_self in (True, False):
                starts, lengths = search.choose(*shape(with_self=with_self), ascending=ascending)
                if len(starts):
                    window, offset = spread(lengths)
                    subset = starts[window] + offset
                    keep = holds(window, subset)[window]
                    joined[subset[keep & (offset > 0)]] = True
                    search.taken[subset[keep]] = True
    return joined


class _PatternSearch:
    def __init__(self, rows: TaskColumns, operations: Operations, links: GroupLinks) -> None:
        self._rows, self._operations = rows, operations
        index = np.arange(rows.size)
        # From each row, how far a window can reach before a queue repeats or the log shows a boundary.
        limit = np.full(rows.size, rows.size)
        earlier = previous_rows(operations.flows.queue_of_row)
        limit[earlier[earlier >= 0]] = index[earlier >= 0]
        breaks = ~(links.unknown_p2p | links.joined) | changes(rows.comm, rows.p2p)
        limit[:-1][breaks[1:]] = index[1:][breaks[1:]]
        self._room = np.minimum.accumulate(limit[::-1])[::-1] - index
        self._starts = np.flatnonzero(rows.p2p & (self._room >= np.maximum(rows.nranks - 1, 2)))
        self._nranks = rows.nranks[self._starts].astype(np.int64)
        self._selves = _totals(rows.p2p & (rows.root == rows.comm_rank))
        self._receipts = _totals(rows.receives)
        self._resized = _totals(changes(rows.signature))
        self.taken = np.zeros(rows.size, bool)
        """By row: it is part of a pattern already, so no later window may use it."""

    def _within(self, totals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """By possible start: how many of the next `lengths` rows are set in the mask that gave `totals`."""
        return totals[np.minimum(self._starts + lengths, self._rows.size)] - totals[self._starts]

    def all_to_all(self, *, with_self: bool) -> tuple[np.ndarray, np.ndarray]:
        """By possible start: whether a Send to and a Recv from each peer follow, and how many calls."""
        lengths = 2 * (self._nranks - (not with_self))
        return self._fits(lengths, with_self), lengths

    def rooted(self, *, with_self: bool) -> tuple[np.ndarray, np.ndarray]:
        """The same for the root's part in a scatter or gather: one direction and one size."""
        lengths = self._nranks + (1 if with_self else -1)
        receipts = self._within(self._receipts, lengths)
        one_way = np.minimum(receipts, lengths - receipts) == with_self
        even = self._within(self._resized[1:], np.minimum(lengths, self._room[self._starts]) - 1) == 0
        return self._fits(lengths, with_self) & one_way & even, lengths

    def _fits(self, lengths: np.ndarray, with_self: bool) -> np.ndarray:
        return (
            (self._room[self._starts] >= lengths)
            & (self._within(self._selves, lengths) == 2 * with_self)
            & (self._within(_totals(self.taken), lengths) == 0)
            & (self._nranks >= (2 if with_self else FEWEST_WITHOUT_SELF))
        )

    def choose(self, fits: np.ndarray, lengths: np.ndarray, *, ascending: bool) -> tuple[np.ndarray, ...]:
        """The starts and lengths of the windows that fit, without those that overlap an earlier one."""
        starts, lengths = self._starts[fits], lengths[fits]
        if ascending:
            peer, comm_rank = self._rows.root[starts], self._rows.comm_rank[starts]
            lowest = (peer == 0) | ((peer == 1) & (comm_rank == 0))
            starts, lengths = starts[lowest], lengths[lowest]
        following = np.searchsorted(starts, starts + lengths).tolist()
        chosen, at = [], 0
        while at < len(following):
            chosen.append(at)
            at = following[at]
        return starts[chosen], lengths[chosen]

    def closed(self, window: np.ndarray, subset: np.ndarray) -> np.ndarray:
        """By window: it exchanges its messages with one window on each other member."""
        operations, count = self._operations, window[-1] + 1
        operation = operations.of_row[subset]
        other = np.zeros(operations.size, np.int64)
        other[operation] = window
        exchange = components(count, window, other[operation])
        inside = np.bincount(operation, minlength=operations.size)[operation]
        leaks = marked(exchange[window[inside < operations.tasks[operation]]], count)
        # A rank that leaves out a message has no window. It is enough if half the ranks have one.
        broken = marked(exchange[window[operations.incomplete[operation]]], count)
        first = subset[changes(window)]
        windows = np.bincount(exchange, minlength=count)
        owners = distinct(pair(exchange, self._rows.rank[first])) // (self._rows.rank[first].max() + 1)
        one_each = np.bincount(owners, minlength=count) == windows
        most = 2 * windows[exchange] >= self._rows.logged_members[self._rows.comm[first]]
        return one_each[exchange] & (~leaks[exchange] | (broken[exchange] & most))

    def answered(self, window: np.ndarray, subset: np.ndarray) -> np.ndarray:
        """By window: the other ends of its messages are in no window or pattern of their own."""
        operations, operation = self._operations, self._operations.of_row[subset]
        claimed = self.taken | marked(subset, self._rows.size)
        shared = np.bincount(operations.of_row[claimed], minlength=operations.size)[operation] > 1
        to_self = self._rows.root[subset] == self._rows.comm_rank[subset]
        return ~marked(window[shared & ~to_self], window[-1] + 1)


def _totals(mask: np.ndarray) -> np.ndarray:
    """How many are set before each row, and in all."""
    return np.concatenate([[0], np.cumsum(mask)])
