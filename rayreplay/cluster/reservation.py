"""Holds nodes of a Ray cluster. While a request for nodes is pending, an autoscaler adds them."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from rayreplay.cluster.connection import Connection
from rayreplay.cluster.layout import NodeLayout, assign_nodes, fits, repack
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


class Placement(NamedTuple):
    """Where ranks are to start: those of `layout[i]` in bundle `bundles[i]`. A bundle is part of one node."""

    group: PlacementGroup
    layout: NodeLayout
    bundles: Sequence[int]
    gpus_per_rank: float


class Reservation(AbstractContextManager["Reservation"]):
    """The link to Ray, and the nodes that are held from `acquire` until `release` or `close`.

    It starts no ranks. Any number of `ActorGroup`s may run on it, one after another or on different nodes.
    """

    def __init__(self, options: Options, progress: Progress) -> None:
        self.backend = options.backend
        """`auto` becomes `gpu` or `cpu` at the first `acquire`."""
        self._options = options
        self._progress = progress
        self._connection: Connection | None = None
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
        if not self.connected:
            self.close()
        if self._connection is None:
            workers = min(sum(map(len, wanted)) + 1, _MOST_PRESTARTED_WORKERS)
            self._connection = Connection.acquire(self._options.address, workers=workers)
        if self.backend == "auto":
            asked = self._options.share_gpu or self._options.library
            self.backend = "gpu" if asked or not self._connection.private or _per_node("GPU") else "cpu"
            if self.backend == "cpu":
                self._progress.say(f"No GPU found: rehearsing on the cpu backend.{_missing_gpu_hint()}")
        if self._held is None or wanted != self._wanted:
            self.release()
            self._held, self._wanted = self._wait_for(wanted, can_grow=not self._connection.alone), wanted

    def place(self, wanted: NodeLayout, nodes: Sequence[int] | None = None) -> Placement:
        """Fit a layout onto the held nodes, or onto those listed, which are numbered from 0.

        The same arguments always put each rank on the same node.
        """
        if self._held is None:
            raise ReplayError("the reservation holds no nodes")
        held = dict(enumerate(map(len, self._held.layout)))
        capacities = held if nodes is None else {node: held[node] for node in nodes}
        layout = repack(wanted, list(capacities.values()))
        if layout is None:
            raise ReplayError(
                f"the reserved nodes have room for {plural(sum(capacities.values()), 'rank')}, "
                f"and the replay has {sum(map(len, wanted)):,}"
            )
        return self._held._replace(layout=layout, bundles=assign_nodes(layout, capacities))

    def release(self) -> None:
        """Give the nodes back, and stay connected."""
        held, self._held = self._held, None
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

    def _wait_for(self, wanted: NodeLayout, *, can_grow: bool) -> Placement:
        """Ask Ray for nodes, and wait until it has them. If no node can join, a shortage fails at once."""
        options, say, ranks = self._options, self._progress.say, sum(map(len, wanted))
        # --gpus-per-node is binding, except for the cpu backend on one machine: a rehearsal there should
        # accept the flags that the real run will get.
        binding = options.gpus_per_node is not None and not options.share_gpu and (self._gpu or can_grow)

        def possible(capacities: list[int]) -> NodeLayout | None:
            return None if binding and not fits(wanted, capacities) else repack(wanted, capacities)

        capacities = self._capacities(ranks)
        short_of_nodes = possible(capacities) is None
        if short_of_nodes and not can_grow:
            hint = _missing_gpu_hint() if self._gpu else ""
            raise InputError(self._shortage(wanted, can_grow=False) + hint)
        if not can_grow and not self._gpu:
            _check_processes_fit(ranks)

        began = changed = reminded = time.monotonic()
        limit_s = options.node_timeout if can_grow else min(options.node_timeout, _FIXED_CLUSTER_WAIT_S)
        pending = self._request(possible(capacities) or wanted)
        if short_of_nodes:
            say(f"Waiting up to {limit_s:g} s for nodes: {self._shortage(wanted)}")
        try:
            while not pending.group.wait(0.5):
                now, before, capacities = time.monotonic(), capacities, self._capacities(ranks)
                changed = now if capacities != before else changed
                other = None if fits(pending.layout, capacities) else possible(capacities)
                if other and (not short_of_nodes or now - changed > min(_GROWTH_PAUSE_S, limit_s / 2)):
                    remove_placement_group(pending.group)
                    pending, short_of_nodes = self._request(other), False
                elif now - began > limit_s:
                    reason = self._why_pending(pending.layout, capacities)
                    raise ReplayError(f"no room for the ranks after {limit_s:g} s (--node-timeout): {reason}")
                elif now - reminded > _REMIND_S:
                    reminded, reason = now, self._why_pending(pending.layout, capacities)
                    say(f"Still waiting after {now - began:.0f} s: {reason}")
        except BaseException:
            remove_placement_group(pending.group)
            raise
        return pending

    def _request(self, layout: NodeLayout) -> Placement:
        if not self._gpu:
            bundles, share = [{"CPU": _CPUS_PER_NODE} for _ in layout], 0.0
        elif self._options.share_gpu:
            ranks = len(layout[0])
            per_gpu = math.ceil(ranks / (self._options.gpus_per_node or max(_per_node("GPU"), default=1)))
            # Ray counts GPUs in ten-thousandths, and fills one GPU before it takes the next.
            bundles, share = [{"GPU": float(math.ceil(ranks / per_gpu))}], 10_000 // per_gpu / 10_000
        else:
            bundles, share = [{"GPU": float(len(node))} for node in layout], 1.0
        group = placement_group(bundles, strategy="STRICT_SPREAD")  # each bundle on a node of its own
        return Placement(group, layout, range(len(layout)), share)

    def _capacities(self, ranks: int) -> list[int]:
        """How many of the ranks each live node could take."""
        if not self._gpu:
            return [ranks for _ in _per_node("CPU")]
        if self._options.share_gpu:
            gpus_needed = min(self._options.gpus_per_node or 1, ranks)
            return [ranks for gpus in _per_node("GPU") if gpus >= gpus_needed]
        return _per_node("GPU")

    def _why_pending(self, layout: NodeLayout, capacities: list[int]) -> str:
        if fits(layout, capacities):
            resource = "GPUs" if self._gpu else "CPUs"
            return f"the {resource} are there, but another job or an open Session holds them."
        return self._shortage(layout)

    def _shortage(self, layout: NodeLayout, *, can_grow: bool = True) -> str:
        place = "the cluster" if can_grow else "this machine"
        nodes = plural(len(layout), "node")
        if not self._gpu:
            return f"the replay needs {nodes} with a CPU, and {place} has {len(_per_node('CPU'))}."
        have = _per_node("GPU")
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


def _per_node(resource: str) -> list[int]:
    """How much of a Ray resource each live node has, leaving out those that have none."""
    amounts = (node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"])
    return sorted(math.ceil(amount) for amount in amounts if amount)


def _missing_gpu_hint() -> str:
    if Path("/dev/kfd").exists():
        return " This machine has AMD's driver, but a recent Ray sees AMD GPUs only with the amdsmi package."
    return ""


def _check_processes_fit(ranks: int) -> None:
    memory_bytes = sum(_per_node("memory"))
    if ranks * _PROCESS_BYTES > memory_bytes:
        raise InputError(
            f"{plural(ranks, 'rank')} need about {format_size(ranks * _PROCESS_BYTES)} for their processes "
            f"alone, and Ray may use {format_size(memory_bytes)} here. Replay fewer with --ranks, "
            "or use a cluster"
        )
