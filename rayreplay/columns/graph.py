"""Graph algorithms on arrays of edges. Nodes are numbered from 0."""

import numpy as np

from rayreplay.columns.arrays import distinct, marked, runs


def components(size: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each node's connected component, numbered in the order of their lowest nodes."""
    root = np.arange(size)
    while (apart := left != right).any():
        left, right = left[apart], right[apart]
        np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(higher := root[root], root):
            root = higher
        left, right = root[left], root[right]
    return runs(root == np.arange(size))[root]


def _adjacency(size: int, tails: np.ndarray, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each node's distinct heads start, and those heads."""
    tails, heads = np.divmod(distinct(tails.astype(np.int64) * size + heads), max(size, 1))
    return np.concatenate([[0], np.cumsum(np.bincount(tails, minlength=size))]), heads


def condense(size: int, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's strongly connected component, and the longest chain of components that leads to it.

    A component is named by one of its nodes. This is Tarjan's algorithm, walking edges backwards so that
    a component is finished after all that precede it. It is a plain loop because a job's graph is as
    deep as it is large: a NumPy call per level would cost far more.
    """
    offsets, sources = _adjacency(size, after, before)
    components, levels = np.full(size, -1), np.zeros(size, np.int64)
    component, level, source = components.data, levels.data, sources.data
    cursor, end = offsets[:-1].copy().data, offsets[1:].data
    low = np.zeros(size, np.int64).data  # 0: not seen; else the lowest place on `unfinished` it reaches
    unfinished: list[int] = []
    path: list[int] = []
    for node in range(size):
        if low[node]:
            continue
        unfinished.append(node)
        low[node] = 1
        while True:
            lowest, depth = low[node], level[node]
            for edge in range(cursor[node], end[node]):
                other = source[edge]
                if component[other] >= 0:
                    if level[other] >= depth:
                        depth = level[other] + 1
                elif not low[other]:
                    low[node], level[node], cursor[node] = lowest, depth, edge
                    path.append(node)
                    unfinished.append(other)
                    node, low[other] = other, len(unfinished)
                    break
                elif low[other] < lowest:
                    lowest = low[other]
            else:
                low[node], level[node] = lowest, depth
                if lowest == len(unfinished):
                    component[unfinished.pop()] = node
                elif unfinished[lowest - 1] == node:
                    members = unfinished[lowest - 1 :]
                    del unfinished[lowest - 1 :]
                    depth = max([level[member] for member in members])
                    for member in members:
                        component[member], level[member] = node, depth
                if not path:
                    break
                node = path.pop()
    return components, levels


def cycles(size: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each node that is on a cycle, its strongly connected component; -1 for the rest."""
    while len(before):  # peel off loose ends while that is faster than the loop in `condense`
        inner = marked(after, size)[before] & marked(before, size)[after]
        before, after = before[inner], after[inner]
        if len(before) > 0.9 * len(inner):
            break
    used = marked(before, size) | marked(after, size)
    nodes, number = np.flatnonzero(used), runs(used)
    component, _ = condense(len(nodes), number[before], number[after])
    cyclic = (np.bincount(component)[component] > 1) | marked(before[before == after], size)[nodes]
    found = np.full(size, -1)
    found[nodes[cyclic]] = nodes[component[cyclic]]
    return found


def reachable(size: int, before: np.ndarray, after: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Which nodes are among `starts` or follow from them."""
    offsets, heads = _adjacency(size, before, after)
    reached = marked(starts, size)
    seen, offset, head = reached.data, offsets.data, heads.data
    pending = np.flatnonzero(reached).tolist()
    while pending:
        node = pending.pop()
        for other in head[offset[node] : offset[node + 1]]:
            if not seen[other]:
                seen[other] = True
                pending.append(other)
    return reached
