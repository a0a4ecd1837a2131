"""Communicators inferred from call sequences: right where the log decides, harmless where it does not."""

import random

import pytest

from rayreplay.diagnose.plan import build_plan
from rayreplay.identify import identify
from rayreplay.readers.read import read
from tests import TRACES, log_lines
from tests.jobs import (
    DIALECTS,
    FAULTS,
    all_reduce,
    call,
    errors,
    identified,
    interleaved,
    job_of,
    log_text,
    members,
    one_f_one_b,
    plain_logs,
    planned,
    plant,
    process_logs,
    random_job,
    recv,
    rules,
    send,
)
from tests.log_lines import column

BARE = DIALECTS["nccl-2.26-no-init"]


def assert_clean(plan):
    assert errors(plan) == []
    assert plan.group_calls["skipped"].null_count == len(plan.group_calls)


def shuffled(size, seed):
    """Prefixes that say nothing about the order of the ranks."""
    pids = random.Random(seed).sample(range(100, 999), size)
    return lambda rank: f"n:{pids[rank]}:1 [0]"


def test_the_capture_with_coll_alone_plans_clean_and_says_that_it_inferred():
    plan = build_plan(identify(read([TRACES / "fsdp_tp_coll_only" / "logs"])))
    assert_clean(plan)
    assert len({frozenset(ranks) for ranks in members(plan)}) == 5
    assert "inferred-communicators" in rules(plan)


@pytest.mark.parametrize(
    "case",
    ["pipe_moe", "pipeline_1f1b", "all_ops", "fault_missing", "fault_count", "fault_order", "fault_send"],
)
def test_captures_get_the_same_verdict_without_their_init_lines(tmp_path, case):
    def verdict(plan):
        pids = column(plan.ranks, "pid")
        blamed = [(kind, [pids[rank] for rank in culprits]) for kind, culprits in errors(plan)]
        return blamed, len(plan.communicators), len(plan.group_calls)

    files = sorted((TRACES / case / "logs").iterdir())
    lines = [line for file in files for line in file.read_text().splitlines(True) if ": opCount" in line]
    assert verdict(planned(tmp_path, lines)) == verdict(build_plan(identify(read(files))))


def ring(size):
    return [[[send((rank + 1) % size), recv((rank - 1) % size)]] for rank in range(size)]


def chain(size):
    return [[recv(rank - 1)] * (rank > 0) + [send(rank + 1)] * (rank < size - 1) for rank in range(size)]


@pytest.mark.parametrize(
    "scripts",
    [
        [[call("AllGather", in_place=True)]] * 7,
        [[call("ReduceScatter", in_place=True)]] * 7,
        ring(7),
        chain(7),
    ],
    ids=["AllGather", "ReduceScatter", "ring", "chain"],
)
def test_offsets_and_peers_give_the_true_ranks(tmp_path, scripts):
    who = shuffled(7, 1)
    plan = planned(tmp_path, interleaved(plain_logs(job_of(scripts), who=who)))
    assert [f"n:{pid}:1 [0]" for pid in column(plan.ranks, "pid")] == [who(rank) for rank in range(7)]
    # It would be a warning if several pairings fitted.
    assert [found.severity for found in plan.findings if found.rule == "inferred-communicators"] == ["note"]


def test_only_the_root_of_a_broadcast_has_a_send_buffer(tmp_path):
    sends = {1: "(nil)", 2: "0x7f00a000", 3: "(nil)"}
    lines = [log_lines.call("Broadcast", f"n:{pid}:1 [0]", send=s, nranks=3) for pid, s in sends.items()]
    assert column(identified(tmp_path, lines).ranks, "pid")[0] == 2


@pytest.mark.parametrize("tail", ["", " task 0 globalrank {}"])
def test_a_log_written_by_hand_with_one_address(tmp_path, tail):
    who = "n:1:1 [0]" if tail else "n:{}:1 [0]"
    lines = [
        log_lines.call(func, who.format(rank), recv="0x7f00a000", tail=tail.format(rank))
        for func in ("AllReduce", "AllGather")
        for rank in range(4)
    ]
    plan = planned(tmp_path, lines)
    assert_clean(plan)
    assert members(plan) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    "who", [lambda r: f"n{r // 2}:5:{r} [{r % 2}]", lambda r: "n:5:5 [0]"], ids=["threads", "one"]
)
def test_several_ranks_in_a_process(tmp_path, who):
    logs = plain_logs(job_of([[all_reduce(8), all_reduce(16), all_reduce(8)]] * 4), who=who)
    plan = planned(tmp_path, [line for lines in zip(*logs, strict=True) for line in lines])
    assert_clean(plan)
    assert members(plan) == [[0, 1, 2, 3]]


def test_one_ranks_successive_communicators_are_not_taken_for_ranks(tmp_path):
    [lines, _] = plain_logs(
        job_of(
            [[all_reduce(8, 0), all_reduce(8, 0), all_reduce(8, 1), all_reduce(8, 1)]] * 2, [(0, 1), (0, 1)]
        )
    )
    assert column(identified(tmp_path, lines).ranks, "logged") == [True, False]


@pytest.mark.parametrize("globalrank", [False, True])
@pytest.mark.parametrize("links", [False, True])
def test_a_pipeline_is_paired_without_a_deadlock_whatever_the_order_of_its_pids(tmp_path, links, globalrank):
    job = one_f_one_b(2, 2, 5, links=links)
    for seed in range(2):
        logs = plain_logs(job, globalrank=globalrank, who=shuffled(20, seed))
        plan = planned(tmp_path, interleaved(logs))
        assert_clean(plan)
        assert len(plan.communicators) == len(job.comms)


@pytest.mark.parametrize("globalrank", [False, True])
def test_ranks_in_launch_order_get_the_true_mesh(tmp_path, globalrank):
    truth = one_f_one_b(2, 3, 4, links=True)
    job = identified(tmp_path, interleaved(plain_logs(truth, globalrank=globalrank)))
    assert sorted(members(job)) == sorted(map(list, truth.members))


def test_a_rank_that_skips_its_only_call_on_a_communicator_is_named(tmp_path):
    scripts = [[all_reduce(8), all_reduce(16, 1 + rank // 4)] for rank in range(8)]
    del scripts[6][1]
    logs = plain_logs(job_of(scripts, [range(8), range(4), range(4, 8)]), globalrank=True)
    assert errors(planned(tmp_path, interleaved(logs))) == [("missing", (6,))]


def test_a_rank_whose_only_call_differs_is_named(tmp_path):
    scripts = [[all_reduce(4 if rank == 2 else 8)] for rank in range(4)]
    assert errors(planned(tmp_path, interleaved(plain_logs(job_of(scripts))))) == [("mismatch", (2,))]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_found_with_no_rank_in_the_log(tmp_path, kind):
    for seed in range(4):
        job = plant(random_job(seed, alike=seed % 2), kind, seed)
        plan = planned(tmp_path, [log_text(job, BARE, seed=seed)])
        assert errors(plan)[0] == (kind, (job.fault.culprit,))


@pytest.mark.parametrize("seed", [5, 13, 17, 36, 41, 56])
def test_guessing_among_some_ranks_logs_invents_no_fault(tmp_path, seed):
    job, rng = random_job(seed, alike=seed % 2), random.Random(seed)
    logs = rng.sample(process_logs(job, BARE), rng.randrange(1, job.size))
    plan = planned(tmp_path, logs)
    assert errors(plan) == []
    assert sum(column(plan.ranks, "logged")) == len(logs)


def test_the_pairing_does_not_depend_on_interleaving(tmp_path):
    logs = plain_logs(one_f_one_b(2, 2, 3, links=True), who=shuffled(12, 0))
    first, second = (identified(tmp_path, interleaved(logs, seed)) for seed in (1, 2))
    assert (first.ranks, first.communicators) == (second.ranks, second.communicators)


@pytest.mark.parametrize(("globalrank", "severity"), [(True, "error"), (False, "warning")])
def test_a_fault_that_rests_on_guessed_comm_ranks_is_only_a_warning(tmp_path, globalrank, severity):
    scripts = [
        [all_reduce(), send(1, 8), recv(2, 8)],
        [all_reduce(), recv(0, 16), send(2)],
        [all_reduce(), recv(1), send(0)],
    ]
    plan = planned(tmp_path, interleaved(plain_logs(job_of(scripts, [range(4)]), globalrank=globalrank)))
    assert [
        (found.severity, bool(found.culprits)) for found in plan.findings if found.kind == "mismatch"
    ] == [(severity, globalrank)]
