"""How close a paced replay comes to the job's step time, and whether a straggler shows in its log.

    python benchmarks/paced_job.py FOLDER
    python benchmarks/paced.py FOLDER [PART...]

Both need one GPU, and the first needs PyTorch. `--backend cpu` rehearses the second.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import rayreplay

SLOW_JOB = Path(__file__).parent.parent / "examples/failures/captured/slow_a/logs"
LOGGING = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,COLL",
    "NCCL_DEBUG_TIMESTAMP_LEVELS": "ALL",
    "NCCL_DEBUG_TIMESTAMP_FORMAT": "[%s.%6f] ",
}
VARIANTS: dict[str, dict[str, Any]] = {"idle": {}, "load": {"gaps": "load"}, "unchecked": {"validate": False}}
CALLS = 1000


def show(name: str, results: Any) -> None:
    step, calls = results.step, results.calls
    print(
        f"{name:<36} recorded {step.recorded_us:10.1f} us, replayed {step.replayed_us:10.1f} us "
        f"({step.replayed_us / step.recorded_us - 1:+.2%}) over {step.steps} steps; "
        f"median call {np.median(calls['time_us']):.1f} us, {np.mean(calls['host_bound']):.1%} host-bound; "
        f"{np.sum(calls['checked']):,} elements checked, ok: {results.ok}"
    )


def steps(session: Any, folder: Path) -> None:
    """The profiled jobs, each with the GPU to itself."""
    for job, own_us in json.loads((folder / "steps.json").read_text()).items():
        trace = rayreplay.load(folder / f"{job}.json")
        print(f"{job}: {len(trace.group_calls)} group calls. Its own clock gave {own_us:.1f} us for a step.")
        for name, options in VARIANTS.items():
            show(f"{job}, {name}", session.replay(trace, **options))


def short_gaps(gap_us: float, *, blocking: bool) -> pa.Table:
    """A profile of calls that take next to no time. If `blocking`, the GPU waits for each."""
    start_us = 1.8e15 + 0.5 + np.arange(CALLS) * gap_us
    same = {"rank": 0, "comm": 0, "comm_rank": 0, "nranks": 1, "func": "AllReduce", "count": 1024}
    same |= {"datatype": "float32", "recorded_us": 2.0, "overlapped_us": 0.0 if blocking else 2.0}
    return pa.table({"start_us": start_us, **{name: [value] * CALLS for name, value in same.items()}})


def overhead(session: Any) -> None:
    """What the replay adds to each call, and how short a gap can be before the host falls behind."""
    for gap_us in (400, 100, 25):
        for blocking in (False, True):
            name = f"{'blocking' if blocking else 'overlapped'} call every {gap_us} us"
            show(name, session.replay(short_gaps(gap_us, blocking=blocking)))
    show("the same every 400 us, load", session.replay(short_gaps(400, blocking=True), gaps="load"))


def straggler(folder: Path, backend: str) -> None:
    """Eight ranks share the GPU, and `profile` reads what the library logged during the replay."""
    logs = folder.absolute() / "replay_logs"
    logs.mkdir()
    options = {"backend": backend, "share_gpu": backend == "gpu", "progress": False}
    env = {**LOGGING, "NCCL_DEBUG_FILE": f"{logs}/%h.%p.log"}
    show(
        SLOW_JOB.parent.name, rayreplay.replay(SLOW_JOB, mode="paced", env=env, out=folder / "run", **options)
    )
    for name, source in [("job", SLOW_JOB), *[("replay", logs)] * (backend == "gpu")]:
        print(f"stragglers in the {name}'s log: {rayreplay.profile(source).stragglers}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["steps", "overhead", "straggler"])
    parser.add_argument("--backend", choices=["gpu", "cpu"], default="gpu")
    arguments = parser.parse_args()
    if {"steps", "overhead"} & set(arguments.parts):
        first = short_gaps(100, blocking=True)
        with rayreplay.Session(first, mode="paced", backend=arguments.backend, progress=False) as session:
            if "steps" in arguments.parts:
                steps(session, arguments.folder)
            if "overhead" in arguments.parts:
                overhead(session)
    if "straggler" in arguments.parts:
        straggler(arguments.folder, arguments.backend)


if __name__ == "__main__":
    main()
