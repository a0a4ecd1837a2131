"""Probes every node of a cluster, and compares them."""

from dataclasses import dataclass

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayreplay.cluster.connection import Connection
from rayreplay.cluster.environment import apply
from rayreplay.rank.probe import Probe, probe
from rayreplay.units import plural


@dataclass(frozen=True)
class ClusterProbe:
    nodes: list[Probe]
    problems: list[str]
    """Differences between nodes. Each node lists its own problems."""


def probe_cluster(address: str | None, library: str | None, timeout_s: float) -> ClusterProbe:
    """Ray runs the probes, even on one machine, since what Ray sees of the GPUs is part of the answer."""
    connection = Connection.acquire(address, workers=1)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        # Each probe gets a process of its own, which frees its GPU memory when it ends.
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_probe)
        strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        pending = [task.options(scheduling_strategy=strategy).remote(library) for strategy in strategies]
        ray.wait(pending, num_returns=len(pending), timeout=timeout_s)
        probes = [_collect(answer, node, timeout_s) for answer, node in zip(pending, nodes, strict=True)]
    finally:
        connection.release()
    return ClusterProbe(probes, differences(probes))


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


def _probe(library: str | None) -> Probe:
    apply({}, gpu=True)
    return probe(library)


def _collect(answer: ray.ObjectRef, node: dict, timeout_s: float) -> Probe:
    host = node["NodeManagerHostname"]
    try:
        found: Probe = ray.get(answer, timeout=0)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(answer, force=True)
        return Probe(host, problems=[f"no answer within {timeout_s:g} s: its GPU or driver may be hung"])
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1]
        return Probe(host, problems=[f"the probe failed ({reason}): install the driver's rayreplay there"])
    counted = int(node["Resources"].get("GPU", 0))
    if counted != len(found.gpus) and not found.problems:
        found.problems.append(
            f"Ray counts {plural(counted, 'GPU')} here and the driver {len(found.gpus)}: "
            "check --num-gpus and the *_VISIBLE_DEVICES that Ray was started with"
        )
    return found
