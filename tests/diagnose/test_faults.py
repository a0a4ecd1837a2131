"""Missing calls, mismatches and deadlocks: who is blamed, who waits, and what still replays."""

import random
from dataclasses import replace

import pytest

from rayreplay.diagnose.plan import build_plan
from rayreplay.findings import Finding
from tests.jobs import FAULTS, plant, random_job
from tests.scripts import (
    assert_replayable,
    call,
    column,
    make_job,
    plan_of,
    recv,
    reduce,
    scripts_of,
    send,
    skipped,
    verdicts,
)

PAIRS = [range(4), [0, 1], [2, 3]]
EVIDENCE = ["stated", "task", "launch", "never"]


def pair(rank, count=8, **columns):
    return reduce(count, 1 + rank // 2, **columns)


@pytest.mark.parametrize("groups", EVIDENCE)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_the_only_error(kind, groups):
    for seed in 1, 2, 52:
        job = plant(random_job(seed, alike=True, steps=3), kind, seed)
        plan = plan_of(*scripts_of(job), groups=groups)
        assert verdicts(plan) == [(kind, (job.fault.culprit,))]
        assert_replayable(plan)


@pytest.mark.parametrize("groups", EVIDENCE)
def test_a_call_skipped_anywhere_is_the_only_error(groups):
    for seed in range(6):
        rng = random.Random(seed)
        scripts, comms = scripts_of(random_job(seed, alike=True, steps=3))
        rank = rng.randrange(len(scripts))
        group = rng.choice(scripts[rank][:-6])
        group.pop(rng.randrange(len(group)))
        plan = plan_of(scripts, comms, groups=groups)
        assert verdicts(plan) == [("missing", (rank,))]
        assert_replayable(plan)


@pytest.mark.parametrize(
    ("odd", "field"),
    [
        ({"count": 4}, "count"),
        ({"datatype": "int32"}, "type"),
        ({"op": "max"}, "operator"),
        ({"root": 1}, "root"),
        ({"func": "Broadcast", "op": None}, "function"),
    ],
)
def test_a_mismatch_blames_the_minority_and_shows_the_field(odd, field):
    usual = call("Reduce", root=0)
    plan = plan_of([[reduce(), usual | odd if rank == 0 else usual, reduce()] for rank in range(4)])
    [found] = plan.findings
    assert (found.kind, found.culprits, found.waiting) == ("mismatch", (0,), (1, 2, 3))
    assert f"differs in {field} from ranks 1-3" in found.message
    assert [name for name in found.details[0].split() if name.endswith("*")] == [f"{field}*"]
    assert (found.locations[0].file, found.locations[0].line, found.locations[0].pid) == ("rank0.log", 2, 100)
    assert column(plan, "skipped") == [None, "mismatch", None]
    assert column(plan, "tasks") == [4, 4, 4]


def test_a_tie_says_so():
    [found] = plan_of([[reduce(8 + rank // 2)] for rank in range(4)]).findings
    assert found.culprits == (0, 1, 2, 3)
    assert "no majority" in found.message


def test_a_send_and_its_recv_tie_but_two_disputes_name_their_common_rank():
    assert verdicts(plan_of([[send(1, 4)], [recv(0)]])) == [("mismatch", (0, 1))]
    counts = [8, 4, 8, 8]
    ring = [[[send((rank + 1) % 4, count), recv((rank - 1) % 4, count)]] for rank, count in enumerate(counts)]
    assert verdicts(plan_of(ring)) == [("mismatch", (1,))]


def test_all_to_all_v_is_checked_pairwise():
    def script(rank, extra=0):
        sent, received = (
            [rank + 3 * peer + extra for peer in range(3)],
            [peer + 3 * rank for peer in range(3)],
        )
        return [call("AllToAllv", max(sum(sent), sum(received)), send_counts=sent, recv_counts=received)]

    assert plan_of([script(0), script(1), script(2)]).findings == ()
    plan = plan_of([script(0), script(1), script(2, extra=1)])
    assert verdicts(plan) == [("mismatch", (2,))]
    assert "rank 2 sends 3 to rank 0, which expects 2" in plan.findings[0].details
    assert skipped(plan) == ["mismatch"]


def test_two_calls_that_change_places_are_a_mismatch():
    scripts = [[reduce(count) for count in (8, 1, 2, 8, 8)] for _ in range(3)]
    scripts[1][1:3] = scripts[1][2:0:-1]
    assert verdicts(plan_of(scripts)) == [("mismatch", (1,))]


def test_a_rank_that_is_always_wrong_gives_one_finding():
    plan = plan_of([[reduce(4 if rank == 2 else 8)] * 3000 for rank in range(3)])
    assert [(found.kind, found.culprits) for found in plan.findings] == [("mismatch", (2,))]
    assert len(skipped(plan)) == 3000


def test_the_root_is_named_through_other_communicators():
    plan = plan_of(
        [[reduce(), pair(0), reduce()], [reduce(), pair(1), reduce()], [reduce(), pair(2)], [reduce()]], PAIRS
    )
    [found] = plan.findings
    assert (found.kind, found.culprits, found.waiting) == ("missing", (3,), (0, 1, 2))
    assert "cut short" in found.message


def test_a_rank_held_in_a_call_that_was_enqueued_is_waiting():
    # Rank 1 enqueued the call that rank 2 is in, but behind one that rank 0 never makes.
    scripts = [[], [reduce(comm=1), reduce(comm=2)], [reduce(comm=2)], [reduce(comm=3)]]
    [found] = plan_of(scripts, [range(4), [0, 1], [1, 2], [2, 3]]).findings
    assert (found.culprits, found.waiting, found.locations[0].pid) == ((0,), (1, 2, 3), 100)


def test_independent_roots_are_all_named():
    plan = plan_of([[pair(0)], [], [pair(2, 1)], [pair(3, 2)]], PAIRS)
    assert verdicts(plan) == [("missing", (1,)), ("mismatch", (2, 3))]


def test_ranks_that_a_mismatch_holds_are_not_missing_from_later_calls():
    [found] = plan_of([[pair(0), reduce()], [pair(1), reduce()], [pair(2, 1)], [pair(3, 2)]], PAIRS).findings
    assert (found.kind, found.waiting) == ("mismatch", (0, 1))


def test_a_log_that_ends_early_after_a_mismatch_is_only_a_warning():
    plan = plan_of([[reduce(4), reduce(), reduce()], [reduce()] * 3, [reduce()] * 2])
    assert (verdicts(plan), verdicts(plan, "warning")) == ([("mismatch", (0,))], [("missing", (2,))])


@pytest.mark.parametrize("counts", [[1, 2, 3], [8]], ids=["distinct calls", "identical calls"])
def test_a_skip_in_mid_log_spoils_one_call(counts):
    scripts = [[made for count in counts * 300 for made in (reduce(count), pair(rank))] for rank in range(4)]
    del scripts[2][40]
    plan = plan_of(scripts, PAIRS)
    [found] = plan.findings
    assert (found.kind, found.culprits, found.waiting) == ("missing", (2,), (0, 1, 3))
    assert "collective 21 " in found.message
    assert skipped(plan) == ["missing"]


def test_a_whole_skipped_iteration_is_one_finding():
    scripts = [[reduce(1), pair(rank, 2), reduce(3)] * 20 + [reduce(9), pair(rank, 9)] for rank in range(4)]
    del scripts[1][30:33]
    plan = plan_of(scripts, PAIRS)
    assert (verdicts(plan), len(skipped(plan))) == ([("missing", (1,))], 3)


def test_an_extra_call_blames_the_rank_that_makes_it():
    scripts = [[reduce(count) for count in range(1, 9)] for _ in range(4)]
    scripts[3].insert(2, reduce(99))
    plan = plan_of(scripts)
    assert (verdicts(plan), skipped(plan)) == ([("missing", (3,))], ["missing"])


@pytest.mark.parametrize("run_on", [False, True])
def test_a_rank_that_skips_what_its_peers_did_is_missing_not_waited_out(run_on):
    scripts = [[reduce(1), pair(rank), reduce(2)] for rank in range(4)]
    del scripts[3][1]
    scripts[2] = scripts[2][: 2 + run_on]
    assert verdicts(plan_of(scripts, PAIRS)) == [("missing", (3,))]


@pytest.mark.parametrize("groups", EVIDENCE)
def test_a_rank_that_omits_its_send_and_carries_on(groups):
    scripts = [[reduce(), [send((rank + 1) % 4), recv((rank - 1) % 4)], reduce()] for rank in range(4)]
    del scripts[1][1][0], scripts[2][2]
    assert verdicts(plan_of(scripts, groups=groups)) == [("missing", (1,))]


@pytest.mark.parametrize("run_on", [False, True])
def test_a_deadlock_blames_who_departs_and_is_one_group_call(run_on):
    scripts = [[reduce(1), reduce(), pair(rank)] for rank in range(4)]
    scripts[3][1:] = scripts[3][:0:-1]
    plan = plan_of([script[: 2 + run_on] for script in scripts], PAIRS)
    [found] = plan.findings
    assert (found.kind, found.culprits, found.waiting) == ("deadlock", (3,), (0, 1, 2))
    assert [line.split(" waits in")[0] for line in found.details] == ["rank 3", "rank 2"]
    assert (skipped(plan), column(plan, "tasks")[1]) == (["deadlock"], 6 if run_on else 4)


def test_a_send_to_self_outside_its_group_deadlocks():
    assert verdicts(plan_of([[send(0), recv(0)]])) == [("deadlock", (0,))]


def crossed(streams, rounds):
    world, other = reduce(stream=0), reduce(comm=1, stream=streams - 1)
    return [[world, other] * rounds, [world, other] * rounds, [other, world] * rounds], [range(3), range(3)]


def test_other_orders_on_other_streams_are_a_warning_and_replay():
    plan = plan_of(*crossed(streams=2, rounds=50))
    assert [(found.kind, found.severity) for found in plan.findings] == [("deadlock", "warning")]
    assert column(plan, "skipped") == [None] * 100
    assert_replayable(plan)


@pytest.mark.parametrize(("streams", "rounds"), [(1, 50), (2, 1)], ids=["one stream", "nothing after"])
def test_other_orders_that_the_job_did_not_get_past_are_one_error(streams, rounds):
    assert verdicts(plan_of(*crossed(streams, rounds))) == [("deadlock", (2,))]


def test_a_finding_carries_names_warnings_and_the_culprits_stack():
    scripts = [[reduce(4, stack="step (train.py:9)\nmain (train.py:30)")], [reduce()], [reduce()], []]
    warnings = [
        {"rank": rank, "text": text} for rank, text in [(1, "peer closed"), (0, "bad count"), (3, "other")]
    ]
    [found] = plan_of(scripts, [range(3)], names=["tensor"], warnings=warnings).findings
    assert '"tensor"' in found.message
    assert "host node0" in found.message
    assert [line for line in found.details if "WARN" in line] == [
        "WARN from rank 0: bad count",
        "WARN from rank 1: peer closed",
    ]
    assert "  step (train.py:9)" in found.details


def test_errors_come_first_and_earlier_findings_are_kept():
    note, warning = (Finding(kind="assumed", severity=level, message="") for level in ("note", "warning"))
    plan = build_plan(replace(make_job([[reduce()], []]), findings=(note, warning, note)))
    assert plan.findings[0].kind == "missing"
    assert plan.findings[1:] == (warning, note)


def test_findings_stay_short_at_4096_ranks():
    comms = [range(4096), *(range(first, first + 8) for first in range(0, 4096, 8))]
    scripts = [[reduce(), reduce(comm=1 + rank // 8), reduce()] for rank in range(4096)]
    scripts[808:816] = [[reduce()]] * 8
    [found] = plan_of(scripts, comms).findings
    assert found.message.startswith("Ranks 808-815 (host node101) never make")
    assert (len(found.waiting), len(found.locations)) == (4088, 8)
    assert max(map(len, [found.message, *found.details])) < 250

    scripts = [[reduce(4 if rank % 8 == 3 else 8, 1 + rank // 8)] for rank in range(4096)]
    findings = plan_of(scripts, comms).findings
    assert len(findings) == 32
    assert [rank for found in findings for rank in found.culprits] == list(range(3, 4096, 8))


def scrambled_job(rng):
    size = rng.randrange(1, 6)
    comms = [range(size), *(rng.sample(range(size), rng.randint(1, size)) for _ in range(2))]
    scripts = [[] for _ in range(size)]
    for _ in range(rng.randrange(1, 10)):
        comm, shape = rng.randrange(3), rng.randrange(3)
        members, columns = comms[comm], {"count": rng.choice([0, 8]), "comm": comm, "stream": comm % 2}
        for seat, rank in enumerate(members):
            shifts = range(len(members)) if shape == 1 else [1]
            messages = [
                f((seat + way * k) % len(members), **columns)
                for k in shifts
                for f, way in ((send, 1), (recv, -1))
            ]
            scripts[rank].append(messages if shape else [reduce(**columns)])
    for script in filter(None, rng.choices(scripts, k=rng.randrange(3))):
        at = rng.randrange(len(script) + 1)
        here, following = script[at : at + 1], script[at + 1 : at + 2]
        script[at : at + 2] = rng.choice(
            [
                following,
                following + here,
                [[made] for group in here for made in group] + following,
                [group[1:] for group in here] + following,
                [[made | {"count": 3} for made in group] for group in here] + following,
            ]
        )
    return scripts, comms


def test_whatever_is_not_skipped_replays_and_every_skip_has_a_finding():
    for seed in range(200):
        rng = random.Random(seed)
        plan = plan_of(*scrambled_job(rng), groups=rng.choice(EVIDENCE))
        assert_replayable(plan)
        doubted = [ranks for kind, ranks in verdicts(plan, "warning") if kind == "deadlock" and ranks]
        assert bool(verdicts(plan) or doubted) == bool(skipped(plan)), seed
