"""Group calls, their order, and the cycles in which ranks wait for each other.

Two graphs are at work. Between *units*, the groups that shared operations tie together, each rank's
order gives the edges: a strongly connected set of units has to be in flight at once, and is a group call.
Within a group call, a group is over when its operations are, and an operation cannot start before the
previous group of each of its ranks is over: only a cycle in this finer graph is a deadlock.
"""

from dataclasses import dataclass

import numpy as np

from rayreplay.columns.arrays import (
    changes,
    coverage,
    first_rows,
    marked,
    pair,
    previous_rows,
    runs,
    sort_order,
)
from rayreplay.columns.graph import components, condense, cycles
from rayreplay.columns.tables import array
from rayreplay.match.grouping import Seams
from rayreplay.match.matching import Operations
from rayreplay.match.rows import TaskColumns

NO_TIES = np.zeros((2, 0), np.int64)
_DEEPEST_QUEUE = 2048
"""We take it that a rank does not enqueue more calls than this behind one that hangs."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """Arrays have a value per row, except for `step`."""

    joined: np.ndarray
    """The task is in one group with the one before it."""
    joinable: np.ndarray
    """The log does not rule that out."""
    call: np.ndarray
    step: np.ndarray
    """By call."""
    sequence: np.ndarray
    """All rows, each rank's in the order in which a replay issues them."""
    cycle: np.ndarray
    """A number for the deadlock that the task's operation is part of, or -1."""
    overtaken: np.ndarray
    """The same for a cycle that the job got past, because its calls were on different streams."""


def order_calls(rows: TaskColumns, operations: Operations, seams: Seams, ties: np.ndarray = NO_TIES) -> Order:
    """Order the job. Each column of `ties` is two operations that have to share a group call."""
    sequence = np.arange(rows.size)
    call, step = _calls(rows, _units(operations, seams.joined, ties), sequence)
    cycle = _deadlocks(rows, operations, seams.joined, call, sequence)
    joined, joinable = seams.joined, seams.joined | seams.unknown
    if (cycle >= 0).any() and seams.open.any():
        joined = joined | (seams.open & _within_cycles(rows, cycle))
        cycle = _deadlocks(rows, operations, joined, call, sequence)

    overtaken = _overtaken(rows, operations, joined, cycle)
    if (grouped := _grouped_after_all(rows, joinable, np.where(overtaken < 0, cycle, -1))).any():
        joined = joined | grouped
        cycle = _deadlocks(rows, operations, joined, call, sequence)
        overtaken = np.where(cycle < 0, -1, overtaken)
    if (overtaken >= 0).any():
        units = _units(operations, joined, ties)
        sequence = _untangled(rows, units, call, overtaken >= 0, cycle >= 0)
        call, step = _calls(rows, units, sequence)
        cycle = _deadlocks(rows, operations, joined, call, sequence)
        overtaken = np.where(cycle < 0, overtaken, -1)
    return Order(
        joined=joined,
        call=call,
        step=step,
        sequence=sequence,
        joinable=joinable,
        cycle=cycle,
        overtaken=overtaken,
    )


def _units(operations: Operations, joined: np.ndarray, ties: np.ndarray) -> np.ndarray:
    later = np.flatnonzero(joined)
    left = np.concatenate([operations.of_row[later - 1], ties[0]])
    right = np.concatenate([operations.of_row[later], ties[1]])
    return components(operations.size, left, right)[operations.of_row]


def _calls(rows: TaskColumns, units: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's call, and each call's step."""
    size, unit = int(units.max()) + 1, units[sequence]
    later = np.flatnonzero(changes(unit) & ~rows.opens_rank)
    component, level = condense(size, unit[later - 1], unit[later])
    heads = np.flatnonzero(component == np.arange(size))
    lowest = rows.rank[first_rows(component[units], size)[heads]]
    heads = heads[sort_order(pair(level[heads], lowest))]
    number = np.empty(size, np.int64)
    number[heads] = np.arange(len(heads))
    return number[component[units]], level[heads]


def wait_edges(operation: np.ndarray, opens_group: np.ndarray, *previous: np.ndarray) -> np.ndarray:
    """The finer graph of some tasks, as a row of earlier nodes and a row of later ones.

    Each `previous` gives the task that each task waits for, or -1. Operations keep their numbers. A group
    of several tasks gets a node above them, and any other group is its operation.
    """
    group = runs(opens_group)
    shared = np.bincount(group)[group] > 1
    node = np.where(shared, operation.max(initial=0) + 1 + group, operation)
    edges = [np.stack([operation[shared], node[shared]])]
    for earlier in previous:
        waits = (earlier >= 0) & (group[earlier] != group)
        edges.append(np.stack([node[earlier[waits]], operation[waits]]))
    return np.concatenate(edges, axis=1)


def previous_groups(opens_group: np.ndarray, opens_chain: np.ndarray) -> np.ndarray:
    """For each task, the last task of the group before its own, or -1 in a chain's first group."""
    start = np.flatnonzero(opens_group)[runs(opens_group)]
    return np.where(opens_chain[start], -1, start - 1)


def _cyclic(operation: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return cycles(int(max(edges.max(initial=0), operation.max(initial=0))) + 1, *edges)[operation]


def _deadlocks(
    rows: TaskColumns, operations: Operations, joined: np.ndarray, call: np.ndarray, sequence: np.ndarray
) -> np.ndarray:
    cycle = np.full(rows.size, -1)
    ordered, calls = call[sequence], int(call.max()) + 1
    opens_part = changes(ordered) | rows.opens_rank
    tangled = marked(ordered[~opens_part & ~joined[sequence]], calls)[ordered]
    if tangled.any():
        held = sequence[tangled]
        opens_group = ~joined[held]
        edges = wait_edges(
            operations.of_row[held], opens_group, previous_groups(opens_group, opens_part[tangled])
        )
        cycle[held] = _cyclic(operations.of_row[held], edges)
    return cycle


def _within_cycles(rows: TaskColumns, cycle: np.ndarray) -> np.ndarray:
    """The seams that lie between a rank's first and last task in one cycle."""
    held = np.flatnonzero(cycle >= 0)
    earlier = previous_rows(pair(rows.rank[held], cycle[held]))
    return coverage(held[earlier[earlier >= 0]] + 1, held[earlier >= 0] + 1, rows.size) > 0


def _grouped_after_all(rows: TaskColumns, joinable: np.ndarray, cycle: np.ndarray) -> np.ndarray:
    """The seams in cycles with collectives that an unlogged group explains better than a deadlock does.

    Those that mix a collective with messages on one communicator, as a coalesced group may in any order,
    and those whose communicators the job was seen to go on using for longer than a queue could hide.
    """
    held = np.flatnonzero(cycle >= 0)
    if not len(held):
        return cycle >= 0
    number, comm, size = cycle[held], rows.comm[held], int(cycle.max()) + 1
    spanning = marked(number[comm != comm[first_rows(number, size)[number]]], size)
    mixed = marked(number[rows.p2p[held]], size) & marked(number[~rows.p2p[held]], size) & ~spanning
    late = np.searchsorted(rows.rank, rows.rank[held], side="right") - held <= _DEEPEST_QUEUE
    proven = marked(comm[~marked(number[late], size)[number]], len(rows.comm_sizes))
    excused = mixed | ~marked(number[~proven[comm]], size)
    seams = _within_cycles(rows, np.where((cycle >= 0) & excused[cycle], cycle, -1))
    excused[cycle[seams & ~joinable & (cycle >= 0)]] = False
    return joinable & _within_cycles(rows, np.where((cycle >= 0) & excused[cycle], cycle, -1))


def _serialised(rows: TaskColumns, held: np.ndarray, scope: np.ndarray) -> list[np.ndarray]:
    """The order that a GPU keeps among some tasks: on each stream, and on each communicator."""
    part = runs(changes(rows.rank[held], scope))
    return [previous_rows(pair(part, key[held])) for key in (array(rows.job.tasks, "stream"), rows.comm)]


def _overtaken(
    rows: TaskColumns, operations: Operations, joined: np.ndarray, cycle: np.ndarray
) -> np.ndarray:
    """The cycles that need an order between streams, and after which every rank in them carried on."""
    held = np.flatnonzero(cycle >= 0)
    if not len(held):
        return cycle
    number, operation, size = cycle[held], operations.of_row[held], int(cycle.max()) + 1
    opens_group = changes(runs(~joined)[held])
    edges = wait_edges(operation, opens_group, *_serialised(rows, held, number))
    blocked = marked(number[(_cyclic(operation, edges) >= 0) | operations.incomplete[operation]], size)
    at_end = marked(number[np.roll(rows.opens_rank, -1)[held]], size)
    # The last round of a loop has nothing after it, but the earlier rounds speak for it.
    proven = marked(rows.comm[held[~(blocked | at_end)[number]]], len(rows.comm_sizes))
    passed = ~blocked & ~marked(number[~proven[rows.comm[held]]], size)
    return np.where((cycle >= 0) & passed[cycle], cycle, -1)


def _untangled(
    rows: TaskColumns, units: np.ndarray, call: np.ndarray, overtaken: np.ndarray, cyclic: np.ndarray
) -> np.ndarray:
    """All rows, with those of the overtaken calls in one order on all ranks."""
    free = marked(call[overtaken], int(call.max()) + 1)
    free[call[cyclic & ~overtaken]] = False
    held = np.flatnonzero(free[call])
    unit = units[held]
    earlier = np.concatenate(_serialised(rows, held, call[held]))
    edges = np.stack([unit[earlier], np.tile(unit, 2)])[:, earlier >= 0]
    component, level = condense(int(units.max()) + 1, *edges)
    sequence = np.arange(rows.size)
    sequence[held] = held[np.lexsort((component[unit], level[unit], call[held], rows.rank[held]))]
    return sequence
