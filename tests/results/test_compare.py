"""Comparing two runs: error rates over seeded timings, direction, and what is refused or marked."""

import dataclasses
import json

import numpy as np
import pytest
from click.testing import CliRunner

from rayreplay.api.results import Results, compare
from rayreplay.cli import main
from rayreplay.collectives import Func
from rayreplay.columns.tables import array, replace
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.results.intervals import student_t
from tests.jobs import Call
from tests.replays import make_plan, make_rows
from tests.results.runs import make_result

TRAINING = make_plan(
    [Call(Func.AllGather, 1 << 22), Call(Func.ReduceScatter, 1 << 22), Call(count=256)] * 4
    + [Call(count=1 << 24)],
    [(0, 1)],
)
ONE_CALL = make_plan([Call(count=1 << 24)], [(0, 1)])
TRIALS = 200


def runs(plan, repeat, seed, *, drift=0.0125, noise=0.05, floor_us=8.0, tick_us=0.032):
    """Makes runs that drift as a whole and by size, wander, and have noise, spikes and a coarse timer."""
    rng = np.random.default_rng(seed)
    template = make_result(plan, make_rows(plan, repeat))
    rows = template.rank_rows
    call, repetition = array(rows, "call"), array(rows, "repeat")
    size = array(plan.group_calls, "size_bytes")[call]
    sample, kind = repetition * len(plan.group_calls) + call, np.unique(size, return_inverse=True)[1]

    def run(slowdown=1.0):
        logs = rng.normal(0, drift) + rng.normal(0, drift / 2, kind.max() + 1)[kind]
        walk = rng.normal(0, 0.002, repeat).cumsum()
        logs += (walk - walk.mean())[repetition]  # its mean would be more drift than was asked for
        spikes = (rng.random(sample.max() + 1) < 0.02) * rng.exponential(1, sample.max() + 1)
        logs += (rng.normal(0, noise, len(spikes)) + spikes)[sample]
        time_us = (floor_us + size / 2e5) * np.exp(logs) * slowdown
        ticks = np.floor(time_us / tick_us + rng.random(len(spikes))[sample])
        return Results(dataclasses.replace(template, rank_rows=replace(rows, time_us=ticks * tick_us)))

    return run


def rate(verdicts, *wanted):
    return np.isin(verdicts, wanted).mean()


@pytest.mark.parametrize(("plan", "repeat"), [(TRAINING, 10), (ONE_CALL, 100)], ids=["training", "one call"])
def test_error_rates(plan, repeat):
    run = runs(plan, repeat, seed=0)
    equal = [compare(run(), run()) for _ in range(TRIALS)]
    assert rate([one.verdict for one in equal], "slower", "faster") <= 0.05
    assert rate([one.verdict for one in equal], "no detectable change") >= 0.95
    assert np.mean([rate(one.rows["verdict"].to_pylist(), "slower", "faster") > 0 for one in equal]) <= 0.05
    planted = [compare(run(), run(1.1)) for _ in range(TRIALS)]
    assert rate([one.verdict for one in planted], "slower") >= 0.95
    assert np.mean([one.interval_pct[0] <= 10 <= one.interval_pct[1] for one in planted]) >= 0.95


@pytest.mark.parametrize("repeat", [1, 3, 5])
def test_few_noisy_samples_ask_for_more(repeat):
    run = runs(ONE_CALL, repeat, seed=1, noise=0.3)
    found = [compare(run(), run()) for _ in range(100)]
    assert rate([one.verdict for one in found], "slower", "faster") <= 0.07
    assert rate([one.verdict for one in found], "inconclusive") >= 0.9
    assert "more repetitions (--repeat 20)" in repr(
        next(one for one in found if one.verdict == "inconclusive")
    )
    assert compare(run(), run(30)).verdict == "slower"


@pytest.mark.parametrize("tick_us", [0.032, 0.512, 1.024])
def test_a_coarse_timer_is_no_change(tick_us):
    run = runs(make_plan([Call()] * 50, [(0,)]), 10, seed=2, drift=0.03, floor_us=3.0, tick_us=tick_us)
    assert {compare(run(), run()).verdict for _ in range(30)} == {"no detectable change"}
    assert compare(run(), run(2)).verdict == "slower"


def test_a_slow_spell_is_not_a_slowdown():
    plan = make_plan([Call(count=1 << 24)] * 200, [(0,)])
    steady = make_result(plan, make_rows(plan, 6, 1000.0))
    spell = make_result(plan, make_rows(plan, 6, lambda keys: 1000.0 + 300 * (keys.repeat >= 4)))
    assert compare(Results(steady), Results(spell)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("alpha", "dof", "value"),
    [
        (0.05, 2, 4.303),
        (0.05, 4, 2.776),
        (0.05, 10, 2.228),
        (0.05, 1000, 1.962),
        (0.001, 3, 12.924),
        (0.0005, 2, 44.705),
    ],
)
def test_critical_values_match_the_tables(alpha, dof, value):
    assert student_t(alpha, dof) == pytest.approx(value, abs=0.0005)


def steady(plan=ONE_CALL, time_us=1000.0, wrong=0, **keys):
    return Results(make_result(plan, make_rows(plan, 10, time_us, wrong=wrong), **keys))


def test_a_change_is_weighted_by_how_often_the_trace_makes_the_call():
    plan = make_plan([Call(count=1)] * 9 + [Call(count=2)])
    found = compare(steady(plan), steady(plan, lambda keys: 1000.0 + 3000 * (keys.call == 9)))
    assert (found.verdict, found.change_pct) == ("slower", pytest.approx(30))
    rows = found.rows.to_pydict()
    assert (rows["calls"], rows["verdict"]) == ([9, 1], ["no detectable change", "slower"])
    assert rows["change_pct"] == pytest.approx([0, 300])


def test_every_output_says_which_run_is_slower():
    before, after = steady(), steady(time_us=1250.0, started="2026-01-02T00:00:00+00:00")
    found = compare(before, after)
    assert found.change_pct == pytest.approx(25) and not found.warnings
    assert "B is slower than A" in repr(found) and "B is slower than A" in found._repr_html_()
    assert found.regressed(fail_over=24) and not found.regressed(fail_over=26)
    swapped = compare(after, before)
    assert (swapped.verdict, swapped.regressed()) == ("faster", False)
    assert "B ran before A" in swapped.warnings[0]


def test_drift_can_be_set_and_is_wider_for_a_rehearsal():
    assert compare(steady(), steady(time_us=1030.0)).verdict == "no detectable change"
    assert compare(steady(), steady(time_us=1030.0), drift=1).verdict == "slower"
    rehearsal = compare(steady(backend="cpu"), steady(time_us=1300.0, backend="cpu"))
    assert rehearsal.verdict == "no detectable change" and "say nothing about GPUs" in rehearsal.warnings[0]
    with pytest.raises(InputError, match="drift"):
        compare(steady(), steady(), drift=float("nan"))


def test_what_differed_is_shown():
    a = steady(options={"memory": "coarse", "calls": {"start": 5, "stop": None, "step": None}})
    b = steady(library="RCCL 2.27", host="new", environment={"NCCL_ALGO": "Tree"}, options={"memory": "host"})
    assert compare(a, b).differences == {
        "library": ("NCCL 2.28.9", "RCCL 2.27"),
        "option memory": ("coarse", "host"),
        "option calls": ("5:", None),
        "NCCL_ALGO": (None, "Tree"),
        "other hosts": ("node0", "new0"),
    }


def test_different_traces_are_marked_or_refused():
    other = make_plan([Call(Func.Broadcast), Call(count=1 << 24, comm=1)], [(0, 1), (1, 0)])
    found = compare(steady(), steady(other))
    assert "DIFFERENT TRACES" in found.warnings[0] and "50.0% of B's time" in found.warnings[1]
    assert len(found.rows) == 1 and "different traces" in repr(found)
    with pytest.raises(InputError, match="nothing to compare"):
        compare(steady(), steady(make_plan([Call()])))
    with pytest.raises(InputError, match="no call finished in B"):
        compare(steady(), Results(make_result(ONE_CALL, make_rows(ONE_CALL).slice(0, 0))))


def test_wrong_data_or_a_hang_is_a_regression_at_any_speed():
    hung = steady(
        findings=[Finding(rule="stuck-replay", kind="stuck", severity="error", message="hung")],
        complete=False,
    )
    crashed = steady(error="rank 1: unhandled system error", complete=False)
    for broken, words in [
        (steady(time_us=500.0, wrong=1), "wrong data"),
        (hung, "hung"),
        (crashed, "an error"),
    ]:
        assert compare(steady(), broken).regressed(fail_over=50)
        assert f"{words} and A " in repr(compare(steady(), broken))
    assert not compare(steady(), steady(error="interrupted", complete=False)).regressed()
    with pytest.raises(InputError, match="fail_over"):
        compare(steady(), steady()).regressed(fail_over="10%")


def test_an_inconclusive_comparison_passes_and_says_what_is_left_open(tmp_path):
    for name, time_us in (("a", 1000.0), ("b", 1300.0)):
        make_result(ONE_CALL, make_rows(ONE_CALL, 1, time_us), out=tmp_path / name)
    done = CliRunner().invoke(main, ["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--fail-over", "0"])
    assert done.exit_code == 0 and "Cannot tell" in done.stdout
    assert "over 0% is neither shown nor ruled out" in done.stdout


def test_the_command(tmp_path):
    a, b = steady().save(tmp_path / "a"), steady(time_us=1200.0).save(tmp_path / "b")

    def run(*args):
        return CliRunner().invoke(main, ["compare", *args])

    slower = run(a, b)
    assert slower.exit_code == 1 and f"A, the reference: {a}" in slower.stdout
    assert "B is slower than A: B takes +20.0% time against A" in slower.stdout
    assert "Verdict: no detectable change" in run(a, a).stdout
    assert "within --fail-over 25" in run(a, b, "--fail-over", "25").stdout
    for args, status in [
        ((a, a), 0),
        ((b, a), 0),
        ((a, b, "--fail-over", "15%"), 1),
        ((a, b, "--fail-over", "25"), 0),
        ((a, b, "--drift", "30"), 0),
        ((a, b, "--fail-over", "nan"), 2),
        ((a, str(tmp_path)), 2),
    ]:
        assert run(*args).exit_code == status, args
    printed = json.loads(run(a, b, "--json").stdout)
    assert (printed["a"], printed["verdict"], printed["regression"]) == (a, "slower", True)
    assert printed["low_pct"] < 20 < printed["high_pct"] and len(printed["rows"]) == 1
