"""Time `rayreplay check` on generated jobs, up to 131,072 ranks and 50 million lines.

    python benchmarks/check_speed.py [CASE...] [--peer PATH/rccl_replayer] [--torch-python PATH/python]

Each figure is a whole process with its workers, start-up included. An answer that names the wrong culprit
ends the benchmark. It exits with 1 if a target is missed. The targets are for two cores and for full size,
at which the inputs take 20 GB of disk.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.large_jobs import LargeJob, program_lines, watchdog_lines, write_dump, write_log

DEADLINE_S = 1800
RAYREPLAY = (sys.executable, "-m", "rayreplay")
_SAMPLE_S = 0.25
_SHORT_S = 10
_CALLS_PER_STEP = 18  # on average over the stages


class Measure(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float
    output: str


class Target(NamedTuple):
    name: str
    figure: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.figure >= self.limit if self.at_least else self.figure <= self.limit


def measure(command: Sequence[object], status: int = 0, env: dict[str, str] | None = None) -> Measure:
    """The peak memory is the highest sampled total of its processes, or the peak of one if that is more."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, totals, ended = time.perf_counter(), [0], threading.Event()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=env)
        watched = psutil.Process(process.pid)

        def watch() -> None:
            while not ended.wait(_SAMPLE_S):
                with suppress(psutil.Error):
                    totals.append(sum(one.memory_info().rss for one in (watched, *watched.children())))
                    if time.perf_counter() > start + DEADLINE_S:
                        watched.kill()

        threading.Thread(target=watch, daemon=True).start()
        _, code, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        ended.set()
        process.returncode = os.waitstatus_to_exitcode(code)
        output.seek(0)
        errors.seek(0)
        text, complaints = output.read(), errors.read()
    if process.returncode != status:
        sys.exit(f"{process.args!r} exited with {process.returncode}:\n{(text + complaints)[-2000:]}")
    return Measure(
        wall_s,
        usage.ru_utime + usage.ru_stime,
        max(*totals, usage.ru_maxrss << 10) / 2**20,
        text or complaints,
    )


def show(name: str, result: Measure) -> Measure:
    print(f"{name:<52}{result.wall_s:>9.2f}{result.cpu_s:>9.2f}{result.peak_mib:>10,.0f}", flush=True)
    return result


def _write_lines(lines: Callable[[], Iterable[str]], folder: Path, _: int) -> None:
    with (folder / "job.log").open("w") as file:
        file.writelines(lines())


def _old_format(lines: int) -> Iterator[str]:
    """The old tool reads only calls on the world, from lines that end in `task` and `globalrank`."""
    from tests.jobs import DIALECTS, generate, records

    setup, one_step = (generate(0, data=8, p2p=False, steps=steps).tasks for steps in (0, 1))
    job = generate(0, data=8, p2p=False, steps=round((lines - setup) / (one_step - setup)))
    return (line for _, line in records(job, DIALECTS["rccl-2.22-no-init"]))


def _write_rank(write: Callable[..., None], job: LargeJob, folder: Path, rank: int) -> None:
    write(folder, job, rank)


class Benchmark:
    """Each public method is a case: it prints its measurements and yields its targets."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._folder, self._options = folder, options

    def _input(self, name: str, write: Callable[[Path, int], None], files: int = 1) -> Path:
        """A folder of generated files. Other processes write them, so that this one stays small."""
        if not (folder := self._folder / name).exists():
            shutil.rmtree(unfinished := self._folder / "unfinished", ignore_errors=True)
            unfinished.mkdir(parents=True)
            with multiprocessing.Pool() as pool:
                pool.map(partial(write, unfinished), range(files))
            unfinished.rename(folder)
        return folder

    def _files(self, name: str, write: Callable[..., None], job: LargeJob) -> Path:
        return self._input(f"{name}-{job.ranks}x{job.steps}", partial(_write_rank, write, job), job.ranks)

    def _median(self, *arguments: object, status: int = 0) -> Measure:
        runs = [measure([*RAYREPLAY, *arguments, "--json"], status)]
        while runs[0].wall_s < _SHORT_S and len(runs) < self._options.repeat:
            runs.append(measure([*RAYREPLAY, *arguments, "--json"], status))
        return sorted(runs)[len(runs) // 2]

    def _check(self, name: str, path: Path, job: LargeJob, *flags: str) -> Measure:
        result = self._median("check", path, *flags, status=1)
        if (verdict := json.loads(result.output)["verdict"])["culprits"] != [job.culprit]:
            sys.exit(f"{name}: the culprit is rank {job.culprit}, but check says {str(verdict)[:2000]}")
        return show(name, result)

    def _logs(self, job: LargeJob, *flags: str) -> Measure:
        calls = sum(len(job.calls(rank)) for rank in range(job.ranks))
        name = " ".join([f"{job.ranks:,} logs, {calls:,} calls", *flags[:1]])
        result = self._check(name, self._files("logs", write_log, job), job, *flags)
        if (found := json.loads(result.output)["tasks"]) != calls:
            sys.exit(f"{name}: check counts {found:,}")
        return result

    def _scaled(self, full_size: int) -> int:
        return max(full_size // self._options.divide, 128)

    def _long_job(self, lines: int) -> LargeJob:
        return LargeJob(1024, steps=self._scaled(lines) // (1024 * _CALLS_PER_STEP) + 1)

    def small(self) -> Iterator[Target]:
        result = self._median("check", Path(__file__).parent.parent / "examples/traces/ddp/logs")
        yield Target("a small log, s", show("a small log", result).wall_s, 0.6)

    def ranks(self) -> Iterator[Target]:
        few, many = (self._logs(LargeJob(self._scaled(ranks))) for ranks in (16_384, 131_072))
        yield Target("131,072 ranks, s", many.wall_s, 60)
        yield Target("131,072 ranks, MiB", many.peak_mib, 2048)
        yield Target("8 times the ranks, times as long", many.wall_s / few.wall_s, 10)

    def lines(self) -> Iterator[Target]:
        short, long = (self._logs(self._long_job(lines)) for lines in (5_000_000, 50_000_000))
        yield Target("50 million lines, s", long.wall_s, 100)
        yield Target("50 million lines, MiB", long.peak_mib, 4096)
        yield Target("10 times the lines, times as long", long.wall_s / short.wall_s, 12)

    def dumps(self) -> Iterator[Target]:
        few, many = (
            self._check(f"{job.ranks:,} dumps", self._files("dumps", write_dump, job), job)
            for job in (LargeJob(self._scaled(ranks)) for ranks in (2048, 16_384))
        )
        yield Target("16,384 dumps, s", many.wall_s, 60)
        yield Target("16,384 dumps, MiB", many.peak_mib, 1024)
        yield Target("8 times the dumps, times as long", many.wall_s / few.wall_s, 10)

    def fr_trace(self) -> Iterator[Target]:
        """On a job with a pipeline, fr_trace takes the messages for mismatches and gives up early."""
        for stages, name in (8, "with a pipeline"), (1, "without a pipeline"):
            job = LargeJob(self._scaled(1024), stages=stages)
            folder = self._files(f"dumps-{stages}-stages", write_dump, job)
            ours = self._check(f"{job.ranks:,} dumps {name}", folder, job)
            if python := self._options.torch_python:
                peer = measure([python, "-m", "torch.distributed.flight_recorder.fr_trace", folder])
                show(f"the same in fr_trace{', which gives up' * ('aborting' in peer.output)}", peer)
                yield Target(
                    f"times as fast as fr_trace, {name}", peer.wall_s / ours.wall_s, 10, at_least=True
                )

    def replayer(self) -> Iterator[Target]:
        lines = self._scaled(1_000_000)
        log = self._input(f"old-{lines}", partial(_write_lines, partial(_old_format, lines))) / "job.log"
        ours = show(f"{lines:,} lines of 8 ranks", self._median("check", log))
        if self._options.peer:
            peer = show("the same in rccl_replayer", measure([self._options.peer.resolve(), log, 1, 8]))
            if f"Found {json.loads(ours.output)['group_calls']} groupCalls" not in peer.output:
                sys.exit(f"the two disagree on the group calls:\n{peer.output[:1000]}\n{ours.output[:1000]}")
            yield Target("times as fast as rccl_replayer", peer.wall_s / ours.wall_s, 30, at_least=True)

    def output(self) -> Iterator[Target]:
        job, size = LargeJob(1024), self._scaled(10**9)
        folder = self._input(f"output-{size}", partial(_write_lines, partial(program_lines, job, size)))
        result = self._check(f"{size / 1e6:,.0f} MB of program output", folder, job)
        yield Target("1 GB of program output, s", result.wall_s, 15)
        yield Target("1 GB of program output, MB", result.peak_mib * 2**20 / 1e6, 500)

    def watchdog(self) -> Iterator[Target]:
        times = []
        for job in (LargeJob(self._scaled(ranks)) for ranks in (16_384, 131_072)):
            folder = self._input(f"watchdog-{job.ranks}", partial(_write_lines, partial(watchdog_lines, job)))
            times.append(self._check(f"watchdog lines of {job.ranks:,} ranks", folder, job).wall_s)
        yield Target("8 times the watchdog lines, times as long", times[1] / times[0], 10)

    def profile(self) -> Iterator[Target]:
        times = []
        for job in (LargeJob(self._scaled(ranks), steps=8, fails=False) for ranks in (2048, 16_384)):
            folder = self._files("timed", partial(write_log, timed=True), job)
            times.append(show(f"profile of {job.ranks:,} logs", self._median("profile", folder)).wall_s)
        yield Target("profile of 8 times the ranks, times as long", times[1] / times[0], 10)

    def cluster(self) -> Iterator[Target]:
        """One core, all cores, and `--address` on Ray nodes that share this machine's cores."""
        from tests.clusters import NOTICES_LOST_NODES, ManyNodes, eventually

        job, cores = self._long_job(6_000_000), sorted(os.sched_getaffinity(0))
        command = [*RAYREPLAY, "check", "--json", self._files("logs", write_log, job)]
        nodes = max(len(cores) // 4, 2)
        with ThreadPoolExecutor(1) as pool:
            # It runs while the nodes start. On a machine of few cores, go by its CPU time.
            one_core = pool.submit(measure, ["taskset", "-c", cores[-1], *command], 1)
            with ManyNodes(NOTICES_LOST_NODES) as cluster:
                for _ in range(nodes):
                    cluster.add_node(cpus=max(len(cores) // nodes, 1))
                results = [show(f"{job.ranks:,} logs of {job.steps} steps, one core", one_core.result())]
                results.append(show(f"the same on {len(cores)} cores", measure(command, 1)))
                on_cluster = partial(measure, [*command, "--address", cluster.address], 1, cluster.env)
                results.append(
                    show(f"the same on {nodes} nodes (CPU and memory: the driver's)", on_cluster())
                )
                running = pool.submit(on_cluster)
                eventually(cluster.kill_parsing_node, "a node to parse")
                results.append(show("the same while a node is killed", running.result()))
        if json.loads(results[0].output)["verdict"]["culprits"] != [job.culprit]:
            sys.exit(f"the culprit is rank {job.culprit}, but check says {results[0].output[:2000]}")
        if others := {result.output for result in results} - {results[0].output}:
            lines = set(others.pop().splitlines()) ^ set(results[0].output.splitlines())
            sys.exit(f"the answers differ in these lines: {sorted(lines)[:20]}")
        yield Target(
            "times as fast on the cluster as on one core", results[0].wall_s / results[2].wall_s, 1, True
        )


CASES = [name for name in vars(Benchmark) if not name.startswith("_")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--peer", type=Path, help="the old rccl_replayer's binary")
    parser.add_argument("--torch-python", type=Path, help="a Python that has PyTorch, for its fr_trace")
    parser.add_argument("--divide", type=int, default=1, help="make the inputs smaller by this power of two")
    parser.add_argument("--repeat", type=int, default=3, help=f"runs of what takes under {_SHORT_S} s")
    parser.add_argument("--folder", type=Path, help="keep the inputs here, and use those that are there")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print(f"{'':<52}{'wall s':>9}{'cpu s':>9}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as temporary:
        benchmark = Benchmark((options.folder or Path(temporary)).resolve(), options)
        targets = [target for case in options.cases or CASES for target in getattr(benchmark, case)()]
    if options.divide > 1:
        print("\nThe targets are for full size.")
    print()
    for target in targets:
        bound = f"at {'least' if target.at_least else 'most'} {target.limit:,}"
        print(f"{'met   ' if target.met else 'MISSED'} {target.figure:>9,.2f}  {target.name}: {bound}")
    sys.exit(not all(target.met for target in targets))


if __name__ == "__main__":
    main()
