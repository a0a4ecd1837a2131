import time
from collections import Counter

import pytest

import rayreplay
from rayreplay.errors import InputError
from rayreplay.rank import collector, schedule
from rayreplay.rank.contract import Settings, Stopped
from rayreplay.rank.cpu_library import CpuLibrary
from tests import TRACES
from tests.backend_cases import CASES
from tests.jobs import all_reduce, call, job_of, task_table, world
from tests.threads import Ranks

MODES = ["lockstep", "overlap"]


def load(source):
    return rayreplay.load(source)._plan


def repeated(calls, ranks=2, count=256):
    job = world(ranks)
    for _ in range(calls):
        job.collective(all_reduce(count))
    return load(task_table(job))


@pytest.fixture
def library(monkeypatch):
    """Runs `library.instead(run, group, posts, pool)` for each group; records (rank, tasks, pool) too."""

    class Spy:
        def __init__(self):
            self.groups = []
            self.instead = lambda run, *arguments: run(*arguments)

    spy, real = Spy(), CpuLibrary.run

    def run(self, group, posts, pool):
        spy.groups.append((group[0].comm_rank, group, pool))
        spy.instead(lambda *arguments: real(self, *arguments), group, posts, pool)

    monkeypatch.setattr(CpuLibrary, "run", run)
    return spy


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_call_runs_and_is_right(case, ranks, mode):
    job = CASES[case](ranks)
    rows = Ranks(load(task_table(job))).run(mode=mode, warmup=0)
    assert len({row["call"] for row in rows}) == len(job.group_calls)
    assert [row for row in rows if row["wrong"]] == []
    assert sum(row["checked"] for row in rows) > 0


@pytest.mark.parametrize("mode", MODES)
def test_wrong_data_is_pinned_to_its_call_rank_and_element(library, mode):
    def corrupt(run, group, posts, pool):
        run(group, posts, pool)
        if group[-1].count == 40 and group[-1].comm_rank == 1:
            pool[group[-1].recv + 4 * 7] ^= 1

    library.instead = corrupt
    job = world(3).collective(all_reduce(10)).ring(40, "int32").collective(all_reduce(10))
    plan = load(task_table(job))
    (row,) = [row for row in Ranks(plan).run(mode=mode) if row["wrong"]]
    (receive,) = [task for task in plan.tasks.to_pylist() if (task["func"], task["rank"]) == ("Recv", 1)]
    assert (row["call"], row["rank"], row["wrong"], row["wrong_index"]) == (1, 1, 1, 7)
    assert row["wrong_operation"] == receive["operation"]
    assert row["expected"] != row["actual"]


@pytest.mark.parametrize("mode", MODES)
def test_each_round_and_call_has_fresh_data(library, mode):
    seen = []

    def look(run, group, posts, pool):
        seen.append(pool[group[0].send :][:1024].tobytes())
        run(group, posts, pool)

    library.instead = look
    rows = Ranks(repeated(3)).run(mode=mode, repeat=4, warmup=0)
    assert len(set(seen)) == len(seen) == len(rows) == 24


def test_warm_up_runs_each_shape_once_and_leaves_no_rows(library):
    job = world(2)
    for count in (8, 8, 16, 8, 16):
        job.collective(all_reduce(count))
    rows = Ranks(load(task_table(job))).run(warmup=2)
    assert Counter(group[0].count for rank, group, _ in library.groups if rank == 0) == {8: 5, 16: 4}
    assert len(rows) == 10
    assert not any(row["host_bound"] for row in rows)


def test_timings_without_warm_up_are_marked():
    assert all(row["host_bound"] for row in Ranks(repeated(2)).run(warmup=0))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tight", [True, False])
def test_a_run_starts_where_it_is_told(mode, tight):
    plan = load(TRACES / "pipe_moe" / "logs")
    rows = Ranks(plan, tight=tight).run(mode=mode, repeat=3, start=(1, 20))
    wanted = [(1, call) for call in range(20, 34)] + [(2, call) for call in range(34)]
    assert sorted({(row["repeat"], row["call"]) for row in rows}) == wanted
    assert not any(row["wrong"] for row in rows)


def test_without_validation_nothing_is_checked(library):
    library.instead = lambda *arguments: None
    assert {(row["checked"], row["wrong"]) for row in Ranks(repeated(3)).run(validate=False)} == {(0, 0)}
    assert all(row["wrong"] for row in Ranks(repeated(3)).run())


def test_a_burst_moves_through_the_pool(library):
    rows = Ranks(repeated(1, ranks=1)).run(validate=False, burst=5, warmup=0)
    assert len(rows) == 1
    assert len({len(pool) for _, _, pool in library.groups}) == 5


def test_overlap_stays_within_its_pool(monkeypatch):
    monkeypatch.setattr(schedule, "WINDOW_BYTES", 10_000)
    ranks = Ranks(repeated(50))
    rows = ranks.run(mode="overlap", graph=True, repeat=2)
    assert (len(rows), sum(row["wrong"] for row in rows)) == (200, 0)
    assert [len(backend.pool) for backend in ranks.backends] == [8192, 8192]
    assert list(ranks.schedule.memory_bytes(Settings(mode="overlap"))) == [8192, 8192]


def test_no_check_result_is_lost_when_nobody_collects(library):
    library.instead = lambda *arguments: None
    rows = Ranks(repeated(100, ranks=1, count=4)).run(repeat=collector.TICKETS // 100 + 5, mode="overlap")
    assert len(rows) > collector.TICKETS
    assert {row["wrong"] for row in rows} == {4}


@pytest.mark.parametrize("mode", MODES)
def test_a_hang_shows_who_entered_and_keeps_what_finished(mode):
    plan = load(TRACES / "fault_missing" / "logs")
    ranks = Ranks(plan, include_faulty=True).start(mode=mode)
    faulty = len(plan.group_calls) - 1
    rows, deadline = [], time.monotonic() + 60

    def entered():
        return [runner.position[2:4] == (faulty, True) for runner in ranks.runners]

    while time.monotonic() < deadline and (len(rows) < len(plan.tasks) - 3 or sum(entered()) < 3):
        rows += ranks.rows()
        time.sleep(0.01)
    assert entered() == [True, True, False, True]
    ranks.stop()
    assert isinstance(ranks.futures[0].exception(30), Stopped)
    assert {row["call"] for row in rows + ranks.rows()} == set(range(faulty))


def test_overlapping_send_blocks_are_moved_apart():
    job = job_of([[call("AllToAllv", send_counts=[9, 9], send_displs=[0, 0], recv_counts=[9, 9])]] * 2)
    assert [(row["checked"], row["wrong"]) for row in Ranks(load(task_table(job))).run()] == [(18, 0)] * 2


def test_a_memory_kind_that_the_cpu_lacks_is_refused_by_name():
    with pytest.raises(InputError, match="no managed memory"):
        Ranks(repeated(1, ranks=1)).run(memory="managed")
