"""How fast rayreplay replays on one GPU, beside rccl_replayer and nccl-tests in the same run.

    python benchmarks/replay_speed.py --replayer PATH --nccl-tests PATH/all_reduce_perf [PART...]

With one rank a collective is a copy, so the figures measure the harness and not a network.
"""

import argparse
import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import rayreplay
from rayreplay.cluster.barrier import ClusterBarrier, barrier_members
from rayreplay.rank.contract import Membership, Settings
from rayreplay.rank.gpu import GpuBackend, _GpuChecker
from rayreplay.rank.program import Program
from rayreplay.rank.runner import Runner
from rayreplay.rank.schedule import Schedule

MIB = 2**20
SHARING = "NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK"
STEPS = {
    "launching the fill and the gate": (_GpuChecker, "fill_and_hold"),
    "recording two events": (GpuBackend, "mark"),
    "the library's call": (Program, "issue"),
    "waiting for the GPU to reach the gate": (GpuBackend, "wait_held"),
    "launching the check": (_GpuChecker, "check"),
    "waiting for the call to end": (GpuBackend, "wait"),
    "reading the time between the events": (GpuBackend, "elapsed_us"),
}


def write_log(path: Path, ranks: int, calls: list[tuple[str, int]]) -> Path:
    """Out-of-place float32 calls of (function, nccl-tests' size), in the format that both replayers read."""
    with path.open("w") as log:
        for (number, (func, size)), rank in itertools.product(enumerate(calls), range(ranks)):
            count = size // 4 // (1 if func == "AllReduce" else ranks)
            log.write(
                f"node:{100 + rank}:{100 + rank} [{rank}] NCCL INFO {func}: opCount {number:x} "
                f"sendbuff 0x100000000 recvbuff 0x900000000 count {count} datatype 7 op 0 root 0 "
                f"comm 0x5000 [nranks={ranks}] stream 0x6000 task 0 globalrank {rank}\n"
            )
    return path


def timed(command: list[str], folder: Path) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout, time.perf_counter() - start


@contextlib.contextmanager
def stopwatch(owner: type, name: str) -> Iterator[list[float]]:
    """The seconds that each call of a method takes."""
    method, times, clock = getattr(owner, name), [], time.perf_counter

    def watched(*arguments: Any) -> Any:
        start = clock()
        result = method(*arguments)
        times.append(clock() - start)
        return result

    with mock.patch.object(owner, name, watched):
        yield times


class Benchmark:
    def __init__(self, replayer: str, nccl_tests: str, folder: Path) -> None:
        self.replayer, self.nccl_tests, self.folder = replayer, nccl_tests, folder

    def old(self, log: Path, ranks: int) -> tuple[float, float]:
        """The old replayer's `Execution Time`, and its whole command's."""
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
        command = [self.replayer, str(log)]
        if ranks > 1:  # it takes the n-th GPU of a host for the n-th process there, so each gets a host name
            script = f'hostname rank$OMPI_COMM_WORLD_RANK && {SHARING} exec "$@"'
            command = ["unshare", "--uts", "sh", "-c", script, "sh", *command]
        output, whole_s = timed(mpirun + command, self.folder)
        assert "Failed group calls: 0" in output and "Skipped group calls: 0" in output, output[-2000:]
        return float(re.findall(r"Execution Time: ([\d.]+)", output)[0]), whole_s

    def side_by_side(self, title: str, ranks: int, calls: list[tuple[str, int]], repeat: int) -> None:
        log = write_log(self.folder / f"{ranks}-{len(calls)}.log", ranks, calls)
        old_s, old_whole_s = self.old(log, ranks)
        sharing = ["--share-gpu"] * (ranks > 1)
        command = [sys.executable, "-m", "rayreplay", "run", str(log), "--backend", "gpu", *sharing]
        _, whole_s = timed(command, self.folder)
        with rayreplay.Session(log, backend="gpu", share_gpu=ranks > 1, progress=False) as session:
            session.replay()
            each_us = []
            for _ in range(3):
                start = time.perf_counter()
                results = session.replay(repeat=repeat)
                each_us.append((time.perf_counter() - start) / len(calls) / repeat * 1e6)
                assert results.ok and len(results.calls) == len(calls) * repeat
        old_us, new_us = old_s / len(calls) * 1e6, statistics.median(each_us)
        print(
            f"{title}: {old_us:,.0f} us a call against {new_us:,.1f} "
            f"({min(each_us):,.1f} to {max(each_us):,.1f}), {old_us / new_us:,.2f} times; "
            f"median time_us {statistics.median(results.calls['time_us'].to_pylist()):,.2f}; "
            f"whole command {old_whole_s:.1f} s against {whole_s:.1f} s"
        )

    def large(self, ranks: int = 1) -> None:
        calls = [(func, 64 * MIB) for func in ("AllReduce", "AllGather", "ReduceScatter")] * (
            10 if ranks == 1 else 3
        )
        self.side_by_side(f"64 MiB, {ranks} on the GPU", ranks, calls, 200 if ranks == 1 else 1)

    def shared(self) -> None:
        self.large(ranks=4)

    def small(self) -> None:
        self.side_by_side("4 KiB AllReduce", 1, [("AllReduce", 4096)] * 5000, 5)

    def profile(self) -> None:
        """Where the host's time for a checked 4 KiB call goes, in one rank without Ray."""
        calls = 20_000
        log = write_log(self.folder / "profile.log", 1, [("AllReduce", 4096)] * calls)
        schedule = Schedule(rayreplay.load(log)._plan).for_rank(0)
        backend = GpuBackend(0, None)
        runner = Runner(0, backend)
        runner.connect([Membership(0, 1, 0, backend.unique_id())])
        (member,) = barrier_members(((0,),), f"rayreplay-{os.getpid()}", through_ray=False).values()
        barrier = ClusterBarrier(member, None, threading.Event(), spin=True)

        def replay_us() -> float:
            start = time.perf_counter()
            runner.run(schedule, Settings(), barrier)
            assert len(runner.drain()) == calls
            return (time.perf_counter() - start) / calls * 1e6

        whole_us = statistics.median(replay_us() for _ in range(3))
        with contextlib.ExitStack() as stack:
            spent = {label: stack.enter_context(stopwatch(*step)) for label, step in STEPS.items()}
            replay_us()
        steps_us = {label: sum(times) / calls * 1e6 for label, times in spent.items()}
        for label, time_us in {**steps_us, "other Python": whole_us - sum(steps_us.values())}.items():
            print(f"{time_us:6.1f} us  {label}")
        print(f"{whole_us:6.1f} us  in all")
        runner.close()

    def bench(self) -> None:
        flags = ["-b", "4K", "-e", "4G", "-f", "4", "-n", "50"]
        commands = [[self.nccl_tests], [sys.executable, "-m", "rayreplay", "bench", "allreduce"]]
        tables = [timed(command + flags, self.folder)[0] for command in commands]
        theirs, ours = ([line.split() for line in table.splitlines() if line[:1] == " "] for table in tables)
        for old, new in zip(theirs, ours, strict=True):
            assert old[:5] == new[:5] and len(old) == len(new), (old, new)
            ratio = float(new[5]) / float(old[5])
            print(f"{old[0]:>12} B: nccl-tests {old[5]:>8} us, bench {new[5]:>8}, {ratio:.3f}")

    def soak(self) -> None:
        def trace(calls: int, sizes: int) -> Any:
            listed = [("AllReduce", 4096 + 4 * (number % sizes)) for number in range(calls)]
            return rayreplay.load(write_log(self.folder / "soak.log", 1, listed))

        repeating, varied = trace(100_000, 1000), trace(10_000, 10_000)
        with rayreplay.Session(repeating, backend="gpu", progress=False) as session:
            watch("100,000 calls of 1,000 sizes", lambda: session.replay())
            watch("the same, 4 rounds, overlap", lambda: session.replay(mode="overlap", repeat=4))
            watch("10,000 calls of 10,000 sizes", lambda: session.replay(varied))


def watch(title: str, replay: Callable[[], Any]) -> None:
    """Sample the GPU's memory and the driver's during a replay."""
    import cupy

    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            free, total = cupy.cuda.runtime.memGetInfo()
            samples.append(((total - free) // MIB, psutil.Process().memory_info().rss // MIB))

    cupy.cuda.runtime.memGetInfo()
    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    results = replay()
    took_s = time.perf_counter() - start
    done.set()
    assert results.ok
    gpu, driver = zip(*(samples[(len(samples) - 1) * fifth // 5] for fifth in range(1, 6)), strict=True)
    print(f"{title}: {len(results.calls):,} rows in {took_s:.1f} s")
    print(f"  MiB at each fifth of it: GPU {gpu}, driver {driver}")


def main() -> None:
    parts = ("large", "shared", "small", "profile", "bench", "soak")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replayer", type=os.path.abspath, help="for the parts large, shared and small")
    parser.add_argument("--nccl-tests", type=os.path.abspath, help="for the part bench")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    chosen = arguments.parts or parts
    if not arguments.replayer and {"large", "shared", "small"} & set(chosen):
        parser.error("the parts large, shared and small need --replayer")
    if not arguments.nccl_tests and "bench" in chosen:
        parser.error("the part bench needs --nccl-tests")
    os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments.replayer, arguments.nccl_tests, Path(folder))
        for part in chosen:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
