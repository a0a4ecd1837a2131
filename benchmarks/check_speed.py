"""Time `rayreplay check` on generated logs, beside the old rccl_replayer's parse-only mode.

    python benchmarks/check_speed.py [--peer PATH/TO/rccl_replayer] [--lines 1000000]

Each figure is a whole process, start-up included. The largest log takes about 2 GB of disk for each
million of --lines, in --folder. Exits with 1 if a target is missed; the targets are for a million lines.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests import TRACES
from tests.jobs import DIALECTS, generate, records

DEADLINE_S = 3600
# The old tool reads only calls on the world, from lines that end in `task` and `globalrank`.
OLD_FORMAT, WITH_INIT = DIALECTS["rccl-2.22-no-init"], DIALECTS["rccl-2.22"]
NARROW = {"data": 8}
WIDE = {"data": 16, "tensor": 8, "pipeline": 8}


class Measure(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: str


def measure(command: list[str], folder: Path) -> Measure:
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, cwd=folder)
        deadline = threading.Timer(DEADLINE_S, process.kill)
        deadline.start()
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        deadline.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}:\n{text[:2000]}")
    return Measure(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, text)


def write_log(path: Path, lines: int, shape: dict[str, int], dialect) -> tuple[int, int]:
    """About `lines` calls of a job of this shape. Returns its tasks and group calls."""
    setup, one_step = (generate(0, **shape, p2p=False, steps=steps).tasks for steps in (0, 1))
    job = generate(0, **shape, p2p=False, steps=max(1, round((lines - setup) / (one_step - setup))))
    with path.open("w") as file:
        file.writelines(line for _, line in records(job, dialect))
    return job.tasks, len(job.group_calls)


def check(log: Path, folder: Path, repeat: int) -> Measure:
    command = [sys.executable, "-m", "rayreplay", "check", "--json", str(log)]
    return sorted(measure(command, folder) for _ in range(repeat))[repeat // 2]


def show(name: str, lines: int, result: Measure) -> None:
    print(
        f"{name:<34}{lines:>12,}{result.wall_s:>9.2f}{result.cpu_s:>9.2f}{result.peak_mb:>10,.0f}", flush=True
    )


def run(folder: Path, lines: int, repeat: int, peer: Path | None) -> list[tuple[str, float, bool]]:
    """Print the measurements. Returns each target, its figure, and whether it is met."""
    log = folder / "job.log"

    def generated(name: str, lines: int, shape: dict[str, int], dialect) -> tuple[Measure, int, int]:
        tasks, group_calls = write_log(log, lines, shape, dialect)
        result = check(log, folder, repeat)
        found = json.loads(result.output)
        if (found["tasks"], found["group_calls"], found["skipped"]) != (tasks, group_calls, 0):
            sys.exit(
                f"{name}: the log has {tasks} tasks in {group_calls} group calls, but check says {found}"
            )
        show(name, tasks, result)
        return result, tasks, group_calls

    print(f"{'':<34}{'calls':>12}{'wall s':>9}{'cpu s':>9}{'peak MB':>10}")
    small = check(TRACES / "ddp" / "logs", folder, repeat)
    show("check, a small log", json.loads(small.output)["tasks"], small)
    base, tasks, group_calls = generated("check, 8 ranks", lines, NARROW, OLD_FORMAT)
    targets = [
        ("a small log, in seconds: under 1", small.wall_s, small.wall_s < 1),
        ("peak memory, in MB: under 1,000", base.peak_mb, base.peak_mb < 1000),
    ]
    if peer:
        old = measure([str(peer.resolve()), str(log), "1", "8"], folder)
        if f"Found {group_calls} groupCalls" not in old.output:
            sys.exit(f"the old replayer did not find the {group_calls} group calls:\n{old.output[:2000]}")
        show("rccl_replayer, parse only", tasks, old)
        gain = old.wall_s / base.wall_s
        targets.append(("times faster than rccl_replayer: at least 15", gain, gain >= 15))
    wide = generated("check, 1,024 ranks", lines, WIDE, WITH_INIT)[0].wall_s / base.wall_s
    long = (
        generated("check, 8 ranks, ten times as long", 10 * lines, NARROW, OLD_FORMAT)[0].wall_s / base.wall_s
    )
    return [
        *targets,
        ("1,024 ranks over 8: at most 3", wide, wide <= 3),
        ("ten times the lines: at most 12", long, long <= 12),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", type=Path, help="the old rccl_replayer's binary")
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--repeat", type=int, default=3, help="runs of check, of which the median is shown")
    parser.add_argument("--folder", type=Path, help="where to put the logs for the time being")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        targets = run(Path(folder).resolve(), options.lines, options.repeat, options.peer)
    print()
    for name, figure, met in targets:
        print(f"{'met   ' if met else 'MISSED'} {figure:>8.2f}  {name}")
    sys.exit(not all(met for _, _, met in targets))


if __name__ == "__main__":
    main()
