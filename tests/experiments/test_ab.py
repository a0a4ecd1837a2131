"""`ab`: its rounds on a simulated cluster, what it refuses, and the command on Ray."""

import json

import pytest
from click.testing import CliRunner

import rayreplay
from rayreplay.cli import main
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments import ab as experiment
from rayreplay.experiments.settings import check_variables
from rayreplay.findings import Finding
from tests.clusters import all_reduces, fault
from tests.experiments.simulated import SimulatedRunner
from tests.gpu import needs_gpu

LOGS = "examples/traces/ddp/logs"
SLOW = ("--b-env", "SLOWDOWN=1.2")


@pytest.fixture
def simulate(monkeypatch):
    def run(*arguments, outcome=lambda trial, number: {}):
        def times(trial, number):
            return {"time_us": 100 * float(trial.options.env.get("SLOWDOWN", 1)), **outcome(trial, number)}

        run.runner = SimulatedRunner(times, noise=0.005)
        monkeypatch.setattr(experiment, "TrialRunner", run.runner.with_options)
        done = CliRunner().invoke(main, ["ab", LOGS, "--calls", ":4", *map(str, arguments)])
        assert not isinstance(done.exception, Exception), done.exception
        return done

    return run


def sides(runner):
    return "".join("B" if trial.options.env else "A" for trial in runner.trials)


def test_the_sides_alternate_and_stop_early(simulate):
    done = simulate(*SLOW, "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["verdict"], found["regression"]) == (1, "slower", True)
    assert found["low_pct"] < 20 < found["high_pct"]
    assert sides(simulate.runner) == "ABBAABBA"
    assert found["rounds"] == 4
    assert found["differences"] == [{"what": "SLOWDOWN", "a": None, "b": "1.2"}]
    assert sum(row["calls"] for row in found["rows"]) == 4
    assert "Round 4 of at most 20" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ((), 0, "no detectable change"),
        ((*SLOW, "--fail-over", "30"), 0, "the slowdown is within --fail-over 30"),
        (("--a-env", "SLOWDOWN=1.2"), 0, "B is faster than A"),
    ],
)
def test_exit_statuses_are_those_of_compare(simulate, arguments, status, text):
    done = simulate(*arguments)
    assert (done.exit_code, text in done.stdout, "Measured: runs of" in done.stdout) == (status, True, True)


def test_the_options_of_run_reach_both_sides(simulate):
    simulate("--mode", "overlap", "--repeat", 3, "--env", "X=1", "--b-env", "X=2", "--b-library", "/new.so")
    a, b = (trial.options for trial in simulate.runner.trials[:2])
    assert (a.mode, a.repeat, a.env, a.library) == ("overlap", 3, {"X": "1"}, None)
    assert (b.mode, b.repeat, b.env, b.library) == ("overlap", 3, {"X": "2"}, "/new.so")


STUCK = Finding(rule="stuck", kind="stuck", severity="error", message="Rank 1 never left call 0.")
FAILURES = {
    "hung": ({"status": "hung", "findings": [STUCK]}, "B hung and A did not"),
    "error": ({"status": "error"}, "B ended in an error and A finished"),
    "wrong_data": ({"status": "wrong_data"}, "B delivered wrong data and A did not"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_a_result(simulate, name):
    failure, title = FAILURES[name]

    def in_b(trial, number):
        return failure if trial.options.env else {}

    done = simulate(*SLOW, "--json", outcome=in_b)
    found = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.exit_code, found["regression"]) == (1, True)
    assert found["message"].startswith(title)
    assert found["warnings"][0].startswith("B failed in 2 of 2 runs.")
    assert (found["change_pct"] is None) == (name != "wrong_data")
    assert title in simulate(*SLOW, outcome=in_b).stdout

    done = simulate("--a-env", "X=1", outcome=in_b)
    assert (done.exit_code, "A failed and B did not" in done.stdout) == (0, True)
    done = simulate(outcome=lambda trial, number: failure)
    assert (done.exit_code, "A and B both failed" in done.stdout) == (3, True)


def test_a_fault_that_strikes_either_side_is_not_blamed_on_b(simulate):
    done = simulate(
        *SLOW, "--fail-over", 99, outcome=lambda _, number: FAILURES["hung"][0] if number % 2 else {}
    )
    assert (done.exit_code, "A and B both failed" in done.stdout) == (3, True)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ReplayError("a node was lost: n3")])
@pytest.mark.parametrize(("runs", "text"), [(7, "Measured: runs of"), (3, "One round cannot measure")])
def test_what_was_measured_outlives_an_interrupt_or_a_lost_node(simulate, tmp_path, error, runs, text):
    def outcome(trial, number):
        if number == runs:
            raise error
        return {}

    done = simulate(*SLOW, "--out", tmp_path, outcome=outcome)
    assert (done.exit_code, text in done.stdout) == (3, True)
    assert f"Stopped after {runs // 2} round" in done.stdout
    assert len(list(tmp_path.iterdir())) == runs
    assert rayreplay.compare(tmp_path / "a-01", tmp_path / "b-01").change_pct == pytest.approx(20, abs=3)
    assert "already holds the runs" in simulate("--out", tmp_path).stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("--b-env", "NCCL_ALGO=Rnig"), "names 'rnig', which is not one of tree, ring"),
        (("--b-env", "NCCL_PROTO=alreduce:LL"), "names 'alreduce'"),
        (("--a-env", "NCCL_ALGORITHM=Ring"), "did you mean NCCL_ALGO?"),
        (("--b-env", "NCCL_MAX_CHANNELS=4"), "did you mean NCCL_MAX_NCHANNELS?"),
        (("--b-env", "NCCL_BUFFSIZE=8M"), "whole number with no suffix"),
        (("--b-env", "Tree"), "is not like NCCL_ALGO=Ring"),
        (("--b-library", "/new.so", "--backend", "cpu"), "is for the gpu backend"),
        (("--rounds", "1"), "--rounds"),
    ],
)
def test_a_useless_comparison_is_refused_before_any_node_is_held(simulate, arguments, text):
    done = simulate(*arguments)
    assert (done.exit_code, text in done.stderr, simulate.runner.reserved) == (2, True, False)


def test_real_settings_pass():
    check_variables({"NCCL_ALGO": "ring;allreduce:^NVLSTree,CollNetChain", "NCCL_PROTO": "^LL128"})
    check_variables({"NCCL_MAX_P2P_NCHANNELS": "2", "NCCL_MIN_NRINGS": "2", "NCCL_LL_BUFFSIZE": "0x10000"})
    check_variables({"NCCL_LL128_NTHREADS": "640", "NCCL_NVLS_NCHANNELS": "8", "NCCL_ALGO": ""})
    with pytest.raises(InputError, match="rounds must be"):
        rayreplay.ab(LOGS, rounds=2.5)


@pytest.mark.ray
def test_on_ray_a_side_that_crashes_is_a_result(cluster):
    crash = fault("signal", rank=0, name="SIGSEGV")
    found = rayreplay.ab(all_reduces(ranks=1, calls=1), backend="cpu", b_env=crash, repeat=1)
    assert found.regressed()
    assert "a rank crashed in B and none in A" in repr(found)
    assert found.warnings[0].startswith("B failed in 2 of 2 runs. It crashed")
    cluster.assert_clean()


@needs_gpu
@pytest.mark.ray
def test_on_a_gpu_small_buffers_are_slower():
    trace = all_reduces(calls=1, count=1 << 20)
    shared = {"share_gpu": True, "env": {"NCCL_PROTO": "Simple"}, "rounds": 2}
    found = rayreplay.ab(trace, b_env={"NCCL_BUFFSIZE": 1 << 16}, **shared)
    assert (found.rounds, found.differences) == (2, {"NCCL_BUFFSIZE": (None, "65536")})
    assert found.change_pct > 50
