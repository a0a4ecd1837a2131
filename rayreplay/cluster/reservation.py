"""Reserving nodes for the ranks. A pending reservation is what makes an autoscaler add nodes."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from rayreplay.cluster.layout import NodeLayout, fits, repack
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.request import Request
from rayreplay.errors import InputError, ReplayError
from rayreplay.units import format_size, plural

_REHEARSAL_CPUS = 0.1  # a token: the cpu backend's ranks may outnumber the cores
_PROCESS_BYTES = 100 << 20
_SETTLE_S = 90.0  # how long a cluster that could take another layout gets to grow into the wanted one
_ALONE_WAIT_S = 20.0
_REMIND_S = 15.0


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    """One bundle for each node of the layout."""
    layout: NodeLayout
    gpus_per_rank: float

    def release(self) -> None:
        remove_placement_group(self.group)


def gpus_present() -> int:
    return sum(_per_node("GPU"))


def missing_gpu_hint() -> str:
    if Path("/dev/kfd").exists():
        return " This machine has AMD's driver, but Ray sees AMD GPUs only with the amdsmi package installed."
    return ""


def reserve(
    wanted: NodeLayout, request: Request, *, gpu: bool, alone: bool, progress: Progress
) -> Reservation:
    """Wait until the cluster holds the wanted layout, or the nearest that its nodes allow.

    `alone` means that no node will join, so that a shortage is an error at once.
    """
    ranks = sum(map(len, wanted))
    # A rehearsal on one machine should accept the very flags that the real run will get.
    insist = request.gpus_per_node is not None and not request.share_gpu and (gpu or not alone)

    def possible(room: list[int]) -> NodeLayout | None:
        return (wanted if fits(wanted, room) else None) if insist else repack(wanted, room)

    room = _room(ranks, request, gpu)
    if alone and possible(room) is None:
        raise InputError(_shortage(wanted, request, gpu, alone=True) + missing_gpu_hint() * gpu)
    if alone and not gpu:
        _check_processes_fit(ranks)

    began = changed = reminded = time.monotonic()
    patience_s = min(request.node_timeout, _ALONE_WAIT_S) if alone else request.node_timeout
    placement = _ask(possible(room) or wanted, request, gpu)
    growing = possible(room) is None
    if growing:
        progress.say(f"Waiting up to {patience_s:g} s for nodes: {_shortage(wanted, request, gpu)}")
    try:
        while not placement.group.wait(0.5):
            now, before, room = time.monotonic(), room, _room(ranks, request, gpu)
            changed = now if room != before else changed
            other = None if fits(placement.layout, room) else possible(room)
            if other and (not growing or now - changed > min(_SETTLE_S, patience_s / 2)):
                placement.release()
                placement, growing = _ask(other, request, gpu), False
            elif now - began > patience_s:
                reason = _why_pending(placement.layout, room, request, gpu)
                raise ReplayError(f"no room for the ranks after {patience_s:g} s (--node-timeout): {reason}")
            elif now - reminded > _REMIND_S:
                reminded, reason = now, _why_pending(placement.layout, room, request, gpu)
                progress.say(f"Still waiting after {now - began:.0f} s: {reason}")
    except BaseException:
        placement.release()
        raise
    return placement


def _ask(layout: NodeLayout, request: Request, gpu: bool) -> Reservation:
    if not gpu:
        bundles, share = [{"CPU": _REHEARSAL_CPUS} for _ in layout], 0.0
    elif request.share_gpu:
        ranks = len(layout[0])
        per_gpu = math.ceil(ranks / (request.gpus_per_node or max(_per_node("GPU"), default=1)))
        # Ray counts in ten-thousandths, and fills one GPU before it takes the next.
        bundles, share = [{"GPU": float(math.ceil(ranks / per_gpu))}], 10_000 // per_gpu / 10_000
    else:
        bundles, share = [{"GPU": float(len(node))} for node in layout], 1.0
    return Reservation(placement_group(bundles, strategy="STRICT_SPREAD"), layout, share)


def _per_node(resource: str) -> list[int]:
    amounts = (node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"])
    return sorted(math.ceil(amount) for amount in amounts if amount)


def _room(ranks: int, request: Request, gpu: bool) -> list[int]:
    """How many ranks each live node could take."""
    if not gpu:
        return [ranks for _ in _per_node("CPU")]
    if request.share_gpu:
        return [ranks for gpus in _per_node("GPU") if gpus >= min(request.gpus_per_node or 1, ranks)]
    return _per_node("GPU")


def _check_processes_fit(ranks: int) -> None:
    memory_bytes = sum(_per_node("memory"))
    if ranks * _PROCESS_BYTES > memory_bytes:
        raise InputError(
            f"{plural(ranks, 'rank')} need about {format_size(ranks * _PROCESS_BYTES)} for their processes "
            f"alone, and Ray may use {format_size(memory_bytes)} here. Replay fewer with --ranks, "
            "or use a cluster"
        )


def _why_pending(layout: NodeLayout, room: list[int], request: Request, gpu: bool) -> str:
    if fits(layout, room):
        return f"the {'GPUs' if gpu else 'CPUs'} are there, but another job or an open Session holds them."
    return _shortage(layout, request, gpu)


def _shortage(layout: NodeLayout, request: Request, gpu: bool, *, alone: bool = False) -> str:
    place = "this machine" if alone else "the cluster"
    nodes = plural(len(layout), "node")
    if not gpu:
        return f"the replay needs {nodes} with a CPU, and {place} has {len(_per_node('CPU'))}."
    have = _per_node("GPU")
    needed = (request.gpus_per_node or 1) if request.share_gpu else sum(map(len, layout))
    remedies = ["--backend cpu rehearses without a GPU"]
    if not request.share_gpu:
        remedies.insert(0, "--share-gpu puts several ranks on one GPU")
    if sum(have) >= needed or not alone:
        remedies.append("--gpus-per-node sets the layout")
    if not have:
        remedies.append("`rayreplay doctor` shows why Ray sees none")
    where = f" on {plural(len(have), 'node')}" if have else ""
    return (
        f"the replay needs {plural(needed, 'GPU')} on {nodes}, and {place} has "
        f"{plural(sum(have), 'GPU')}{where}. {'; '.join(remedies)}."
    )
