"""One table of calls on both backends, through Ray; then what only a GPU can show."""

import json
import statistics

import pytest

import rayreplay
from tests import TRACES
from tests.backend_cases import CASES
from tests.gpu import ON_GPU, needs_gpu
from tests.jobs import (
    all_reduce,
    call,
    job_of,
    task_table,
    world,
)

pytestmark = pytest.mark.ray

EXPECTED = json.loads((TRACES / "expected.json").read_text())
HEALTHY = [name for name, facts in EXPECTED.items() if "fault" not in facts and facts["ranks"] == 4]
MODES = ["lockstep", "overlap"]
GPU = {"backend": "gpu", "share_gpu": True, "progress": False, "timeout": 60}


def assert_clean(results, calls):
    assert [finding for finding in results.findings if finding.severity == "error"] == []
    assert results.ok
    assert len(set(results.calls["call"].to_pylist())) == calls
    assert sum(results.ranks["checked"].to_pylist()) > 0


def first_call(ranks):
    return task_table(world(ranks).collective(all_reduce(1)))


@pytest.fixture(scope="class", params=["cpu", pytest.param("gpu", marks=ON_GPU)])
def session(request):
    options = GPU if request.param == "gpu" else {"backend": "cpu", "progress": False}
    with rayreplay.Session(first_call(4), **options) as session:
        yield session


class TestBothBackends:
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("case", CASES)
    def test_every_kind_of_call(self, session, case, mode):
        job = CASES[case](4)
        assert_clean(
            session.replay(task_table(job), mode=mode, warmup=int(case == "edges")), len(job.group_calls)
        )

    @pytest.mark.parametrize("mode", MODES)
    def test_graphs_get_fresh_data_each_round(self, session, mode):
        job = CASES["edges"](4)
        results = session.replay(task_table(job), mode=mode, graph=True, repeat=2)
        assert_clean(results, len(job.group_calls))
        assert max(results.calls["time_us"].to_pylist()) > 0

    def test_patterns_through_the_librarys_own_calls(self, session):
        results = session.replay(TRACES / "pipe_moe" / "logs", native_patterns=True, collective="AllToAllv")
        assert_clean(results, 3)
        results = session.replay(
            TRACES / "all_ops" / "logs", native_patterns=True, collective=["Gather", "Scatter"]
        )
        assert_clean(results, 16)


@needs_gpu
class TestFourRanksOnAGpu:
    @pytest.fixture(scope="class")
    @classmethod
    def session(cls):
        with rayreplay.Session(first_call(4), **GPU) as session:
            yield session

    @pytest.mark.parametrize("name", HEALTHY)
    def test_captured_logs_at_full_size(self, session, name):
        trace = rayreplay.load(TRACES / name / "logs")
        for mode in MODES:
            results = session.replay(trace, mode=mode)
            assert_clean(results, EXPECTED[name].get("group_calls", len(trace.group_calls)))

    @pytest.mark.parametrize("format", ["flight_recorder", "kineto"])
    def test_pytorchs_own_recordings(self, session, format):
        trace = rayreplay.load(TRACES / "pipe_moe" / format)
        assert_clean(session.replay(trace), len(trace.group_calls))

    @pytest.mark.parametrize("options", [{}, {"mode": "overlap", "graph": True}], ids=["lockstep", "graph"])
    def test_a_hang_is_reproduced_and_the_next_replay_is_clean(self, session, options):
        results = session.replay(TRACES / "fault_missing" / "logs", include_faulty=True, timeout=4, **options)
        (stuck,) = [finding for finding in results.findings if finding.kind == "stuck"]
        assert (stuck.culprits, stuck.waiting) == ((2,), (0, 1, 3))
        assert_clean(session.replay(TRACES / "ddp" / "logs"), 15)


@needs_gpu
class TestOneRankOnAGpu:
    @pytest.fixture(scope="class")
    @classmethod
    def session(cls):
        with rayreplay.Session(first_call(1), backend="gpu", progress=False) as session:
            yield session

    @pytest.mark.parametrize("case", CASES)
    def test_every_kind_of_call(self, session, case):
        job = CASES[case](1)
        results = session.replay(task_table(job))
        assert_clean(results, len(job.group_calls))
        assert statistics.fmean(results.ranks["host_bound"].to_pylist()) < 0.5

    def test_counts_above_two_to_the_31(self, session):
        job = world(1).collective(all_reduce(2**31 + 5, datatype="uint8")).ring(2**31 + 3, "float16")
        results = session.replay(task_table(job))
        assert_clean(results, 2)
        assert results.ranks["checked"].to_pylist() == [2**31 + 5, 2**31 + 3]

    @pytest.mark.parametrize("memory", ["host", "managed"])
    def test_other_kinds_of_memory(self, session, memory):
        assert_clean(session.replay(task_table(job_of([[all_reduce(2**18)]])), memory=memory), 1)

    def test_equal_runs_compare_equal_and_host_memory_does_not(self, session):
        tasks = task_table(job_of([[all_reduce(2**22), call("AllGather", 2**24)]]))
        first, second, slow = (
            session.replay(tasks, repeat=30, memory=kind) for kind in ("coarse", "coarse", "host")
        )
        assert rayreplay.compare(first, second).verdict == "no detectable change"
        assert rayreplay.compare(first, slow).verdict == "slower"

    def test_buffers_that_cannot_fit_are_refused(self, session):
        with pytest.raises(rayreplay.RayReplayError, match="--max-bytes"):
            session.replay(task_table(job_of([[all_reduce(2**40)]])), memory="managed")


@needs_gpu
def test_eight_ranks_of_an_rccl_log_lined_up_on_the_gpu():
    results = rayreplay.replay(TRACES / "rccl_8_ranks" / "logs", barrier="ray", **GPU)
    assert_clean(results, EXPECTED["rccl_8_ranks"]["group_calls"])


def calls_made(trace):
    """Each rank's groups in order, with a communicator given as its members."""
    members = dict(zip(*trace.communicators.select(["comm", "ranks"]).to_pydict().values(), strict=True))
    groups, comms = {}, {}
    for task in trace.tasks.to_pylist():
        known = comms.setdefault(task["rank"], {})
        comm = known.setdefault(task["comm"], len(known))  # two communicators may have the same members
        arguments = [task[name] for name in ("func", "count", "datatype", "op", "root", "in_place")]
        groups.setdefault((task["rank"], task["group"]), []).append((comm, members[task["comm"]], *arguments))
    return [(rank, calls) for (rank, _), calls in groups.items()]


@needs_gpu
@pytest.mark.parametrize("name", ["pipe_moe_call", "fsdp_tp"])
def test_the_librarys_own_log_of_a_replay_shows_the_original_calls(tmp_path, name):
    logging = {
        "NCCL_DEBUG": "TRACE",
        "NCCL_DEBUG_SUBSYS": "INIT,COLL,CALL",
        "NCCL_DEBUG_FILE": str(tmp_path / "replay.%p.log"),
    }
    original = rayreplay.load(TRACES / name / "logs")
    assert_clean(rayreplay.replay(original, warmup=0, env=logging, **GPU), EXPECTED[name]["group_calls"])
    assert calls_made(rayreplay.load(tmp_path)) == calls_made(original)
