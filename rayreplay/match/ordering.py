"""Group calls, their order, and the cycles in which ranks wait for each other.

Brackets are groups, and equal letters are tasks of one operation:

    rank 0:  [a b]        rank 0:  [a] [b]
    rank 1:  [a] [b]      rank 1:  [b] [a]

Both cases are one group call, because a and b cannot be replayed apart. Only the right one is a deadlock.
Two graphs tell this:

- A *unit* is a set of groups that share operations. Each rank's order gives edges between units, and a
  strongly connected set of units is a group call.
- Within a group call, a group ends when its operations have, and an operation cannot start until the
  previous group of each of its ranks has ended. A cycle in this wait graph is a deadlock.
"""

from dataclasses import dataclass
from functools import cached_property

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
from rayreplay.columns.graph import components, condense, cycles, reachable
from rayreplay.columns.relations import number as number_rows
from rayreplay.columns.tables import array
from rayreplay.match.grouping import GroupLinks
from rayreplay.match.operations import Operations
from rayreplay.match.patterns import recognise_patterns
from rayreplay.match.rows import TaskColumns

_NO_TIES = np.zeros((2, 0), np.int64)
_MOST_ENQUEUED = 2048
"""We take it that a rank does not enqueue more calls than this behind one that hangs."""


@dataclass(frozen=True)
class Order:
    """Arrays have a value per row, except for `step`."""

    logged: GroupLinks
    """The groups that the log shows. `joined` adds the inferred ones."""
    joined: np.ndarray
    """The task is in one group with the one before it."""
    joinable: np.ndarray
    """The log does not rule that out."""
    call: np.ndarray
    """The task's group call."""
    step: np.ndarray
    """By call."""
    sequence: np.ndarray
    """All rows, each rank's in the order in which a replay issues them."""
    cycle: np.ndarray
    """A number for the deadlock that the task's operation is part of, or -1."""
    crossed: np.ndarray
    """The same for a cycle that the job got past, because its calls were on different streams."""

    @cached_property
    def group(self) -> np.ndarray:
        """The task's group, numbered through all ranks."""
        return runs(~self.joined)

    def step_of(self, tasks: np.ndarray | list[int] | int) -> np.ndarray:
        return self.step[self.call[tasks]]


def order_calls(
    rows: TaskColumns, operations: Operations, logged: GroupLinks, ties: np.ndarray = _NO_TIES
) -> Order:
    """Infer the groups that the log does not show, and put the job's group calls in order.

    Each column of `ties` is two operations that have to share a group call.
    """
    joined = logged.joined | recognise_patterns(rows, operations, logged)
    joinable, sequence = joined | logged.unknown, np.arange(rows.size)
    call, step = _calls(rows, _units(operations, joined, ties), sequence)
    cycle = _deadlocks(rows, operations, joined, call, sequence)
    # Two ranks that each log a Send and then a Recv would deadlock, unless those calls were one group.
    if (cycle >= 0).any() and logged.unknown_p2p.any():
        joined = joined | (logged.unknown_p2p & _within_cycles(rows, cycle))
        cycle = _deadlocks(rows, operations, joined, call, sequence)

    crossed = _crossed(rows, operations, joined, cycle)
    if (grouped := _grouped_after_all(rows, joinable, np.where(crossed < 0, cycle, -1))).any():
        joined = joined | grouped
        cycle = _deadlocks(rows, operations, joined, call, sequence)
        crossed = np.where(cycle < 0, -1, crossed)
    if (crossed >= 0).any():
        units = _units(operations, joined, ties)
        sequence = _in_one_order(rows, units, call, crossed >= 0, cycle >= 0)
        call, step = _calls(rows, units, sequence)
        cycle = _deadlocks(rows, operations, joined, call, sequence)
        crossed = np.where(cycle < 0, crossed, -1)
    return Order(logged, joined, joinable, call, step, sequence, cycle, crossed)


def downstream(rows: TaskColumns, operations: Operations, order: Order, blocking: np.ndarray) -> np.ndarray:
    """By operation: it is one of `blocking`, or cannot start until one of them has ended."""
    if not blocking.any():
        return blocking
    step = order.step[order.call]
    subset = order.sequence[step[order.sequence] >= step[blocking[operations.of_row]].min()]
    opens_rank = changes(rows.rank[subset])
    opens_group = opens_rank | ~order.joined[subset]
    edges = _wait_edges(operations.of_row[subset], opens_group, _previous_groups(opens_group, opens_rank))
    size = max(int(edges.max(initial=0)) + 1, operations.size)
    found = reachable(size, edges[0], edges[1], np.flatnonzero(blocking))
    return found[: operations.size] & operations.holding(subset)


def _units(operations: Operations, joined: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """Each row's unit."""
    later = np.flatnonzero(joined)
    left = np.concatenate([operations.of_row[later - 1], ties[0]])
    right = np.concatenate([operations.of_row[later], ties[1]])
    return components(operations.size, left, right)[operations.of_row]


def _calls(rows: TaskColumns, units: np.ndarray, sequence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's call, and each call's step."""
    size, unit = int(units.max(initial=-1)) + 1, units[sequence]
    later = np.flatnonzero(changes(unit) & ~rows.opens_rank)
    component, level = condense(size, unit[later - 1], unit[later])
    heads = np.flatnonzero(component == np.arange(size))
    lowest = rows.rank[first_rows(component[units], size)[heads]]
    heads = heads[sort_order(pair(level[heads], lowest))]
    number = np.empty(size, np.int64)
    number[heads] = np.arange(len(heads))
    return number[component[units]], level[heads]


def _wait_edges(operation: np.ndarray, opens_group: np.ndarray, *previous: np.ndarray) -> np.ndarray:
    """The wait graph of some tasks, as a row of earlier nodes and a row of later ones.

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


def _previous_groups(opens_group: np.ndarray, opens_chain: np.ndarray) -> np.ndarray:
    """For each task, the last task of the group before its own, or -1 in a chain's first group."""
    start = np.flatnonzero(opens_group)[runs(opens_group)]
    return np.where(opens_chain[start], -1, start - 1)


def _cyclic(operation: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each of these operations, the number of its cycle in the wait graph, or -1."""
    return cycles(int(max(edges.max(initial=0), operation.max(initial=0))) + 1, *edges)[operation]


def _deadlocks(
    rows: TaskColumns, operations: Operations, joined: np.ndarray, call: np.ndarray, sequence: np.ndarray
) -> np.ndarray:
    """Each row's cycle, or -1. Only a group call in which some rank has several groups can hold one."""
    cycle = np.full(rows.size, -1)
    ordered, calls = call[sequence], int(call.max(initial=-1)) + 1
    opens_part = changes(ordered) | rows.opens_rank
    several_groups = marked(ordered[~opens_part & ~joined[sequence]], calls)[ordered]
    if several_groups.any():
        subset = sequence[several_groups]
        opens_group = ~joined[subset]
        previous = _previous_groups(opens_group, opens_part[several_groups])
        edges = _wait_edges(operations.of_row[subset], opens_group, previous)
        cycle[subset] = _cyclic(operations.of_row[subset], edges)
    return cycle


def _within_cycles(rows: TaskColumns, cycle: np.ndarray) -> np.ndarray:
    """By row: it lies after its rank's first task in some cycle, and not after the last."""
    subset = np.flatnonzero(cycle >= 0)
    earlier = previous_rows(pair(rows.rank[subset], cycle[subset]))
    return coverage(subset[earlier[earlier >= 0]] + 1, subset[earlier >= 0] + 1, rows.size) > 0


def _grouped_after_all(rows: TaskColumns, joinable: np.ndarray, cycle: np.ndarray) -> np.ndarray:
    """The links to add where an unlogged group explains a cycle of collectives better than a deadlock does.

    There are two cases. The cycle mixes a collective with messages on one communicator, as a coalesced
    group may list them in any order. Or its ranks went on for more calls than fit behind one that hangs.
    """
    subset = np.flatnonzero(cycle >= 0)
    if not len(subset):
        return cycle >= 0
    number, comm, size = cycle[subset], rows.comm[subset], int(cycle.max()) + 1
    spanning = marked(number[comm != comm[first_rows(number, size)[number]]], size)
    mixed = marked(number[rows.p2p[subset]], size) & marked(number[~rows.p2p[subset]], size) & ~spanning
    late = rows.rank_ends[rows.rank[subset]] - subset <= _MOST_ENQUEUED
    proven = marked(comm[~marked(number[late], size)[number]], len(rows.comm_sizes))
    grouped = mixed | ~marked(number[~proven[comm]], size)
    links = _within_cycles(rows, np.where((cycle >= 0) & grouped[cycle], cycle, -1))
    grouped[cycle[links & ~joinable & (cycle >= 0)]] = False
    return joinable & _within_cycles(rows, np.where((cycle >= 0) & grouped[cycle], cycle, -1))


def _serialised(rows: TaskColumns, subset: np.ndarray, scope: np.ndarray) -> list[np.ndarray]:
    """For each task, the one before it on its stream and the one before it on its communicator."""
    part = runs(changes(rows.rank[subset], scope))
    return [previous_rows(pair(part, key[subset])) for key in (array(rows.job.tasks, "stream"), rows.comm)]


def _crossed(rows: TaskColumns, operations: Operations, joined: np.ndarray, cycle: np.ndarray) -> np.ndarray:
    """The cycles that the job got past, because their calls were on different streams.

    Rank 0 enqueues a on stream 1 and then b on stream 2, and rank 1 enqueues b first. A GPU can run both at
    once. A dump says whether it did. A host logs a few more calls even behind one that hangs, so a log shows
    it only if every rank comes round to making the same calls again.
    """
    subset = np.flatnonzero(cycle >= 0)
    if not len(subset):
        return cycle
    number, operation, size = cycle[subset], operations.of_row[subset], int(cycle.max()) + 1
    opens_group = changes(runs(~joined)[subset])
    edges = _wait_edges(operation, opens_group, *_serialised(rows, subset, number))
    blocked = marked(number[(_cyclic(operation, edges) >= 0) | operations.incomplete[operation]], size)
    blocked |= marked(number[rows.in_flight[subset]], size)
    repeated = marked(previous_rows(number_rows(rows.rank, rows.comm, rows.signature)) + 1, rows.size + 1)[1:]
    at_end = marked(number[~(repeated | rows.completed)[subset]], size)
    # The last round of a loop has nothing after it, so it counts as passed if an earlier round was.
    proven = marked(rows.comm[subset[~(blocked | at_end)[number]]], len(rows.comm_sizes))
    passed = ~blocked & ~marked(number[~proven[rows.comm[subset]]], size)
    return np.where((cycle >= 0) & passed[cycle], cycle, -1)


def _in_one_order(
    rows: TaskColumns, units: np.ndarray, call: np.ndarray, crossed: np.ndarray, cyclic: np.ndarray
) -> np.ndarray:
    """All rows, with those of the crossed calls in one order on all ranks."""
    free = marked(call[crossed], int(call.max(initial=-1)) + 1)
    free[call[cyclic & ~crossed]] = False
    subset = np.flatnonzero(free[call])
    unit = units[subset]
    earlier = np.concatenate(_serialised(rows, subset, call[subset]))
    edges = np.stack([unit[earlier], np.tile(unit, 2)])[:, earlier >= 0]
    component, level = condense(int(units.max(initial=-1)) + 1, *edges)
    sequence = np.arange(rows.size)
    sequence[subset] = subset[np.lexsort((component[unit], level[unit], call[subset], rows.rank[subset]))]
    return sequence
