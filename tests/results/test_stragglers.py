"""A slow rank is named on consistent, sizeable evidence, and on nothing less."""

import numpy as np
import pytest

from rayreplay.collectives import Func
from rayreplay.results.stragglers import find_stragglers
from tests.jobs import Call
from tests.replays import make_plan, make_rows
from tests.results.runs import make_result

PLAN = make_plan([Call(), Call(Func.AllGather)] * 15)


def found(time_us, plan=PLAN, wait_us=1.0, **run):
    return find_stragglers(make_result(plan, make_rows(plan, 1, time_us, wait_us=wait_us), **run))


def named(*args, **keys):
    return [slow.rank for slow in found(*args, **keys).ranks]


def waiting_for(late, delay_us=2000.0, when=lambda call: call >= 0):
    """Everyone but the late ranks spends the delay in the call."""
    rng = np.random.default_rng(0)
    return lambda keys: (
        rng.lognormal(5, 0.1, len(keys.rank)) + delay_us * ~np.isin(keys.rank, late) * when(keys.call)
    )


@pytest.mark.parametrize("world", [2, 3, 4, 64])
def test_the_rank_that_others_wait_for_is_named(world):
    (slow,) = found(waiting_for([1]), make_plan([Call()] * 20, [range(world)])).ranks
    assert (slow.rank, slow.late, slow.calls, slow.at_barrier) == (1, 20, 20, False)
    assert slow.delay_us == pytest.approx(2000, rel=0.05)


def test_a_rank_that_keeps_others_at_the_barrier_is_named():
    (slow,) = found(100.0, wait_us=waiting_for([3], 20_000)).ranks
    assert (slow.rank, slow.at_barrier) == (3, True)


def test_a_slow_node_is_named():
    plan = make_plan([Call()] * 20, [range(16)])
    assert found(waiting_for(range(8, 16)), plan).hosts == ("node1",)
    assert found(waiting_for([9]), plan).hosts == ()


@pytest.mark.parametrize(
    "time_us",
    [
        pytest.param(waiting_for([1], when=lambda call: call % 2), id="half of the time"),
        pytest.param(waiting_for([1], 60), id="by the depth of a tree"),
        pytest.param(lambda keys: 50_000.0 - 500 * (keys.rank == 1), id="by one percent"),
        pytest.param(lambda keys: 100.0 + 5000 * (keys.rank == 1), id="a long time alone"),
    ],
)
def test_weak_evidence_names_nobody(time_us):
    assert named(time_us) == []


@pytest.mark.parametrize("func", [Func.Broadcast, Func.Reduce, Func.Scatter, Func.Send])
def test_a_root_or_sender_that_finishes_early_is_not_late(func):
    assert found(waiting_for([0]), make_plan([Call(func, root=int(func == Func.Send))] * 30)).not_checked


def test_a_rank_with_more_to_do_is_not_late_at_the_barrier():
    plan = make_plan([Call(comm=1), Call()] * 20, [range(4), (0,)])
    assert named(100.0, plan, wait_us=waiting_for([0], 20_000)) == []


@pytest.mark.parametrize("run", [{"mode": "overlap"}, {"shared_gpu": True}])
def test_runs_that_cannot_show_a_slow_rank_say_so(run):
    result = found(waiting_for([1]), **run)
    assert result.not_checked and not result.ranks


def test_ranks_that_contend_for_cores_name_nobody():
    rng = np.random.default_rng(3)

    def contended(keys):
        # Two ranks always run first, and any rank may lose several time slices.
        return 1500.0 + 3500 * (keys.rank < 2) + rng.exponential(4000, len(keys.rank))

    assert not any(named(contended, wait_us=contended, backend="cpu") for _ in range(40))
    assert named(lambda keys: contended(keys) + 30_000 * (keys.rank != 2), backend="cpu") == [2]
