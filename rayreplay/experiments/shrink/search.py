"""The search for a small candidate that still fails. It knows nothing of traces or of Ray.

    def fails(candidate):
        return 5 in candidate.ranks and 70 in candidate.calls

    whole = Candidate(ranks=tuple(range(8)), calls=tuple(range(100)))
    *_, smallest = smaller_candidates(whole, fails, lambda candidate: 4096)
    assert smallest == Candidate(ranks=(5,), calls=(70,), max_bytes=1)

A candidate is accepted only after it has been seen to fail. If `fails` misses a fault that comes and goes,
the result is larger than it could be, but it still has the fault.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple


class Candidate(NamedTuple):
    """A part of a trace. Ranks and group calls have the numbers that they have in the whole trace."""

    ranks: tuple[int, ...]
    calls: tuple[int, ...]
    max_bytes: int | None = None
    """A cap on each call's size."""


Fails = Callable[[Candidate], bool]


def smaller_candidates(
    whole: Candidate, fails: Fails, largest_bytes: Callable[[Candidate], int], likely: Sequence[int] = ()
) -> Iterator[Candidate]:
    """Ever smaller candidates that fail, given that `whole` does. No candidate is tested twice.

    `largest_bytes` gives the size of a candidate's largest call. `likely` are the group calls that probably
    hold the fault, which are tried first.
    """
    fails, best = cache(fails), whole
    for calls in _first_guesses(whole.calls, likely):
        if fails(guess := best._replace(calls=calls)):
            yield (best := guess)
            break
    # A call may be needed only while a certain rank is there, and the other way round.
    previous = None
    while best != previous:
        previous = best
        for remove in _fewer_calls, _fewer_ranks:
            for found in remove(best, fails):
                yield (best := found)
    yield from _smaller_sizes(best, fails, largest_bytes(best))


def _first_guesses(calls: tuple[int, ...], likely: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The likely calls alone, and then with the 4, 16, 64... calls before them."""
    wanted = set(likely)
    first = next((index for index, call in enumerate(calls) if call in wanted), None)
    if first is None:
        return
    rest, before = tuple(call for call in calls[first:] if call in wanted), 0
    while len(guess := calls[max(first - before, 0) : first] + rest) < len(calls):
        yield guess
        if before >= first:
            return
        before = max(4 * before, 4)


def _fewer_calls(start: Candidate, fails: Fails) -> Iterator[Candidate]:
    for calls in fewer(start.calls, lambda calls: fails(start._replace(calls=calls))):
        yield start._replace(calls=calls)


def _fewer_ranks(start: Candidate, fails: Fails) -> Iterator[Candidate]:
    for ranks in fewer(start.ranks, lambda ranks: fails(start._replace(ranks=ranks))):
        yield start._replace(ranks=ranks)


def fewer(items: tuple[int, ...], fails: Callable[[tuple[int, ...]], bool]) -> Iterator[tuple[int, ...]]:
    """Delta debugging: try to remove each half, then each quarter, and so on down to single items.

    It starts from the end, so of two equal faults the earlier one stays.
    """
    length = len(items)
    while length > 1:
        length = (min(length, len(items)) + 1) // 2
        for start in reversed(range(0, len(items), length)):
            if (rest := items[:start] + items[start + length :]) and fails(rest):
                yield (items := rest)


def _smaller_sizes(start: Candidate, fails: Fails, largest_bytes: int) -> Iterator[Candidate]:
    """Bisect the powers of two below the largest size.

    Both ends are tried first, because most faults either need their size or show at any size.
    """
    caps = [1 << power for power in range(max(largest_bytes - 1, 0).bit_length())]
    passes, failing = -1, len(caps)
    while failing - passes > 1:
        index = 0 if passes < 0 else failing - 1 if failing == len(caps) else (passes + failing) // 2
        if fails(candidate := start._replace(max_bytes=caps[index])):
            failing = index
            yield candidate
        else:
            passes = index
