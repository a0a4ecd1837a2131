"""The gpu backend on stand-ins for ROCm. This shows what is asked of HIP and RCCL, not that it works."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pyarrow as pa
import pytest

import rayreplay
from rayreplay import transform
from rayreplay.collectives import DataType, Func, Op
from rayreplay.errors import ReplayError
from rayreplay.model.task import Task
from rayreplay.rank import device, paced, probe, replay
from rayreplay.rank.backend import MAIN
from rayreplay.rank.contract import Membership, Settings, Stopped
from rayreplay.rank.device import Device
from rayreplay.rank.gpu import GpuBackend
from rayreplay.rank.nccl import Library
from rayreplay.rank.runner import Runner
from rayreplay.rank.schedule import Schedule
from tests.jobs import all_reduce, task_table, world
from tests.jobs.profiles import Ran, profile_table
from tests.stand_ins import NOT_READY, Kernel, build, fake_cupy, needs_cc, notes
from tests.threads import Network

pytestmark = needs_cc

MODES = ["lockstep", "overlap"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rocm")
    return build("hip_stand_in.c", folder / "hip.so"), build("rccl_stand_in.c", folder / "rccl.so")


@pytest.fixture
def amd(libraries, monkeypatch):
    hip, rccl = libraries
    load, paths = ctypes.CDLL, {"libamdhip64.so.7": hip._name, "librccl.so.1": rccl._name}
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *mode: load(paths.get(name, name), *mode))
    monkeypatch.setitem(sys.modules, "cupy", cupy := fake_cupy())
    device._vendor_library.cache_clear()
    yield SimpleNamespace(hip=hip, rccl=rccl, cupy=cupy, runtime=cupy.cuda.runtime)
    device._vendor_library.cache_clear()
    for stand_in in libraries:
        fail(stand_in, 0)
        notes(stand_in)


def fail(stand_in, status):
    ctypes.c_int.in_dll(stand_in, "next_status").value = status


def connected(counts=(8, 16, 8), grouped=None):
    """A runner for one rank, and what makes it replay AllReduces of so many elements."""
    job = world(1)
    for count in counts:
        job.collective(all_reduce(count))
    tasks = task_table(job).append_column("grouped", pa.array(grouped or [None] * len(counts), pa.bool_()))
    schedule = Schedule(rayreplay.load(tasks)._plan).for_rank(0)
    backend = GpuBackend(0, None)
    runner = Runner(0, backend)
    runner.connect([Membership(0, 1, 0, backend.unique_id())])
    return runner, lambda **settings: runner.run(schedule, Settings(**settings), Network(1, tight=True))


def test_the_gpu_is_described_in_amds_terms(amd):
    backend = GpuBackend(3, None)
    assert backend.fp8 == "fnuz"
    assert backend.describe() == {
        "gpu": "MI300X",
        "architecture": "gfx942",
        "library": amd.rccl._name,
        "versions": {"rccl": "2.26.6", "cupy": "14.2.0", "hip": "7.0", "driver": "70051831"},
        "free_bytes": 100 << 30,
    }
    with pytest.raises(ReplayError, match=r"cannot use GPU 8 \(hipError 101\)"):
        Device(8)


def test_doctor_finds_every_gpu(amd, tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kfd").touch()
    found = probe.probe(None, tmp_path)
    assert (found.gpus, found.library) == (["MI300X (gfx942)"] * 8, amd.rccl._name)


def test_each_kind_of_memory_is_allocated_and_freed_as_in_rccl_tests(amd):
    gpu = Device(0)
    sizes = {"coarse": 5 << 30, "fine": 6 << 30, "host": 4096, "managed": 7 << 30}
    coarse, fine, host, managed = allocations = [gpu.allocate(size, kind) for kind, size in sizes.items()]
    for allocation in allocations:
        gpu.free(allocation)
    assert (notes(amd.hip), fine.address) == ([f"allocate size={6 << 30} flags=1"], 0xF00000000)
    assert amd.runtime.calls == [
        *(("malloc", 5 << 30), ("hostAlloc", 4096, 3), ("mallocManaged", 7 << 30, 1)),
        *(("free", coarse.address), ("free", fine.address)),
        *(("freeHost", host.address), ("free", managed.address)),
    ]


def test_memory_that_is_not_there_is_refused(amd):
    with pytest.raises(ReplayError, match=r"do not fit in managed memory \(100.* is free"):
        Device(0).allocate(101 << 30, "managed")
    assert amd.runtime.calls == []
    fail(amd.hip, 2)
    with pytest.raises(ReplayError, match=r"do not fit in fine memory \(hipError 2\)"):
        Device(0).allocate(4096, "fine")


def test_the_gates_flags_are_coherent_and_zeroed(amd):
    assert Device(0).shared_words(2, 3).tolist() == [[0, 0, 0]] * 2
    assert amd.runtime.calls == [("hostAlloc", 48, 0x40000003)]


def test_a_launch_passes_64_bit_arguments(amd):
    kernel = Kernel(b"fill_regions", 3)
    launch = Device(0).launcher(kernel, (70_000,), 256, 0x500000005, 3)
    launch(1 << 40, 2, 2**64 - 1)
    assert notes(amd.hip) == [
        "fill_regions grid=70000,1,1 block=256,1,1 shared=0 stream=500000005 extra=0 "
        "10000000000 2 ffffffffffffffff"
    ]
    fail(amd.hip, 98)
    with pytest.raises(ReplayError, match="hipModuleLaunchKernel failed with error 98"):
        launch(0, 0, 0)


def test_an_event_in_a_graph_is_external(amd):
    Device(0).record_in_graph(0xE0000000E, 0x500000005)
    assert notes(amd.hip) == ["record event=e0000000e stream=500000005 flags=1"]


@pytest.mark.parametrize(("datatype", "two"), [(DataType.fp8_e4m3, b"\x48"), (DataType.fp8_e5m2, b"\x44")])
def test_an_fp8_scalar_is_one_fnuz_byte(amd, monkeypatch, datatype, two):
    def premulsum(self, comm, scalar, datatype, *, on_device):
        scalars.append(ctypes.string_at(scalar, 1))
        return 5

    scalars = []
    monkeypatch.setattr(Library, "premulsum", premulsum)
    backend = GpuBackend(0, None)
    backend.connect(Membership(0, 1, 0, backend.unique_id()))
    backend.bind([Task(Func.AllReduce, 8, datatype, Op.premulsum, 0, 0, 0, 1, tag=0, send=0, recv=512)])
    assert scalars == [two]


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_replay_fills_calls_checks_and_cleans_up(amd, mode, graph):
    runner, run = connected()
    notes(amd.hip)
    run(mode=mode, graph=graph, repeat=2, warmup=0)
    rows = runner.drain().to_pylist()
    assert [(row["checked"], row["time_us"]) for row in rows] == [(8, 250), (16, 250), (8, 250)] * 2
    kernels = [line.split()[0] for line in notes(amd.hip)]
    assert [kernels.count(name) for name in ("fill_regions", "check_and_publish")] == [6, 6]
    assert not amd.runtime.graphs
    runner.close()
    issued = {"lockstep": 2, "overlap": 3}[mode] if graph else 6
    calls = [line.split()[0] for line in notes(amd.rccl)]
    assert calls == ["ncclCommInitRank", *["ncclAllReduce"] * issued, "ncclCommDestroy"]
    assert amd.runtime.calls[-1][0] == "free"


@pytest.mark.parametrize(
    ("count", "kernels"),
    [
        (1024, ["fill_and_gate", "check_and_publish"]),
        (1 << 20, ["fill_regions", "gate", "check_regions", "publish"]),
    ],
)
def test_a_small_call_takes_two_launches_and_a_large_one_four(amd, count, kernels):
    runner, run = connected([count])
    notes(amd.hip)
    run()
    assert [line.split()[0] for line in notes(amd.hip)] == ["fill_regions", *kernels]  # the first warms up
    assert [(row["checked"], row["host_bound"]) for row in runner.drain().to_pylist()] == [(count, False)]


@pytest.mark.parametrize("gaps", ["idle", "load"])
def test_gaps_are_counted_in_ticks_of_the_wall_clock(amd, gaps):
    """The stand-in's clock has 100 ticks in a microsecond. The rank waits for the first call, then 600 us."""
    plan = transform.with_pace(rayreplay.load(profile_table([Ran(0, 3), Ran(3.6, 3)]))._plan)
    runner, _ = connected()
    runner.run(Schedule(plan).for_rank(0), Settings(mode="paced", gaps=gaps), Network(1, tight=True))
    launches = [line.split() for line in notes(amd.hip) if "_until" in line or "clock" in line]
    readings_us = [(words[0], int(words[7], 16) / 100 - paced.LEAD_US) for words in launches]
    gap = {
        "idle": [("idle_until", 600)],
        "load": [("idle_until", 20), ("load_until", 100), ("load_until", 350), ("load_until", 600)],
    }[gaps]
    assert readings_us[-len(gap) - 1 :] == [("set_clock_back", 0), *gap]
    assert launches[-1][1] == {"idle": "grid=1,1,1", "load": "grid=608,1,1"}[gaps]
    runner.close()
    made = [call[0] for call in amd.runtime.calls]
    assert made.count("malloc") == made.count("free") == {"idle": 1, "load": 2}[gaps]


def test_a_wall_clock_without_a_rate_is_refused(amd):
    fail(amd.hip, 1)
    with pytest.raises(ReplayError, match="rate of this GPU's wall clock"):
        Device(0).ticks_per_us()


def test_timing_events_have_no_system_fence(amd):
    connected()[1]()
    assert amd.runtime.event_flags == [0x20000000] * 2


def test_a_group_of_one_call_is_issued_as_the_job_did(amd):
    """RCCL takes its DDA fast path only outside groups."""
    _, run = connected([8, 8, 8], grouped=[False, True, None])
    notes(amd.rccl)
    run(warmup=0)
    calls = [line.split()[0].removeprefix("nccl") for line in notes(amd.rccl)]
    assert calls == ["AllReduce", "GroupStart", "AllReduce", "GroupEnd", "AllReduce"]


@pytest.mark.parametrize("kept", [0, 256])
@pytest.mark.parametrize("mode", MODES)
def test_no_graph_outlives_a_hang(amd, monkeypatch, mode, kept):
    """The library's abort waits for its graphs to go, and whoever supervises holds on to the exception."""

    def hang(event):
        if amd.runtime.graphs:
            runner.stop()
        return NOT_READY if amd.runtime.graphs else 0

    monkeypatch.setattr(replay, "_GRAPHS_KEPT", kept)
    runner, run = connected()
    amd.runtime.eventQuery = hang
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(run, mode=mode, graph=True, warmup=0).exception(30)
    assert isinstance(error, Stopped)
    assert not amd.runtime.graphs


def test_a_graph_lives_until_it_has_run(amd, monkeypatch):
    monkeypatch.setattr(replay, "_GRAPHS_KEPT", 0)
    _, run = connected()
    alive = []
    amd.runtime.eventQuery = lambda event: alive.append(len(amd.runtime.graphs)) or 0
    run(graph=True)
    assert alive[:7] == [0, 0, 1, 1, 1, 1, 1]  # two shapes warm up without a graph, then with one


def test_a_failed_capture_is_ended(amd):
    _, run = connected()
    fail(amd.rccl, 5)
    with pytest.raises(ReplayError, match="RCCL failed in ncclAllReduce") as held:
        run(graph=True, warmup=0)
    assert held.traceback and not amd.runtime.capturing and not amd.runtime.graphs


def test_a_long_wait_after_a_capture_is_no_error_but_a_failed_event_is(amd):
    backend = GpuBackend(0, None)
    backend.capture(lambda: backend.follow(0, MAIN))
    backend.mark(0, MAIN)
    amd.runtime.status = NOT_READY
    assert not backend.wait(0, 0)
    amd.runtime.status = 719
    with pytest.raises(ReplayError, match="the GPU reported hipError 719"):
        backend.wait(0, 0)


def test_a_missing_hipcc_is_named(amd):
    def no_hipcc(*, code):
        raise FileNotFoundError(2, "No such file or directory", "hipcc")

    amd.cupy.RawModule = no_hipcc
    with pytest.raises(ReplayError, match=r"cannot compile the kernels .*hipcc.*rayreplay doctor"):
        GpuBackend(0, None)


def test_a_cupy_that_cannot_load_rocm_gives_the_loaders_words(tmp_path, monkeypatch):
    cause = "ImportError('libamdhip64.so.7: cannot open shared object file')"
    (tmp_path / "cupy.py").write_text(f"raise ImportError('===\\nadvice\\n===') from {cause}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(ReplayError, match=r"\(libamdhip64\.so\.7: cannot open .*LD_LIBRARY_PATH"):
        Device(0)
