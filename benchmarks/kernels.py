"""Time the fill and check kernels on one GPU, beside a memset and a plain read of the same bytes.

    python benchmarks/kernels.py [--bytes N] [--all-operators]

Each figure is the median of 15 launches, timed with GPU events behind other work, so that the time
Python takes to launch is not in it. Exits with 1 if a copy or a sum takes over 1.5 times its floor.
"""

import argparse
import statistics
import sys
import time

import cupy
import numpy as np

from rayreplay.collectives import ITEM_BYTES, DataType, Func, Op
from rayreplay.model.task import Task
from rayreplay.rank.data import BLOCK, CHECK_RESULT_WORDS, KERNEL_SOURCE, Regions, salt

TARGET = 1.5
LAUNCHES = 15
SALT = np.uint64(salt(0, 0))
HELPERS = r"""
typedef unsigned long long u64;
struct alignas(16) Vector { u64 low, high; };
extern "C" __global__ void plain_read(const Vector* data, u64 vectors, u64* out) {
  u64 seen = 0;
  const u64 first = blockIdx.x * 1024ull + threadIdx.x;
  for (int batch = 0; batch < 4; batch++) {
    if (first + 256 * batch < vectors) {
      const Vector vector = data[first + 256 * batch];
      seen ^= vector.low ^ vector.high;
    }
  }
  if (seen == 1) *out = seen;
}
extern "C" __global__ void stay_busy(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


class Bench:
    def __init__(self, size_bytes):
        self.size_bytes = size_bytes
        self.pool = cupy.empty(size_bytes + 16, np.uint8)
        self.check_result = cupy.zeros(CHECK_RESULT_WORDS, np.uint64)
        self.helpers = cupy.RawModule(code=HELPERS)
        self.kernels = cupy.RawModule(code=KERNEL_SOURCE)

    def time_us(self, launch):
        launch()
        events = [cupy.cuda.Event() for _ in range(LAUNCHES + 1)]
        self.helpers.get_function("stay_busy")((1,), (1,), (np.int64(2_000_000),))
        events[0].record()
        for event in events[1:]:
            launch()
            event.record()
        events[-1].synchronize()
        return 1e3 * statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:]))

    def launcher(self, name, grid, rows, *more):
        kernel, arguments = self.kernels.get_function(name), (self.pool, cupy.asarray(rows), SALT, *more)
        return lambda: kernel(grid, (BLOCK,), arguments)

    def floors_us(self):
        """A memset, and a read of random bytes."""
        memset_us = self.time_us(lambda: self.pool.data.memset_async(0x5A, self.size_bytes))
        self.kernels_us(self.task(DataType.uint8, None, 0, 8))
        vectors = self.size_bytes // 16
        read, arguments = self.helpers.get_function("plain_read"), (self.pool, np.uint64(vectors), self.pool)
        return memset_us, self.time_us(lambda: read((-(-vectors // 1024),), (256,), arguments))

    def task(self, datatype, op, rank, nranks):
        """In place, so that each kernel passes over the bytes once. No operator means a copy."""
        func = Func.Broadcast if op is None else Func.AllReduce
        count = self.size_bytes // int(ITEM_BYTES[datatype])
        return Task(func, count, datatype, op or Op.sum, rank, 0, rank, nranks, 0, 0, 0, in_place=True)

    def kernels_us(self, *tasks):
        """The time to fill the inputs, and to check a result that is right."""
        regions = Regions(tasks, "ocp")
        fill_us = self.time_us(self.launcher("fill_regions", regions.fill_grid, regions.fill_table))
        # Filling from the check's table writes what the collective would have.
        self.launcher("fill_regions", regions.check_grid, regions.check_table)()
        check = self.launcher("check_regions", regions.check_grid, regions.check_table, self.check_result)
        check_us = self.time_us(check)
        if self.check_result.get().any():
            sys.exit(f"the check failed on right data: {tasks[0]}")
        return fill_us, check_us

    def slowest_us(self, datatype, op, nranks):
        """The first, a middle and the last rank take different paths."""
        ranks = [0] if op is None else [0, nranks // 2, nranks - 1]
        return np.max([self.kernels_us(self.task(datatype, op, rank, nranks)) for rank in ranks], axis=0)


def report_types(bench, floors, cases):
    """Print each case's fill and check over their floors, and return the largest ratio."""
    titles = ["copy" if op is None else f"{op.name}/{nranks}" for op, nranks in cases]
    print(f"\n{'fill check':10}" + "".join(f"{title:>15}" for title in titles))
    worst = 0
    for datatype in DataType:
        ratios = np.array([bench.slowest_us(datatype, op, nranks) for op, nranks in cases]) / floors
        print(f"{datatype.name:10}" + "".join(f"{fill:10.2f}{check:5.2f}" for fill, check in ratios))
        worst = max(worst, ratios.max())
    return worst


def report_shapes(bench):
    """Print the times of launches that are small, unaligned or in many regions."""
    whole = bench.task(DataType.float32, Op.sum, 3, 8)
    part = whole._replace(count=whole.count // 4096)
    shapes = {
        "4 KiB": [whole._replace(count=1024)],
        "1 MiB": [whole._replace(count=min(1 << 18, whole.count))],
        "4,096 regions": [
            part._replace(send=4 * at, recv=4 * at) for at in range(0, whole.count, part.count)
        ],
        "4 bytes off": [whole._replace(send=4, recv=4)],
    }
    print(f"\n{'float32 sum/8':15}{'fill_us':>10}{'check_us':>10}")
    for name, tasks in shapes.items():
        print(f"{name:15}" + "".join(f"{time_us:10.1f}" for time_us in bench.kernels_us(*tasks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bytes", type=int, default=1 << 30, help="a multiple of 16 KiB (default: 1 GiB)")
    parser.add_argument("--all-operators", action="store_true", help="also time the operators with no target")
    options = parser.parse_args()
    if options.bytes <= 0 or options.bytes % (1 << 14):
        parser.error("--bytes must be a positive multiple of 16384")

    bench = Bench(options.bytes)
    start = time.perf_counter()
    bench.kernels.compile()
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(
        f"{name}, {options.bytes:,} bytes; kernels compiled or loaded in {time.perf_counter() - start:.2f} s"
    )
    floors = bench.floors_us()
    print(f"memset {floors[0]:.1f} us, read {floors[1]:.1f} us")
    worst = report_types(bench, floors, [(None, 8), (Op.sum, 8), (Op.sum, 1024)])
    if options.all_operators:
        others = [(Op.prod, 8), (Op.max, 8), (Op.avg, 6), (Op.avg, 8), (Op.premulsum, 8)]
        report_types(bench, floors, others)
    report_shapes(bench)
    print(f"\nslowest copy or sum: {worst:.2f} times its floor (target {TARGET})")
    sys.exit(int(worst > TARGET))


if __name__ == "__main__":
    main()
