"""The search for bad nodes, on simulated clusters."""

import itertools
import random

import pytest

from rayreplay.experiments.locate.evidence import SearchEvidence
from rayreplay.experiments.locate.measurements import Measurement, NodeGroup
from rayreplay.experiments.locate.search import all_pairs
from tests.simulated_nodes import score_slow_nodes, simulate

FAULTS = {"slow": 1.5, "wrong_data": "wrong_data", "hangs": "hangs", "crashes": "crashes"}


def not_good(search):
    nodes = enumerate(search.evidence().nodes)
    return {node: found.verdict for node, found in nodes if found.verdict != "good"}


def links(search):
    return {pair: link.verdict for pair, link in search.evidence().links.items()}


@pytest.mark.parametrize("verdict", FAULTS)
@pytest.mark.parametrize("nodes", [3, 4, 5, 6, 7, 17])
def test_one_bad_node_is_named_wherever_it_is(nodes, verdict):
    for bad in range(nodes):
        search, rounds = simulate(nodes, {bad: FAULTS[verdict]}, noise=0.01, seed=bad)
        assert (not_good(search), links(search)) == ({bad: verdict}, {})
        assert len(rounds) <= 3


@pytest.mark.parametrize(("nodes", "expected_rounds"), [(3, 3), (4, 3), (9, 3), (16, 2), (101, 2)])
def test_healthy_nodes_are_cleared(nodes, expected_rounds):
    search, rounds = simulate(nodes, noise=0.01)
    assert (not_good(search), len(rounds)) == ({}, expected_rounds)
    assert not search.evidence().found_fault


def test_a_slow_link_and_a_noisy_pair_do_not_make_a_slow_node():
    times = {(0, 1): 20.1, (2, 3): 38.0, (0, 2): 20.0, (1, 3): 173.8, (0, 3): 45.1, (1, 2): 20.4}
    measured = [Measurement(NodeGroup(pair), 1, time_us=time) for pair, time in times.items()]
    evidence = SearchEvidence(4, measured, least_limit=1.0)
    assert (evidence.bad_nodes, list(evidence.links)) == ([], [(0, 3), (1, 3)])


def test_among_1024_noisy_nodes_the_slow_ones_are_found_and_the_good_ones_spared():
    totals = score_slow_nodes(range(5))
    assert totals["slow"] > 50
    assert totals["found"] >= 0.99 * totals["slow"]
    assert totals["accused"] + totals["not_cleared"] < 0.001 * totals["good"]
    assert totals["most_rounds"] <= 3


def test_the_limit_rises_with_the_noise():
    search, _ = simulate(256, {7: 2.0}, noise=0.1)
    assert not_good(search) == {7: "slow"}
    assert 0.25 < search.evidence().baseline.limit < 0.35


def test_with_any_mixture_of_faults_no_good_node_is_blamed_and_no_failing_node_cleared():
    for seed in range(300):
        choose = random.Random(seed)
        nodes = choose.randint(2, 20)
        bad = choose.sample(range(nodes), choose.randint(1, nodes))
        planted = {node: choose.choice(list(FAULTS)) for node in bad}
        search, _ = simulate(nodes, {node: FAULTS[kind] for node, kind in planted.items()}, seed=seed)
        found = not_good(search)
        assert all(verdict in ("unknown", planted.get(node)) for node, verdict in found.items()), seed
        assert {node for node, kind in planted.items() if kind != "slow"} <= set(found), seed


@pytest.mark.parametrize("nodes", [4, 6, 8])
def test_with_half_of_the_nodes_slow_none_of_them_is_cleared_or_blamed(nodes):
    for slow in itertools.combinations(range(nodes), nodes // 2):
        search, _ = simulate(nodes, dict.fromkeys(slow, 2.0))
        found = not_good(search)
        assert set(slow) <= set(found), slow
        assert set(found.values()) == {"unknown"}, slow
        assert search.evidence().found_fault


def test_two_nodes_are_never_cleared_and_are_blamed_only_for_failing_alone():
    both = {0: "unknown", 1: "unknown"}
    for faults, expected, found_fault in [
        ({}, both, False),
        ({1: 5.0}, both, False),
        ({(0, 1): "hangs"}, both, True),
        ({0: "crashes", 1: "crashes"}, both, True),
        ({1: "wrong_data"}, {0: "unknown", 1: "wrong_data"}, True),
    ]:
        search, _ = simulate(2, faults)
        assert (not_good(search), search.evidence().found_fault) == (expected, found_fault)


@pytest.mark.parametrize("verdict", FAULTS)
@pytest.mark.parametrize("nodes", [4, 7])
def test_with_links_any_bad_pair_is_named_and_its_nodes_are_cleared(nodes, verdict):
    for pair in itertools.combinations(range(nodes), 2):
        search, _ = simulate(nodes, {pair: FAULTS[verdict]}, noise=0.01, links=True)
        assert (not_good(search), links(search)) == ({}, {pair: verdict})
        assert len(search.evidence().pairs) == nodes * (nodes - 1) // 2
        assert search.evidence().found_fault


def test_two_bad_links_of_one_node_do_not_condemn_it():
    search, _ = simulate(12, {(0, 5): "hangs", (0, 9): "hangs", 3: 2.0}, links=True)
    assert (not_good(search), links(search)) == ({3: "slow"}, {(0, 5): "hangs", (0, 9): "hangs"})


def test_a_bad_link_of_the_first_round_is_confirmed_without_links():
    search, rounds = simulate(8, {(2, 3): 3.0})
    assert (not_good(search), links(search)) == ({}, {(2, 3): "slow"})
    assert [round.groups for round in rounds[3:]] == [[NodeGroup((2, 3))]] * 2


def test_wrong_data_that_comes_and_goes_is_never_passed_over():
    for seed in range(100):
        search, _ = simulate(8, {5: "wrong_data"}, chance=0.4, seed=seed)
        evidence = search.evidence()
        assert evidence.found_fault == any(one.failure for one in search.measurements), seed
        assert set(evidence.bad_nodes) <= {5}, seed
        if evidence.found_fault and "wrong_data" not in links(search).values():
            assert 5 in not_good(search), seed


@pytest.mark.parametrize("verdict", FAULTS)
def test_the_bad_gpu_of_a_bad_node_is_named(verdict):
    faults = {(1, "gpu", 5): FAULTS[verdict], 6: FAULTS[verdict]}
    search, rounds = simulate(8, faults, noise=0.01, gpus=dict.fromkeys(range(8), 8))
    evidence = search.evidence()
    assert not_good(search) == {1: verdict, 6: verdict}
    assert (evidence.bad_gpus(1), evidence.bad_gpus(6)) == ([5], [])
    assert [round.purpose for round in rounds[3:]] == ["gpus", "gpus"]


def test_with_no_good_partner_each_gpu_runs_alone():
    search, _ = simulate(2, {(0, "gpu", 2): "crashes"}, gpus={0: 4, 1: 4})
    assert search.evidence().bad_gpus(0) == [2]


def test_a_lost_node_is_used_no_more_and_its_partner_is_cleared():
    search, rounds = simulate(6, {2: "lost"}, links=True)
    assert not_good(search) == {2: "crashes"}
    assert sum(2 in group.nodes for round in rounds for group in round.groups) == 1


@pytest.mark.parametrize("nodes", [0, 1, 2, 7, 10])
def test_all_pairs_has_each_pair_once(nodes):
    rounds = list(all_pairs(range(nodes)))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(nodes), 2))
    assert len(rounds) <= nodes
