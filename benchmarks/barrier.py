"""What the barrier, the start-up, and the driver's planning and polling cost.

    python -m benchmarks.barrier [PART...]        (from the repository's root)

The nodes are processes on this machine that talk over loopback, so no network card is in the figures. MPI's
barrier is measured beside ours if `mpirun` (Open MPI) and mpi4py are installed.
"""

import argparse
import contextlib
import importlib.util
import os
import pickle
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import ray

from rayreplay.api.session import Session
from rayreplay.api.trace import load
from rayreplay.cluster.barrier import BarrierMember, ClusterBarrier, barrier_members
from rayreplay.cluster.connection import Connection
from rayreplay.cluster.engine import Engine
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.rendezvous import RayTransport, Rendezvous
from rayreplay.columns.tables import array
from rayreplay.model.options import Options
from rayreplay.rank.contract import Settings
from rayreplay.rank.schedule import Schedule
from tests.clusters import all_reduces
from tests.jobs import DIALECTS, generate, log_text

BATCHES = 7
ROUNDS = 1000
MOST_LATE_S = 300e-6


class Measured(NamedTuple):
    """One rank's figures."""

    barrier_us: float
    """The median over batches of barriers back to back."""
    left_us: list[float]
    """When it left each of some barriers that the ranks came to at random times. All read one clock."""


def measure(wait: Callable[[], None], rounds: int) -> Measured:
    batches, left_us = [], []
    for _ in range(1 + BATCHES):
        began = time.perf_counter()
        for _ in range(rounds):
            wait()
        batches.append((time.perf_counter() - began) / rounds * 1e6)
    for _ in range(rounds):
        due = time.perf_counter() + random.uniform(0, MOST_LATE_S)
        while time.perf_counter() < due:
            pass
        wait()
        left_us.append(time.perf_counter() * 1e6)
    return Measured(statistics.median(batches[1:]), left_us)


def summary(ranks: list[Measured]) -> str:
    median, p95 = np.percentile(np.ptp([rank.left_us for rank in ranks], axis=0), [50, 95])
    return f"{max(rank.barrier_us for rank in ranks):,.1f} µs, skew {median:,.1f} µs (p95 {p95:,.1f})"


@ray.remote(num_cpus=0, enable_task_events=False)
class Timer:
    def measure(self, member: BarrierMember, rendezvous: object, rounds: int) -> tuple[float, list[float]]:
        stop = threading.Event()
        barrier = ClusterBarrier(member, RayTransport(rendezvous, stop), stop, spin=True)
        assert barrier.info.unreachable is None
        return tuple(measure(barrier.wait, rounds))


def ours(timers: list, nodes: int, per_node: int, *, through_ray: bool = False) -> str:
    layout = tuple(tuple(range(node * per_node, (node + 1) * per_node)) for node in range(nodes))
    members = barrier_members(layout, f"rayreplay-{uuid.uuid4().hex}", through_ray=through_ray)
    rendezvous = ray.remote(Rendezvous).options(num_cpus=0, enable_task_events=False).remote()
    rounds = 30 if through_ray else ROUNDS
    results = [timers[rank].measure.remote(member, rendezvous, rounds) for rank, member in members.items()]
    return summary([Measured(*result) for result in ray.get(results, timeout=300)])


def mpi(ranks: int) -> str:
    """Open MPI's barrier, with TCP as its only transport."""
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        return "not installed"
    command = [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)),
        *("--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"),
        *("--mca", "coll", "tuned,basic,libnbc,self"),
        *(sys.executable, "-c", "from benchmarks.barrier import mpi_rank; mpi_rank()"),
    ]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout.strip()


def mpi_rank() -> None:
    from mpi4py import MPI

    if ranks := MPI.COMM_WORLD.gather(measure(MPI.COMM_WORLD.Barrier, ROUNDS)):
        print(summary(ranks))


@contextlib.contextmanager
def private_ray(workers: int) -> Iterator[float]:
    """A Ray as `rayreplay run` starts it. Yields the seconds that took."""
    began = time.time()
    connection = Connection.acquire("local", workers=workers)
    try:
        yield time.time() - began
    finally:
        connection.release()


def barriers(arguments: argparse.Namespace) -> None:
    """Skew is the time from the first rank's leaving a barrier to the last one's."""
    most = arguments.ranks
    with private_ray(most + 1):
        timers = [Timer.remote() for _ in range(most)]
        for nodes, per_node in dict.fromkeys([(1, most), (2, 1), (2, most // 2), (most - 2, 1), (most, 1)]):
            if nodes:
                print(f"{nodes} nodes x {per_node} ranks: {ours(timers, nodes, per_node)}")
        print(f"--barrier ray, {most} ranks: {ours(timers, 1, most, through_ray=True)}")
        for ranks in dict.fromkeys([2, most]):
            print(f"MPI over TCP, {ranks} ranks: {mpi(ranks)}")


def start_up(arguments: argparse.Namespace) -> None:
    backend, ranks = arguments.backend, arguments.ranks
    plan = load(all_reduces(ranks=ranks, calls=1, count=1024))._plan
    options = Options(backend="gpu", share_gpu=True) if backend == "gpu" else Options(backend="cpu")
    with private_ray(ranks + 1) as ray_s, Engine(options, Progress(shown=False)) as engine:
        print(f"starting Ray: {ray_s:.1f} s")
        for label in ("from a running Ray to the first call", "to the first call of a second replay"):
            began = time.time()
            rows = engine.measure(plan, Settings())
            print(f"{label}, {ranks} {backend} ranks: {array(rows, 'start_us').min() / 1e6 - began:.2f} s")


def polling(arguments: argparse.Namespace) -> None:
    """The driver's CPU time, in all its threads, for polls of real ranks that have nothing to report."""
    ranks, rounds = arguments.ranks, 200
    with Session(all_reduces(ranks=ranks), backend="cpu", address="local", progress=False) as session:
        group = session._engine._ranks
        began = time.process_time()
        for _ in range(rounds):
            group._poll(set(range(ranks)), 0, deadline_s=60)
        print(f"one poll: {(time.process_time() - began) / rounds / ranks * 1e6:.0f} µs of the driver's CPU")


def planning(arguments: argparse.Namespace) -> None:
    """The driver's CPU time before a replay starts. `--dry-run` does all but the last part."""
    for ranks in (1024, 4096):
        job = generate(0, data=ranks // 64, tensor=8, pipeline=8, p2p=False)
        with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
            log.write(log_text(job, DIALECTS["nccl-2.28"]))
            log.flush()
            marks = [cpu_seconds()]
            plan = load(log.name)._plan
        marks.append(cpu_seconds())
        schedule = Schedule(plan)
        marks.append(cpu_seconds())
        sent = sum(len(pickle.dumps(schedule.for_rank(rank))) for rank in range(ranks))
        reading, scheduling, cutting = np.diff([*marks, cpu_seconds()])
        print(
            f"{ranks:,} ranks, {len(plan.tasks):,} tasks: {reading:.1f} s to read and plan, "
            f"{scheduling:.1f} s to schedule, {cutting:.1f} s to pickle the ranks' shares "
            f"({sent / ranks:,.0f} bytes each)"
        )


def cpu_seconds() -> float:
    return sum(os.times()[:4])  # with those of the processes that parse


def crowded(arguments: argparse.Namespace) -> None:
    plan = load(all_reduces(ranks=16, calls=200, count=1024))._plan
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Ray's processes inherit it
    with Engine(Options(backend="cpu", address="local"), Progress(shown=False)) as engine:
        starts = array(engine.measure(plan, Settings()), "start_us")[::16] / 1e3
    gaps = starts[1:] - starts[:-1]
    print(f"16 cpu ranks on two cores: {statistics.median(gaps):.0f} ms a call, {gaps.max():.0f} ms at worst")


def main() -> None:
    parts = {"barriers": barriers, "start-up": start_up, "polling": polling}
    parts |= {"planning": planning, "crowded": crowded}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="cpu", help="for the start-up figure")
    parser.add_argument("--ranks", type=int, default=8, help="an even number, and no more than the cores")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"{len(os.sched_getaffinity(0))} cores, Ray {ray.__version__}")
    for name, part in parts.items():
        if name in (arguments.parts or parts):
            part(arguments)


if __name__ == "__main__":
    main()
