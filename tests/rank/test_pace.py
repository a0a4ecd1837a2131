"""The times at which paced mode issues and waits for each call, played through on a simulated network."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

import rayreplay
from rayreplay.columns.tables import array, replace
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import Options
from rayreplay.model.run_info import Restart
from rayreplay.rank.pace import SchedulePace
from rayreplay.rank.schedule import Schedule
from rayreplay.results.step_time import step_time
from tests import TRACES
from tests.jobs import rules
from tests.jobs.clocked import Clocked, random_clocked
from tests.jobs.profiles import Ran, profile_table

NEVER = pytest.approx(np.nan, nan_ok=True)


def paced(source, **options):
    plan = source if dataclasses.is_dataclass(source) else rayreplay.load(source)._plan
    return apply_options(plan, Options().updated({"mode": "paced", **options}))


def times_ms(plan, rank):
    """For each of the rank's calls: when it is issued, and when the rank waits for it."""
    calls = Schedule(plan).for_rank(rank).calls
    return [tuple(round(row[key] / 1e3, 3) for key in ("own_us", "awaited_us")) for row in calls.to_pylist()]


def play(plan, transfer_us):
    """The rows of an ideal paced replay on one stream. A call ends so long after its last rank came."""
    schedule = Schedule(plan)
    parts = [
        (row["call"], rank, row["own_us"], row["awaited_us"])
        for rank in range(len(plan.ranks))
        for row in schedule.for_rank(rank).calls.to_pylist()
    ]
    waits, free_us, rows = [[] for _ in plan.ranks["rank"]], np.zeros(len(plan.ranks)), []
    transfers_us = np.broadcast_to(transfer_us, (array(plan.tasks, "call").max() + 1, len(plan.ranks)))
    by_call = {}
    for call, *part in sorted(parts):
        by_call.setdefault(call, []).append(part)
    for call, members in by_call.items():
        starts_us = {}
        for rank, own_us, _ in members:
            blocked_us = max([0, *(end_us - at_us for at_us, end_us in waits[rank] if at_us <= own_us)])
            starts_us[rank] = max(own_us + blocked_us, free_us[rank])
        for rank, _, awaited_us in members:
            end_us = max(starts_us.values()) + transfers_us[call, rank]
            waits[rank].append((awaited_us, end_us))
            free_us[rank] = end_us
            rows.append({"repeat": 0, "call": call, "rank": rank, "start_us": starts_us[rank]})
    return pa.Table.from_pylist(rows)


def replayed(plan, transfer_us):
    return step_time(plan, play(plan, transfer_us))


def test_time_blocked_in_a_call_is_not_part_of_a_gap():
    plan = paced(profile_table([Ran(0, 1), Ran(3, 10), Ran(15, 1)], [Ran(0, 1), Ran(12, 1), Ran(15, 1)]))
    assert times_ms(plan, 0) == [(0, 0), (2, 2), (4, NEVER)]
    assert times_ms(plan, 1) == [(0, 0), (11, 11), (13, NEVER)]


def test_a_rank_computes_during_a_call_for_as_long_as_the_job_did():
    """It waits for the first call after 3 ms. The second is hidden, but for the pauses between kernels."""
    calls = [Ran(0, 10, overlapped_ms=3), Ran(12, 10, overlapped_ms=9.5), Ran(30, 1)]
    assert times_ms(paced(profile_table(calls)), 0) == [(0, 3), (5, NEVER), (23, NEVER)]


def test_a_call_that_began_during_another_does_not_wait_for_it():
    plan = paced(profile_table([Ran(0, 10), Ran(4, 2, stream=1), Ran(10, 1)]))
    first, second, third = Schedule(plan).for_rank(0).calls.to_pylist()
    assert second["own_us"] < first["awaited_us"] <= third["own_us"] < 1


def test_a_wait_never_holds_up_a_call_that_is_earlier_in_the_plan():
    """The rank issues call 1 and then call 0, whose other members may wait for it before they join call 1."""
    parts = pa.table({"own_us": [5.0, 0.0, 9.0], "awaited_us": [None, 1.0, None], "gap_us": [0.0] * 3})
    pace = SchedulePace(parts, np.zeros(3, int)).for_rank(0, np.arange(3), np.array([1, 0, 2]))
    assert pace["own_us"][0] < pace["awaited_us"][1] < pace["own_us"][2]


@pytest.mark.parametrize("seed", range(6))
def test_the_step_is_the_jobs_on_the_same_network_and_shorter_on_a_faster_one(seed):
    job = dataclasses.replace(random_clocked(seed, most_ranks=8, late=0.2), transfer_us=5e4, steps=8, since=0)
    plan = paced(job.plan("device"))
    same, faster = replayed(plan, 5e4), replayed(plan, 1e4)
    assert same.recorded_us == pytest.approx(rayreplay.profile(job.tasks("device")).step_us)
    assert same.replayed_us == pytest.approx(same.recorded_us, rel=0.01)
    # The same job on that network. Its late rank loses the same time, which is a larger share of its step.
    quick = dataclasses.replace(job, transfer_us=1e4)
    late = dict.fromkeys(job.late, 0.2 * job.healthy_step_us / quick.healthy_step_us)
    quick_us = rayreplay.profile(dataclasses.replace(quick, late=late).tasks("device")).step_us
    assert faster.replayed_us == pytest.approx(quick_us, rel=0.005)
    assert faster.replayed_us < same.replayed_us - 7e4


@pytest.mark.parametrize("job", ["profiled_slow_a", "profiled_healthy_a"])
def test_a_real_profile_gives_its_step_again_if_its_transfers_take_as_long(job):
    """The job's ranks took turns on one GPU, so each call ended at another time on each of them."""
    plan = paced(TRACES.parent / "failures/captured" / job / "kineto")
    call, rank, start_us = (array(plan.tasks, name) for name in ("call", "rank", "start_us"))
    last_us, transfers_us = np.zeros(len(plan.group_calls)), np.zeros((len(plan.group_calls), 8))
    np.maximum.at(last_us, call, start_us)
    transfers_us[call, rank] = start_us + array(plan.tasks, "recorded_us") - last_us[call]
    step = replayed(plan, transfers_us)
    assert step.replayed_us == pytest.approx(step.recorded_us, rel=0.001)


@pytest.mark.parametrize(("basis", "transfer_us"), [("durations", 5e3), ("enqueue", 0), ("completed", 0)])
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_dumps_and_logs_keep_the_step_and_only_the_late_rank_is_late(basis, transfer_us, runs_ahead):
    """Without durations the transfers stay in the gaps, so the same step takes a network with no delay."""
    plan = paced(Clocked(tensor=2, data=3, steps=12, late={4: 0.3}, runs_ahead=runs_ahead).plan(basis))
    step = replayed(plan, transfer_us)
    assert step.replayed_us == pytest.approx(step.recorded_us, rel=0.02)
    own_ms = np.array([times_ms(plan, rank)[-1][0] for rank in range(6)])
    assert np.flatnonzero(own_ms > 1.1 * own_ms.min()).tolist() == [4]
    assert ("gaps-include-transfers" in rules(plan)) == (transfer_us == 0)


def test_a_selection_keeps_the_gaps_and_the_lateness_before_its_first_call():
    early = [Ran(0, 1), Ran(3, 10), Ran(15, 1, count=9), Ran(20, 1)]
    late = [Ran(0, 1), Ran(12, 1), *early[2:]]
    plan = paced(profile_table(early, late), calls=[1, 3], max_bytes=8)
    assert times_ms(plan, 0) == [(0, 0), (6, NEVER)]
    assert times_ms(plan, 1) == [(9, 9), (15, NEVER)]
    assert dataclasses.astuple(replayed(plan, 1e3)) == pytest.approx((17e3, 16e3, 0), abs=1)


def test_both_step_times_are_of_the_selected_steps():
    job = Clocked(data=4, steps=16, late={1: 0.5}, since=8)
    for calls, share in [(slice(2, 14), 1), (slice(18, 30), 1.5)]:
        step = replayed(paced(job.plan("device"), calls=calls), 5e3)
        expected_us = pytest.approx(share * job.healthy_step_us, rel=0.02)
        assert (step.steps, step.recorded_us, step.replayed_us) == (5, expected_us, expected_us)


def test_a_step_across_a_restart_is_left_out():
    plan = paced(profile_table([Ran(100 * number, 1) for number in range(8)]), calls=slice(0, 3))
    rows = pa.table({"repeat": [0] * 3, "rank": [0] * 3, "call": [0, 1, 2], "start_us": [0, 2e5, 2.1e5]})
    step = step_time(plan, rows, [Restart(repeat=0, call=2, reason="resumed")])
    assert (step.replayed_us, step.steps) == (2e5, 1)
    assert step_time(plan, rows.slice(0, 1)) is step_time(plan, rows.slice(0, 0)) is None


def test_a_rank_that_catches_up_in_bursts_does_not_look_faster_than_the_job():
    plan, calls = paced(profile_table([Ran(number, 0.1) for number in range(400)])), np.arange(400)
    start_us = calls // 20 * 20e3 + calls % 20 * 10
    step = step_time(
        plan, pa.table({"repeat": 0 * calls, "rank": 0 * calls, "call": calls, "start_us": start_us})
    )
    assert (step.recorded_us, step.replayed_us) == pytest.approx((1e3, 1e3))


def test_a_new_rank_has_the_pace_of_the_rank_that_it_imitates():
    plan = paced(Clocked(data=4, steps=6, late={1: 0.5}).plan("device"), ranks=8)
    own_ms = np.array([times_ms(plan, rank)[-1][0] for rank in range(8)])
    assert (own_ms > 1.2 * np.median(own_ms)).sum() == 2


def test_ranks_without_times_have_no_gaps():
    plan = paced(sorted((TRACES / "ddp/kineto").iterdir())[0])
    assert times_ms(plan, 0)[-1][0] > 500
    assert times_ms(plan, 3) == [(0, NEVER)] * 15
    (note,) = [finding for finding in plan.findings if finding.rule == "no-gaps"]
    assert "ranks 1-3" in note.message


def test_a_native_call_keeps_the_pace_of_its_messages():
    plan = rayreplay.load(TRACES / "pipe_moe/logs")._plan
    at_us = 1.8e15 + 0.5 + 1e3 * array(plan.tasks, "call")
    plan = dataclasses.replace(plan, tasks=replace(plan.tasks, start_us=at_us, recorded_us=0 * at_us + 300))
    native, messages = paced(plan, native_patterns=True), paced(plan)
    assert len(native.tasks) < len(messages.tasks)
    np.testing.assert_array_equal(times_ms(native, 1), times_ms(messages, 1))
