"""Finds where a gap belongs among identical calls, from the calls on other communicators.

    rank 0:  A1 B1 A2 B2        every A is the same call on one communicator,
    rank 1:     B1 A2 B2        and every B the same call on another

The As alone do not show which one rank 1 skipped, so its A2 is first matched with rank 0's A1. Then rank 0
makes that operation before B1 and rank 1 after it, which looks like a deadlock. So the gap is moved to
the first cycle, and it stays there if fewer tasks are then in cycles.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from rayreplay.columns.arrays import distinct
from rayreplay.match.gaps import Gap, GappedQueue
from rayreplay.match.losses import Losses
from rayreplay.match.operations import Operations
from rayreplay.match.ordering import Order, order_calls
from rayreplay.match.rows import TaskColumns

_ROWS_TO_REORDER = 3_000_000
"""Each attempt orders the whole job again, so a large job gets fewer."""


def relocate_gaps(
    rows: TaskColumns, losses: Losses, operations: Operations, order: Order
) -> tuple[Operations, Order]:
    """The matching with the fewest tasks in cycles that moving gaps earlier can reach, and its order."""
    attempts = min(max(_ROWS_TO_REORDER // max(rows.size, 1), 3), 60)
    while attempts and (cyclic := _in_cycles(order)).any():
        # Try these in order: add a gap where a record was lost, move the gaps of all flows, move those
        # of one flow, and move a single call out of a gap.
        whole, single = (_moves(rows, operations, cyclic, most) for most in (rows.size, 1))
        trials = [[queue for move in whole for queue in move], *whole[: attempts * (len(whole) > 1)]]
        known = [_places(move) for move in whole[:attempts]]
        trials += [move for move in single[:attempts] if _places(move) not in known]
        trials = [*islice(_insertions(losses, operations, cyclic), attempts // 4), *trials]
        for moved in filter(None, trials[:attempts]):
            attempts -= 1
            queues = {_name(queue): queue for queue in (*operations.gapped, *moved)}
            tried = Operations(rows, operations.flows, list(queues.values()))
            outcome = order_calls(rows, tried, order.logged)
            if _in_cycles(outcome).sum() < cyclic.sum():
                operations, order = tried, outcome
                break
        else:
            break
    return operations, order


def _in_cycles(order: Order) -> np.ndarray:
    return (order.cycle >= 0) | (order.crossed >= 0)


def _name(gapped: GappedQueue) -> tuple[int, int, bool]:
    return gapped.flow, gapped.queue.rank, gapped.queue.receives


def _places(move: list[GappedQueue]) -> list[tuple]:
    return [(_name(queue), queue.gaps) for queue in move]


def _insertions(losses: Losses, operations: Operations, cyclic: np.ndarray) -> Iterator[list[GappedQueue]]:
    """Trials that each add a gap for a lost record.

    `realign` misses such a gap if the other queues are short by a call too, as when their logs were cut.
    """
    if not losses.size:
        return
    flows, known = operations.flows, {_name(queue): queue.gaps for queue in operations.gapped}
    for flow in distinct(flows.of_row[cyclic]).tolist():
        for queue in flows.queues(flow):
            if queue.rank in losses.rank and cyclic[queue.rows].any():
                gaps = known.get((flow, queue.rank, queue.receives), ())
                sites = losses.sites(queue.rank, flows.comm[flow], queue.rows)
                places = sites.at[sites.owned & sites.likely & (sites.at <= cyclic[queue.rows].argmax())]
                for at in places[::-1].tolist():
                    if all(gap.at != at for gap in gaps):
                        yield [GappedQueue(flow, queue, sorted([*gaps, Gap(at, 1, lost=True)]))]


def _moves(
    rows: TaskColumns, operations: Operations, cyclic: np.ndarray, most: int
) -> list[list[GappedQueue]]:
    """For each flow in a cycle: its queues with up to `most` calls of a gap moved to that cycle."""
    flows, known = operations.flows, {_name(queue): queue.gaps for queue in operations.gapped}
    short = operations.flow[operations.tasks < flows.logged[operations.flow]]
    moves = []
    for flow in np.intersect1d(flows.of_row[cyclic], short).tolist():
        queues = flows.queues(flow)
        end = operations.position[np.searchsorted(operations.flow, flow, "right") - 1] + 1
        moved = []
        for queue in queues:
            gaps = list(known.get((flow, queue.rank, queue.receives), ()))
            tail = int(end) - len(queue.rows) - sum(gap.length for gap in gaps)
            first = int(cyclic[queue.rows].argmax()) if cyclic[queue.rows].any() else len(queue.rows)
            later = [gap for gap in gaps if gap.at > first] + [Gap(len(queue.rows), tail, False)] * (tail > 0)
            if not later or later[0].at <= first:
                continue
            gap, length = later[0], min(later[0].length, most)
            shifted = queue.rows[first : gap.at]
            partners = operations.first_row.take(operations.of_row[shifted] + length, mode="clip")
            identical = np.array_equal(rows.signature[shifted], rows.signature[partners])
            if identical and flows.of_row[partners[-1]] == flow:
                if gap in gaps:
                    gaps.remove(gap)
                    gaps += [gap._replace(length=gap.length - length)] * (gap.length > length)
                moved.append(GappedQueue(flow, queue, sorted([*gaps, Gap(first, length, gap.lost)])))
        if moved:
            moves.append(moved)
    return moves
