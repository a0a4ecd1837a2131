"""The kernels and their NumPy version agree bit for bit: compiled for the CPU, and on a GPU."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rayreplay.rank
from rayreplay.collectives import ITEM_BYTES, DataType, Func, Op
from rayreplay.rank.data import (
    BLOCK,
    CHECK_RESULT_WORDS,
    KERNEL_SOURCE,
    Regions,
    numpy_kernels,
    salt,
    salts,
    table,
)
from rayreplay.rank.gpu import SOURCE as GPU_SOURCE
from tests.gpu import needs_gpu
from tests.simulation import BACKGROUND, COPIES, ENCODING_IDS, ENCODINGS, NEVER_IN_PLACE, REDUCTIONS, tasks_of

PACKAGE = Path(rayreplay.rank.__file__).parent
SALT = salt(-1, 12)


class HostKernels:
    """Launches the last `blocks` blocks of a grid, or all of them."""

    def __init__(self, library):
        self._launch = ctypes.CDLL(str(library)).launch
        self._launch.argtypes = [ctypes.c_uint] * 3 + [ctypes.c_uint64] * 4

    def _run(self, grid, blocks, pool, rows, check_result):
        first = grid[0] - blocks if blocks else 0
        self._launch(first, grid[0], BLOCK, pool.ctypes.data, rows.ctypes.data, SALT, check_result)

    def fill(self, regions, pool, blocks=None):
        self._run(regions.fill_grid, blocks, pool, regions.fill_table, 0)

    def check(self, regions, pool, blocks=None):
        check_result = np.zeros(CHECK_RESULT_WORDS, np.uint64)
        self._run(regions.check_grid, blocks, pool, regions.check_table, check_result.ctypes.data)
        return check_result


class GpuKernels:
    """Takes a pool on the device, or copies one there and back."""

    def __init__(self):
        import cupy

        self.cupy = cupy
        self._module = cupy.RawModule(code=KERNEL_SOURCE)

    def _run(self, name, grid, pool, rows, *more):
        self._module.get_function(name)(
            grid, (BLOCK,), (pool, self.cupy.asarray(rows), np.uint64(SALT), *more)
        )

    def fill(self, regions, pool):
        on_device = self.cupy.asarray(pool)
        self._run("fill_regions", regions.fill_grid, on_device, regions.fill_table)
        if on_device is not pool:
            on_device.get(out=pool)

    def check(self, regions, pool):
        check_result = self.cupy.zeros(CHECK_RESULT_WORDS, np.uint64)
        self._run(
            "check_regions", regions.check_grid, self.cupy.asarray(pool), regions.check_table, check_result
        )
        return check_result.get()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{PACKAGE / 'data'}"]
    shim = Path(__file__).with_name("kernel_shim.cpp")
    subprocess.run(["g++", *flags, shim, "-o", library], check=True, timeout=120)
    return HostKernels(library)


@pytest.fixture(scope="module")
def gpu():
    return GpuKernels()


def mixed_group(datatype, rank, nranks, counts, rng):
    """Every collective, operator and placement in one group call, at any alignment, with bytes between."""
    calls = [(func, op) for func in REDUCTIONS for op in Op] + [(func, Op.sum) for func in COPIES]
    tasks, end = [], 0
    for func, op in calls:
        for in_place in [False] if func in NEVER_IN_PLACE else [False, True]:
            count, skew = int(rng.choice(counts)), int(rng.integers(2) * rng.integers(16))
            if func not in (Func.AllReduce, Func.Reduce, Func.Broadcast, Func.Send):
                # These have a region for each rank. In a large job, two kinds stand for all.
                if nranks > 8 and (op != Op.sum or func not in (Func.ReduceScatter, Func.AllGather)):
                    continue
                count = count // nranks + 1
            more, end = tasks_of(
                func, datatype, op, rank, nranks, count, in_place=in_place, skew=skew, at=end, tag=len(tasks)
            )
            tasks += more
            end += 16 + -end % 16
    return tasks, end


def assert_agreement(kernels, regions, size, rng):
    ours, theirs = np.full(size, BACKGROUND, np.uint8), np.full(size, BACKGROUND, np.uint8)
    regions.fill(ours, SALT)
    kernels.fill(regions, theirs)
    assert np.array_equal(ours, theirs)

    poisoned = regions.check(ours, SALT)
    assert poisoned.all()
    assert np.array_equal(kernels.check(regions, ours), poisoned)

    rows = regions.check_table.view(table.ROW)
    numpy_kernels.fill(ours, rows, SALT)
    assert not kernels.check(regions, ours).any()

    # One bit in every region, from the last to the first, so that the first wrong element moves.
    for some in np.array_split(rows, 3)[::-1]:
        inside = rng.integers(some["size"].astype(np.int64)).astype(np.uint64)
        ours[some["offset"] + inside] ^= 1 << rng.integers(8, size=len(some), dtype=np.uint8)
        check_result = regions.check(ours, SALT)
        assert check_result.all()
        assert np.array_equal(kernels.check(regions, ours), check_result)


def assert_agreement_on_type(kernels, datatype, fp8, monkeypatch):
    rng = np.random.default_rng(datatype)
    for rank, nranks in [(0, 1), (0, 3), (2, 3), (5, 8), (700, 1000)]:
        tasks, size = mixed_group(datatype, rank, nranks, [1, 2, 7, 16, 33, 1000, 4099], rng)
        assert_agreement(kernels, Regions(tasks, fp8), size, rng)

    # Long tiles, which otherwise take tens of megabytes.
    monkeypatch.setattr(table, "_BUSY_BLOCKS", 1)
    for rank, nranks in [(0, 2), (5, 6)]:
        counts = np.array([20_000, 70_001]) // int(ITEM_BYTES[datatype])
        tasks, size = mixed_group(datatype, rank, nranks, counts, rng)
        assert_agreement(kernels, Regions(tasks, fp8), size, rng)


@pytest.mark.parametrize(("datatype", "fp8"), ENCODINGS, ids=ENCODING_IDS)
def test_kernels_compiled_for_the_cpu_agree_with_numpy(host, datatype, fp8, monkeypatch):
    assert_agreement_on_type(host, datatype, fp8, monkeypatch)


@needs_gpu
@pytest.mark.parametrize(("datatype", "fp8"), ENCODINGS, ids=ENCODING_IDS)
def test_kernels_on_a_gpu_agree_with_numpy(gpu, datatype, fp8, monkeypatch):
    assert_agreement_on_type(gpu, datatype, fp8, monkeypatch)


HUGE = 2**32 + 2**20 + 5


def huge_call(datatype):
    """In place on one rank, so that the input is the result."""
    tasks, size = tasks_of(Func.AllReduce, datatype, Op.sum, 0, 1, HUGE, in_place=True, skew=3)
    regions = Regions(tasks, "ocp")
    ((_, region),) = table.unpack(regions.fill_table.view(table.ROW))
    assert regions.checked == HUGE
    return regions, region, size


def test_the_last_blocks_of_a_huge_buffer_find_their_place(host):
    regions, region, size = huge_call(DataType.uint8)
    pool = np.zeros(size, np.uint8)  # Only the pages that are touched take memory.
    host.fill(regions, pool, blocks=3)
    assert np.array_equal(
        pool[size - 70_000 : -8], numpy_kernels.contents(region, SALT, HUGE - 70_000, 69_992)
    )
    assert not host.check(regions, pool, blocks=3).any()
    pool[size - 100] ^= 1
    wrong = regions.explain(host.check(regions, pool, blocks=3), SALT)
    assert (wrong.index, wrong.elements) == (HUGE - 100, 1)


@needs_gpu
@pytest.mark.parametrize("datatype", [DataType.uint8, DataType.bfloat16], ids=lambda datatype: datatype.name)
def test_more_than_2_to_the_32_elements_on_a_gpu(gpu, datatype):
    regions, region, size = huge_call(datatype)
    if gpu.cupy.cuda.runtime.memGetInfo()[0] < size + 2**30:
        pytest.skip(f"needs {size >> 30} GiB of free GPU memory")
    pool = gpu.cupy.empty(size, np.uint8)
    gpu.fill(regions, pool)
    for at in (0, 2**31 - 4096, 2**32 - 4096, region.size - 8192):
        window = pool[region.offset + at : region.offset + at + 8192].get()
        assert np.array_equal(window, numpy_kernels.contents(region, SALT, at, 8192))
    assert not gpu.check(regions, pool).any()
    for elements, index in enumerate([HUGE - 1, 2**32 + 9, 2**31 + 1], start=1):
        pool[region.offset + index * region.item_bytes] ^= 1
        wrong = regions.explain(gpu.check(regions, pool), SALT)
        assert (wrong.index, wrong.elements) == (index, elements)
    del pool
    gpu.cupy.get_default_memory_pool().free_all_blocks()


def test_salts_are_the_same_one_by_one_and_all_at_once():
    calls = [0, 1, 2**31 - 1]
    for repeat in (-2, 0, 7):
        assert salts(repeat, np.array(calls, np.int32)) == [salt(repeat, call) for call in calls]


def test_the_gpu_backend_compiles_every_file_and_publishes_the_whole_check_result():
    assert all(path.read_text() in GPU_SOURCE for path in PACKAGE.rglob("*.cu"))
    assert f"CHECK_RESULT_WORDS = {CHECK_RESULT_WORDS};" in GPU_SOURCE


def test_every_kernel_compiles_for_gfx942():
    prefix = os.environ.get("RAYREPLAY_TEST_HIP")
    if not prefix:
        pytest.skip("set RAYREPLAY_TEST_HIP to a folder that has lib/libhiprtc.so")
    hiprtc = ctypes.CDLL(str(Path(prefix, "lib", "libhiprtc.so")))
    program, source = ctypes.c_void_p(), GPU_SOURCE.encode()
    assert hiprtc.hiprtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None) == 0

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value + 1)
        getattr(hiprtc, f"hiprtcGet{what}")(program, content)
        return content.raw

    options = (ctypes.c_char_p * 2)(b"--offload-arch=gfx942", b"-std=c++17")
    status = hiprtc.hiprtcCompileProgram(program, len(options), options)
    assert status == 0, fetch("ProgramLog").decode()
    code = fetch("Code")
    hiprtc.hiprtcDestroyProgram(ctypes.byref(program))
    kernels = re.findall(rb"__global__ void\s+(\w+)", source)
    assert kernels
    assert b"gfx942" in code
    assert all(name + b".kd" in code for name in kernels)
