"""The kernels of a rank's own clock, compiled for the CPU."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rayreplay.rank

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, package = tmp_path_factory.mktemp("clock") / "clock.so", Path(rayreplay.rank.__file__).parent
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-I", package, "-o", path]
    subprocess.run([*command, Path(__file__).with_name("clock_shim.cpp")], check=True, timeout=120)
    return ctypes.CDLL(str(path))


def launch(library, kernel, *arguments, at):
    """Returns the timer's reading at the kernel's end."""
    timer = ctypes.c_uint64.in_dll(library, "timer")
    timer.value = at
    library[kernel](*map(ctypes.c_uint64, arguments))
    return timer.value - 1


def test_a_gap_ends_at_a_reading_of_the_clock_which_only_a_wait_sets_back(library):
    zero = np.zeros(1, np.uint64)
    clock = zero.ctypes.data
    launch(library, "set_clock_back", clock, 0, at=1000)
    assert [launch(library, "idle_until", clock, 50, at=at) for at in (1010, 1040, 1070)] == [
        1050,
        1050,
        1070,
    ]
    # Calls that are awaited at 50 and at 5,000 end early. Then one that is awaited at 50 ends 30 late.
    for own, at, gap_end in [(50, 1020, 1100), (5000, 1020, 1100), (50, 1080, 1130)]:
        launch(library, "set_clock_back", clock, own, at=at)
        assert launch(library, "idle_until", clock, 100, at=at) == gap_end


def test_the_load_reaches_all_of_its_buffer_and_nothing_else(library):
    zero, length = np.full(1, 1000, np.uint64), 4096
    memory = np.zeros((3, length, 4), np.float32)
    block, thread, blocks = (
        ctypes.c_uint.in_dll(library, name) for name in ("blockIdx", "threadIdx", "gridDim")
    )
    blocks.value = 3
    for block.value, thread.value in np.ndindex(3, 256):
        end = launch(library, "load_until", zero.ctypes.data, 2, memory[1].ctypes.data, length, at=1000)
        assert end == 1002
    assert memory[1].all() and not memory[[0, 2]].any()
