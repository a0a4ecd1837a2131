"""Many replays on one reservation."""

import gc

import pytest
import ray

from rayreplay.api.trace import load
from rayreplay.experiments.selection import apply_options
from rayreplay.experiments.trials import Trial, TrialRunner
from rayreplay.model.options import Options
from tests.clusters import all_reduces, eventually, fault

pytestmark = pytest.mark.ray

OPTIONS = Options().updated({"backend": "cpu", "progress": False})


def test_each_way_to_fail_is_a_result_and_an_interrupt_keeps_them(cluster):
    plan = apply_options(load(all_reduces())._plan, OPTIONS)
    changes = {
        "wrong_data": {"env": fault("corrupt", rank=1)},
        "hung": {"env": fault("delay", rank=1, seconds=3600), "timeout": 1},
        "crashed": {"env": fault("signal", rank=1, name="SIGSEGV")},
        "error": {"env": fault("error", rank=1, text="invalid usage")},
    }
    with TrialRunner(OPTIONS) as runner:
        runner.reserve(plan)
        failed = {name: runner.run(Trial(plan, OPTIONS.updated(more))) for name, more in changes.items()}
        first = runner.run(Trial(plan, OPTIONS), keep_ranks=True)
        second = runner.run(Trial(plan, OPTIONS.updated({"repeat": 2})), keep_ranks=True)
        raise KeyboardInterrupt
    assert isinstance(runner.failure, KeyboardInterrupt)
    assert [trial.status for trial in failed.values()] == list(changes)
    assert "SIGSEGV" in failed["crashed"].message
    assert "invalid usage" in failed["error"].message
    assert [(trial.status, len(trial.result.calls)) for trial in (first, second)] == [
        ("passed", 3),
        ("passed", 6),
    ]
    cluster.assert_clean()


def test_a_stuck_rank_ends_even_if_ray_lets_it_exit_by_itself(cluster, monkeypatch):
    # `ray.kill` returns at once, and the news that an actor has no handle left may overtake it.
    monkeypatch.setattr(ray, "kill", lambda actor: None)
    plan = apply_options(load(all_reduces())._plan, OPTIONS)
    stuck = OPTIONS.updated({"env": fault("delay", rank=1, seconds=3600), "timeout": 1})
    with TrialRunner(OPTIONS) as runner:
        runner.reserve(plan)
        assert runner.run(Trial(plan, stuck)).status == "hung"
        gc.collect()
        eventually(lambda: not cluster.actor_processes(), "the ranks' processes to end", 60)


def test_an_interrupt_before_any_result_is_raised():
    with pytest.raises(KeyboardInterrupt), TrialRunner(OPTIONS):
        raise KeyboardInterrupt
