"""Group calls: what is in them, their order, their names and their sizes."""

import numpy as np
import pyarrow.compute as pc
import pytest

from rayreplay.columns.tables import array, replace
from rayreplay.match.describe import describe
from rayreplay.model.plan import GROUP_CALLS
from tests.jobs import (
    all_reduce,
    assert_replayable,
    call,
    column,
    plan_of,
    recv,
    send,
)


def only(plan, *names):
    [described] = plan.group_calls.to_pylist()
    return tuple(described[name] for name in names)


def test_calls_with_no_rank_in_common_share_a_step():
    low, high = [all_reduce(comm=2), all_reduce(comm=2), all_reduce()], [all_reduce(comm=1), all_reduce()]
    plan = plan_of([low, low, high, high], [range(4), [2, 3], [0, 1]])
    assert list(zip(column(plan, "step"), column(plan, "comm"), strict=True)) == [
        (0, 2),
        (0, 1),
        (1, 2),
        (2, 0),
    ]
    assert column(plan, "call") == [0, 1, 2, 3]
    assert plan.group_calls.schema == GROUP_CALLS


def test_the_kth_send_meets_the_kth_recv():
    plan = plan_of([[send(2, 1), send(2, 2)], [send(2, 3)], [recv(0, 1), recv(1, 3), recv(0, 2)]])
    counts = plan.tasks.group_by("operation").aggregate([("count", "list")])["count_list"].to_pylist()
    assert sorted(counts) == [[1, 1], [2, 2], [3, 3]]


def test_what_a_rank_does_between_two_parts_of_a_group_call_joins_it():
    scripts = [[[send(1), recv(1)]], [recv(0), all_reduce(comm=1), send(0)], [all_reduce(comm=1)]]
    plan = plan_of(scripts, [range(3), [1, 2]])
    assert only(plan, "name", "comm", "nranks", "tasks", "skipped") == ("Group", None, 3, 6, None)
    assert plan.findings == ()
    assert_replayable(plan)


def test_a_job_without_calls():
    assert len(plan_of([[], []]).group_calls) == 0


@pytest.mark.parametrize(
    ("func", "size", "factor"),
    [
        ("AllReduce", 40, 1.5),
        ("Broadcast", 40, 1),
        ("Reduce", 40, 1),
        *((func, 160, 0.75) for func in ("AllGather", "ReduceScatter", "AllToAll", "Gather", "Scatter")),
    ],
)
def test_a_collectives_size_and_bus_factor(func, size, factor):
    plan = plan_of([[call(func, 10)]] * 4)
    assert only(plan, "name", "pattern", "size_bytes", "bus_factor") == (func, False, size, factor)


def test_a_groups_size_is_the_sum_and_its_factor_is_weighted():
    plan = plan_of([[[all_reduce(30), call("Broadcast", 10, root=1)]]] * 4)
    assert only(plan, "name", "size_bytes", "bus_factor", "count", "op") == ("Group", 160, 1.375, None, None)


def test_a_ring_exchange_has_the_size_of_one_message():
    plan = plan_of([[[send((rank + 1) % 4, 10), recv((rank - 1) % 4, 10)]] for rank in range(4)])
    assert only(plan, "name", "pattern", "size_bytes", "bus_factor", "root") == (
        "Send/Recv",
        False,
        40,
        1,
        None,
    )


def transfers(size, moves):
    scripts = [[[]] for _ in range(size)]
    for sender, receiver, count in moves:
        scripts[sender][0].append(send(receiver, count))
        scripts[receiver][0].append(recv(sender, count))
    return scripts


@pytest.mark.parametrize("groups", ["stated", "never"])
@pytest.mark.parametrize("with_self", [True, False])
@pytest.mark.parametrize(
    ("name", "moves", "root"),
    [
        ("Scatter", [(2, peer, 10) for peer in range(4)], 2),
        ("Gather", [(peer, 1, 10) for peer in range(4)], 1),
        ("AllToAll", [(a, b, 10) for a in range(4) for b in range(4)], None),
    ],
)
def test_messages_that_form_a_collective(name, moves, root, with_self, groups):
    plan = plan_of(transfers(4, [move for move in moves if with_self or move[0] != move[1]]), groups=groups)
    assert only(plan, "name", "pattern", "root", "size_bytes", "bus_factor") == (name, True, root, 160, 0.75)


def test_all_to_all_v_has_the_size_of_the_largest_total():
    plan = plan_of(transfers(3, [(a, b, 1 + 10 * b) for a in range(3) for b in range(3)]))
    assert only(plan, "name", "pattern", "size_bytes", "count") == ("AllToAllv", True, 4 * 63, None)


@pytest.mark.parametrize(
    ("size", "moves"),
    [
        (2, [(0, 1, 8)]),
        (2, [(0, 1, 8), (1, 0, 8)]),
        (1, [(0, 0, 8)]),
        (3, [(0, 1, 8), (0, 2, 9)]),
        (4, [(0, 1, 8), (0, 2, 8)]),
        (3, [(rank, (rank + 1) % 3, 8) for rank in range(3)] * 2),
        (3, [(a, b, 8) for a in range(3) for b in range(3) if a != b or a == 0]),
    ],
    ids=["lone", "swap", "self", "uneven", "not all", "ring twice", "one self"],
)
def test_messages_that_no_collective_could_stand_in_for(size, moves):
    assert only(plan_of(transfers(size, moves)), "name", "pattern") == ("Send/Recv", False)


def test_an_all_to_all_with_an_absent_rank_is_named_but_no_pattern():
    scripts = transfers(3, [(a, b, 8) for a in range(3) for b in range(3)])
    plan = plan_of([*scripts[:2], None], groups="never")
    assert only(plan, "name", "pattern", "skipped") == ("AllToAll", False, "partial")


def test_recorded_facts_come_from_the_lowest_rank_that_has_them():
    scripts = [
        [all_reduce(recorded_us=2.0)],
        [all_reduce(algorithm="RING", recorded_us=5.0)],
        [all_reduce(algorithm="TREE")],
    ]
    assert only(plan_of(scripts), "algorithm", "file", "recorded_us") == ("RING", "rank0.log", 5.0)


def test_describe_keeps_numbers_and_verdicts_of_edited_tasks():
    plan = plan_of([[all_reduce(), all_reduce(), all_reduce()], [all_reduce(), all_reduce()]])
    tasks = plan.tasks.filter(pc.field("call") > 0)
    described = describe(replace(tasks, count=np.minimum(array(tasks, "count"), 2)), plan.group_calls)
    assert described.select(["call", "step", "size_bytes", "skipped"]).to_pydict() == {
        "call": [1, 2],
        "step": [1, 2],
        "size_bytes": [8, 8],
        "skipped": [None, "missing"],
    }
