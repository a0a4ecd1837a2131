"""How far and how fast `shrink` cuts a planted fault of each kind. It needs neither Ray nor a GPU.

python benchmarks/shrink.py --ranks 512
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import rayreplay
from tests.jobs import DIALECTS, FAULTS, generate, log_text, plant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=512, help="a multiple of 32")
    ranks = parser.parse_args().ranks
    healthy = generate(0, data=ranks // 32, tensor=8, pipeline=4)
    with tempfile.TemporaryDirectory() as folder:
        for kind in FAULTS:
            log = Path(folder, f"{kind}.log")
            log.write_text(log_text(plant(healthy, kind, 0), DIALECTS["nccl-2.28"]))
            start, cpu_start = time.perf_counter(), time.process_time()
            shrunk = rayreplay.shrink(log, progress=False)
            took = f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu_start:.1f} s of CPU)"
            print(f"{kind}: from {shrunk.before} to {shrunk.after} in {took}")


if __name__ == "__main__":
    main()
