"""The result of matching: the operations, their order, and which of them are not as they should be."""

from functools import cached_property

import numpy as np

from rayreplay.collectives import Func
from rayreplay.columns.arrays import changes, marked, pair, sort_order, spread
from rayreplay.columns.tables import list_values
from rayreplay.match.gaps import Confidence
from rayreplay.match.losses import Losses
from rayreplay.match.operations import Operations
from rayreplay.match.ordering import Order, downstream
from rayreplay.match.rows import TaskColumns


class Matching:
    """Arrays have a value per operation unless they say otherwise."""

    def __init__(
        self, rows: TaskColumns, losses: Losses, operations: Operations, order: Order, by_flow: np.ndarray
    ) -> None:
        """`by_flow` is each flow's `Confidence`."""
        self.rows, self.losses, self.operations, self.order = rows, losses, operations, order
        self.confidence = by_flow[operations.flow]
        """A `Confidence`: how far lost records may have put the wrong tasks together."""
        self.confidence[operations.damaged & (self.confidence == Confidence.EXACT)] = Confidence.APPROXIMATE
        self.confidence[operations.of_row[losses.unreliable[rows.rank]]] = Confidence.UNRELIABLE
        self.count_conflicts = _count_conflicts(rows, operations)
        """A column for each AllToAllv transfer whose ends disagree: the sender's row, the receiver's row,
        the count sent and the count expected."""

        differs = operations.differs | operations.holding(self.count_conflicts[0])
        in_cycle = order.cycle >= 0
        inexact_cycles = order.cycle[in_cycle & (self.confidence < Confidence.EXACT)[operations.of_row]]
        self.explained_by_loss = differs & (self.confidence == Confidence.UNRELIABLE)
        """It seems to differ or to deadlock, but lost records could be the reason."""
        self.explained_by_loss |= operations.holding(np.isin(order.cycle, inexact_cycles))
        self.damaged = operations.damaged | self.explained_by_loss
        """Lost records keep it from being checked or replayed."""
        self.differs = differs & ~self.explained_by_loss
        """Its tasks disagree on an argument."""
        self.cyclic = operations.holding(in_cycle) & ~self.explained_by_loss
        """It is part of a cycle of operations that each wait for another."""
        self.diverging = self.differs | (operations.incomplete & ~operations.stalled)
        """Its tasks disagree, or a rank leaves it out and goes on to later calls of the same flow."""

    @cached_property
    def blocked(self) -> np.ndarray:
        """It cannot finish: it is stalled or cyclic, or comes after an operation that is."""
        return downstream(self.rows, self.operations, self.order, self.operations.stalled | self.cyclic)

    @cached_property
    def inferred(self) -> bool:
        """Whether the members of communicators were inferred from their calls, for lack of Init lines."""
        return any(finding.rule == "inferred-communicators" for finding in self.rows.job.findings)

    @cached_property
    def pairing_is_guessed(self) -> bool:
        """Whether other members would fit the calls of some inferred communicators just as well."""
        findings = self.rows.job.findings
        return any((each.rule, each.severity) == ("inferred-communicators", "warning") for each in findings)

    @cached_property
    def starts_late(self) -> bool:
        """Whether the input lacks the job's beginning.

        Where `opCount` does not show that, the sign is a rank without Init lines that lacks a first call.
        """
        rows, operations = self.rows, self.operations
        if any(finding.rule == "late-start" for finding in rows.job.findings):
            return True
        lacks_first = (operations.position == 0) & operations.incomplete & ~operations.stalled
        return self.inferred and bool(lacks_first.any() or (rows.op_count[rows.opens_rank] > 1).any())

    @property
    def is_inferred_excerpt(self) -> bool:
        """Whether peers were inferred by comparing calls that a late start has put out of step."""
        return self.inferred and self.starts_late

    @cached_property
    def may_wait_unseen(self) -> np.ndarray:
        """By group call: it needs a rank with no log or a lost record, and no rank is seen to get past it."""
        rows, operations, order = self.rows, self.operations, self.order
        carries_on = order.group < order.group[rows.rank_ends[rows.rank] - 1]
        unfinished = (operations.partial | operations.damaged) & ~operations.holding(carries_on)
        for operation in np.flatnonzero(unfinished & operations.damaged).tolist():
            # A loss at the end of a log may have been any call, and need not have been this one.
            losers = [rank for rank in operations.lost_by(operation) if not self.losses.ends_log(rank)]
            last_steps = order.step_of(rows.last_rows(losers))
            unfinished[operation] = not (last_steps > order.step_of(operations.first_row[operation])).any()
        return marked(order.call[operations.first_row[unfinished]], len(order.step))


def _count_conflicts(rows: TaskColumns, operations: Operations) -> np.ndarray:
    """Compares `send_counts[j]` on member i of each AllToAllv with `recv_counts[i]` on member j."""
    subset = np.flatnonzero((rows.func == Func.AllToAllv) & ~operations.differs[operations.of_row])
    if not len(subset):
        return np.zeros((4, 0), np.int64)
    ends = []
    for name in "send_counts", "recv_counts":
        counts, lengths = list_values(rows.job.tasks.select([name]).take(subset), name)
        owner, peer = spread(lengths)
        own = rows.comm_rank[subset[owner]]
        sender, receiver = (own, peer) if name == "send_counts" else (peer, own)
        ends.append((subset[owner], sender, receiver, counts))
    row, sender, receiver, count = (np.concatenate(column) for column in zip(*ends, strict=True))
    transfer = pair(pair(operations.of_row[row], sender), receiver)
    order = sort_order(transfer)
    second = np.flatnonzero(~changes(transfer[order]) & changes(count[order]))
    sends, receipts = order[second - 1], order[second]
    return np.stack([row[sends], row[receipts], count[sends], count[receipts]])
