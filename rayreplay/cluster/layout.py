"""Which ranks share a node. Plain functions over numbers: a dry run uses them without Ray."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from rayreplay.findings import name_ranks
from rayreplay.units import plural

NodeLayout = tuple[tuple[int, ...], ...]
"""The ranks of each node, in the order of its GPUs."""

_USUAL_NODE_SIZE = 8


def wanted_layout(ranks: pa.Table, *, per_node: int | None, share_gpu: bool) -> NodeLayout:
    """The log's own layout, unless the options ask for another."""
    everyone = range(len(ranks))
    if share_gpu:
        return (tuple(everyone),)  # ranks that share GPUs talk over loopback, so they need one node
    if per_node:
        return _cut(everyone, per_node)
    hosts: dict[str | None, list[int]] = {}
    for rank, host in enumerate(ranks["host"].to_pylist()):
        hosts.setdefault(host, []).append(rank)
    unknown = hosts.pop(None, [])
    nodes = [tuple(node) for node in hosts.values()]
    if unknown and len(ranks) <= _USUAL_NODE_SIZE and len(nodes) <= 1:
        return (tuple(everyone),)
    if unknown:
        # Launchers fill one host after another. If only ranks 0 and 9 are known, on different hosts, then
        # blocks of 8 agree with that, so ranks 0-7 and 8-15 are taken to share a host.
        for size in (_USUAL_NODE_SIZE, max(map(len, nodes), default=_USUAL_NODE_SIZE)):
            blocks = [{rank // size for rank in node} for node in nodes]
            if all(len(block) == 1 for block in blocks) and len(set().union(*blocks)) == len(nodes):
                return _cut(everyone, size)
    return tuple(sorted([*nodes, *_cut(unknown, _USUAL_NODE_SIZE)]))


def fits(layout: NodeLayout, capacities: Sequence[int]) -> bool:
    """Whether each node of the layout can have a real node to itself. A capacity is a number of ranks."""
    sizes = sorted(map(len, layout), reverse=True)
    return len(sizes) <= len(capacities) and all(map(int.__le__, sizes, sorted(capacities, reverse=True)))


def repack(layout: NodeLayout, capacities: Sequence[int]) -> NodeLayout | None:
    """The nearest layout that fits, or None if the ranks are too many.

    Ranks that share a node in `layout` stay together if that is possible for all of them. Four nodes
    of 2 ranks become two nodes of 4 on capacities [5, 5], but on [5, 3] the nodes are simply filled in turn.
    """
    if fits(layout, capacities):
        return layout
    if sum(capacities) < sum(map(len, layout)):
        return None
    capacities = sorted(capacities, reverse=True)
    for merged in range(2, len(layout) + 1):
        joined = tuple(sum(layout[first : first + merged], ()) for first in range(0, len(layout), merged))
        if fits(joined, capacities):
            return joined
    left, nodes = sum(layout, ()), []
    for size in capacities:
        if left:
            nodes.append(left[:size])
            left = left[size:]
    return tuple(nodes)


def assign_nodes(layout: NodeLayout, capacities: Mapping[int, int]) -> list[int]:
    """For each node of a layout that fits, the key of the real node that takes it.

    The largest goes on the largest, and so on. Nodes of equal size keep their order.
    """
    largest_first = sorted(range(len(layout)), key=lambda node: -len(layout[node]))
    chosen = dict(zip(largest_first, sorted(capacities, key=lambda node: -capacities[node]), strict=False))
    return [chosen[node] for node in range(len(layout))]


def describe(layout: NodeLayout, hosts: Sequence[str] = (), *, most: int = 8) -> str:
    """`2 nodes: ranks 0-7 on a; ranks 8-15 on b`."""
    places = [f" on {host}" for host in hosts] or [""] * len(layout)
    nodes = [name_ranks(node) + place for node, place in zip(layout[:most], places, strict=False)]
    more = f"; and {len(layout) - most:,} more" if len(layout) > most else ""
    return f"{plural(len(layout), 'node')}: {'; '.join(nodes)}{more}"


def _cut(ranks: Sequence[int], size: int) -> NodeLayout:
    return tuple(tuple(ranks[first : first + size]) for first in range(0, len(ranks), size))
