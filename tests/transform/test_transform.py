"""Selecting, capping, native patterns, filling in absent ranks, and other sizes."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from rayreplay.api.trace import load
from rayreplay.columns.tables import replace
from rayreplay.errors import InputError
from rayreplay.transform import cap_sizes, fill_absent, resize, select, use_native_patterns
from tests import TRACES
from tests.backend_cases import add_all_to_all_v
from tests.jobs import (
    all_reduce,
    assert_replayable,
    call,
    column,
    errors,
    generate,
    job_of,
    members,
    one_f_one_b,
    plain_logs,
    plan_of,
    planned,
    random_job,
    recv,
    rules,
    send,
    task_table,
    to_plan,
    world,
)
from tests.threads import Ranks


@pytest.fixture(scope="module")
def plan():
    return to_plan(generate(1, data=2, tensor=2, pipeline=2, expert=2, steps=1))


def tasks(plan, *names, **where):
    rows = (row for row in plan.tasks.to_pylist() if where.items() <= row.items())
    return [tuple(row[name] for name in names) for row in rows]


def assert_runs(plan):
    """Every call that is not skipped moves the right data between real buffers."""
    assert_replayable(plan)
    rows = Ranks(plan).run()
    runnable = {row["call"] for row in plan.group_calls.to_pylist() if not row["skipped"]}
    assert {row["call"] for row in rows} == runnable
    assert not any(row["wrong"] for row in rows)


def exchange(size, counts, *, with_self=True):
    peers = [[peer for peer in range(size) if with_self or peer != rank] for rank in range(size)]
    return [
        [[made for peer in own for made in (send(peer, counts(rank, peer)), recv(peer, counts(peer, rank)))]]
        for rank, own in enumerate(peers)
    ]


def test_a_selection_keeps_its_numbers(plan):
    chosen = select(plan, np.array([9, 3]))
    assert column(chosen, "call") == [3, 9]
    assert set(tasks(chosen, "call")) == {(3,), (9,)}
    assert "selected-calls" in rules(chosen)
    assert_runs(use_native_patterns(cap_sizes(chosen, 256)))


def test_nothing_to_change_changes_nothing(plan):
    plain = plan_of([[all_reduce()]] * 2)
    assert select(plan, np.arange(len(plan.group_calls))) is plan
    assert cap_sizes(plan, 2**80) is plan
    assert fill_absent(plan) is plan
    assert resize(plan, 8) is plan
    assert use_native_patterns(plain) is plain


def test_the_cap_is_on_the_larger_buffer():
    script = [all_reduce(1000), call("AllGather", 1000), call("ReduceScatter", 1000), all_reduce(10)]
    capped = cap_sizes(plan_of([script] * 4), 400)
    assert column(capped, "count") == [100, 25, 25, 10]
    assert column(capped, "size_bytes") == [400, 400, 400, 40]
    assert "capped-sizes" in rules(capped)


@pytest.mark.parametrize("max_bytes", [1, 100, 2000])
def test_capped_patterns_are_still_patterns(plan, max_bytes):
    capped = cap_sizes(plan, max_bytes)
    assert column(capped, "name") == column(plan, "name")
    assert column(capped, "pattern") == column(plan, "pattern")
    sizes = [row["size_bytes"] for row in capped.group_calls.to_pylist() if row["pattern"]]
    assert max(sizes) <= max(max_bytes, 64)  # a float64 for each of 8 ranks
    assert_runs(capped)


@pytest.mark.parametrize("max_bytes", [1, 400])
def test_a_capped_mismatch_is_still_one(max_bytes):
    capped = cap_sizes(plan_of([[all_reduce(1000)], [all_reduce(500)], [all_reduce(1000)]]), max_bytes)
    (first,), (odd,), (last,) = tasks(capped, "count")
    assert odd < first == last <= max(max_bytes // 4, 2)
    assert column(capped, "skipped") == ["mismatch"]


def test_an_all_to_all_v_shrinks_with_its_gaps():
    capped = cap_sizes(load(task_table(add_all_to_all_v(world(4))))._plan, 200)
    assert 150 < column(capped, "size_bytes")[0] <= 200
    [(counts, displs)] = tasks(capped, "recv_counts", "recv_displs", rank=0)
    assert [count > 0 for count in counts] == [True, True, True, False]
    assert 125 > displs[0] > displs[1] + counts[1]
    assert_runs(capped)


def test_patterns_become_one_native_task_per_rank(plan):
    native = use_native_patterns(plan)
    for name in ("call", "name", "root", "size_bytes"):
        assert column(native, name) == column(plan, name)
    shaped = [row for row in plan.group_calls.to_pylist() if row["pattern"]]
    assert {row["name"] for row in shaped} == {"Gather", "Scatter", "AllToAll", "AllToAllv"}
    for row in shaped:
        assert tasks(native, "func", call=row["call"]) == [(row["name"],)] * row["nranks"]
    assert_runs(native)


def test_a_native_all_to_all_v_has_the_messages_counts():
    native = use_native_patterns(plan_of(exchange(3, lambda a, b: 10 * a + b + 1, with_self=False)))
    lists = tasks(native, "count", "send_counts", "send_displs", "recv_counts", "recv_displs", rank=1)
    assert lists == [(24, [11, 0, 13], [0, 11, 11], [2, 0, 22], [0, 2, 2])]


def test_rank_0_alone_stands_for_a_mesh_of_eight(tmp_path):
    comms = [range(8), (0, 1), (0, 2, 4, 6)]
    script = [
        call("Broadcast", root=3),
        all_reduce(8, 1),
        all_reduce(8, 1),
        call("AllGather", 8, 2, in_place=True),
    ]
    before = planned(tmp_path, plain_logs(job_of([script], comms), init=True)[0])
    filled = fill_absent(before)
    assert members(filled) == [list(ranks) for ranks in comms]
    assert column(filled, "call") == column(before, "call")
    assert column(filled, "skipped") == [None] * 4
    assert tasks(filled, "func", "comm_rank", "line", rank=4) == [
        ("Broadcast", 4, None),
        ("AllGather", 2, None),
    ]
    assert "filled-in" in rules(filled)
    assert fill_absent(filled) is filled
    assert_runs(filled)


@pytest.mark.parametrize("with_self", [True, False])
def test_an_even_all_to_all_is_filled_in_whole(with_self):
    scripts = exchange(4, lambda a, b: 8, with_self=with_self)
    filled = fill_absent(plan_of([None, scripts[1], None, scripts[3]]))
    assert sorted(tasks(filled, "rank", "func", "root")) == sorted(
        tasks(plan_of(scripts), "rank", "func", "root")
    )
    assert set(Counter(tasks(filled, "operation")).values()) == {2}
    assert_runs(use_native_patterns(filled))


def test_an_all_to_all_v_stays_skipped():
    [uneven], *_ = exchange(4, lambda a, b: a + b + 1)
    filled = fill_absent(plan_of([[all_reduce(), uneven, send(2)], None, None, None]))
    assert column(filled, "skipped") == [None, "partial", None]
    assert "cannot-fill-in" in rules(filled)
    assert tasks(filled, "func", "root", rank=2) == [("AllReduce", None), ("Recv", 0)]
    assert_runs(filled)


def test_a_fault_among_the_logged_ranks_is_not_filled_over():
    filled = fill_absent(plan_of([[all_reduce(8), all_reduce(1)], [all_reduce(8), all_reduce(2)], None]))
    assert column(filled, "skipped") == [None, "mismatch"]


def test_calls_that_gain_a_common_rank_no_longer_share_a_step():
    filled = fill_absent(plan_of([[send(2)], [send(2)], None]))
    assert column(filled, "step") == [0, 1]
    assert_runs(filled)


def test_a_communicator_that_the_absent_ranks_cannot_fill_stays_skipped():
    plan = plan_of([[all_reduce()], [], None])
    unknown = replace(plan.communicators, ranks=[[0, None, None]])
    calls = replace(plan.group_calls, skipped=["partial"])
    filled = fill_absent(dataclasses.replace(plan, communicators=unknown, group_calls=calls))
    assert column(filled, "skipped") == ["partial"]
    assert "cannot-fill-in" in rules(filled)


@pytest.mark.parametrize("links", [False, True])
def test_512_ranks_on_8_keep_all_three_axes(links):
    resized = resize(to_plan(one_f_one_b(8, 16, 4, links=links)), 8)
    assert sorted(members(resized)) == sorted(map(list, one_f_one_b(2, 2, 2, links=links).members))
    assert len(tasks(resized, "root", rank=0, func="Send")) == 6
    assert "resized" in rules(resized)
    assert_runs(resized)


@pytest.mark.parametrize("links", [False, True])
def test_a_job_grows_along_its_data_axis(links):
    resized = resize(to_plan(one_f_one_b(2, 2, 3, links=links)), 30)
    truth = to_plan(one_f_one_b(2, 5, 3, links=links))
    assert sorted(members(resized)) == sorted(members(truth))
    names = ("rank", "func", "count", "root", "nranks", "comm_rank")
    assert tasks(resized, *names) == tasks(truth, *names)


@pytest.mark.parametrize("ranks", [3, 5, 12])
def test_roots_rings_and_all_to_alls_survive(ranks):
    table = task_table(add_all_to_all_v(world(8).collective(call("Broadcast", root=7)).ring(8)))
    resized = resize(load(table)._plan, ranks)
    assert column(resized, "name") == ["Broadcast", "Send/Recv", "AllToAllv"]
    assert column(resized, "root")[0] == min(7, ranks - 1)
    assert tasks(resized, "rank", "root", func="Send") == [
        (rank, (rank + 1) % ranks) for rank in range(ranks)
    ]
    assert_runs(resized)


@pytest.mark.parametrize("ranks", [4, 12])
def test_send_recv_patterns_survive(plan, ranks):
    resized = resize(plan, ranks)
    world = [row["name"] for row in resized.group_calls.to_pylist() if row["comm"] == 0]
    assert world == [row["name"] for row in plan.group_calls.to_pylist() if row["comm"] == 0]
    assert_runs(cap_sizes(resized, 512))


@pytest.mark.parametrize("seed", range(6))
def test_any_size_plans_clean(seed):
    job = random_job(seed, native=seed % 2, steps=1)
    plan = to_plan(job)
    for ranks in (1, 2, 7, job.size + 1, 2 * job.size):
        resized = resize(plan, ranks)
        assert (errors(resized), set(column(resized, "skipped"))) == ([], {None})
        assert set(tasks(resized, "rank")) == {(rank,) for rank in range(ranks)}
        assert_replayable(resized)


def test_one_log_from_the_middle_of_a_job_can_be_resized(tmp_path):
    logs = plain_logs(one_f_one_b(4, 4, 4, links=False), init=True)
    resized = resize(fill_absent(planned(tmp_path, logs[27])), 8)
    assert {func for (func,) in tasks(resized, "func")} == {"AllReduce", "ReduceScatter", "Send", "Recv"}
    assert_runs(resized)


def test_resizing_leaves_out_faulty_calls():
    resized = resize(load(TRACES / "fault_count" / "logs")._plan, 8)
    assert set(column(resized, "skipped")) == {None}
    assert "resized" in rules(resized)


def test_impossible_changes_are_refused(plan):
    for ranks, words in (0, "between 1 and"), (2**20, "the limit"):
        with pytest.raises(InputError, match=words):
            resize(plan, ranks)
    with pytest.raises(InputError, match="nothing to work from"):
        resize(plan_of([[all_reduce(1)], [all_reduce(2)]]), 4)
    with pytest.raises(InputError, match="at least 1"):
        cap_sizes(plan, 0)
