"""A cluster's nodes in a fixed order, and which of them `--nodes` and `--exclude` allow. Needs no Ray."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rayreplay.errors import InputError
from rayreplay.units import first_few

_MOST_LISTED = 4


class ClusterNode(NamedTuple):
    node_id: str
    host: str
    address: str
    alive: bool
    cpus: int
    gpus: int
    memory_bytes: int

    @property
    def names(self) -> set[str]:
        """All that a user may call it, in lower case. `gpu7.example.org` is also `gpu7`."""
        host = self.host.lower()
        return {self.node_id, self.address, host, without_domain(host)}


def sorted_nodes(listed: Iterable[Mapping[str, Any]]) -> list[ClusterNode]:
    """The entries of `ray.nodes()`, sorted by host name, so that node2 comes before node10.

    Ray's own order and its node ids change whenever the cluster is started again. Names do not.
    """
    nodes = [
        ClusterNode(
            entry["NodeID"],
            entry["NodeManagerHostname"],
            entry["NodeManagerAddress"],
            entry["Alive"],
            *(math.ceil(entry["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory")),
        )
        for entry in listed
    ]
    return sorted(nodes, key=lambda node: (_natural(node.host), _natural(node.address), node.node_id))


def allowed_nodes(
    nodes: Sequence[ClusterNode], wanted: Sequence[str], excluded: Sequence[str]
) -> list[ClusterNode]:
    """The live nodes that are wanted and not excluded. If none is named as wanted, all are."""
    wanted_ids, excluded_ids = (
        {node_id for ids in _ids_by_name(nodes, names).values() for node_id in ids}
        for names in (wanted, excluded)
    )
    live = [node for node in nodes if node.alive and node.node_id not in excluded_ids]
    return [node for node in live if node.node_id in wanted_ids] if wanted else live


def check_names(nodes: Sequence[ClusterNode], wanted: Sequence[str], excluded: Sequence[str]) -> None:
    """Raise `InputError` for a name that is no node's. A node that has died may still be excluded."""
    live = [node for node in nodes if node.alive]
    for flag, names, among in (("--nodes", wanted, live), ("--exclude", excluded, nodes)):
        if unknown := [name for name, ids in _ids_by_name(among, names).items() if not ids]:
            hosts = list(dict.fromkeys(node.host for node in live))
            raise InputError(
                f"{flag}: no live node is called {first_few(unknown, _MOST_LISTED):.200}. "
                f"The cluster has {first_few(hosts, _MOST_LISTED)}"
            )


def _ids_by_name(nodes: Sequence[ClusterNode], names: Sequence[str]) -> dict[str, list[str]]:
    """The nodes that each name stands for. A host may run several nodes of Ray."""
    known: dict[str, list[str]] = {}
    for node in nodes:
        for name in node.names:
            known.setdefault(name, []).append(node.node_id)
    return {name: known.get(name.lower()) or known.get(without_domain(name.lower()), []) for name in names}


def without_domain(name: str) -> str:
    return name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0]


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
