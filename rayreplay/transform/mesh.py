"""The job's ranks as a mesh, such as tensor x data x pipeline, and a like mesh of another size."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rayreplay.columns.relations import tuples


@dataclass(frozen=True)
class RankMapping:
    """Which of the job's ranks each new rank imitates.

    An axis that shrinks keeps neighbouring ranks, so that the stages of a pipeline stay linked. One that
    grows repeats itself, and each repeat is a block: from 2 ranks to 4, `original` is [0, 1, 0, 1] and
    `blocks` is [[0, 0, 1, 1]]. Shapes list the axis of adjacent ranks first.
    """

    old_shape: tuple[int, ...]
    new_shape: tuple[int, ...]
    original: np.ndarray
    """By new rank: the job's rank that it imitates."""
    blocks: np.ndarray
    """By axis and new rank."""

    def spanned(self, ranks: np.ndarray) -> np.ndarray:
        """By axis: whether these old ranks cover all of it."""
        along = _coordinates(ranks, self.old_shape)
        return np.array([len(set(on.tolist())) for on in along]) == self.old_shape


def map_ranks(
    old: int, new: int, communicators: list[tuple[np.ndarray, int]], links: np.ndarray, anchor: int
) -> RankMapping:
    """Map a job of `old` ranks to `new` ranks, in such a way that the rank `anchor` is kept.

    `communicators` has each one's members and number of tasks. `links` has a row of senders and a row of
    receivers, for the messages that are not part of a collective pattern.
    """
    shape = _shape(old, communicators, links)
    crossed = np.not_equal(*(_coordinates(ends, shape) for ends in links))
    pipelined = crossed.any(axis=1)
    # An axis's weight is the traffic that runs along it alone.
    weight = (crossed & (crossed.sum(axis=0) == 1)).sum(axis=1)
    for ranks, tasks in communicators:
        varies = np.ptp(_coordinates(ranks, shape), axis=1) > 0
        weight += varies * tasks * (varies.sum() == 1)
    # Jobs scale by their data-parallel axis: the outermost that is no pipeline.
    data_axis = max(range(len(shape)), key=lambda axis: (not pipelined[axis], axis))
    new_shape = _new_shape(shape, new, data_axis, weight.tolist())
    sizes, new_sizes = np.array(shape)[:, None], np.array(new_shape)[:, None]
    start = _coordinates(np.array([anchor]), shape) // new_sizes * new_sizes
    start = np.clip(start, 0, np.maximum(sizes - new_sizes, 0))
    blocks, along = np.divmod(_coordinates(np.arange(new), new_shape) + start, sizes)
    original = np.asarray(np.ravel_multi_index(tuple(along), shape, order="F"))
    return RankMapping(shape, new_shape, original, blocks)


def _coordinates(ranks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(np.unravel_index(ranks, shape, order="F"))


def _shape(size: int, communicators: list[tuple[np.ndarray, int]], links: np.ndarray) -> tuple[int, ...]:
    """The length of each axis, from the communicators whose members are evenly spaced.

    Each votes for its stride and for its stride times its size as bounds of an axis. On 16 ranks, [0, 1]
    gives 1 and 2, and [0, 2, 4, 6] gives 2 and 8. The bounds 1, 2, 8 and 16 make the shape 2 x 4 x 2.
    Where bounds do not divide one another, that of the busier communicators wins.
    """
    votes: Counter[int] = Counter()
    for ranks, tasks in communicators:
        ordered = np.sort(ranks)
        gaps = set(np.diff(ordered).tolist())
        if len(gaps) == 1:
            votes[gap := gaps.pop()] += tasks
            votes[gap * len(ranks)] += tasks
    # A distance that a quarter of all messages travel is the stride of a pipeline.
    travelled = np.abs(links[0] - links[1])
    distances = dict(tuples(*np.unique(travelled, return_counts=True)))
    votes.update({distance: n for distance, n in distances.items() if distance and n * 4 >= links.shape[1]})
    bounds = {1, size}
    for bound, _ in votes.most_common():
        if all(bound % other == 0 or other % bound == 0 for other in bounds) and bound < size:
            # A pipeline's links can be communicators of two. A bound that would cut it after two stages is
            # left out: messages cross it.
            inner = max(other for other in bounds if other <= bound)
            along = travelled == inner
            if inner == bound or not (links[0][along] // bound != links[1][along] // bound).any():
                bounds.add(bound)
    return tuple(outer // inner for inner, outer in pairwise(sorted(bounds))) or (1,)


def _new_shape(shape: tuple[int, ...], size: int, data_axis: int, weight: list[int]) -> tuple[int, ...]:
    """Only the data-parallel axis changes, if that will do. Otherwise as many axes as can keep two ranks."""
    others = math.prod(shape) // shape[data_axis]
    if size % others == 0 and size >= 2 * others:
        return (*shape[:data_axis], size // others, *shape[data_axis + 1 :])
    new = [1] * len(shape)

    # Each prime factor goes to an axis with room for it. Prefer one with a single rank so far, then one
    # with traffic, then one whose old length the factor divides, then the shortest, then the busiest.
    def cost(axis: int, prime: int) -> tuple[int, ...]:
        divides = shape[axis] % (new[axis] * prime) == 0
        return new[axis] > 1, not weight[axis], not divides, new[axis], -weight[axis]

    for prime in _prime_factors(size):
        fitting = [axis for axis, length in enumerate(shape) if new[axis] * prime <= length]
        new[min(fitting, key=lambda axis: cost(axis, prime), default=data_axis)] *= prime
    return tuple(new)


def _prime_factors(number: int) -> list[int]:
    """Largest first."""
    factors = []
    for prime in range(2, number + 1):
        while number % prime == 0:
            factors.append(prime)
            number //= prime
    return factors[::-1]
