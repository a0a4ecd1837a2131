"""Finds where a gap belongs among identical calls, from the calls on other communicators.

With the gap too late, the lane's calls are matched with earlier ones of the other ranks, and the job seems
to deadlock from the true place on. So the gap is moved to the first cycle, and stays if cycles vanish.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from rayreplay.columns.arrays import distinct
from rayreplay.match.gaps import Gap, Gapped
from rayreplay.match.losses import Losses
from rayreplay.match.matching import Operations
from rayreplay.match.ordering import Order
from rayreplay.match.rows import TaskColumns

_ROWS_TO_REORDER = 3_000_000
"""Each attempt orders the whole job again, so a large job gets fewer."""


def relocate_gaps(
    rows: TaskColumns,
    losses: Losses,
    operations: Operations,
    order: Order,
    arrange: Callable[[Operations], Order],
) -> tuple[Operations, Order]:
    """The matching with the fewest tasks in cycles that moving gaps earlier can reach, and its order."""
    attempts = min(max(_ROWS_TO_REORDER // rows.size, 3), 60)
    while attempts and (cyclic := _in_cycles(order)).any():
        whole, single = (_moves(rows, operations, cyclic, most) for most in (rows.size, 1))
        trials = [[lane for move in whole for lane in move], *whole[: attempts * (len(whole) > 1)]]
        trials += [
            move for move in single[:attempts] if not any(_same(move, other) for other in whole[:attempts])
        ]
        trials = [*islice(_insertions(losses, operations, cyclic), attempts // 4), *trials]
        for moved in filter(None, trials[:attempts]):
            attempts -= 1
            lanes = {_name(lane): lane for lane in (*operations.gapped, *moved)}
            tried = Operations(rows, operations.channels, list(lanes.values()))
            outcome = arrange(tried)
            if _in_cycles(outcome).sum() < cyclic.sum():
                operations, order = tried, outcome
                break
        else:
            break
    return operations, order


def _in_cycles(order: Order) -> np.ndarray:
    return (order.cycle >= 0) | (order.overtaken >= 0)


def _name(gapped: Gapped) -> tuple[int, int, bool]:
    return gapped.channel, gapped.lane.rank, gapped.lane.receives


def _same(move: list[Gapped], other: list[Gapped]) -> bool:
    return [(_name(lane), lane.gaps) for lane in move] == [(_name(lane), lane.gaps) for lane in other]


def _insertions(losses: Losses, operations: Operations, cyclic: np.ndarray) -> Iterator[list[Gapped]]:
    """Lanes with a new gap for a lost record. Matching misses one if the other lanes end as early."""
    if not losses.size:
        return
    channels, known = operations.channels, {_name(lane): lane.gaps for lane in operations.gapped}
    for channel in distinct(channels.of_row[cyclic]).tolist():
        for lane in channels.lanes(channel):
            if lane.rank in losses.rank and cyclic[lane.rows].any():
                gaps = known.get((channel, lane.rank, lane.receives), ())
                holes = losses.holes(lane.rank, channels.comm[channel], lane.rows)
                places = holes.at[holes.owned & holes.likely & (holes.at <= cyclic[lane.rows].argmax())]
                for at in places[::-1].tolist():
                    if all(gap.at != at for gap in gaps):
                        yield [Gapped(channel, lane, sorted([*gaps, Gap(at, 1, lost=True)]))]


def _moves(rows: TaskColumns, operations: Operations, cyclic: np.ndarray, most: int) -> list[list[Gapped]]:
    """For each channel in a cycle: its lanes with up to `most` calls of a gap moved to that cycle."""
    channels, known = operations.channels, {_name(lane): lane.gaps for lane in operations.gapped}
    short = operations.channel[operations.tasks < channels.logged[operations.channel]]
    moves = []
    for channel in np.intersect1d(channels.of_row[cyclic], short).tolist():
        lanes = channels.lanes(channel)
        end = max(
            operations.position[operations.of_row[lane.rows[-1]]] + 1 for lane in lanes if len(lane.rows)
        )
        moved = []
        for lane in lanes:
            gaps = list(known.get((channel, lane.rank, lane.receives), ()))
            tail = int(end) - len(lane.rows) - sum(gap.length for gap in gaps)
            first = int(cyclic[lane.rows].argmax()) if cyclic[lane.rows].any() else len(lane.rows)
            later = [gap for gap in gaps if gap.at > first] + [Gap(len(lane.rows), tail, False)] * (tail > 0)
            if not later or later[0].at <= first:
                continue
            gap, length = later[0], min(later[0].length, most)
            shifted = lane.rows[first : gap.at]
            partners = operations.first_row.take(operations.of_row[shifted] + length, mode="clip")
            if channels.of_row[partners[-1]] == channel and np.array_equal(
                rows.signature[shifted], rows.signature[partners]
            ):
                if gap in gaps:
                    gaps.remove(gap)
                    gaps += [gap._replace(length=gap.length - length)] * (gap.length > length)
                moved.append(Gapped(channel, lane, sorted([*gaps, Gap(first, length, gap.lost)])))
        if moved:
            moves.append(moved)
    return moves
