"""Paced mode on the cpu backend, with ranks as threads. A busy machine only lengthens the times asserted."""

import dataclasses
import time
from collections import defaultdict

import numpy as np
import pytest

import rayreplay
from rayreplay import transform
from rayreplay.columns.tables import replace
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import Options
from rayreplay.rank import paced, schedule
from rayreplay.rank.contract import Settings, Stopped
from rayreplay.rank.cpu_library import CpuLibrary
from tests import TRACES
from tests.clusters import eventually
from tests.jobs import generate, task_table
from tests.jobs.profiles import Ran, profile_table
from tests.threads import Ranks


def ranks_of(*calls, **more):
    return Ranks(transform.with_pace(rayreplay.load(profile_table(*calls))._plan), **more)


def starts_and_ends_ms(rows, rank):
    own = np.array([(row["start_us"], row["time_us"]) for row in rows if row["rank"] == rank])
    return own[:, 0] / 1e3, own.sum(axis=1) / 1e3


@pytest.fixture
def before_each_call(monkeypatch):
    """Sets a function of the task, to run on the call's stream. If it returns True, the call is left out."""
    real = CpuLibrary.run

    def use(function):
        monkeypatch.setattr(
            CpuLibrary, "run", lambda self, group, *rest: function(group[0]) or real(self, group, *rest)
        )

    return use


@pytest.mark.parametrize("gaps", ["idle", "load"])
def test_a_late_rank_is_late_again_and_the_others_wait_for_it(gaps):
    early = [Ran(0, 1), Ran(11, 51), Ran(72, 1)]
    late = [Ran(0, 1), Ran(61, 1), Ran(72, 1)]
    rows = ranks_of(early, late).run(mode="paced", gaps=gaps)
    (early_starts, early_ends), (late_starts, late_ends) = (starts_and_ends_ms(rows, rank) for rank in (0, 1))
    assert late_starts[1] - late_ends[0] > 59.9
    assert early_ends[1] - early_starts[0] > 59.9
    assert early_starts[2] - early_ends[1] > 9.9
    assert [(row["checked"], row["wrong"]) for row in rows] == [(256, 0)] * 6


def test_a_minute_that_the_job_spent_in_a_call_is_not_replayed():
    starts_ms, _ = starts_and_ends_ms(ranks_of([Ran(0, 60_000), Ran(60_005, 1)]).run(mode="paced"), 0)
    assert 5 <= starts_ms[1] - starts_ms[0] < 30_000


def test_a_call_that_the_job_overlapped_holds_up_no_other_stream(before_each_call):
    """The first call can end only once the second has run."""
    ran = []
    before_each_call(lambda task: ran.append(1) if task.comm else eventually(lambda: ran, "overlap") and None)
    rows = ranks_of([Ran(0, 9, overlapped_ms=9), Ran(5, 1, stream=1)]).run(mode="paced", warmup=0)
    starts_ms, ends_ms = starts_and_ends_ms(rows, 0)
    assert starts_ms[1] < ends_ms[0]


def test_the_host_issues_a_call_only_just_before_it_is_due(monkeypatch):
    """That is why the library's log of a replay shows the job's late ranks."""
    issued, real = [], CpuLibrary.enqueue
    monkeypatch.setattr(CpuLibrary, "enqueue", lambda *task: issued.append(time.time() * 1e3) or real(*task))
    _, ends_ms = starts_and_ends_ms(ranks_of([Ran(0, 1), Ran(201, 1)]).run(mode="paced", warmup=0), 0)
    assert issued[1] - issued[0] > 200 - 2 * paced.LEAD_US / 1e3
    assert issued[1] < ends_ms[1]


@pytest.mark.parametrize("gap_ms", [0.01, 1])
def test_wrong_data_is_found_while_the_pool_is_reused(monkeypatch, before_each_call, gap_ms):
    monkeypatch.setattr(schedule, "WINDOW_BYTES", 10_000)
    before_each_call(lambda task: task.count == 255)
    calls = [Ran(n * gap_ms, 0.001, count=255 if n % 7 == 3 else 256, stream=n % 2) for n in range(50)]
    ranks = ranks_of(calls, calls)
    rows = ranks.run(mode="paced", repeat=2)
    assert [row["wrong"] for row in rows] == [255 * (n % 7 == 3) for n in range(50) for _ in "ab"] * 2
    assert [len(backend.pool) for backend in ranks.backends] == [3 * 8192] * 2
    assert list(ranks.schedule.memory_bytes(Settings(mode="paced"))) == [3 * 8192] * 2
    starts_ms, _ = starts_and_ends_ms(rows[:100], 0)
    assert (np.diff(starts_ms[::2]) > 0).all()  # across windows too


def test_a_resumed_repetition_does_not_sit_out_the_time_before_its_first_call():
    calls = [Ran(0, 1), Ran(3_600_000, 1), Ran(3_600_010, 1)]
    rows = ranks_of(calls, calls).run(mode="paced", repeat=2, start=(1, 1))
    assert [(row["repeat"], row["call"], row["wrong"]) for row in rows[::2]] == [(1, 1, 0), (1, 2, 0)]


def test_during_a_long_gap_a_rank_reports_its_rows_shows_progress_and_can_be_stopped():
    ranks, rows = ranks_of([Ran(0, 1), Ran(3_600_001, 1)]).start(mode="paced"), []
    eventually(lambda: rows.extend(ranks.rows()) or rows, "the first call's row")
    before = ranks.runners[0].position
    eventually(lambda: ranks.runners[0].position.own_us > before.own_us, "progress")
    assert ranks.runners[0].position[:4] == ("replay", 0, 1, False)
    ranks.stop()
    assert isinstance(ranks.futures[0].exception(30), Stopped)


def test_a_call_that_hangs_is_named_and_the_rows_before_it_are_kept(before_each_call):
    before_each_call(lambda task: task.count == 7 and task.comm_rank == 1)
    calls = [Ran(10 * n, 1, count=7 if n == 2 else 8) for n in range(12)]
    ranks, rows = ranks_of(calls, calls).start(mode="paced", warmup=0), []
    eventually(
        lambda: rows.extend(ranks.runners[0].drain()["call"].to_pylist()) or len(rows) == 2, "two rows"
    )
    eventually(lambda: ranks.runners[0].position[:4] == ("replay", 0, 2, True), "the position")
    ranks.stop()
    assert isinstance(ranks.futures[0].exception(30), Stopped)
    assert rows + ranks.runners[0].drain()["call"].to_pylist() == [0, 1]


@pytest.mark.parametrize("seed", range(4))
def test_no_times_however_wrong_make_a_sound_job_hang(monkeypatch, seed):
    """The times are random, so ranks wait for calls at places where the job cannot have."""
    monkeypatch.setattr(schedule, "WINDOW_STEPS", 5)
    random = np.random.default_rng(seed)
    plan = rayreplay.load(task_table(generate(seed, data=2, pipeline=2)))._plan
    at_us = 1.8e15 + np.cumsum(random.exponential(300, len(plan.tasks)))
    on_gpu = {"start_us": at_us, "recorded_us": random.exponential(300, len(at_us))}
    tasks = replace(plan.tasks, time_us=at_us, **(on_gpu if seed % 2 else {}))
    plan = apply_options(dataclasses.replace(plan, tasks=tasks), Options(mode="paced", max_bytes=256))
    rows = Ranks(plan).run(mode="paced", warmup=0)
    assert {(row["call"], row["wrong"]) for row in rows} == {
        (call, 0) for call in range(len(plan.group_calls))
    }


def test_the_times_at_which_a_replay_enqueues_its_calls_show_the_jobs_straggler(monkeypatch):
    """Those are the times that the library would log. In this real job rank 7 is 250 ms late."""
    job = rayreplay.load(TRACES.parent / "failures/captured/slow_a/logs")._plan
    plan = apply_options(job, Options().updated({"mode": "paced", "calls": slice(15, 71), "max_bytes": 64}))
    issued, real = defaultdict(list), CpuLibrary.enqueue
    monkeypatch.setattr(
        CpuLibrary, "enqueue", lambda self, task: issued[self].append(time.time() * 1e6) or real(self, task)
    )
    ranks = Ranks(plan)
    ranks.run(mode="paced", warmup=0)
    times_us = np.concatenate([issued[backend._library] for backend in ranks.backends])
    log = plan.tasks.select(["rank", "comm", "comm_rank", "nranks", "func", "count", "datatype"])
    log = log.append_column("time_us", [times_us]).append_column("host", [["one"] * len(log)])
    (straggler,) = rayreplay.profile(log).stragglers
    assert straggler.rank == 7
