"""Measures a point of a size sweep the way nccl-tests does: timed back to back, checked separately."""

import dataclasses

import numpy as np

from rayreplay.cluster.engine import Engine
from rayreplay.collectives import FACTS
from rayreplay.columns.tables import array
from rayreplay.experiments.bench.points import Method, Point
from rayreplay.rank.contract import Memory, Settings

_OVER_RANKS = (lambda times: times[0], np.mean, np.min, np.max)


def measure(
    engine: Engine, point: Point, method: Method, *, memory: Memory, timeout_s: float
) -> list[tuple[float, int | None]]:
    """Out of place, then in place: microseconds per call, and wrong elements or None if unchecked."""
    plan = point.plan(method.agg_iters)
    burst, repeat = (1, method.iters) if method.blocking else (method.iters, 1)
    timed = Settings(
        validate=False,
        warmup=method.warmup_iters + 1,  # nccl-tests always makes one untimed call
        burst=burst,
        repeat=repeat * max(method.cudagraph, 1),
        graph=method.cudagraph > 0,
        memory=memory,
    )
    rows = engine.measure(plan, timed, timeout_s=timeout_s)
    times = np.zeros((2, point.ranks))
    np.add.at(times, (array(rows, "call"), array(rows, "rank")), array(rows, "time_us"))
    times /= timed.repeat * method.agg_iters

    wrong: list[int | None] = [None, None]
    if method.check:
        checked = dataclasses.replace(timed, validate=True, warmup=0, burst=1, repeat=method.check)
        rows = engine.measure(plan, checked, timeout_s=timeout_s)
        totals = np.bincount(array(rows, "call"), array(rows, "wrong"), 2).astype(int).tolist()
        wrong = totals if FACTS[point.func].allows_in_place else [sum(totals), None]
    return [(float(_OVER_RANKS[method.average](times[call])), wrong[call]) for call in range(2)]
