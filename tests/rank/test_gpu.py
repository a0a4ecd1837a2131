"""The gpu backend on a real GPU, with one rank and no Ray."""

import itertools
import statistics

import pytest

import rayreplay
from rayreplay.rank.contract import Membership, Settings
from rayreplay.rank.gpu import GpuBackend
from rayreplay.rank.runner import Runner
from rayreplay.rank.schedule import Schedule
from tests.gpu import ON_GPU
from tests.jobs import all_reduce, task_table, world
from tests.threads import Network

pytestmark = ON_GPU


@pytest.mark.parametrize("mode", ["lockstep", "overlap"])
@pytest.mark.parametrize("count", [3, 1024, 100_001, 200_000, 1 << 22])
def test_each_call_that_is_left_out_is_wrong_and_no_other(count, mode):
    """The counts take one block and many, with the kernels in two launches and in four."""
    backend = GpuBackend(0, None)
    bind, made = backend.bind, itertools.cycle([True, False, True])

    def leave_some_out(group):
        issue = bind(group)
        return lambda base, stream: next(made) and issue(base, stream)

    backend.bind = leave_some_out
    runner = Runner(0, backend)
    runner.connect([Membership(0, 1, 0, backend.unique_id())])
    schedule = Schedule(rayreplay.load(task_table(world(1).collective(all_reduce(count))))._plan)
    runner.run(schedule.for_rank(0), Settings(mode=mode, repeat=300), Network(1, tight=True))
    rows = runner.drain()
    runner.close()
    assert rows["wrong"].to_pylist() == [count, 0, 0] * 100  # the warm-up was the first call to be made
    assert rows["wrong_index"].to_pylist() == [0, None, None] * 100
    assert statistics.fmean(rows["host_bound"].to_pylist()) < 0.5
