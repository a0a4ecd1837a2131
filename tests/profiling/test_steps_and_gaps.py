"""The step that is found, each rank's own gaps, and what the calls cost."""

import numpy as np
import pyarrow as pa
import pytest

import rayreplay
from rayreplay.columns.intervals import Intervals
from rayreplay.profiling.gaps import Recording
from tests.jobs.clocked import Clocked

LARGE = 1 << 20


def job_of(calls):
    """Two ranks that make these AllReduces, given as a count and the milliseconds since the one before."""
    counts, gaps_ms = zip(*calls, strict=True)
    times_us = np.cumsum(gaps_ms) * 1e3 + 0.5
    columns = {"rank": np.repeat([0, 1], len(calls)), "count": counts * 2, "time_us": np.tile(times_us, 2)}
    return pa.table(columns | {"func": ["AllReduce"] * 2 * len(calls), "datatype": [7] * 2 * len(calls)})


LAYERS = [(LARGE, 2)] * 12
STEP = [*LAYERS, (4 * LARGE, 75), (1, 1)]


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param(STEP * 6, id="layers within a step"),
        pytest.param(([(LARGE, 100)] * 9 + [(LARGE, 99), (1, 1)]) * 5, id="a metric every tenth step"),
        pytest.param(([(LARGE, 11)] * 4 + [(LARGE + 1, 11)] * 4 + [(1, 12)]) * 6, id="microbatches"),
        pytest.param(([(LARGE, 3)] * 8 + [(LARGE, 8)] * 7 + [(LARGE, 20)]) * 6, id="a pipeline's two passes"),
        pytest.param([(LARGE, 1), (LARGE, 1), (LARGE, 98)] * 10, id="equal buckets"),
        pytest.param([(1, 1), *[(LARGE, 97), (LARGE, 1), (LARGE, 1), (1, 1)] * 2], id="two steps of buckets"),
        pytest.param([(7, 0.01), (LARGE + 1, 0.01)] * 200 + STEP * 6, id="weights broadcast first"),
        pytest.param([(1, 1), *LAYERS, (4 * LARGE, 30_000), (1, 1), *STEP * 6], id="a long warm-up"),
        pytest.param(
            [c for n in range(9) for c in [(LARGE + n, 30), (LARGE - n, 69), (1, 1)]], id="sizes vary"
        ),
    ],
)
def test_the_step_is_found(calls):
    assert rayreplay.profile(job_of(calls)).step_us == pytest.approx(100e3, rel=0.02)


def test_calls_that_do_not_repeat_have_no_step():
    profile = rayreplay.profile(job_of([(count, count**3) for count in range(1, 10)]))
    assert profile.step_us is None
    assert "no-step" in [finding.rule for finding in profile.findings]


def test_intervals_count_each_moment_once():
    covered = Intervals(np.array([7.0, 0, 2, 2.5]), np.array([8.0, 3, 4, 2.6]))
    assert covered.before(np.array([-1, 1, 3.5, 6, 7.5, 9])).tolist() == [0, 1, 3.5, 4, 4.5, 5]


def test_a_gap_leaves_out_only_the_time_in_which_the_gpu_did_nothing_else():
    # A computes for 3 of its 10. B is hidden behind computing, so C does not wait for it.
    times = {"start_us": [0.5, 12.5, 20.5], "recorded_us": [10.0, 4, 1], "overlapped_us": [3.0, 4, 0]}
    columns = {"rank": [0] * 3, "func": ["AllReduce"] * 3, "count": [1, 2, 3], "datatype": [7] * 3}
    assert Recording(rayreplay.load(pa.table(columns | times))._plan).gap_us.tolist() == [0, 5, 8]


@pytest.mark.parametrize("basis", ["device", "durations", "enqueue"])
def test_a_victims_gaps_leave_out_its_wait(basis):
    job = Clocked(tensor=2, data=2, late={3: 0.5}, steps=12)
    recording = Recording(job.plan(basis))
    later = recording.step >= len(recording.steps) - 8
    own_us = np.bincount(recording.timed.rank[later], recording.gap_us[later]) / 8
    transfers_us = 10 * job.transfer_us * (basis == "enqueue")
    assert own_us - transfers_us == pytest.approx([1e6, 1e6, 1e6, 1e6 + job.healthy_step_us / 2], rel=0.02)


def test_costs_keep_the_wait_apart_from_the_transfer():
    job = Clocked(data=4, late={1: 0.2}, jitter=0, variety=0, clock_spread_us=5e6)
    profile = rayreplay.profile(job.tasks("device"))
    gradients, loss = profile.costs.to_pylist()
    assert (gradients["size_bytes"], loss["size_bytes"]) == (1 << 26, 4)
    assert gradients["transfer_us"] == pytest.approx(5e3, rel=0.03)
    assert gradients["busbw_gbps"] == pytest.approx(1.5 * (1 << 26) / 5e6, rel=0.03)
    assert gradients["wait_us"] == pytest.approx(0.75 * 0.2 * job.healthy_step_us, rel=0.02)
    assert loss["wait_us"] < 100
    assert set(profile.calls["last_rank"].to_pylist()[2::2]) == {1}
    last = profile.steps.to_pylist()[-1]
    assert last["transfer_us"] + last["wait_us"] + last["between_us"] == pytest.approx(
        last["time_us"], rel=0.01
    )
