"""The statistics of `ab` on seeded timings: stopping early must not add false alarms."""

import math

import numpy as np
import pytest

from rayreplay.results.comparison import ALPHA, Change
from rayreplay.results.rounds import PRECISION_PCT, ROUNDS, RoundTimes, looks, narrow_enough

RUNS = np.arange(2 * ROUNDS)
# The logarithm of the cluster's speed in each run. Each moves by 5% or more during a comparison.
DRIFTS = {
    "none": lambda rng: 0 * RUNS,
    "ramp": lambda rng: rng.choice([-0.05, 0.05]) * np.minimum(RUNS / 12, 1),
    "wave": lambda rng: 0.05 * np.sin(2 * math.pi * (RUNS / 40 + rng.random())),
    "walk": lambda rng: rng.normal(0, 0.05 / math.sqrt(len(RUNS)), len(RUNS)).cumsum(),
    "step": lambda rng: 0.05 * (rng.integers(len(RUNS)) < RUNS),
    "second run is faster": lambda rng: -0.01 * (RUNS % 2),
}


def simulate(rng, drift, slowdown, noise=0.01):
    """The change and the number of rounds, for one comparison that goes as `Alternation.run` does."""
    runs = (100 * np.exp(DRIFTS[drift](rng) + rng.normal(0, noise, len(RUNS)))).reshape(-1, 2, 1)
    times = RoundTimes(ROUNDS, calls=np.ones(1))
    for number, (first, second) in enumerate(runs, 1):
        a_us, b_us = (first, second) if number % 2 else (second, first)
        times.a_us.append(a_us)
        times.b_us.append(b_us * slowdown)
        if number in looks(ROUNDS) and narrow_enough(times.change(), PRECISION_PCT):
            break
    return times.change(), len(times)


@pytest.mark.parametrize("drift", DRIFTS)
def test_error_rates_under_slow_drift(drift):
    rng = np.random.default_rng(0)
    equal = [simulate(rng, drift, 1.0)[0] for _ in range(300)]
    assert np.mean([one.conclusion in ("slower", "faster") for one in equal]) <= 0.05
    planted = [simulate(rng, drift, 1.03)[0] for _ in range(200)]
    assert np.mean([one.conclusion == "slower" for one in planted]) >= 0.9
    assert np.mean([one.low_pct <= 3 <= one.high_pct for one in planted]) >= 0.95


@pytest.mark.parametrize("noise", [0.002, 0.02, 0.2])
def test_false_alarms_at_any_noise(noise):
    rng = np.random.default_rng(1)
    found = [simulate(rng, "none", 1.0, noise)[0].conclusion for _ in range(400)]
    assert np.isin(found, ["slower", "faster"]).mean() <= 0.05
    assert (np.mean(np.array(found) == "inconclusive") > 0.9) == (noise == 0.2)


def test_a_quiet_cluster_or_a_large_change_needs_few_rounds():
    rng = np.random.default_rng(2)
    assert max(simulate(rng, "none", 1.0, noise=0.001)[1] for _ in range(20)) <= 6
    assert max(simulate(rng, "none", 2.0, noise=0.03)[1] for _ in range(20)) <= 8
    assert simulate(rng, "none", 1.0, noise=0.1)[1] == ROUNDS


@pytest.mark.parametrize("planned", [2, 4, 5, 6, 20, 101])
def test_the_looks_share_the_five_percent(planned):
    alphas = [RoundTimes(planned, a_us=[np.ones(1)] * done).alpha for done in (*looks(planned), planned)]
    assert sum(alphas) == pytest.approx(ALPHA)


def test_a_large_change_is_not_clear_while_the_threshold_is_inside_its_interval():
    change = Change(conclusion="slower", change_pct=80, low_pct=65, high_pct=96, a_us=1, b_us=1.8)
    assert narrow_enough(change, 1.5, fail_over_pct=10)
    assert not narrow_enough(change, 1.5, fail_over_pct=70)
