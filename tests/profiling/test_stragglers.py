"""Who is named, and who is not, in jobs whose every moment is known."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import rayreplay
from rayreplay.api.trace import Trace
from tests.jobs.clocked import START_US, Clocked, random_clocked

JOB = Clocked(tensor=2, data=8, clock_spread_us=5e6)
BASES = ["device", "durations", "enqueue"]


def profiled(job, basis, **options):
    return rayreplay.profile(Trace(job.plan(basis, **options)))


def named(profile):
    return sorted(one.rank for one in profile.stragglers)


def by_rule(profile):
    return {finding.rule: finding for finding in profile.findings}


def with_times(tasks, times_us):
    return tasks.set_column(
        tasks.column_names.index("time_us"), "time_us", pa.array(times_us, from_pandas=True)
    )


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_straggler_is_named_and_its_tensor_parallel_partner_is_not(basis, runs_ahead):
    job = replace(JOB, late={5: 0.1}, runs_ahead=runs_ahead)
    profile = profiled(job, basis)
    [straggler] = profile.stragglers
    assert (straggler.rank, straggler.since_step) == (5, 0)
    assert straggler.late_us == pytest.approx(0.1 * job.healthy_step_us, rel=0.15)
    assert profile.step_us == pytest.approx(np.median(np.diff(job.run.step_ends_us)), rel=0.01)
    assert straggler.cost_us == pytest.approx(profile.step_us - job.healthy_step_us, rel=0.25)


@pytest.mark.parametrize("basis", BASES)
def test_several_stragglers_are_named_the_latest_first(basis):
    profile = profiled(replace(JOB, late={2: 0.1, 9: 0.4, 14: 0.2}), basis)
    assert [one.rank for one in profile.stragglers] == [9, 14, 2]
    assert [one.cost_us > 0 for one in profile.stragglers] == [True] * 3


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_straggler_that_starts_midway_is_dated(basis, runs_ahead):
    job = replace(JOB, late={3: 0.1}, since=15, runs_ahead=runs_ahead, clock_spread_us=0)
    [straggler] = profiled(job, basis).stragglers
    assert straggler.rank == 3
    assert abs(straggler.since_us - START_US - job.run.step_ends_us[14]) < 1.1 * job.healthy_step_us


@pytest.mark.parametrize("basis", BASES)
def test_stages_that_differ_by_design_are_compared_only_with_their_twins(basis):
    job = Clocked(data=4, pipeline=4, stages=(1.0, 1.4, 0.8, 1.5))
    assert named(profiled(job, basis)) == []
    assert named(profiled(replace(job, late={9: 0.05}), basis)) == [9]  # in the lightest stage


@pytest.mark.parametrize("basis", BASES)
def test_in_a_pipeline_without_twins_a_heavy_stage_is_only_a_suspect(basis):
    job = Clocked(data=1, pipeline=4, microbatches=4)
    heavy = profiled(replace(job, stages=(1, 1, 1, 2)), basis)
    assert named(heavy) == []
    assert by_rule(heavy)["possible-straggler"].suspects == (3,)
    assert named(profiled(replace(job, late={2: 0.5}), basis)) == [2]
    assert named(profiled(replace(job, late={2: 0.1}, slow_gpu=True, since=12), basis)) == [2]


@pytest.mark.parametrize("basis", BASES)
def test_checkpoints_and_warm_up_name_nobody(basis):
    job = replace(JOB, checkpoint_every=5)
    profile = profiled(job, basis)
    assert named(profile) == []
    assert by_rule(profile)["occasionally-late"].message.startswith("Rank 0 took about")
    assert "clock-set" not in by_rule(profile)
    assert profile.step_us == pytest.approx(job.healthy_step_us, rel=0.02)


def test_a_slow_gpu_behind_a_host_that_runs_ahead_takes_durations_to_see():
    job = replace(JOB, late={5: 0.2}, slow_gpu=True, runs_ahead=True)
    assert named(profiled(job, "durations")) == [5]
    logged = profiled(job, "enqueue")
    assert named(logged) == []
    assert "TORCH_NCCL_ENABLE_TIMING=1" in by_rule(logged)["no-durations"].message


def test_a_host_that_enqueues_a_little_later_and_holds_nobody_up_is_not_named():
    """Counted at each of its 40 calls in a step, a lag of 2 ms would be 8% of the step."""
    tasks = Clocked(tensor=8, data=1, ranks_per_host=8, layers=10, runs_ahead=True).tasks("enqueue")
    lagging = with_times(tasks, tasks["time_us"].to_numpy() + 2e3 * (tasks["rank"].to_numpy() == 3))
    assert named(rayreplay.profile(lagging)) == []


def test_a_whole_host_is_named_only_if_the_clocks_can_be_aligned():
    job = replace(JOB, late=dict.fromkeys(range(4, 8), 0.3), runs_ahead=True)
    aligned = profiled(job, "enqueue")
    assert named(aligned) == [4, 5, 6, 7]
    assert "node1" in by_rule(aligned)["slow-host"].message
    unaligned = profiled(replace(job, clock_spread_us=0), "enqueue", init_lines=False)
    assert named(unaligned) == []
    assert by_rule(unaligned)["possible-straggler"].suspects == (4, 5, 6, 7)
    assert named(profiled(replace(job, since=10), "enqueue", init_lines=False)) == [4, 5, 6, 7]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_ranks_of_one_host_are_compared_without_aligning_the_clocks(runs_ahead):
    job = replace(JOB, late={5: 0.1}, runs_ahead=runs_ahead, ranks_per_host=2)
    assert named(profiled(job, "enqueue", init_lines=False)) == [5]


@pytest.mark.parametrize("basis", BASES)
def test_a_group_with_slow_transfers_is_no_straggler(basis):
    profile = profiled(Clocked(tensor=4, data=4, slow_data_group=30), basis)
    assert named(profile) == []
    assert by_rule(profile)["slow-group"].suspects == (0, 4, 8, 12)
    if basis != "enqueue":
        [group] = profile.slow_groups
        assert (group.transfer_us, group.twins_transfer_us) == pytest.approx((150e3, 5e3), rel=0.05)


@pytest.mark.parametrize("jump_us", [-3600e6, -2e6, -0.3e6, 0.3e6, 5e6])
@pytest.mark.parametrize("late", [{}, {13: 0.3}])
def test_a_clock_that_is_set_midway_makes_no_straggler_and_hides_none(jump_us, late):
    job = replace(JOB, late=late, runs_ahead=True, steps=30)
    tasks, plan = job.tasks("enqueue"), job.plan("enqueue")
    times_us, rank = tasks["time_us"].to_numpy(), tasks["rank"].to_numpy()
    moment_us = START_US + job.run.offsets_us[4] + job.run.step_ends_us[17] - 1e5
    jumped = with_times(tasks, times_us + jump_us * ((rank // 4 == 1) & (times_us > moment_us)))
    profile = rayreplay.profile(Trace(replace(rayreplay.load(jumped)._plan, events=plan.events)))
    assert named(profile) == list(late)
    assert ("clock-set" in by_rule(profile)) == (abs(jump_us) > 1.5e6)


@pytest.mark.parametrize(
    "blank",
    [lambda times_us: np.nan, lambda times_us: times_us // 1e6 * 1e6, lambda times_us: times_us * 1e6],
)
def test_ranks_without_times_are_noted_and_their_victims_are_not_named(blank):
    def without(rank):
        tasks = replace(JOB, late={5: 0.3}, clock_spread_us=0, ranks_per_host=16).tasks("enqueue")
        times_us = tasks["time_us"].to_numpy()
        return rayreplay.profile(
            with_times(tasks, np.where(pc.equal(tasks["rank"], rank), blank(times_us), times_us))
        )

    assert named(without(9)) == [5]
    profile = without(5)
    assert named(profile) == []
    assert "rank 5." in by_rule(profile)["missing-times"].message


def test_seeded_jobs():
    for seed in range(6):
        job = random_clocked(seed, most_ranks=32, late=0.05)
        assert named(profiled(job, "device")) == list(job.late), job
        assert named(profiled(replace(job, late={}), ["enqueue", "completed"][seed % 2])) == [], job


def test_dumps_without_timing_align_hosts_that_wait_for_each_call_to_a_millisecond():
    """Such a host meets its clock's error at every call, so the watchdog's 100 ms would hide a rank's 5%."""
    job = Clocked(tensor=2, data=8, late={11: 0.05}, slow_gpu=True, steps=30, clock_spread_us=5e6)
    profile = profiled(job, "completed")
    assert np.std(profile._profile.recording.clocks.offset_us - job.run.offsets_us) < 1e3
    assert named(profile) == [11]


def test_too_few_steps_clear_nobody():
    job = Clocked(data=4, steps=3, runs_ahead=True)
    assert "Cannot tell: rank 1 may be late" in repr(profiled(replace(job, late={1: 0.6}), "device"))
    assert "Cannot tell: ruling out" in repr(profiled(job, "device"))
