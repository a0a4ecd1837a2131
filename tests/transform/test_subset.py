"""A job with only some of its ranks and group calls."""

import random

import pytest

from rayreplay.diagnose.plan import build_plan
from rayreplay.transform import use_native_patterns
from rayreplay.transform.subset import subset
from tests.jobs import all_reduce, call, members, plan_of, random_job, recv, send, skipped, to_plan


def test_peers_roots_and_members_are_numbered_anew():
    broadcasts = [call("Broadcast", root=2), call("Broadcast", root=1)]
    scripts = [[*broadcasts, send(1), send(2)], [*broadcasts, recv(0)], [*broadcasts, recv(0)]]
    plan = build_plan(subset(plan_of(scripts), [0, 2], range(4)))
    assert members(plan) == [[0, 1]]
    assert plan.tasks["func"].to_pylist() == [*["Broadcast"] * 2, "Send", *["Broadcast"] * 2, "Recv"]
    assert plan.tasks["root"].to_pylist() == [1, 0, 1, 1, 0, 0]
    assert plan.findings == ()


def test_an_all_to_all_v_loses_the_blocks_of_ranks_that_are_gone():
    def exchange(rank):
        sends = [send(peer, 10 * rank + peer + 1) for peer in range(3)]
        return [[*sends, *(recv(peer, 10 * peer + rank + 1) for peer in range(3))]]

    native = use_native_patterns(plan_of([exchange(rank) for rank in range(3)]))
    tasks = subset(native, [0, 2], [0]).tasks
    assert tasks["send_counts"].to_pylist() == [[1, 3], [21, 23]]
    assert tasks["recv_counts"].to_pylist() == [[1, 21], [3, 23]]
    assert tasks["count"].to_pylist() == [22, 44]


def test_a_rank_without_a_log_stays_a_member():
    plan = plan_of([[all_reduce()], [all_reduce()], None])
    job = subset(plan, [1, 2], [0])
    assert job.ranks["logged"].to_pylist() == [True, False]
    assert job.tasks["nranks"].to_pylist() == [2]


@pytest.mark.parametrize("seed", range(20))
def test_any_part_of_a_healthy_job_is_healthy(seed):
    rng, plan = random.Random(seed), to_plan(random_job(seed))
    ranks = rng.sample(range(len(plan.ranks)), rng.randint(1, len(plan.ranks)))
    calls = rng.sample(range(len(plan.group_calls)), (len(plan.group_calls) + 1) // 2)
    part = build_plan(subset(plan, ranks, calls))
    assert part.verdict.outcome == "no_fault"
    assert not skipped(part)
