"""A plan's Send and Recv calls as messages, and where they go on a communicator of another size."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import Func
from rayreplay.columns.arrays import by_key, changes, distinct, pair, sort_order
from rayreplay.columns.tables import array, text_in
from rayreplay.model.plan import Plan
from rayreplay.transform import editing


class MessageShape(IntEnum):
    """What a group call's messages make up."""

    direct = 0
    """None of the others, such as a pipeline's messages. Each is kept if both its ends are."""
    ring = 1
    """Every member sends the same distances ahead, such as to the next comm_rank."""
    all_to_all = 2
    scatter = 3
    gather = 4


class NewMessages(NamedTuple):
    """New messages: the one that each imitates, and the comm_ranks at its two ends."""

    original: np.ndarray
    sender: np.ndarray
    receiver: np.ndarray


def new_root(root: np.ndarray, originals: np.ndarray, nranks: int) -> np.ndarray:
    """The first member that imitates the root, else the one at the same place in proportion.

    `originals` has, for each new member, the old comm_rank that it imitates. From 8 members to [0, 1, 2, 3],
    root 1 stays 1 and root 6 becomes 3.
    """
    moved = np.arange(nranks) * len(originals) // nranks
    moved[originals[::-1]] = np.arange(len(originals))[::-1]
    return moved[root]


class Messages:
    """A plan's messages. Each array has a value per Send. The plan has no faults, so each has its Recv."""

    def __init__(self, plan: Plan) -> None:
        tasks = plan.tasks
        func, operation = array(tasks, "func"), array(tasks, "operation")
        self.send_row, receives = np.flatnonzero(func == Func.Send), np.flatnonzero(func == Func.Recv)
        receives = receives[sort_order(operation[receives])]
        self.recv_row = receives[np.searchsorted(operation[receives], operation[self.send_row])]
        self.comm, self.sender, self.receiver, self.nranks = (
            array(tasks, name)[self.send_row] for name in ("comm", "comm_rank", "root", "nranks")
        )
        self.call = editing.call_rows(plan)[self.send_row]
        calls = plan.group_calls
        names = (("AllToAll", "AllToAllv"), ("Scatter",), ("Gather",))
        patterns = [array(calls, "pattern") & text_in(calls, "name", *name) for name in names]
        shapes = [MessageShape.all_to_all, MessageShape.scatter, MessageShape.gather, MessageShape.ring]
        self.shape = np.select([*patterns, self._rings(plan)], shapes, MessageShape.direct)[self.call]
        self._on_comm = dict(by_key(self.comm, np.arange(len(self.comm))))

    def _rings(self, plan: Plan) -> np.ndarray:
        """By call: whether every member sends each distance that any member sends."""
        shift = pair(self.call, (self.receiver - self.sender) % self.nranks)
        order = np.lexsort((self.sender, shift))
        distances, senders = (
            np.bincount(self.call[order][new], minlength=len(plan.group_calls))
            for new in (changes(shift[order]), changes(shift[order], self.sender[order]))
        )
        nranks = array(plan.group_calls, "nranks")
        return (senders == distances * nranks) & (array(plan.group_calls, "comm") >= 0)

    def on(self, comm: int) -> np.ndarray:
        """The messages of a communicator."""
        return self._on_comm.get(comm, self.send_row[:0])

    def rebuild(self, picked: np.ndarray, originals: np.ndarray) -> Iterator[NewMessages]:
        """Rebuild these messages of patterns and rings for new members, which imitate these comm_ranks."""
        for shape, messages in by_key(self.shape[picked], picked):
            if shape == MessageShape.all_to_all:
                yield self._all_to_all(messages, originals)
            elif shape == MessageShape.ring:
                yield self._ring(messages, originals)
            else:
                yield self._rooted(messages, originals, MessageShape(shape))

    def _all_to_all(self, picked: np.ndarray, originals: np.ndarray) -> NewMessages:
        nranks, calls = self.nranks[picked[0]], distinct(self.call[picked])
        editing.check_size(2 * len(calls) * len(originals) ** 2, "resizing")
        table = np.full((len(calls), nranks, nranks), -1)
        table[np.searchsorted(calls, self.call[picked]), self.sender[picked], self.receiver[picked]] = picked
        sender, receiver = np.divmod(np.arange(len(originals) ** 2), len(originals))
        # Two new members that imitate one rank exchange what it sent to its neighbour, not to itself.
        same_original = (originals[sender] == originals[receiver]) & (sender != receiver)
        original = table[:, originals[sender], (originals[receiver] + same_original) % nranks]
        which = np.nonzero(original >= 0)[1]
        return NewMessages(original[original >= 0], sender[which], receiver[which])

    def _ring(self, picked: np.ndarray, originals: np.ndarray) -> NewMessages:
        nranks, size = self.nranks[picked[0]], len(originals)
        own = dict(by_key(self.sender[picked], picked))
        original = np.concatenate([own[comm_rank] for comm_rank in originals.tolist()])
        sender = np.repeat(np.arange(size), [len(own[comm_rank]) for comm_rank in originals.tolist()])
        ahead = (self.receiver[original] - self.sender[original]) % nranks
        # On 8 members, 7 ahead is 1 back. A distance that would now lead back to the sender becomes 1.
        distance = np.where(2 * ahead > nranks, ahead - nranks, ahead)
        distance = np.where(distance % size == 0, np.sign(distance), distance)
        return NewMessages(original, sender, (sender + distance) % size)

    def _rooted(self, picked: np.ndarray, originals: np.ndarray, shape: MessageShape) -> NewMessages:
        """A scatter or a gather. All its messages are alike, so the new ones all imitate the first."""
        to_self = self.sender[picked] == self.receiver[picked]
        order = np.lexsort((~to_self, self.call[picked]))
        first = order[changes(self.call[picked][order])]
        original = np.repeat(picked[first], len(originals))
        member = np.tile(np.arange(len(originals)), len(first))
        old_root = (self.sender if shape == MessageShape.scatter else self.receiver)[original]
        root = new_root(old_root, originals, int(self.nranks[picked[0]]))
        kept = (root != member) | np.repeat(to_self[first], len(originals))
        ends = (root[kept], member[kept]) if shape == MessageShape.scatter else (member[kept], root[kept])
        return NewMessages(original[kept], *ends)
