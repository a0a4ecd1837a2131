"""Gaps: the places where a lane lacks calls that the other lanes of its channel have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rayreplay.match.channels import Channels, RankQueue


class Gap(NamedTuple):
    at: int
    """How many of the lane's calls precede it."""
    length: int
    lost: bool
    """The log lost these calls. Otherwise the rank never made them."""


class Gapped(NamedTuple):
    """A lane that has gaps, in order."""

    channel: int
    lane: RankQueue
    gaps: Sequence[Gap]

    def starts(self) -> list[int]:
        """The position, in the channel, of each gap's first call."""
        lengths = [gap.length for gap in self.gaps]
        return (np.cumsum(lengths) - lengths + [gap.at for gap in self.gaps]).tolist()


def lane_positions(calls: int, gaps: Sequence[Gap]) -> np.ndarray:
    """The position, in the channel, of each of a lane's calls."""
    steps = np.ones(calls + 1, np.int64)
    for gap in gaps:
        steps[gap.at] += gap.length
    return np.cumsum(steps[:-1]) - 1


def positions(channels: Channels, gapped: Sequence[Gapped]) -> np.ndarray:
    """The same for every task."""
    position = channels.position.copy()
    for _, lane, gaps in gapped:
        position[lane.rows] = lane_positions(len(lane.rows), gaps)
    return position
