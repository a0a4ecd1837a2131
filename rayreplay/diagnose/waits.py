"""Who waits for whom once the job has run as far as its log lets it."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rayreplay.columns.arrays import by_key, changes, marked, runs
from rayreplay.columns.graph import cycles, reachable
from rayreplay.diagnose.evidence import Evidence
from rayreplay.match.ordering import previous_groups, wait_edges


def downstream(evidence: Evidence, blocking: np.ndarray) -> np.ndarray:
    """By operation: it is one of `blocking`, or cannot start until one of them is over."""
    operations, order = evidence.operations, evidence.order
    if not blocking.any():
        return blocking
    step = order.step[order.call]
    held = order.sequence[step[order.sequence] >= step[blocking[operations.of_row]].min()]
    opens_rank = changes(evidence.rows.rank[held])
    opens_group = opens_rank | ~order.joined[held]
    edges = wait_edges(operations.of_row[held], opens_group, previous_groups(opens_group, opens_rank))
    size = max(int(edges.max(initial=0)) + 1, operations.size)
    found = reachable(size, edges[0], edges[1], np.flatnonzero(blocking))
    return found[: operations.size] & marked(operations.of_row[held], operations.size)


class Waits:
    """Each rank is pending in its first group that has one of the `blocked` tasks, given in issuing order.

    The graph's nodes are the ranks, then the operations. A rank waits for its pending operations, and an
    operation for the ranks that never make it or are pending in an earlier group.
    """

    def __init__(self, evidence: Evidence, blocked: np.ndarray) -> None:
        rows, operations = evidence.rows, evidence.operations
        self.ranks = len(rows.job.ranks)
        opens_rank = changes(rows.rank[blocked])
        group = evidence.group[blocked]
        arrived = group == group[opens_rank][runs(opens_rank)]
        self.pending_rows = blocked[arrived]
        first = blocked[opens_rank]
        self.pending = dict(zip(rows.rank[first].tolist(), first.tolist(), strict=True))
        """For each rank that waits, the first task in which it does."""
        side = np.where(rows.p2p[first], operations.size + rows.comm[first], operations.of_row[first])
        camps = [ranks.tolist() for _, ranks in by_key(side, rows.rank[first])]
        self.camp = {rank: camp for camp in camps for rank in camp}
        """For each of them, the ranks in the same collective, or in messages on the same communicator."""

        entered = operations.of_row[self.pending_rows]
        late = blocked[~arrived & np.isin(operations.of_row[blocked], entered)]
        short = np.unique(entered[operations.stalled[entered]]).tolist()
        self.lacking = {operation: operations.lacking(operation) for operation in short}
        self.waits_for: dict[int, list[int]] = defaultdict(list)
        self.awaited_by: dict[int, list[int]] = defaultdict(list)
        self.add(zip(rows.rank[self.pending_rows].tolist(), (self.ranks + entered).tolist(), strict=True))
        self.add(zip((self.ranks + operations.of_row[late]).tolist(), rows.rank[late].tolist(), strict=True))
        self.add(
            (self.ranks + operation, rank) for operation, ranks in self.lacking.items() for rank in ranks
        )

    def add(self, edges: Iterable[tuple[int, int]]) -> None:
        for waiter, awaited in edges:
            self.waits_for[waiter].append(awaited)
            self.awaited_by[awaited].append(waiter)

    def behind(self, nodes: Iterable[int]) -> set[int]:
        """The ranks that wait for these nodes, directly or not."""
        seen, pending = set(), list(nodes)
        while pending:
            for waiter in self.awaited_by.get(pending.pop(), ()):
                if waiter not in seen:
                    seen.add(waiter)
                    pending.append(waiter)
        return {node for node in seen if node < self.ranks}

    def standoffs(self) -> list[set[int]]:
        """The sets of nodes that all wait for each other."""
        edges = [(waiter, node) for waiter, awaited in self.waits_for.items() for node in awaited]
        nodes, numbered = np.unique(np.array(edges, np.int64).reshape(-1, 2), return_inverse=True)
        cycle = cycles(len(nodes), numbered[:, 0], numbered[:, 1])
        return [set(members.tolist()) for _, members in by_key(cycle[cycle >= 0], nodes[cycle >= 0])]

    def loop(self, standoff: set[int], start: int) -> list[tuple[int, int, int]]:
        """A shortest cycle through one rank: each rank, its operation, and the rank that this waits for."""
        came_from: dict[int, int] = {}
        frontier = [start]
        for node in frontier:
            for other in self.waits_for[node]:
                if other in standoff and other not in came_from:
                    came_from[other] = node
                    frontier.append(other)
        steps: list[tuple[int, int, int]] = []
        rank = start
        while not steps or rank != start:
            node = came_from[rank]
            steps.append((came_from[node], node - self.ranks, rank))
            rank = came_from[node]
        return steps[::-1]
