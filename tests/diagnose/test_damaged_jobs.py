"""Absent ranks and torn lines are never the job's fault, and hide as few of its faults as possible."""

import random
from dataclasses import replace

import pytest

from rayreplay.diagnose.plan import build_plan
from tests.jobs import (
    all_reduce,
    assert_replayable,
    column,
    errors,
    job_of,
    lost,
    plan_of,
    random_job,
    recv,
    send,
    skipped,
    to_job,
    warnings,
)

ANONYMOUS = {"rank": None, "comm": None}


def from_digits(*texts, **loss):
    """A script per text: "12.4" is AllReduces of count 1 and 2, a torn line, and one of count 4."""
    return [
        [lost(all_reduce(), **loss) if mark == "." else all_reduce(int(mark)) for mark in text]
        for text in texts
    ]


def test_calls_that_need_an_absent_rank_are_partial():
    plan = plan_of([[all_reduce(), all_reduce(comm=1)]] * 2 + [None], [range(3), [0, 1]])
    assert column(plan, "skipped") == ["partial", None]
    assert [(found.rule, found.culprits) for found in plan.findings] == [("partial-calls", ())]


def test_a_member_that_nobody_can_name_is_absent():
    assert skipped(plan_of([[all_reduce()]] * 2, [[0, None, 1]])) == ["partial"]


def test_faults_among_the_ranks_present_are_found():
    assert errors(plan_of([[all_reduce()], None, [all_reduce(4)], [all_reduce()]])) == [("mismatch", (2,))]
    pair = all_reduce(comm=1)
    # Just after a call with the absent rank, rank 2 may be waiting in that one, with later calls enqueued.
    for later, culprits in [(12, (2,)), (1, ())]:
        scripts = [[all_reduce(), *[pair] * (later + 1)], None, [all_reduce(), *[pair] * later]]
        assert errors(plan_of(scripts, [range(3), [0, 2]])) == [("missing", culprits)]


@pytest.mark.parametrize("groups", ["stated", "never"])
def test_any_choice_of_ranks_of_a_healthy_job_has_no_error(groups):
    for seed in range(5):
        rng = random.Random(seed)
        job = random_job(seed)
        scripts, comms = job.scripts(), job.members
        for rank in rng.sample(range(len(scripts)), rng.randrange(1, len(scripts))):
            scripts[rank] = None
        plan = plan_of(scripts, comms, groups=groups)
        assert (errors(plan), set(skipped(plan))) == ([], {"partial"})


@pytest.mark.parametrize("groups", ["stated", "task", "launch", "never"])
@pytest.mark.parametrize("loss", [{}, {"comm": None}], ids=["communicator known", "rank known"])
def test_torn_lines_cost_only_their_own_calls(groups, loss):
    for seed in range(4):
        rng = random.Random(seed)
        job = random_job(seed, steps=3)
        scripts, comms = job.scripts(), job.members
        for _ in range(4):
            group = rng.choice(rng.choice(scripts))
            at = rng.randrange(len(group))
            group[at] = lost(group[at], **loss)
        plan = plan_of(scripts, comms, groups=groups)
        assert (errors(plan), set(skipped(plan))) == ([], {"damaged"})
        assert len(skipped(plan)) <= 4
        assert_replayable(plan)


@pytest.mark.parametrize("groups", ["launch", "never"])
@pytest.mark.parametrize("loss", [{}, {"comm": None}, ANONYMOUS], ids=["known", "rank known", "anonymous"])
def test_losses_close_together_are_never_a_fault(groups, loss):
    for seed in range(40):
        rng = random.Random(seed)
        calls = ("".join(rng.choices("1234", k=rng.randint(1, 6))) * 20)[: rng.randint(3, 24)]
        texts = [
            "".join("." if rng.random() < 0.1 else mark for mark in calls) for _ in range(rng.randint(2, 4))
        ]
        assert errors(plan_of(from_digits(*texts, **loss), groups=groups)) == [], texts


def test_op_count_finds_the_lost_call_among_identical_ones():
    plan = plan_of(from_digits("8888888", "8.88888", "8888.88", comm=None), groups="launch")
    assert [call for call, kind in enumerate(column(plan, "skipped")) if kind] == [1, 4]


def test_a_line_that_vanished_from_a_damaged_log_is_shown_by_its_number():
    whole = [all_reduce(op_count=number) for number in range(9)]
    plan = plan_of([whole, whole[:5] + whole[6:], [lost(whole[0]), *whole[1:]]], groups="given")
    assert [call for call, kind in enumerate(column(plan, "skipped")) if kind == "damaged"] == [0, 5]
    assert errors(plan) == []


def test_other_communicators_place_a_loss_that_has_no_owner():
    scripts = [[all_reduce(), all_reduce(comm=1)] * 30 for _ in range(2)]
    scripts[1][20] = lost(all_reduce(), **ANONYMOUS)
    plan = plan_of(scripts, [[0, 1], [0, 1]], groups="never")
    assert [(call, kind) for call, kind in enumerate(column(plan, "skipped")) if kind] == [(20, "damaged")]


@pytest.mark.parametrize("groups", ["launch", "never"])
@pytest.mark.parametrize(
    ("texts", "kind"),
    [(["1234567", "1.34569", "1234567"], "mismatch"), (["1234567", "1.3456", "1234567"], "missing")],
)
def test_a_fault_after_a_loss_is_still_found(texts, kind, groups):
    plan = plan_of(from_digits(*texts, comm=None), groups=groups)
    assert (errors(plan), skipped(plan)) == ([(kind, (1,))], ["damaged", kind])


def test_op_count_shows_that_a_loss_was_another_communicators():
    scripts = [[all_reduce(), all_reduce(comm=1), all_reduce(), all_reduce(), all_reduce()] for _ in range(2)]
    scripts[1][1:] = [lost(all_reduce(comm=1), comm=None), all_reduce(), all_reduce()]
    assert errors(plan_of(scripts, [[0, 1], [0, 1]], groups="launch")) == [("missing", (1,))]


def test_a_file_that_was_cut_is_not_a_rank_that_stopped():
    plan = plan_of(from_digits("12345", "12.", records=None, comm=None))
    assert (errors(plan), skipped(plan)) == ([], ["damaged"] * 3)


def test_nothing_is_proof_in_a_file_that_lost_many_lines():
    plan = plan_of(from_digits("1234567", "1934.", "1234567", records=12, **ANONYMOUS), groups="never")
    assert (errors(plan), set(skipped(plan))) == ([], {"damaged"})


def test_a_rank_that_may_be_waiting_for_an_absent_one_is_not_blamed():
    scripts = [
        [all_reduce(), all_reduce()],
        [all_reduce(), all_reduce()],
        [all_reduce(), all_reduce(comm=1)],
        None,
    ]
    found = plan_of(scripts, [range(4), [2, 3]]).findings[0]
    assert (found.severity, found.culprits, found.suspects) == ("error", (), (2, 3))
    assert found.rule == "unseen-wait"


def test_a_rank_that_may_be_waiting_in_a_lost_call_is_not_blamed():
    scripts = [
        [all_reduce(), all_reduce()],
        [all_reduce(), lost(all_reduce(comm=1))],
        [all_reduce(), all_reduce()],
    ]
    plan = plan_of(scripts, [range(3), [1, 2]])
    assert (errors(plan), plan.findings[0].waiting) == ([], (0, 1, 2))


def test_a_deadlock_among_guessed_ranks_is_a_warning():
    job = to_job(job_of([[send(1), recv(1)], [send(0), recv(0)]]))
    assert warnings(build_plan(replace(job, guessed=True))) == [("deadlock", ())]


def test_a_loss_does_not_explain_a_call_that_comes_after_later_ones():
    scripts = [[all_reduce(1), all_reduce(2, 1), all_reduce(3, 1), all_reduce(4)] for _ in range(2)]
    scripts[1][1:] = [lost(all_reduce(2, 1), comm=None), all_reduce(3, 1)]
    plan = plan_of(scripts, [[0, 1], [0, 1]])
    assert (errors(plan), skipped(plan)) == ([("missing", (1,))], ["damaged", "missing"])


@pytest.mark.parametrize("groups", ["stated", "never"])
def test_the_rest_of_its_group_does_not_disprove_a_lost_message(groups):
    scripts = [[[lost(send(1)), recv(1)], all_reduce()], [[send(0), recv(0)], all_reduce()]]
    plan = plan_of(scripts, groups=groups)
    assert (errors(plan), skipped(plan)) == ([], ["damaged"])


@pytest.mark.parametrize(
    "torn", [[(0, 6), (0, 31)], [(0, 6), (1, 30)]], ids=["two communicators", "both ends of one"]
)
def test_the_calls_around_a_loss_show_whose_it_is(torn):
    scripts = [
        [message(peer), all_reduce(1, 1), all_reduce(2, 1)] * 20 for message, peer in ((send, 1), (recv, 0))
    ]
    for rank, at in torn:
        scripts[rank][at] = lost(scripts[rank][at], comm=None)
    plan = plan_of(scripts, [[0, 1], [0, 1]], groups="never")
    assert [call for call, kind in enumerate(column(plan, "skipped")) if kind] == [at for _, at in torn]


def test_every_rank_may_lose_the_same_last_call():
    plan = plan_of(from_digits("888.", "888."), groups="never")
    assert (errors(plan), column(plan, "skipped")) == ([], [None] * 3)


def test_a_rank_that_ran_ahead_of_a_call_with_an_absent_rank_is_not_blamed():
    with_absent, pair = all_reduce(comm=1), all_reduce(comm=2)
    scripts = [[pair, pair, pair], [with_absent, pair, pair], None]
    plan = plan_of(scripts, [range(3), [1, 2], [0, 1]])
    assert (errors(plan), plan.verdict.suspects) == ([("missing", ())], (1, 2))
