"""What the barrier and the start-up cost. From the repository's root: python -m benchmarks.barrier

Ray nodes are processes on this machine, so the figures between nodes leave out the network.
"""

import argparse
import contextlib
import os
import statistics
import threading
import time
import uuid
from collections.abc import Iterator

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayreplay.api.trace import load
from rayreplay.cluster.barrier import BarrierMember, ClusterBarrier, barrier_members
from rayreplay.cluster.connection import Connection
from rayreplay.cluster.engine import Engine
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.rendezvous import RayTransport, Rendezvous
from rayreplay.columns.tables import array
from rayreplay.model.options import Options
from rayreplay.rank.contract import Settings
from tests.clusters import ManyNodes, all_reduces

BATCHES = 7


def time_barrier(member: BarrierMember, rendezvous: object, rounds: int) -> float:
    """Microseconds for one barrier: the median over batches of back-to-back rounds."""
    stop = threading.Event()
    barrier = ClusterBarrier(member, RayTransport(rendezvous, stop), stop, spin=True)
    batches = []
    for _ in range(1 + BATCHES):
        began = time.perf_counter()
        for _ in range(rounds):
            barrier.wait()
        batches.append((time.perf_counter() - began) / rounds * 1e6)
    return statistics.median(batches[1:])


@ray.remote(num_cpus=0, enable_task_events=False)
class Timer:
    def measure(self, member: BarrierMember, rendezvous: object, rounds: int) -> float:
        return time_barrier(member, rendezvous, rounds)


def barrier_us(*, ranks: int, nodes: int, through_ray: bool = False) -> float:
    layout = tuple(tuple(range(first, first + ranks // nodes)) for first in range(0, ranks, ranks // nodes))
    by_rank = barrier_members(layout, f"rayreplay-{uuid.uuid4().hex}", through_ray=through_ray)
    rendezvous = ray.remote(Rendezvous).options(num_cpus=0, enable_task_events=False).remote()
    ids = [node["NodeID"] for node in ray.nodes()]
    timers = [
        Timer.options(scheduling_strategy=NodeAffinitySchedulingStrategy(ids[node], soft=False)).remote()
        for node, members in enumerate(layout)
        for _ in members
    ]
    rounds = 2000 if by_rank[0].tight else 30
    times = [timer.measure.remote(by_rank[rank], rendezvous, rounds) for rank, timer in enumerate(timers)]
    return max(ray.get(times, timeout=300))


@contextlib.contextmanager
def private_ray(workers: int) -> Iterator[float]:
    """A Ray as `rayreplay run` starts it. Yields the seconds that took."""
    began = time.time()
    connection = Connection.acquire("local", workers=workers)
    try:
        yield time.time() - began
    finally:
        connection.release()


def start_up(backend: str) -> None:
    plan = load(all_reduces(ranks=8, calls=1, count=1024))._plan
    options = Options(backend="gpu", share_gpu=True) if backend == "gpu" else Options(backend="cpu")
    with private_ray(9) as ray_s, Engine(options, Progress(shown=False)) as engine:
        print(f"starting Ray: {ray_s:.1f} s")
        for label in ("from a running Ray to the first call", "to the first call of a second replay"):
            began = time.time()
            rows = engine.measure(plan, Settings())
            print(f"{label}, 8 {backend} ranks: {array(rows, 'start_us').min() / 1e6 - began:.2f} s")


def crowded() -> None:
    plan = load(all_reduces(ranks=16, calls=200, count=1024))._plan
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Ray's processes inherit it
    with Engine(Options(backend="cpu", address="local"), Progress(shown=False)) as engine:
        starts = array(engine.measure(plan, Settings()), "start_us")[::16] / 1e3
    gaps = starts[1:] - starts[:-1]
    print(f"16 cpu ranks on two cores: {statistics.median(gaps):.0f} ms a call, {gaps.max():.0f} ms at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="cpu", help="for the start-up figure")
    backend = parser.parse_args().backend
    print(f"{len(os.sched_getaffinity(0))} cores, Ray {ray.__version__}")
    with ManyNodes() as cluster, pytest.MonkeyPatch.context() as variables:
        cluster.add_node()
        cluster.point_at(variables)
        with cluster.joined():
            for ranks in (1, 2, 8):
                print(f"shared memory, {ranks} on one node: {barrier_us(ranks=ranks, nodes=1):.1f} µs")
            print(f"8 ranks on two Ray nodes: {barrier_us(ranks=8, nodes=2):.0f} µs")
            print(f"--barrier ray, 8 ranks: {barrier_us(ranks=8, nodes=1, through_ray=True):.0f} µs")
    start_up(backend)
    crowded()


if __name__ == "__main__":
    main()
