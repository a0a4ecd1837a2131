"""Graph algorithms on arrays of edges. Nodes are numbered from 0.

Importing SciPy's graph package takes about 0.2 s, and a whole `rayreplay check` of a small log takes less
than 0.5 s. So SciPy does the one hard job, strongly connected components, and is imported only for a large
graph that may have a cycle. What every check needs is written out here, in a few lines each.
"""

import numpy as np

from rayreplay.columns.arrays import distinct, first_rows, marked, runs, spread

_WIDE_LEVEL = 200
_FEW_NODES = 256
"""Up to this size, a table of all paths takes a few milliseconds: far less than importing SciPy."""


def components(size: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each node's connected component, numbered in the order of their lowest nodes."""
    root = np.arange(size)
    while (apart := left != right).any():
        # Point the higher end of each edge at the lower end, then follow the pointers as far as they go.
        left, right = left[apart], right[apart]
        np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(higher := root[root], root):
            root = higher
        left, right = root[left], root[right]
    return runs(root == np.arange(size))[root]


def condense(size: int, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's strongly connected component, and the longest chain of components that leads to it.

    A component is named by its lowest node. With the edges 0->1, 1->2, 2->1 and 2->3, the components are
    [0, 1, 1, 3] and the chains have the lengths [0, 1, 1, 2].
    """
    component = np.arange(size)
    level, unreached = _longest_chains(size, before, after)
    if unreached.any():
        cycle = cycles(size, before[unreached[before]], after[unreached[before]])
        component = np.where(cycle >= 0, cycle, component)
        before, after = component[before], component[after]
        level, _ = _longest_chains(size, before[before != after], after[before != after])
    return component, level[component]


def cycles(size: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each node on a cycle, the lowest node of its strongly connected component; -1 for the rest."""
    # A cycle has no edge that starts where none ends, or ends where none starts. Drop those, round after
    # round, until a round gains little. What is left is usually nothing, or the few calls of a deadlock.
    while len(before):
        inner = marked(after, size)[before] & marked(before, size)[after]
        before, after = before[inner], after[inner]
        if len(before) > 0.9 * len(inner) and (inner.all() or len(before) > _FEW_NODES):
            break
    used = marked(before, size) | marked(after, size)
    nodes, number = np.flatnonzero(used), runs(used)
    component = _strong_components(len(nodes), number[before], number[after])
    cyclic = (np.bincount(component)[component] > 1) | marked(before[before == after], size)[nodes]
    found = np.full(size, -1)
    found[nodes[cyclic]] = nodes[component[cyclic]]
    return found


def reachable(size: int, before: np.ndarray, after: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Which nodes are among `starts` or follow from them."""
    offsets, followers = _adjacency(size, before, after)
    reached = marked(starts, size)
    seen, offset, follower = reached.data, offsets.data, followers.data
    pending = np.flatnonzero(reached).tolist()
    while pending:
        node = pending.pop()
        for other in follower[offset[node] : offset[node + 1]]:
            if not seen[other]:
                seen[other] = True
                pending.append(other)
    return reached


def _adjacency(size: int, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that directly follow node `n` are `followers[offsets[n] : offsets[n + 1]]`, once each."""
    nodes, followers = np.divmod(distinct(before.astype(np.int64) * size + after), max(size, 1))
    return np.concatenate([[0], np.cumsum(np.bincount(nodes, minlength=size))]), followers


def _longest_chains(size: int, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The number of edges in the longest path to each node, and which nodes lie on or behind a cycle.

    This is Kahn's topological sort, which SciPy lacks. A small job's graph is about as deep as it is large,
    so a NumPy call for each level would cost far more than a plain loop. The loop indexes memory views
    (`.data`), which give Python integers several times faster than arrays do.
    """
    offsets, followers = _adjacency(size, before, after)
    levels, unvisited_edges = np.zeros(size, np.int64), np.bincount(followers, minlength=size)
    level, unvisited, offset, follower = levels.data, unvisited_edges.data, offsets.data, followers.data
    ready, depth = np.flatnonzero(unvisited_edges == 0).tolist(), 0
    while ready:
        previous, ready, depth = ready, [], depth + 1
        if len(previous) > _WIDE_LEVEL:
            nodes = np.array(previous)
            node_of_edge, nth = spread(offsets[nodes + 1] - offsets[nodes])
            others = followers[offsets[nodes][node_of_edge] + nth]
            np.subtract.at(unvisited_edges, others, 1)
            others = distinct(others[unvisited_edges[others] == 0])
            levels[others], ready = depth, others.tolist()
            continue
        for node in previous:
            for other in follower[offset[node] : offset[node + 1]]:
                unvisited[other] -= 1
                if not unvisited[other]:
                    level[other] = depth
                    ready.append(other)
    return levels, unvisited_edges > 0


def _strong_components(size: int, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each node, the lowest node that it both leads to and follows from, itself included."""
    if size > _FEW_NODES:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        edges = coo_array(
            (np.ones(len(before)), (before.astype(np.int32), after.astype(np.int32))), (size, size)
        )
        count, labels = connected_components(edges, connection="strong")
        return first_rows(labels, count)[labels]
    path = np.eye(size, dtype=bool)
    path[before, after] = True
    for middle in range(size):
        path[path[:, middle]] |= path[middle]
    return np.where(path & path.T, np.arange(size), size).min(axis=1, initial=size)
