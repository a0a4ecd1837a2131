"""A plan's Send and Recv calls as messages, and where they go on a communicator of another size."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import Func
from rayreplay.columns.arrays import by_key, changes, distinct, pair, sort_order
from rayreplay.columns.tables import array
from rayreplay.model.plan import Plan
from rayreplay.transform import editing


class Form(IntEnum):
    """What a group call's messages make up."""

    chain = 0
    """Anything that is none of the others. It is kept where both its ends are."""
    ring = 1
    """Every member sends the same distances ahead."""
    exchange = 2
    scatter = 3
    gather = 4


class Routes(NamedTuple):
    """New messages: the one that each imitates, and the seats at its two ends."""

    model: np.ndarray
    sender: np.ndarray
    receiver: np.ndarray


def new_root(root: np.ndarray, seats: np.ndarray, nranks: int) -> np.ndarray:
    """The first member that imitates the root, else the one at the same place in proportion."""
    moved = np.arange(nranks) * len(seats) // nranks
    moved[seats[::-1]] = np.arange(len(seats))[::-1]
    return moved[root]


class Messages:
    """Arrays have a value per Send. Every call in the plan is free of faults, so each has its Recv."""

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
        shaped = [array(calls, "pattern") & editing.holds(calls, "name", *name) for name in names]
        forms = [Form.exchange, Form.scatter, Form.gather, Form.ring]
        self.form = np.select([*shaped, self._rings(plan)], forms, Form.chain)[self.call]
        self._on_comm = dict(by_key(self.comm, np.arange(len(self.comm))))

    def _rings(self, plan: Plan) -> np.ndarray:
        """By call: each distance that is sent at all is sent by every member."""
        lane = pair(self.call, (self.receiver - self.sender) % self.nranks)
        order = np.lexsort((self.sender, lane))
        distances, senders = (
            np.bincount(self.call[order][new], minlength=len(plan.group_calls))
            for new in (changes(lane[order]), changes(lane[order], self.sender[order]))
        )
        nranks = array(plan.group_calls, "nranks")
        return (senders == distances * nranks) & (array(plan.group_calls, "comm") >= 0)

    def on(self, comm: int) -> np.ndarray:
        """The messages of a communicator."""
        return self._on_comm.get(comm, self.send_row[:0])

    def rewire(self, held: np.ndarray, seats: np.ndarray) -> list[Routes]:
        """These messages of patterns and rings, for members that imitate the old `seats`."""
        routes = []
        for form, messages in by_key(self.form[held], held):
            if form == Form.exchange:
                routes.append(self._exchange(messages, seats))
            elif form == Form.ring:
                routes.append(self._ring(messages, seats))
            else:
                routes.append(self._rooted(messages, seats, Form(form)))
        return routes

    def _exchange(self, held: np.ndarray, seats: np.ndarray) -> Routes:
        nranks, calls = self.nranks[held[0]], distinct(self.call[held])
        editing.check_size(2 * len(calls) * len(seats) ** 2, "resizing")
        table = np.full((len(calls), nranks, nranks), -1)
        table[np.searchsorted(calls, self.call[held]), self.sender[held], self.receiver[held]] = held
        sender, receiver = np.divmod(np.arange(len(seats) ** 2), len(seats))
        # Two imitators of one rank exchange what it sent to its neighbour, not what it kept.
        twins = (seats[sender] == seats[receiver]) & (sender != receiver)
        model = table[:, seats[sender], (seats[receiver] + twins) % nranks]
        which = np.nonzero(model >= 0)[1]
        return Routes(model[model >= 0], sender[which], receiver[which])

    def _ring(self, held: np.ndarray, seats: np.ndarray) -> Routes:
        nranks, size = self.nranks[held[0]], len(seats)
        own = dict(by_key(self.sender[held], held))
        model = np.concatenate([own[seat] for seat in seats.tolist()])
        sender = np.repeat(np.arange(size), [len(own[seat]) for seat in seats.tolist()])
        ahead = (self.receiver[model] - self.sender[model]) % nranks
        distance = np.where(2 * ahead > nranks, ahead - nranks, ahead)
        distance = np.where(distance % size == 0, np.sign(distance), distance)
        return Routes(model, sender, (sender + distance) % size)

    def _rooted(self, held: np.ndarray, seats: np.ndarray, form: Form) -> Routes:
        """All messages of such a call are alike, so one serves as the model for all."""
        to_self = self.sender[held] == self.receiver[held]
        order = np.lexsort((~to_self, self.call[held]))
        first = order[changes(self.call[held][order])]
        model, spoke = np.repeat(held[first], len(seats)), np.tile(np.arange(len(seats)), len(first))
        old_hub = (self.sender if form == Form.scatter else self.receiver)[model]
        hub = new_root(old_hub, seats, int(self.nranks[held[0]]))
        kept = (hub != spoke) | np.repeat(to_self[first], len(seats))
        ends = (hub[kept], spoke[kept]) if form == Form.scatter else (spoke[kept], hub[kept])
        return Routes(model[kept], *ends)
