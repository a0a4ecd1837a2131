"""Missing calls, mismatches and deadlocks: who is blamed, who waits, and what still replays."""

import random
from dataclasses import replace

import pytest

from rayreplay.diagnose.plan import build_plan
from rayreplay.findings import Finding
from tests.jobs import (
    FAULTS,
    all_reduce,
    assert_replayable,
    call,
    column,
    errors,
    job_of,
    plan_of,
    plant,
    random_job,
    recv,
    rules,
    send,
    skipped,
    to_job,
    to_plan,
    warnings,
)

PAIRS = [range(4), [0, 1], [2, 3]]
GROUPINGS = ["stated", "task", "launch", "never"]


def pair(rank, count=8, **columns):
    return all_reduce(count, 1 + rank // 2, **columns)


@pytest.mark.parametrize("groups", GROUPINGS)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_the_only_error(kind, groups):
    for seed in 1, 2, 52:
        job = plant(random_job(seed, alike=True, steps=3), kind, seed)
        plan = to_plan(job, groups=groups)
        assert errors(plan) == [(kind, (job.fault.culprit,))]
        assert_replayable(plan)


@pytest.mark.parametrize("groups", GROUPINGS)
def test_a_call_skipped_anywhere_is_the_only_error(groups):
    for seed in range(6):
        rng = random.Random(seed)
        job = random_job(seed, alike=True, steps=3)
        scripts, comms = job.scripts(), job.members
        rank = rng.randrange(len(scripts))
        group = rng.choice(scripts[rank][:-6])
        group.pop(rng.randrange(len(group)))
        plan = plan_of(scripts, comms, groups=groups)
        assert errors(plan) == [("missing", (rank,))]
        assert_replayable(plan)


@pytest.mark.parametrize(
    "odd", [{"count": 4}, {"datatype": "int32"}, {"op": "max"}, {"root": 1}, {"func": "Broadcast"}], ids=str
)
def test_a_mismatch_blames_the_minority(odd):
    usual, unusual = call("Reduce"), call(**{"func": "Reduce"} | odd)
    plan = plan_of([[all_reduce(), unusual if rank == 0 else usual, all_reduce()] for rank in range(4)])
    [found] = plan.findings
    assert (found.rule, found.culprits, found.waiting) == ("collective-mismatch", (0,), (1, 2, 3))
    assert (found.locations[0].file, found.locations[0].line, found.locations[0].pid) == ("rank0.log", 2, 100)
    assert column(plan, "skipped") == [None, "mismatch", None]
    assert column(plan, "tasks") == [4, 4, 4]


def test_a_tie_makes_both_sides_suspects():
    [found] = plan_of([[all_reduce(8 + rank // 2)] for rank in range(4)]).findings
    assert (found.rule, found.culprits, found.suspects) == ("collective-mismatch", (), (0, 1, 2, 3))


def test_a_send_and_its_recv_tie_but_two_disputes_name_their_common_rank():
    assert errors(plan_of([[send(1, 4)], [recv(0)]])) == [("mismatch", ())]
    counts = [8, 4, 8, 8]
    ring = [[[send((rank + 1) % 4, count), recv((rank - 1) % 4, count)]] for rank, count in enumerate(counts)]
    assert rules(plan_of(ring)) == ["message-mismatch"]
    assert errors(plan_of(ring)) == [("mismatch", (1,))]


def test_all_to_all_v_is_checked_pairwise():
    def script(rank, extra=0):
        sent, received = (
            [rank + 3 * peer + extra for peer in range(3)],
            [peer + 3 * rank for peer in range(3)],
        )
        return [call("AllToAllv", max(sum(sent), sum(received)), send_counts=sent, recv_counts=received)]

    assert plan_of([script(0), script(1), script(2)]).findings == ()
    plan = plan_of([script(0), script(1), script(2, extra=1)])
    assert errors(plan) == [("mismatch", (2,))]
    assert rules(plan) == ["alltoallv-mismatch"]
    assert skipped(plan) == ["mismatch"]


def test_two_calls_that_change_places_are_a_mismatch():
    scripts = [[all_reduce(count) for count in (8, 1, 2, 8, 8)] for _ in range(3)]
    scripts[1][1:3] = scripts[1][2:0:-1]
    assert errors(plan_of(scripts)) == [("mismatch", (1,))]


def test_a_rank_that_is_always_wrong_gives_one_finding():
    plan = plan_of([[all_reduce(4 if rank == 2 else 8)] * 3000 for rank in range(3)])
    assert [(found.rule, found.culprits) for found in plan.findings] == [("collective-mismatch", (2,))]
    assert len(skipped(plan)) == 3000


def test_the_culprit_is_named_through_other_communicators():
    plan = plan_of(
        [
            [all_reduce(), pair(0), all_reduce()],
            [all_reduce(), pair(1), all_reduce()],
            [all_reduce(), pair(2)],
            [all_reduce()],
        ],
        PAIRS,
    )
    [found] = plan.findings
    assert (found.rule, found.culprits, found.waiting) == ("stopped-rank", (3,), (0, 1, 2))


def test_a_rank_blocked_in_a_call_that_was_enqueued_is_waiting():
    # Rank 1 enqueued the call that rank 2 is in, but behind one that rank 0 never makes.
    scripts = [[], [all_reduce(comm=1), all_reduce(comm=2)], [all_reduce(comm=2)], [all_reduce(comm=3)]]
    [found] = plan_of(scripts, [range(4), [0, 1], [1, 2], [2, 3]]).findings
    assert (found.culprits, found.waiting, found.locations[0].pid) == ((0,), (1, 2, 3), 100)


def test_independent_faults_are_all_reported():
    plan = plan_of([[pair(0)], [], [pair(2, 1)], [pair(3, 2)]], PAIRS)
    assert [(found.culprits, found.suspects) for found in plan.findings] == [((), (2, 3)), ((1,), ())]


def test_ranks_that_a_mismatch_blocks_are_not_missing_from_later_calls():
    [found] = plan_of(
        [[pair(0), all_reduce()], [pair(1), all_reduce()], [pair(2, 1)], [pair(3, 2)]], PAIRS
    ).findings
    assert (found.rule, found.waiting) == ("collective-mismatch", (0, 1))


def test_a_log_that_ends_early_after_a_mismatch_is_only_a_warning():
    plan = plan_of([[all_reduce(4), all_reduce(), all_reduce()], [all_reduce()] * 3, [all_reduce()] * 2])
    assert (errors(plan), warnings(plan)) == ([("mismatch", (0,))], [("missing", ())])


@pytest.mark.parametrize("counts", [[1, 2, 3], [8]], ids=["distinct calls", "identical calls"])
def test_a_skip_in_mid_log_spoils_one_call(counts):
    scripts = [
        [made for count in counts * 300 for made in (all_reduce(count), pair(rank))] for rank in range(4)
    ]
    del scripts[2][40]
    plan = plan_of(scripts, PAIRS)
    [found] = plan.findings
    assert (found.rule, found.culprits, found.waiting) == ("skipped-call", (2,), (0, 1, 3))
    assert skipped(plan) == ["missing"]


def test_a_whole_skipped_iteration_is_one_finding():
    scripts = [
        [all_reduce(1), pair(rank, 2), all_reduce(3)] * 20 + [all_reduce(9), pair(rank, 9)]
        for rank in range(4)
    ]
    del scripts[1][30:33]
    plan = plan_of(scripts, PAIRS)
    assert (errors(plan), len(skipped(plan))) == ([("missing", (1,))], 3)


def test_an_extra_call_blames_the_rank_that_makes_it():
    scripts = [[all_reduce(count) for count in range(1, 9)] for _ in range(4)]
    scripts[3].insert(2, all_reduce(99))
    plan = plan_of(scripts)
    assert (errors(plan), skipped(plan)) == ([("missing", (3,))], ["missing"])
    assert rules(plan) == ["extra-call"]


@pytest.mark.parametrize("run_on", [False, True])
def test_a_rank_that_skips_what_its_peers_did_is_the_culprit(run_on):
    scripts = [[all_reduce(1), pair(rank), all_reduce(2)] for rank in range(4)]
    del scripts[3][1]
    scripts[2] = scripts[2][: 2 + run_on]
    assert errors(plan_of(scripts, PAIRS)) == [("missing", (3,))]


@pytest.mark.parametrize("groups", GROUPINGS)
def test_a_rank_that_omits_its_send_and_carries_on(groups):
    scripts = [
        [all_reduce(), [send((rank + 1) % 4), recv((rank - 1) % 4)], all_reduce()] for rank in range(4)
    ]
    del scripts[1][1][0], scripts[2][2]
    assert errors(plan_of(scripts, groups=groups)) == [("missing", (1,))]


@pytest.mark.parametrize("run_on", [False, True])
def test_a_deadlock_blames_who_departs_and_is_one_group_call(run_on):
    scripts = [[all_reduce(1), all_reduce(), pair(rank)] for rank in range(4)]
    scripts[3][1:] = scripts[3][:0:-1]
    plan = plan_of([script[: 2 + run_on] for script in scripts], PAIRS)
    [found] = plan.findings
    assert (found.rule, found.culprits, found.waiting) == ("deadlock", (3,), (0, 1, 2))
    assert (skipped(plan), column(plan, "tasks")[1]) == (["deadlock"], 6 if run_on else 4)


def test_a_send_to_self_outside_its_group_deadlocks():
    assert errors(plan_of([[send(0), recv(0)]])) == [("deadlock", (0,))]


def crossed(streams, rounds):
    """Rank 2 calls two communicators in the opposite order to ranks 0 and 1."""
    world, other = all_reduce(stream=0), all_reduce(comm=1, stream=streams - 1)
    return [[world, other] * rounds, [world, other] * rounds, [other, world] * rounds], [range(3), range(3)]


def test_other_orders_on_other_streams_are_a_warning_and_replay():
    plan = plan_of(*crossed(streams=2, rounds=50))
    assert [(found.rule, found.severity) for found in plan.findings] == [("stream-order", "warning")]
    assert column(plan, "skipped") == [None] * 100
    assert_replayable(plan)


@pytest.mark.parametrize(("streams", "rounds"), [(1, 50), (2, 1)], ids=["one stream", "nothing after"])
def test_other_orders_that_the_job_did_not_get_past_are_one_error(streams, rounds):
    assert errors(plan_of(*crossed(streams, rounds))) == [("deadlock", (2,))]


def test_errors_come_first_and_earlier_findings_are_kept():
    note, warning = (
        Finding(rule="example", kind="assumed", severity=level, message="") for level in ("note", "warning")
    )
    plan = build_plan(replace(to_job(job_of([[all_reduce()], []])), findings=(note, warning, note)))
    assert plan.findings[0].rule == "stopped-rank"
    assert plan.findings[1:] == (warning, note)


def scrambled_job(rng):
    """A small random job. Up to twice, a rank drops, swaps, splits, shortens or resizes one group."""
    size = rng.randrange(1, 6)
    comms = [range(size), *(rng.sample(range(size), rng.randint(1, size)) for _ in range(2))]
    scripts = [[] for _ in range(size)]
    for _ in range(rng.randrange(1, 10)):
        comm, shape = rng.randrange(3), rng.randrange(3)
        members, columns = comms[comm], {"count": rng.choice([0, 8]), "comm": comm, "stream": comm % 2}
        for comm_rank, rank in enumerate(members):
            shifts = range(len(members)) if shape == 1 else [1]
            messages = [
                f((comm_rank + way * k) % len(members), **columns)
                for k in shifts
                for f, way in ((send, 1), (recv, -1))
            ]
            scripts[rank].append(messages if shape else [all_reduce(**columns)])
    for script in filter(None, rng.choices(scripts, k=rng.randrange(3))):
        at = rng.randrange(len(script) + 1)
        here, following = script[at : at + 1], script[at + 1 : at + 2]
        script[at : at + 2] = rng.choice(
            [
                following,
                following + here,
                [[made] for group in here for made in group] + following,
                [group[1:] for group in here] + following,
                [[made._replace(count=3) for made in group] for group in here] + following,
            ]
        )
    return scripts, comms


def test_whatever_is_not_skipped_replays_and_every_skip_has_a_finding():
    for seed in range(200):
        rng = random.Random(seed)
        plan = plan_of(*scrambled_job(rng), groups=rng.choice(GROUPINGS))
        assert_replayable(plan)
        doubted = [found for found in plan.findings if found.suspects or "Nothing shows" in found.message]
        assert bool(errors(plan) or doubted) == bool(skipped(plan)), seed
