"""Each rank's groups, from whatever evidence its log has."""

import re

import pytest

from rayreplay.diagnose.plan import build_plan
from rayreplay.identify import identify
from rayreplay.readers.read import read
from tests import TRACES
from tests.jobs import (
    all_reduce,
    assert_replayable,
    assert_same_group_calls,
    column,
    errors,
    plan_of,
    random_job,
    recv,
    rules,
    send,
    to_plan,
)

UNKNOWN = ["never", "call"]


def groups_of(plan, rank=0):
    return [
        task["group"] for task in plan.tasks.select(["rank", "group"]).to_pylist() if task["rank"] == rank
    ]


def ring(rank, size, **columns):
    return [send((rank + 1) % size, **columns), recv((rank - 1) % size, **columns)]


def all_to_all(peers, count=8):
    return [call(peer, count) for peer in peers for call in (send, recv)]


@pytest.mark.parametrize("groups", ["stated", "task", "launch"])
@pytest.mark.parametrize("seed", range(4))
def test_known_groups_give_the_jobs_own_group_calls(groups, seed):
    job = random_job(seed)
    plan = to_plan(job, groups=groups)
    assert_same_group_calls(plan, job)
    assert plan.findings == ()


@pytest.mark.parametrize("groups", UNKNOWN)
@pytest.mark.parametrize("seed", range(6))
def test_unknown_groups_replay_and_keep_their_patterns(groups, seed):
    job = random_job(seed)
    plan = to_plan(job, groups=groups)
    assert_replayable(plan)
    assert set(column(plan, "skipped")) == {None}
    assert [(found.rule, found.severity) for found in plan.findings] == [("inferred-groups", "warning")]
    for name in "AllToAll", "AllToAllv", "Gather", "Scatter":
        assert column(plan, "name").count(name) == sum(group.name == name for group in job.group_calls)


@pytest.mark.parametrize("counter", ["stuck", "every call"])
def test_the_captured_all_to_all_v_needs_no_op_count(tmp_path, counter):
    numbers = iter(range(10**6))
    text = (TRACES / "pipe_moe/logs/job.log").read_text()
    path = tmp_path / "job.log"
    path.write_text(
        re.sub(r"opCount \w+", lambda _: f"opCount {next(numbers) * (counter != 'stuck'):x}", text)
    )
    plan = build_plan(identify(read([path])))
    assert column(plan, "skipped") == [None] * 34
    assert column(plan, "name").count("AllToAllv") == 3
    assert rules(plan) == ["inferred-groups"]


@pytest.mark.parametrize("groups", UNKNOWN)
def test_the_smallest_grouping_that_cannot_deadlock(groups):
    first = [send(1), send(1), recv(1), recv(1), send(1)]
    second = [recv(0), send(0), recv(0), send(0), recv(0)]
    assert groups_of(plan_of([first, second], groups=groups)) == [0, 1, 1, 2, 3]


def test_messages_that_run_one_at_a_time_are_only_a_note():
    plan = plan_of([[send(1), recv(1)], [recv(0), send(0)]], groups="never")
    assert [(found.rule, found.severity) for found in plan.findings] == [("ungrouped-messages", "note")]


@pytest.mark.parametrize("with_self", [True, False])
@pytest.mark.parametrize("rotated", [True, False])
def test_all_to_all_is_found_between_other_messages(with_self, rotated):
    def script(rank):
        peers = [(step + rank * rotated) % 4 for step in range(4)]
        exchange = all_to_all([peer for peer in peers if with_self or peer != rank])
        return [ring(rank, 4), all_reduce(), exchange, exchange, ring(rank, 4)]

    plan = plan_of([script(rank) for rank in range(4)], groups="never")
    assert column(plan, "name") == ["Send/Recv", "AllReduce", "AllToAll", "AllToAll", "Send/Recv"]


def test_a_message_just_before_is_not_taken_into_an_all_to_all():
    plan = plan_of([[ring(rank, 4), all_to_all(range(4))] for rank in range(4)], groups="never")
    assert column(plan, "name") == ["Send/Recv", "AllToAll"]


def test_task_shows_a_group_around_another_communicators_call():
    script = [[all_reduce(), all_reduce(comm=1), all_reduce()], all_reduce(comm=1)]
    plan = plan_of([script, script], [[0, 1], [0, 1]], groups="task")
    assert groups_of(plan) == [0, 0, 0, 1]


@pytest.mark.parametrize("groups", ["task", "launch"])
def test_the_pieces_of_a_group_across_communicators_are_merged(groups):
    scripts = [[[send(1), recv(1, comm=1)]], [[send(0, comm=1), recv(0)]]]
    plan = plan_of(scripts, [[0, 1], [0, 1]], groups=groups)
    assert (column(plan, "skipped"), column(plan, "comm"), groups_of(plan)) == ([None], [None], [0, 0])
    assert rules(plan) == ["inferred-groups"]


def given(*calls):
    return [made._replace(columns={"op_count": op_count}) for op_count, made in calls]


def test_a_call_that_launches_nothing_shares_its_number_but_no_group():
    script = given(
        (0, all_reduce()),
        (1, all_reduce(0)),
        (1, all_reduce(0)),
        (1, all_reduce()),
        (1, all_reduce()),
        (2, all_reduce()),
    )
    assert groups_of(plan_of([script, script], groups="given")) == [0, 1, 2, 3, 3, 4]


def test_calls_of_one_rank_are_never_grouped_by_op_count():
    assert groups_of(
        plan_of([given((0, all_reduce()), (0, all_reduce()), (1, all_reduce()))], groups="given")
    ) == [
        0,
        1,
        2,
    ]


def test_a_counter_that_stops_groups_nothing():
    script = given(*((min(number, 3), all_reduce()) for number in range(30)))
    assert len(plan_of([script, script], groups="given").group_calls) == 30


def test_a_counter_that_is_stuck_on_one_rank_groups_nothing():
    scripts = [given(*((number * rank, all_reduce()) for number in range(4))) for rank in range(2)]
    assert len(plan_of(scripts, groups="given").group_calls) == 4


def test_a_counter_that_stalls_for_messages_within_a_host():
    def script(*messages):
        moved = [(1, message) for message in messages]
        return given((0, all_reduce()), *moved, (1, all_reduce()), (2, all_reduce()))

    scripts = [script(send(1), send(1)), script(recv(0), recv(0)), script()]
    plan = plan_of(scripts, groups="given", hosts=["a", "a", "b"])
    assert column(plan, "name") == ["AllReduce", "Send/Recv", "Send/Recv", "AllReduce", "AllReduce"]


@pytest.mark.parametrize(
    ("groups", "library", "shown"),
    [
        ("stated", None, True),
        ("task", None, True),
        ("launch", "NCCL 2.28.9", True),
        ("launch", "NCCL 2.32.7", False),
        ("launch", None, False),
        ("never", "NCCL 2.28.9", False),
    ],
)
def test_send_meets_send_is_a_deadlock_only_in_known_groups(groups, library, shown):
    plan = plan_of([[all_reduce(), *ring(rank, 2)] for rank in range(2)], groups=groups, library=library)
    assert rules(plan) == ["deadlock" if shown else "inferred-groups"]
    assert errors(plan) == [("deadlock", ())] * shown


def test_one_group_in_the_log_shows_that_the_counter_counts_launches():
    plan = plan_of([[ring(rank, 2), all_reduce(), *ring(rank, 2)] for rank in range(2)], groups="launch")
    assert column(plan, "skipped") == [None, None, "deadlock"]
