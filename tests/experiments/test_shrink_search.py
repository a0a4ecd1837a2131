"""The search of `shrink`, driven by plain functions."""

import random

import pytest

from rayreplay.experiments.shrink.search import Candidate, smaller_candidates

WHOLE = Candidate(ranks=tuple(range(512)), calls=tuple(range(10_000)))


def search(fails, likely=(), whole=WHOLE):
    """The last candidate, and all that were tested."""
    tested = []

    def recording(candidate):
        tested.append(candidate)
        return fails(candidate)

    *_, smallest = whole, *smaller_candidates(whole, recording, lambda candidate: 1 << 20, likely)
    return smallest, tested


@pytest.mark.parametrize("seed", range(10))
def test_it_keeps_exactly_what_the_fault_needs(seed):
    rng = random.Random(seed)
    ranks, calls = (sorted(rng.sample(items, rng.randint(1, 3))) for items in (WHOLE.ranks, WHOLE.calls))
    least_bytes = 1 << rng.randrange(20)

    def fails(candidate):
        has_both = set(ranks) <= set(candidate.ranks) and set(calls) <= set(candidate.calls)
        return has_both and (candidate.max_bytes or 1 << 20) >= least_bytes

    smallest, tested = search(fails)
    assert smallest == Candidate(tuple(ranks), tuple(calls), least_bytes)
    assert len(set(tested)) == len(tested) < 250


def test_of_two_equal_faults_the_earlier_stays():
    smallest, _ = search(lambda candidate: bool({70, 9000} & set(candidate.calls)))
    assert smallest.calls == (70,)


def test_a_call_goes_once_the_rank_that_needed_it_is_gone():
    smallest, _ = search(
        lambda each: 9 in each.calls and 0 in each.ranks and (3 in each.calls or 7 not in each.ranks)
    )
    assert (smallest.ranks, smallest.calls) == ((0,), (9,))


def test_the_likely_call_is_tried_first_and_then_with_the_calls_before_it():
    smallest, tested = search(lambda candidate: {4990, 5000} <= set(candidate.calls), likely=[5000])
    assert [len(candidate.calls) for candidate in tested[:3]] == [1, 5, 17]
    assert smallest.calls == (4990, 5000)


def test_a_wrong_guess_costs_only_time():
    assert search(lambda candidate: 9999 in candidate.calls, likely=[5])[0].calls == (9999,)


def test_a_fault_that_needs_its_size_costs_two_tests():
    whole = Candidate((0,), (0,))
    smallest, tested = search(lambda candidate: candidate.max_bytes is None, whole=whole)
    assert (smallest, len(tested)) == (whole, 2)


def test_a_fault_that_shows_in_three_runs_of_ten_is_never_lost():
    """With no hint at the call. A miss can leave more calls than are needed, but not the wrong ones."""
    whole, results = Candidate(tuple(range(8)), tuple(range(200))), []
    for rng in map(random.Random, range(200)):

        def fails(candidate, rng=rng):
            shows = 137 in candidate.calls and 1 in candidate.ranks and candidate.max_bytes is None
            return shows and any(rng.random() < 0.3 for _ in range(10))

        results.append(search(fails, whole=whole)[0])
    assert all(137 in each.calls and 1 in each.ranks and each.max_bytes is None for each in results)
    assert sum(each.calls == (137,) for each in results) >= 190
