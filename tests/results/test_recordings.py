"""Comparing recordings with each other and with replays."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from rayreplay import InputError, compare
from rayreplay.api.results import Results
from rayreplay.api.trace import Trace
from rayreplay.cli import main
from rayreplay.columns import tables
from rayreplay.transform.pacing import with_pace
from tests.examples import CAPTURED
from tests.jobs.clocked import Clocked
from tests.replays import make_rows
from tests.results.runs import make_result

JOB = Clocked(tensor=2, data=2, seed=1)


def recorded(basis="device", **changes):
    return Trace(replace(JOB, **changes).plan(basis))


@pytest.mark.parametrize("basis", ["device", "durations"])
@pytest.mark.parametrize(
    ("changes", "part"),
    [({"transfer_us": 25e3}, "transfers"), ({"late": {1: 0.2}}, "waiting"), ({"stages": (1.2,)}, "between")],
)
def test_the_change_is_placed(basis, changes, part):
    before, after = recorded(basis, seed=0), recorded(basis, **changes)
    slower, faster = compare(before, after), compare(after, before)
    assert (slower.verdict, slower.change_in, slower.regressed()) == ("slower", part, True)
    assert (faster.verdict, faster.change_in, faster.regressed()) == ("faster", part, False)
    assert slower.change_pct == pytest.approx(19, abs=2)
    assert sum(b - a for a, b in slower.parts.values()) == pytest.approx(200e3, rel=0.1)
    assert set(slower.rows["verdict"].to_pylist()) == {
        "slower" if part == "transfers" else "no detectable change"
    }


def test_two_runs_of_one_job_do_not_differ_in_any_pair_of_formats():
    comparison = compare(recorded("enqueue", seed=0), recorded("device"))
    assert (comparison.verdict, comparison.change_in) == ("no detectable change", None)
    assert comparison.parts["transfers"] == (None, None)
    assert comparison.parts["between"][0] == pytest.approx(comparison.parts["between"][1], rel=0.02)


@pytest.mark.parametrize("basis", ["device", "enqueue"])
def test_a_replay_shows_that_the_job_lost_its_time_in_waiting(basis):
    job = recorded(basis, late={1: 0.3})
    comparison = compare(Results(make_result(job._plan, make_rows(job._plan, 3, 5e3))), job)
    assert (comparison.verdict, comparison.change_in) == ("slower", "waiting")
    assert comparison.parts["transfers"][0] == pytest.approx(50e3, rel=0.01)
    assert "--mode paced" in " ".join(comparison.warnings)


def test_a_paced_replay_is_compared_step_by_step():
    """The replay's rows are the times of the same job on a slower network."""
    job, slower = (
        recorded(),
        recorded(transfer_us=25e3).tasks.sort_by([("call", "ascending"), ("rank", "ascending")]),
    )
    times = {"start_us": slower["start_us"], "time_us": slower["recorded_us"]}
    rows = tables.replace(
        make_rows(job._plan, 1).sort_by([("call", "ascending"), ("rank", "ascending")]), **times
    )
    comparison = compare(job, Results(make_result(with_pace(job._plan), rows, mode="paced")))
    assert (comparison.verdict, comparison.change_in) == ("slower", "transfers")
    assert np.diff(comparison.parts["between"]) == pytest.approx(0, abs=1e3)


def test_the_command_takes_two_recordings():
    def run(*arguments):
        return CliRunner().invoke(main, ["compare", str(CAPTURED / "healthy_c"), *map(str, arguments)])

    result = run(CAPTURED / "slow_a", "--json")
    assert (result.exit_code, json.loads(result.stdout)["change_in"]) == (1, "waiting")
    assert run(CAPTURED / "slow_a", "--fail-over", 200).exit_code == 0
    untimed = run(CAPTURED / "healthy_a")
    assert untimed.exit_code == 2
    assert "healthy_a holds no results" in untimed.stderr
    assert "NCCL_DEBUG_TIMESTAMP_FORMAT" in untimed.stderr


def test_different_jobs_are_refused():
    with pytest.raises(InputError, match="no collective of the same size"):
        compare(recorded(), CAPTURED / "slow_a")
