"""Faults in a job that repeats itself, with logs that end where a real hang would end them."""

import re
from collections import Counter

import pytest

from rayreplay.transform import resize, use_native_patterns
from tests.jobs import (
    all_reduce,
    assert_replayable,
    call,
    column,
    concatenated,
    errors,
    job_of,
    lost,
    plain_logs,
    plan_of,
    planned,
    recv,
    rules,
    send,
    skipped,
)

MESH = [range(4), [0, 1], [2, 3], [0, 2], [1, 3]]
ANY_COMM = {"comm": None}


def training(rank, steps=3):
    """Three calls with the tensor-parallel partner, one with the data-parallel one, and one with everyone."""
    return [
        *[all_reduce(128, 1 + rank // 2)] * 3,
        call("ReduceScatter", 256, 3 + rank % 2),
        all_reduce(1),
    ] * steps


def until_hang(scripts):
    """Each rank's collectives, up to the one that it blocks in."""
    done = [0] * len(scripts)

    def place(rank):
        """The rank's next call, as (communicator, calls already made on it). None if it has finished."""
        made = Counter(made.comm for made in scripts[rank][: done[rank]])
        return next(((now.comm, made[now.comm]) for now in scripts[rank][done[rank] :]), None)

    while ready := [
        rank
        for rank in range(len(scripts))
        if place(rank) and all(place(other) == place(rank) for other in MESH[place(rank)[0]])
    ]:
        for rank in ready:
            done[rank] += 1
    return [script[: made + 1] for script, made in zip(scripts, done, strict=True)]


def culprits(plan):
    return [ranks for _, ranks in errors(plan)]


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(("place", "times"), [(5, 0), (7, 0), (8, 0), (6, 2), (8, 2)])
def test_a_call_skipped_or_doubled_in_a_pair_is_that_ranks_fault(rank, blocking, place, times):
    scripts = [training(rank) for rank in range(4)]
    scripts[rank][place : place + 1] = [scripts[rank][place]] * times
    plan = plan_of(until_hang(scripts) if blocking else scripts, MESH)
    assert culprits(plan) == [(rank,)]
    assert_replayable(plan)


def test_a_send_to_the_wrong_peer_is_the_senders_fault():
    scripts = [
        [all_reduce(), [send((rank + 1 + (rank == 1)) % 4), recv((rank - 1) % 4)]] for rank in range(4)
    ]
    assert culprits(plan_of(scripts)) == [(1,)]


def test_a_rare_call_is_not_blamed_for_its_partners_death():
    scripts = [training(rank) for rank in range(4)]
    scripts[0].append(send(1))
    assert errors(plan_of(scripts, MESH)) == [("missing", (1,))]


def test_a_tie_in_a_pair_blames_the_rank_that_breaks_the_repetition():
    scripts = [training(rank) for rank in range(4)]
    scripts[3][6] = all_reduce(5, 2)
    plan = plan_of(scripts, MESH)
    assert errors(plan) == [("mismatch", (3,))]
    assert rules(plan) == ["collective-mismatch"]


def test_logs_that_end_at_different_calls_do_not_make_a_mismatch_an_extra_call():
    scripts = [[all_reduce(), all_reduce(5), all_reduce(), all_reduce()], [all_reduce()] * 3]
    assert errors(plan_of(scripts)) == [("mismatch", (0,))]


def test_one_rank_ahead_of_all_others_is_one_finding():
    plan = plan_of([[all_reduce()] * (3 + (rank == 2)) for rank in range(4)])
    assert rules(plan) == ["stopped-rank"]


def test_logs_cut_at_many_places_are_one_warning():
    pairs = [[rank, rank + 1] for rank in range(0, 10, 2)]
    plan = plan_of([[all_reduce(8, rank // 2)] * (3 + rank % 2) for rank in range(10)], pairs)
    assert errors(plan) == []
    assert rules(plan) == ["stopped-rank"]


@pytest.mark.parametrize("groups", ["launch", "never"])
def test_one_torn_line_explains_only_one_missing_call(groups):
    scripts = [training(rank) for rank in range(4)]
    scripts[2][6] = lost(scripts[2][6], **ANY_COMM)
    del scripts[2][-1]
    plan = plan_of(scripts, MESH, groups=groups)
    assert (errors(plan), skipped(plan)) == ([("missing", (2,))], ["damaged", "missing"])


def test_a_rank_that_may_wait_in_a_torn_call_is_not_blamed():
    scripts = [
        [all_reduce(), lost(all_reduce(4, 1), **ANY_COMM)],
        [all_reduce(), all_reduce(4, 1)],
        [all_reduce()] * 2,
    ]
    plan = plan_of([*scripts, scripts[2]], MESH[:2])
    assert errors(plan) == []
    assert "unseen-wait" in rules(plan)


def test_a_mismatch_stands_where_op_count_kept_step_since_a_loss():
    def script(count):
        return [lost(all_reduce(), records=None), *(all_reduce(size) for size in (2, 3, 4, count))]

    plan = plan_of([script(5), script(5), script(6)], groups="launch")
    assert errors(plan) == [("mismatch", (2,))]


@pytest.mark.parametrize("groups", ["never", "call"])
def test_a_group_may_mix_a_collective_and_a_message_in_any_order(groups):
    plan = plan_of([[[all_reduce(), send(1)]], [[recv(0), all_reduce()]]], groups=groups)
    assert (rules(plan), skipped(plan)) == (["inferred-groups"], [])
    assert_replayable(plan)


@pytest.mark.parametrize(("rounds", "faults"), [(1, [("deadlock", (0,))]), (1100, [])])
def test_a_group_across_communicators_is_assumed_once_the_job_is_far_past_it(rounds, faults):
    scripts = [[[all_reduce(), all_reduce(4, 1)][:: 1 if rank else -1]] * rounds for rank in range(3)]
    plan = plan_of(scripts, [range(3)] * 2, groups="task")
    assert errors(plan) == faults
    assert ("deadlock" in rules(plan)) == bool(faults)
    assert_replayable(plan)


def test_an_all_to_all_v_may_leave_out_its_empty_transfers():
    def script(rank):
        peers = [peer for peer in range(4) if (rank + peer) % 3]
        return [[*(send(p, rank + 2 * p) for p in peers), *(recv(p, p + 2 * rank) for p in peers)]]

    plan = plan_of([script(rank) for rank in range(4)])
    assert column(plan, "name") == ["AllToAllv"]
    assert use_native_patterns(plan).tasks["send_counts"].to_pylist()[1] == [1, 3, 0, 7]
    assert_replayable(resize(plan, 6))


def test_an_uneven_ring_is_no_all_to_all_v():
    def script(rank):
        peers = [(rank + 1) % 4, (rank - 1) % 4]
        return [[*(send(peer, rank + 1) for peer in peers), *(recv(peer, peer + 1) for peer in peers)]]

    assert column(plan_of([script(rank) for rank in range(4)]), "name") == ["Send/Recv"]


def test_resizing_counts_the_calls_that_it_leaves_out():
    assert resize(plan_of([[all_reduce(), all_reduce(4)], [all_reduce(), all_reduce(5)]]), 4).left_out == 1


def test_lines_that_name_no_process_may_lack_a_rank(tmp_path):
    logs = plain_logs(job_of([[all_reduce(), all_reduce(4)]] * 4), globalrank=True)
    plan = planned(tmp_path, [re.sub(".*NCCL", "NCCL", line) for line in concatenated(logs[:1] + logs[2:])])
    assert plan.ranks["logged"].to_pylist() == [True, False, True, True]
    assert len(plan.communicators) == 1


def test_sets_of_ranks_that_share_nothing_may_be_separate_runs(tmp_path):
    logs = plain_logs(
        job_of([[all_reduce(8 + r // 2, r // 2)] for r in range(4)], MESH[1:3]),
        who=lambda r: f"n:{r + 1}:1 [0]",
    )
    assert "unconnected-ranks" in rules(planned(tmp_path, concatenated(logs)))


def test_a_pipeline_stage_is_not_blamed_for_being_unlike_the_rest_when_another_dies():
    def step(rank):
        forward = [recv(rank - 1)] * (rank > 0) + [send(rank + 1)] * (rank < 3)
        backward = [recv(rank + 1, 4)] * (rank < 3) + [send(rank - 1, 4)] * (rank > 0)
        return [all_reduce(), *forward * 2, *backward * 2]

    for dead, made in [(rank, calls) for rank in range(4) for calls in range(1, 2 * len(step(rank)))]:
        scripts = [step(rank) * 2 for rank in range(4)]
        del scripts[dead][made:]
        assert culprits(plan_of(scripts)) == [(dead,)]


@pytest.mark.parametrize(("groups", "severity"), [("never", "warning"), ("stated", "error")])
def test_a_message_and_a_collective_in_different_orders_may_be_a_group_across_communicators(groups, severity):
    scripts = [[all_reduce(), send(1, comm=1), all_reduce()], [recv(0, comm=1), all_reduce(), all_reduce()]]
    plan = plan_of(scripts, [[0, 1]] * 2, groups=groups)
    assert [(found.rule, found.severity) for found in plan.findings] == [("deadlock", severity)]
