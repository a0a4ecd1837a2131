"""How often `profile` finds a rank that adds 5% to a step, and how often it names a healthy one.

python -m benchmarks.stragglers --jobs 200
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from rayreplay.profiling.gaps import Recording
from rayreplay.profiling.stragglers import find_lateness
from tests.jobs.clocked import random_clocked

INPUTS = {
    "device": "profiler traces",
    "durations": "dumps with timing",
    "completed": "dumps",
    "enqueue": "logs",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100, help="how many slow jobs, and as many healthy ones")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--most-ranks", type=int, default=1024)
    arguments = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.jobs):
        slow = random_clocked(seed, most_ranks=arguments.most_ranks, late=0.05)
        for basis in INPUTS:
            # A slow GPU behind a host that runs ahead leaves no trace in enqueue times.
            hidden = slow.slow_gpu and slow.runs_ahead and basis in ("completed", "enqueue")
            for job in (slow, replace(slow, late={})):
                named = {one.rank for one in find_lateness(Recording(job.plan(basis))).stragglers}
                if not job.late:
                    outcome = "false alarm" if named else "cleared"
                elif named - set(job.late):
                    outcome = "wrong rank"
                else:
                    outcome = "found" if named else "cannot show" if hidden else "missed"
                counts[basis, outcome] += 1
                if outcome in ("false alarm", "wrong rank", "missed"):
                    print(f"{outcome}: {basis}, named {sorted(named)[:8]}, {job}", flush=True)
    outcomes = ("found", "missed", "cannot show", "wrong rank", "cleared", "false alarm")
    print(f"{'':18}", *(f"{outcome:>12}" for outcome in outcomes))
    for basis, name in INPUTS.items():
        print(f"{name:18}", *(f"{counts[basis, outcome]:12}" for outcome in outcomes))


if __name__ == "__main__":
    main()
