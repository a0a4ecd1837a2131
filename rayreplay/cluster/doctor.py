"""Probes every node of a cluster, and compares them."""

from dataclasses import dataclass

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayreplay.cluster.connection import Connection
from rayreplay.cluster.environment import apply
from rayreplay.cluster.nodes import ClusterNode, sorted_nodes
from rayreplay.model.run_info import SOCKET, socket_warning
from rayreplay.rank.probe import Probe, probe
from rayreplay.units import plural


@dataclass(frozen=True)
class ClusterProbe:
    nodes: list[Probe]
    problems: list[str]
    """Differences between nodes. Each node lists its own problems."""
    warnings: list[str]
    """What makes a replay slow, but may be intended."""


def probe_cluster(address: str | None, library: str | None, timeout_s: float) -> ClusterProbe:
    """Ray runs the probes, even on one machine, since what Ray sees of the GPUs is part of the answer."""
    connection = Connection.acquire(address, workers=1)
    try:
        nodes = [node for node in sorted_nodes(ray.nodes()) if node.alive]
        # Each probe gets a process of its own, which frees its GPU memory when it ends.
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_probe)
        strategies = [NodeAffinitySchedulingStrategy(node.node_id, soft=False) for node in nodes]
        pending = [task.options(scheduling_strategy=strategy).remote(library) for strategy in strategies]
        ray.wait(pending, num_returns=len(pending), timeout=timeout_s)
        probes = [_collect(answer, node, timeout_s) for answer, node in zip(pending, nodes, strict=True)]
    finally:
        connection.release()
    return ClusterProbe(probes, differences(probes), transport_warnings(probes))


def differences(probes: list[Probe]) -> list[str]:
    problems = []
    for name in sorted({name for found in probes for name in found.versions}):
        hosts: dict[str, str] = {}
        for found in probes:
            if name in found.versions:
                hosts.setdefault(found.versions[name], found.host)
        if len(hosts) > 1:
            listed = ", ".join(f"{version} on {host}" for version, host in hosts.items())
            problems.append(f"{name} differs between nodes ({listed}): install one version everywhere")
    return problems


def transport_warnings(probes: list[Probe]) -> list[str]:
    on_sockets = [found.host for found in probes if found.transport == SOCKET]
    return [socket_warning(on_sockets)] if on_sockets and sum(bool(one.gpus) for one in probes) > 1 else []


def _probe(library: str | None) -> Probe:
    apply({}, gpu=True)
    return probe(library)


def _collect(answer: ray.ObjectRef, node: ClusterNode, timeout_s: float) -> Probe:
    host = node.host
    try:
        found: Probe = ray.get(answer, timeout=0)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(answer, force=True)
        return Probe(host, problems=[f"no answer within {timeout_s:g} s: its GPU or driver may be hung"])
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1]
        return Probe(host, problems=[f"the probe failed ({reason}): install the driver's rayreplay there"])
    counted = node.gpus
    if counted != len(found.gpus) and not found.problems:
        found.problems.append(
            f"Ray counts {plural(counted, 'GPU')} here and the driver {len(found.gpus)}: "
            "check --num-gpus and the *_VISIBLE_DEVICES that Ray was started with. On AMD GPUs, Ray may "
            "ignore CUDA_VISIBLE_DEVICES although HIP obeys it"
        )
    return found
