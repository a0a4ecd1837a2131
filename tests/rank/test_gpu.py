"""The gpu backend on a real GPU, with one rank and no Ray."""

import itertools
import statistics

import numpy as np
import pytest

import rayreplay
from rayreplay import transform
from rayreplay.columns.tables import array
from rayreplay.rank.contract import Membership, Settings
from rayreplay.rank.gpu import GpuBackend
from rayreplay.rank.runner import Runner
from rayreplay.rank.schedule import Schedule
from tests.gpu import ON_GPU
from tests.jobs import all_reduce, task_table, world
from tests.jobs.profiles import Ran, profile_table
from tests.threads import Network

pytestmark = ON_GPU


def replay(plan, made=(True,), **settings):
    """The rows of a replay that makes only some of its calls: those for which `made` says so, in turn."""
    backend = GpuBackend(0, None)
    bind, made = backend.bind, itertools.cycle(made)

    def leave_some_out(group):
        issue = bind(group)
        return lambda base, stream: next(made) and issue(base, stream)

    backend.bind = leave_some_out
    runner = Runner(0, backend)
    runner.connect([Membership(0, 1, 0, backend.unique_id())])
    runner.run(Schedule(plan).for_rank(0), Settings(**settings), Network(1, tight=True))
    rows = runner.drain()
    runner.close()
    return rows


def paced(calls):
    return transform.with_pace(rayreplay.load(profile_table(calls))._plan)


@pytest.mark.parametrize("mode", ["lockstep", "overlap"])
@pytest.mark.parametrize("count", [3, 1024, 100_001, 200_000, 1 << 22])
def test_each_call_that_is_left_out_is_wrong_and_no_other(count, mode):
    """The counts take one block and many, with the kernels in two launches and in four."""
    plan = rayreplay.load(task_table(world(1).collective(all_reduce(count))))._plan
    rows = replay(plan, [True, False, True], mode=mode, repeat=300)
    assert rows["wrong"].to_pylist() == [count, 0, 0] * 100  # the warm-up was the first call to be made
    assert rows["wrong_index"].to_pylist() == [0, None, None] * 100
    assert statistics.fmean(rows["host_bound"].to_pylist()) < 0.5


@pytest.mark.parametrize(("gap_ms", "gaps"), [(0.01, "idle"), (0.6, "load")])
def test_paced_mode_finds_wrong_data_while_it_reuses_the_pool(gap_ms, gaps):
    plan = paced([Ran(number * gap_ms, 0.002, count=1 << 19) for number in range(600)])
    rows = replay(plan, [True, False, True], mode="paced", gaps=gaps)
    assert rows["wrong"].to_pylist() == [1 << 19, 0, 0] * 200


@pytest.mark.parametrize("gaps", ["idle", "load"])
def test_a_gap_begins_when_the_call_before_it_has_ended(gaps):
    """Copying 128 MiB takes far longer than the 2 us that the job's calls took."""
    rows = replay(paced([Ran(7.002 * n, 0.002, count=1 << 25) for n in range(20)]), mode="paced", gaps=gaps)
    start_us, time_us = array(rows, "start_us"), array(rows, "time_us")
    gaps_us = np.diff(start_us) - time_us[:-1]
    assert time_us.min() > 20
    # Other processes on the GPU lengthen a gap, so the upper bound shows only that the clock's unit is right.
    assert 6995 < gaps_us.min() < 100_000
