"""Compares two queues' calls: how many one of them lacks, and which of several identical ones."""

from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import first_true
from rayreplay.match.rows import TaskColumns

IN_STEP = 2**40
"""The agreement of queues that never disagree again."""


class Unread(NamedTuple):
    """The rest of a queue. Each array has a value per call."""

    signature: np.ndarray
    after_loss: np.ndarray

    def __len__(self) -> int:
        return len(self.signature)

    def find(self, signature: int) -> int:
        """The index of the first such call, or the length."""
        return first_true(len(self), lambda part: self.signature[part] == signature)


def agreement(own: Unread, skip: int, theirs: Unread, their_skip: int) -> int:
    """For how many calls two queues agree, after skipping some.

    They are `IN_STEP` if they agree until both end, or until either may have lost a record.
    """
    left = len(own) - skip, len(theirs) - their_skip
    if min(left) < 0:
        return 0
    calls, their_calls = own.signature[skip:], theirs.signature[their_skip:]
    lost, they_lost = own.after_loss[skip:], theirs.after_loss[their_skip:]

    def ends_agreement(part: slice) -> np.ndarray:
        at_loss = lost[part] | they_lost[part]
        at_loss[0] &= part.start > 0  # the loss before the first call is the one being placed
        return at_loss | (calls[part] != their_calls[part])

    agreed = first_true(min(left), ends_agreement)
    at_loss = agreed > 0 and (lost[agreed : agreed + 1].any() or they_lost[agreed : agreed + 1].any())
    return IN_STEP if at_loss or left == (agreed, agreed) else agreed


def agreement_in_place(own: Unread, theirs: Unread) -> int:
    """Their agreement if neither shifts: after the calls that merely differ or have changed places."""
    overlap = min(len(own), len(theirs))
    differing = first_true(overlap, lambda part: own.signature[part] == theirs.signature[part])
    return agreement(own, differing, theirs, differing) if differing < overlap or overlap == 1 else 0


def partners_by_time(rows: TaskColumns, own: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each row of a queue, the index of its partner among the more numerous rows of another queue.

        rank 0:  A B A B        every A is the same call on one communicator,
        rank 1:    B A B        and every B the same call on another

    Rank 1's A comes after one B, so its partner is rank 0's second A. The collectives that both ranks make
    on other flows serve as a clock. If some call has no like partner by that clock, all match by order.
    """
    by_order = np.arange(len(own))
    if not len(own):
        return by_order
    ranks: list[int] = rows.rank[[own[0], theirs[0]]].tolist()
    flow_comm = -1 if rows.p2p[own[0]] else rows.comm[own[0]]
    logs = [np.arange(rows.rank_starts[rank], rows.rank_ends[rank]) for rank in ranks]
    logs = [log[~rows.p2p[log] & (rows.comm[log] != flow_comm)] for log in logs]
    shared = np.intersect1d(rows.comm[logs[0]], rows.comm[logs[1]])
    time, their_time = (
        np.searchsorted(log[np.isin(rows.comm[log], shared)], queue)
        for log, queue in zip(logs, (own, theirs), strict=True)
    )
    index = np.searchsorted(their_time, time) + by_order - np.searchsorted(time, time)
    if index.max() >= len(theirs) or (their_time[index] != time).any():
        return by_order
    return index if (rows.signature[theirs[index]] == rows.signature[own]).all() else by_order
