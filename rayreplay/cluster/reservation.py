"""Holds nodes of a Ray cluster. While a request for nodes is pending, an autoscaler adds them."""

import inspect
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from rayreplay.cluster.connection import Connection
from rayreplay.cluster.layout import NodeLayout, assign_nodes, fits, repack
from rayreplay.cluster.nodes import ClusterNode, allowed_nodes, check_names, sorted_nodes
from rayreplay.cluster.progress import Progress
from rayreplay.errors import InputError, ReplayError
from rayreplay.model.options import Options
from rayreplay.units import format_size, plural

_MOST_PRESTARTED_WORKERS = 17
_CPUS_PER_NODE = 0.1  # the cpu backend asks for next to nothing, so that its ranks may outnumber the cores
_PROCESS_BYTES = 100 << 20
_GROWTH_PAUSE_S = 90.0  # after so long without a new node, settle for a layout that fits the nodes there are
_FIXED_CLUSTER_WAIT_S = 20.0
_REMIND_S = 15.0
_REORDER_WAIT_S = 5.0
_NODE_SHARE = 0.001  # of the resource `node:ADDRESS`, which each node has one of


class Placement(NamedTuple):
    """Where ranks are to start: those of `layout[i]` in bundle `bundles[i]`. A bundle is part of one node."""

    group: PlacementGroup
    layout: NodeLayout
    bundles: Sequence[int]
    gpus_per_rank: float
    gpus: Sequence[int] = ()
    """The GPUs that each node's ranks take, in order. If empty, those that Ray assigns."""
    hosts: Mapping[str, str] = {}
    """The host of each of the nodes, by Ray's id."""


class HeldNode(NamedTuple):
    """A node of a `Reservation`."""

    node_id: str
    host: str
    address: str
    gpus: int
    """How many of its GPUs are held."""
    all_gpus: bool
    """Whether it has no others."""
    ranks: int
    """How many ranks it has room for."""
    bundle: int


class Reservation(AbstractContextManager["Reservation"]):
    """The link to Ray, and the nodes that are held from `acquire` until `release` or `close`.

    It starts no ranks. Any number of `ActorGroup`s may run on it, one after another or on different nodes.
    """

    def __init__(self, options: Options, progress: Progress) -> None:
        self.backend = options.backend
        """`auto` becomes `gpu` or `cpu` at the first `acquire`."""
        self.nodes: list[HeldNode] = []
        """The nodes that are held, sorted by host name."""
        self._options = options
        self._progress = progress
        self._connection: Connection | None = None
        self._has_held = False
        self._wanted: NodeLayout = ()
        self._held: Placement | None = None

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def connected(self) -> bool:
        """False before the first `acquire`, after `close`, and once the caller has shut Ray down."""
        return self._connection is not None and self._connection.alive

    def acquire(self, wanted: NodeLayout) -> None:
        """Hold nodes for this layout, or for the nearest that the cluster allows, and no others."""
        self._connect(sum(map(len, wanted)))
        if self._held is None or wanted != self._wanted:
            self.release()
            self._keep(self._find_nodes(wanted))
            self._wanted = wanted

    def acquire_all(self, ranks_per_node: int = 1, *, least_nodes: int = 1) -> None:
        """Hold every live node that `--nodes` and `--exclude` allow, with all its GPUs.

        Without GPUs, or with `--share-gpu`, each node gets room for `ranks_per_node` ranks.
        """
        self._connect(ranks_per_node)
        self.release()
        nodes = self._usable(1)
        if not nodes:
            raise InputError(self._shortage(((0,),)))
        if len(nodes) < least_nodes:
            raise InputError(
                f"this takes at least {least_nodes} nodes, and only {nodes[0].host} can be used. "
                "Name a larger cluster with --address, or allow more nodes in --nodes and --exclude"
            )
        whole_gpus = self._gpu and not self._options.share_gpu
        sizes = [
            self._options.gpus_per_node or (node.gpus if whole_gpus else ranks_per_node) for node in nodes
        ]
        ends = itertools.accumulate(sizes)
        layout = tuple(tuple(range(end - size, end)) for size, end in zip(sizes, ends, strict=True))
        self._keep(self._wait_for(layout, pin=True))
        self._wanted = layout

    def place(
        self, wanted: NodeLayout, nodes: Sequence[int] | None = None, gpus: Sequence[int] = ()
    ) -> Placement:
        """Fit a layout onto the held nodes, or onto those at the listed positions of `self.nodes`.

        The same arguments always put each rank on the same node. `gpus` limits each node to those GPUs.
        """
        if self._held is None:
            raise ReplayError("the reservation holds no nodes")
        capacities = {}
        for index in range(len(self.nodes)) if nodes is None else nodes:
            node = self.nodes[index]
            if gpus and not (node.all_gpus and all(0 <= gpu < node.gpus for gpu in gpus)):
                raise ReplayError(f"cannot choose GPUs {list(gpus)} of {node.host}: they are not all held")
            capacities[index] = min(len(gpus) or node.ranks, node.ranks)
        layout = repack(wanted, list(capacities.values()))
        if layout is None:
            raise ReplayError(
                f"the reserved nodes have room for {plural(sum(capacities.values()), 'rank')}, "
                f"and the replay has {sum(map(len, wanted)):,}"
            )
        chosen = [self.nodes[index] for index in assign_nodes(layout, capacities)]
        bundles, hosts = [node.bundle for node in chosen], {node.node_id: node.host for node in chosen}
        return self._held._replace(layout=layout, bundles=bundles, gpus=gpus, hosts=hosts)

    def release(self) -> None:
        """Give the nodes back, and stay connected."""
        held, self._held, self.nodes = self._held, None, []
        if held and self.connected:
            remove_placement_group(held.group)

    def close(self) -> None:
        try:
            self.release()
        finally:
            connection, self._connection = self._connection, None
            if connection:
                connection.release()

    @property
    def _gpu(self) -> bool:
        return self.backend == "gpu"

    def _connect(self, ranks: int) -> None:
        if not self.connected:
            self.close()
        if self._connection is None:
            workers = min(ranks + 1, _MOST_PRESTARTED_WORKERS)
            self._connection = Connection.acquire(self._options.address, workers=workers)
        if not self._has_held:  # later on, a named node may have been lost
            check_names(sorted_nodes(ray.nodes()), self._options.nodes or (), self._options.exclude or ())
        if self.backend == "auto":
            asked = self._options.share_gpu or self._options.library
            has_gpus = any(node.gpus for node in self._allowed())
            self.backend = "gpu" if asked or not self._connection.private or has_gpus else "cpu"
            if self.backend == "cpu":
                self._progress.say(f"No GPU found: rehearsing on the cpu backend.{_missing_gpu_hint()}")

    def _find_nodes(self, wanted: NodeLayout) -> Placement:
        """Let Ray choose, since it knows which nodes are free. Pin the bundles only where that goes wrong."""
        if self._options.nodes:
            return self._wait_for(wanted, pin=True)
        held = self._wait_for(wanted, pin=False)
        taken = _bundles_by_node(held.group)
        nodes = [node for node in self._allowed() if node.node_id in taken]
        if len(nodes) < len(taken):  # an old Ray cannot be told which nodes to avoid
            remove_placement_group(held.group)
            return self._wait_for(wanted, pin=True)
        in_order = self._choose(held.layout, nodes)
        sizes = [len(ranks) for ranks in held.layout]
        if not self._gpu or sizes == [sizes[taken[node.node_id]] for node in in_order]:
            return held
        # With 8 GPUs on one node and 4 on another, Ray takes the 8 from either. They should be the first's.
        remove_placement_group(held.group)
        held = self._request(held.layout, in_order)
        if held.group.wait(_REORDER_WAIT_S):
            return held
        remove_placement_group(held.group)
        return self._wait_for(wanted, pin=bool(self._options.exclude))

    def _keep(self, held: Placement) -> None:
        self._held, self._has_held = held, True
        taken = _bundles_by_node(held.group)
        nodes = [node for node in sorted_nodes(ray.nodes()) if node.node_id in taken]
        allowed = {node.node_id for node in self._allowed()}
        if others := [node.host for node in nodes if node.alive and node.node_id not in allowed]:
            self.release()
            raise ReplayError(
                f"Ray {ray.__version__} cannot tell apart the nodes that share the address of {others[0]}: "
                "let --nodes and --exclude name all of them or none, or upgrade Ray"
            )
        for position, node in enumerate(nodes):
            bundle = taken[node.node_id]
            # The cpu backend's bundles are all alike, so any of them can take any node's ranks.
            ranks = len(held.layout[bundle if self._gpu else position])
            gpus = math.ceil(round(ranks * held.gpus_per_rank, 4))
            self.nodes.append(
                HeldNode(node.node_id, node.host, node.address, gpus, gpus == node.gpus, ranks, bundle)
            )

    def _wait_for(self, wanted: NodeLayout, *, pin: bool) -> Placement:
        """Ask Ray for nodes, and wait until it has them. If no node can join, a shortage fails at once.

        With `pin`, it asks for particular nodes, and for none while there are too few.
        """
        options, say, ranks = self._options, self._progress.say, sum(map(len, wanted))
        can_grow = not (self._connection and self._connection.alone)
        # --gpus-per-node is binding, except for the cpu backend on one machine: a rehearsal there should
        # accept the flags that the real run will get.
        binding = options.gpus_per_node is not None and not options.share_gpu and (self._gpu or can_grow)

        def possible(capacities: list[int]) -> NodeLayout | None:
            return None if binding and not fits(wanted, capacities) else repack(wanted, capacities)

        def request(layout: NodeLayout) -> Placement | None:
            if not pin:
                return self._request(layout)
            return self._request(layout, self._choose(layout, nodes)) if fits(layout, capacities) else None

        nodes = self._usable(ranks)
        capacities = self._capacities(nodes, ranks)
        short_of_nodes = possible(capacities) is None
        if short_of_nodes and (not can_grow or (options.nodes and not self._has_held)):
            hint = _missing_gpu_hint() if self._gpu else ""
            raise InputError(self._shortage(wanted, can_grow=can_grow) + hint)
        if not can_grow and not self._gpu:
            _check_processes_fit(ranks, sum(node.memory_bytes for node in nodes))

        began = changed = reminded = time.monotonic()
        limit_s = options.node_timeout if can_grow else min(options.node_timeout, _FIXED_CLUSTER_WAIT_S)
        layout = possible(capacities) or wanted
        pending = request(layout)
        if short_of_nodes:
            say(f"Waiting up to {limit_s:g} s for nodes: {self._shortage(wanted)}")
        try:
            while not (pending and pending.group.wait(0.5)):
                time.sleep(0 if pending else 0.5)
                now, before, nodes = time.monotonic(), nodes, self._usable(ranks)
                capacities = self._capacities(nodes, ranks)
                changed = now if nodes != before else changed
                other = None if fits(layout, capacities) else possible(capacities)
                settle = other and (not short_of_nodes or now - changed > min(_GROWTH_PAUSE_S, limit_s / 2))
                if settle or (pin and nodes != before):
                    if pending:
                        remove_placement_group(pending.group)
                    if other and settle:
                        layout, short_of_nodes = other, False
                    pending = request(layout)
                elif now - began > limit_s:
                    reason = self._why_pending(layout, capacities)
                    raise ReplayError(f"no room for the ranks after {limit_s:g} s (--node-timeout): {reason}")
                elif now - reminded > _REMIND_S:
                    reminded, reason = now, self._why_pending(layout, capacities)
                    say(f"Still waiting after {now - began:.0f} s: {reason}")
        except BaseException:
            if pending:
                remove_placement_group(pending.group)
            raise
        return pending

    def _request(self, layout: NodeLayout, pinned: Sequence[ClusterNode] = ()) -> Placement:
        """Ask for a bundle for each node of the layout: on `pinned[i]`, or anywhere that is not excluded."""
        if not self._gpu:
            bundles, share = [{"CPU": _CPUS_PER_NODE} for _ in layout], 0.0
        elif self._options.share_gpu:
            ranks = len(layout[0])
            most_gpus = max((node.gpus for node in self._allowed()), default=0) or 1
            per_gpu = math.ceil(ranks / (self._options.gpus_per_node or most_gpus))
            # Ray counts GPUs in ten-thousandths, and fills one GPU before it takes the next.
            bundles = [{"GPU": float(math.ceil(ranks / per_gpu))} for _ in layout]
            share = 10_000 // per_gpu / 10_000
        else:
            bundles, share = [{"GPU": float(len(node))} for node in layout], 1.0

        # Every Ray can pin a bundle to an address. Only a recent one knows labels, such as a node's id.
        for bundle, node in zip(bundles, pinned, strict=False):
            bundle[f"node:{node.address}"] = _NODE_SHARE
        selectors = [node.node_id for node in pinned]
        if not pinned and self._options.exclude:
            allowed = {node.node_id for node in self._allowed()}
            excluded = [node["NodeID"] for node in ray.nodes() if node["NodeID"] not in allowed]
            selectors = [f"!in({','.join(excluded)})"] * len(bundles) if excluded else []
        labels: dict[str, Any] = {}
        if selectors and "bundle_label_selector" in inspect.signature(placement_group).parameters:
            labels["bundle_label_selector"] = [{"ray.io/node-id": selector} for selector in selectors]
        group = placement_group(bundles, strategy="STRICT_SPREAD", **labels)  # a node for each bundle
        return Placement(group, layout, range(len(layout)), share)

    def _allowed(self) -> list[ClusterNode]:
        nodes = sorted_nodes(ray.nodes())
        return allowed_nodes(nodes, self._options.nodes or (), self._options.exclude or ())

    def _usable(self, ranks: int) -> list[ClusterNode]:
        """The allowed nodes that could take some of the ranks."""
        if not self._gpu:
            return [node for node in self._allowed() if node.cpus]
        gpus_needed = min(self._options.gpus_per_node or 1, ranks) if self._options.share_gpu else 1
        return [node for node in self._allowed() if node.gpus >= gpus_needed]

    def _capacities(self, nodes: Sequence[ClusterNode], ranks: int) -> list[int]:
        """How many of the ranks each node could take."""
        return [node.gpus if self._gpu and not self._options.share_gpu else ranks for node in nodes]

    def _choose(self, layout: NodeLayout, nodes: Sequence[ClusterNode]) -> list[ClusterNode]:
        """For each node of the layout, the one of `nodes` that should take it."""
        capacities = self._capacities(nodes, sum(map(len, layout)))
        return [nodes[index] for index in assign_nodes(layout, dict(enumerate(capacities)))]

    def _why_pending(self, layout: NodeLayout, capacities: list[int]) -> str:
        if fits(layout, capacities):
            resource = "GPUs" if self._gpu else "CPUs"
            return f"the {resource} are there, but another job or an open Session holds them."
        return self._shortage(layout)

    def _shortage(self, layout: NodeLayout, *, can_grow: bool = True) -> str:
        place = "the cluster" if can_grow else "this machine"
        if self._options.nodes or self._options.exclude:
            place = "what --nodes names" if self._options.nodes else "what --exclude leaves"
        nodes = plural(len(layout), "node")
        if not self._gpu:
            return f"the replay needs {nodes} with a CPU, and {place} has {len(self._usable(1))}."
        have = [node.gpus for node in self._allowed() if node.gpus]
        needed = (self._options.gpus_per_node or 1) if self._options.share_gpu else sum(map(len, layout))
        remedies = ["--backend cpu rehearses without a GPU"]
        if not self._options.share_gpu:
            remedies.insert(0, "--share-gpu puts several ranks on one GPU")
        if sum(have) >= needed or can_grow:
            remedies.append("--gpus-per-node sets the layout")
        if not have:
            remedies.append("`rayreplay doctor` shows why Ray sees none")
        where = f" on {plural(len(have), 'node')}" if have else ""
        return (
            f"the replay needs {plural(needed, 'GPU')} on {nodes}, and {place} has "
            f"{plural(sum(have), 'GPU')}{where}. {'; '.join(remedies)}."
        )


def _bundles_by_node(group: PlacementGroup) -> dict[str, int]:
    """Where Ray has put a placement group's bundles."""
    return {node: bundle for bundle, node in placement_group_table(group)["bundles_to_node_id"].items()}


def _missing_gpu_hint() -> str:
    if Path("/dev/kfd").exists():
        return " This machine has AMD's driver, but a recent Ray sees AMD GPUs only with the amdsmi package."
    return ""


def _check_processes_fit(ranks: int, memory_bytes: int) -> None:
    if ranks * _PROCESS_BYTES > memory_bytes:
        raise InputError(
            f"{plural(ranks, 'rank')} need about {format_size(ranks * _PROCESS_BYTES)} for their processes "
            f"alone, and Ray may use {format_size(memory_bytes)} here. Replay fewer with --ranks, "
            "or use a cluster"
        )
