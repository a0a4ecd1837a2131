"""Who waits for whom, once every rank has run as far as the logged calls let it."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rayreplay.columns.arrays import by_key, changes, runs
from rayreplay.columns.graph import cycles
from rayreplay.match.matching import Matching


class WaitGraph:
    """A graph of ranks and operations. Rank r is node r, and operation k is node `ranks + k`.

    `blocked` lists the tasks that cannot finish, in the order in which they are issued. A rank is *pending*
    in its first group that has one, and waits for that group's operations. An operation waits for the ranks
    that never make it, and for those that are pending in an earlier group.
    """

    def __init__(self, matching: Matching, blocked: np.ndarray) -> None:
        rows, operations = matching.rows, matching.operations
        self.ranks = len(rows.job.ranks)
        opens_rank = changes(rows.rank[blocked])
        group = matching.order.group[blocked]
        arrived = group == group[opens_rank][runs(opens_rank)]
        first = blocked[opens_rank]
        self.pending = dict(zip(rows.rank[first].tolist(), first.tolist(), strict=True))
        """For each rank that waits, the first task in which it does."""
        place = np.where(rows.p2p[first], operations.size + rows.comm[first], operations.of_row[first])
        sides = [ranks.tolist() for _, ranks in by_key(place, rows.rank[first])]
        self.side = {rank: side for side in sides for rank in side}
        """For each of them, the ranks in the same collective, or in messages on the same communicator."""

        entered = operations.of_row[blocked[arrived]]
        late = blocked[~arrived & np.isin(operations.of_row[blocked], entered)]
        short = np.unique(entered[operations.stalled[entered]]).tolist()
        self.lacking = {operation: operations.lacking(operation) for operation in short}
        """For each pending operation that some ranks never make, those ranks."""
        self.waits_for: dict[int, list[int]] = defaultdict(list)
        self.awaited_by: dict[int, list[int]] = defaultdict(list)
        self.add(zip(rows.rank[blocked[arrived]].tolist(), (self.ranks + entered).tolist(), strict=True))
        self.add(zip((self.ranks + operations.of_row[late]).tolist(), rows.rank[late].tolist(), strict=True))
        for operation, ranks in self.lacking.items():
            self.add((self.ranks + operation, rank) for rank in ranks)

    def add(self, edges: Iterable[tuple[int, int]]) -> None:
        for waiter, awaited in edges:
            self.waits_for[waiter].append(awaited)
            self.awaited_by[awaited].append(waiter)

    def behind(self, nodes: Iterable[int]) -> set[int]:
        """The ranks that wait for these nodes, directly or not."""
        return {node for node in _search(self.awaited_by, nodes) if node < self.ranks}

    def is_ahead(self, rank: int, operation: int) -> bool:
        """Whether a rank that lacks an operation waits in a later call, beside ranks that do not lack it."""
        return bool(set(self.side[rank]).difference(self.lacking[operation]))

    def operations_among(self, nodes: set[int]) -> list[int]:
        return sorted(node - self.ranks for node in nodes if node >= self.ranks)

    def cycles(self) -> list[set[int]]:
        """The sets of nodes that all wait for each other."""
        edges = [(waiter, node) for waiter, awaited in self.waits_for.items() for node in awaited]
        nodes, numbered = np.unique(np.array(edges, np.int64).ravel(), return_inverse=True)
        cycle = cycles(len(nodes), numbered[0::2], numbered[1::2])
        return [set(members.tolist()) for _, members in by_key(cycle[cycle >= 0], nodes[cycle >= 0])]

    def shortest_loop(self, start: int) -> list[tuple[int, int, int]]:
        """A shortest cycle through one rank: each rank, its operation, and the rank that this waits for."""
        came_from = _search(self.waits_for, [start])
        steps: list[tuple[int, int, int]] = []
        rank = start
        while not steps or rank != start:
            node = came_from[rank]
            steps.append((came_from[node], node - self.ranks, rank))
            rank = came_from[node]
        return steps[::-1]


def _search(edges: dict[int, list[int]], starts: Iterable[int]) -> dict[int, int]:
    """A breadth-first search: each node that the edges lead to, with the node before it on the way."""
    came_from: dict[int, int] = {}
    frontier = list(starts)
    for node in frontier:
        for other in edges.get(node, ()):
            if other not in came_from:
                came_from[other] = node
                frontier.append(other)
    return came_from


class WaitCycle:
    """One of a graph's `cycles`, with the ranks that are out of order in it.

    If ranks 0-2 wait in one collective and rank 3 in another, ranks 0-2 are the `majority`: the side that
    most outnumbers the ranks it waits for. Those are the `minority`, here rank 3. It is empty in a tie, and
    if those ranks wait in several places, as the victims of one of the majority would.
    """

    def __init__(self, waits: WaitGraph, nodes: set[int]) -> None:
        self.waits, self.nodes, self.operations = waits, nodes, waits.operations_among(nodes)
        self.ranks = sorted(rank for rank in nodes if rank in waits.pending)
        sides = {waits.side[rank][0]: waits.side[rank] for rank in self.ranks}
        ranked = [(side, self._awaited_by(side)) for side in sides.values()]
        ranked.sort(key=lambda each: -_odds(*each))
        self.majority, minority = ranked[0]
        tie = len(ranked) > 1 and _odds(*ranked[0]) == _odds(*ranked[1])
        scattered = len({waits.side[rank][0] for rank in minority}) > 1
        self.minority = self.ranks if len(self.ranks) == 1 else [] if tie or scattered else minority

    def _awaited_by(self, side: list[int]) -> list[int]:
        """The ranks of the cycle, on other sides, that this side waits for."""
        waits = self.waits
        entered = {node for rank in side for node in waits.waits_for[rank]}
        awaited = {rank for node in entered for rank in waits.waits_for[node] if rank in self.nodes}
        return sorted(rank for rank in awaited if waits.side.get(rank, side) is not side)


def _odds(side: list[int], awaited: list[int]) -> float:
    return len(side) / len(awaited) if awaited else 0
