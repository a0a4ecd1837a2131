"""What `locate` measures, and which times count as slow. Nodes are numbered in the order of their names."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

Failure = Literal["wrong_data", "crashes", "hangs"]
Fault = Literal[Failure, "slow"]

_DEVIATIONS = 3.0
_MAD_TO_DEVIATION = 1.4826
_LEAST_FOR_SPREAD = 12  # fewer times than this say too little about how much they vary
_REFINEMENTS = 5


class NodeGroup(NamedTuple):
    """The nodes of one trial: a pair, or one node alone. With `gpu`, each has one rank, on that GPU."""

    nodes: tuple[int, ...]
    gpu: int | None = None


class Measurement(NamedTuple):
    """The result of one trial."""

    group: NodeGroup
    round: int
    """Counted from 1."""
    failure: Failure | None = None
    time_us: float | None = None
    """None after a failure, and where ranks shared a GPU."""
    message: str = ""
    lost: tuple[int, ...] = ()
    """Nodes that Ray lost. The trial then says nothing about the others."""


class Baseline(NamedTuple):
    """The time of a healthy group, and by what share a group must exceed it to be slow."""

    time_us: float
    limit: float

    def slowdown(self, time_us: float) -> float:
        """0.25 for a time that is 25% longer."""
        return time_us / self.time_us - 1


def find_baseline(measurements: Iterable[Measurement], least_limit: float) -> Baseline | None:
    """None unless at least two different groups have a time.

    One slow node among four makes half of the pairs slow, so the median of all times will not do. The search
    starts from the nodes that were fastest, and settles on the median of the times that are not slow.
    """
    timed = [(one.group, one.time_us) for one in measurements if one.time_us is not None]
    if len({group for group, _ in timed}) < 2:
        return None
    best: dict[tuple[int, int | None], float] = {}
    for group, time_us in timed:
        for node in group.nodes:
            best[node, group.gpu] = min(time_us, best.get((node, group.gpu), time_us))
    times_us = np.array([time_us for _, time_us in timed])
    typical_us, limit = float(np.quantile(list(best.values()), 0.25, method="lower")), least_limit
    for _ in range(_REFINEMENTS):
        healthy = times_us[times_us <= typical_us * (1 + limit)]
        typical_us = float(np.median(healthy))
        if len(healthy) >= _LEAST_FOR_SPREAD:
            deviation = _MAD_TO_DEVIATION * float(np.median(np.abs(healthy / typical_us - 1)))
            limit = max(least_limit, _DEVIATIONS * deviation)
    return Baseline(typical_us, limit)


def fault_of(measurement: Measurement, baseline: Baseline | None) -> Fault | None:
    """None if the group passed."""
    if baseline and measurement.time_us is not None:
        return "slow" if baseline.slowdown(measurement.time_us) > baseline.limit else None
    return measurement.failure
