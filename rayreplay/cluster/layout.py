"""Which ranks share a node. Plain functions over numbers: a dry run uses them without Ray."""

from collections.abc import Sequence

import pyarrow as pa

from rayreplay.findings import name_ranks
from rayreplay.units import plural

NodeLayout = tuple[tuple[int, ...], ...]
"""The ranks of each node, in the order of its GPUs."""

_USUAL_NODE = 8


def wanted_layout(ranks: pa.Table, *, per_node: int | None, share_gpu: bool) -> NodeLayout:
    """The log's own layout, unless the options ask for another."""
    everyone = range(len(ranks))
    if share_gpu:
        return (tuple(everyone),)  # their sockets are on loopback
    if per_node:
        return _cut(everyone, per_node)
    hosts: dict[str | None, list[int]] = {}
    for rank, host in enumerate(ranks["host"].to_pylist()):
        hosts.setdefault(host, []).append(rank)
    unknown = hosts.pop(None, [])
    nodes = [tuple(node) for node in hosts.values()]
    if unknown and len(ranks) <= _USUAL_NODE and len(nodes) <= 1:
        return (tuple(everyone),)
    if unknown:
        # Launchers fill host after host, so try whether the known ranks agree with even blocks.
        for size in (_USUAL_NODE, max(map(len, nodes), default=_USUAL_NODE)):
            blocks = [{rank // size for rank in node} for node in nodes]
            if all(len(block) == 1 for block in blocks) and len(set().union(*blocks)) == len(nodes):
                return _cut(everyone, size)
    return tuple(sorted([*nodes, *_cut(unknown, _USUAL_NODE)]))


def fits(layout: NodeLayout, room: Sequence[int]) -> bool:
    """Whether nodes with room for so many ranks can each take one node of the layout."""
    sizes = sorted(map(len, layout), reverse=True)
    return len(sizes) <= len(room) and all(map(int.__le__, sizes, sorted(room, reverse=True)))


def repack(layout: NodeLayout, room: Sequence[int]) -> NodeLayout | None:
    """The nearest layout that fits, or None if the ranks are too many.

    Ranks that share a node in `layout` stay together if that is possible for all of them.
    """
    if fits(layout, room):
        return layout
    if sum(room) < sum(map(len, layout)):
        return None
    room = sorted(room, reverse=True)
    for merged in range(2, len(layout) + 1):
        joined = tuple(sum(layout[first : first + merged], ()) for first in range(0, len(layout), merged))
        if fits(joined, room):
            return joined
    left, nodes = sum(layout, ()), []
    for size in room:
        if left:
            nodes.append(left[:size])
            left = left[size:]
    return tuple(nodes)


def describe(layout: NodeLayout, hosts: Sequence[str] = (), *, most: int = 8) -> str:
    """`2 nodes: ranks 0-7 on a; ranks 8-15 on b`."""
    places = [f" on {host}" for host in hosts] or [""] * len(layout)
    nodes = [name_ranks(node) + place for node, place in zip(layout[:most], places, strict=False)]
    more = f"; and {len(layout) - most:,} more" if len(layout) > most else ""
    return f"{plural(len(layout), 'node')}: {'; '.join(nodes)}{more}"


def _cut(ranks: Sequence[int], size: int) -> NodeLayout:
    return tuple(tuple(ranks[first : first + size]) for first in range(0, len(ranks), size))
