"""Gaps: the places where a queue lacks calls that the other queues of its flow have.

rank 0:  A B C D
rank 1:  A . . D      Gap(at=1, length=2)
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rayreplay.match.flows import RankQueue


class Confidence(IntEnum):
    """How far the matching can be trusted where the log lost records."""

    UNRELIABLE = 0
    """Unrelated calls may have been matched. Neither a difference nor a cycle shows a fault."""
    APPROXIMATE = 1
    """A call may have been matched with an identical one from another iteration. A difference still shows
    a fault, but a cycle does not."""
    EXACT = 2


class Gap(NamedTuple):
    at: int
    """How many of the queue's calls precede it."""
    length: int
    lost: bool
    """The log lost these calls. Otherwise the rank never made them."""


class GappedQueue(NamedTuple):
    """A queue that has gaps, in order."""

    flow: int
    queue: RankQueue
    gaps: Sequence[Gap]

    def starts(self) -> list[int]:
        """The position, in the flow, of each gap's first call."""
        lengths = [gap.length for gap in self.gaps]
        return (np.cumsum(lengths) - lengths + [gap.at for gap in self.gaps]).tolist()


def queue_positions(calls: int, gaps: Sequence[Gap]) -> np.ndarray:
    """The position, in the flow, of each of a queue's calls."""
    steps = np.ones(calls + 1, np.int64)
    for gap in gaps:
        steps[gap.at] += gap.length
    return np.cumsum(steps[:-1]) - 1
