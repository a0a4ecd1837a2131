"""Runs a sweep the way nccl-tests does: calls are timed back to back, and checked in separate rounds."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rayreplay.cluster.engine import Engine
from rayreplay.cluster.progress import Progress
from rayreplay.collectives import FACTS
from rayreplay.columns.tables import array
from rayreplay.experiments.bench.points import Method, Point, Sweep
from rayreplay.experiments.bench.table import SweepTable
from rayreplay.model.options import Options
from rayreplay.rank.contract import Settings

_OVER_RANKS = (lambda times: times[0], np.mean, np.min, np.max)  # by the value of --average


def bench(sweep: Sweep, method: Method, options: Options, write: Callable[[str], None]) -> bool:
    """Pass each part of the table to `write` as soon as it is known. False after wrong data or a crash."""
    table, progress = SweepTable(), Progress()
    with Engine(options, progress) as engine:
        for number, point in enumerate(sweep.points()):
            halves = measure(engine, point, method, options)
            if not number:
                write(table.header(sweep, method, engine.describe()))
                progress.shown = False  # from here on the rows show the progress
            write(table.row(point, halves))
    write(table.footer([crash.finding for crash in engine.crashes]))
    return not (table.wrong or engine.crashes)


def measure(engine: Engine, point: Point, method: Method, options: Options) -> list[tuple[float, int | None]]:
    """Out of place, then in place: microseconds per call, and wrong elements or None if unchecked."""
    plan = point.plan(method.agg_iters)
    burst, repeat = (1, method.iters) if method.blocking else (method.iters, 1)
    timed = Settings(
        validate=False,
        warmup=method.warmup_iters + 1,  # nccl-tests always makes one untimed call
        burst=burst,
        repeat=repeat * max(method.cudagraph, 1),
        graph=method.cudagraph > 0,
        memory=options.memory,
        timeout=options.timeout,
    )
    rows = engine.measure(plan, timed)
    times = np.zeros((2, point.ranks))
    np.add.at(times, (array(rows, "call"), array(rows, "rank")), array(rows, "time_us"))
    times /= timed.repeat * method.agg_iters

    wrong: list[int | None] = [None, None]
    if method.check:
        checked = dataclasses.replace(timed, validate=True, warmup=0, burst=1, repeat=method.check)
        rows = engine.measure(plan, checked)
        totals = np.bincount(array(rows, "call"), array(rows, "wrong"), 2).astype(int).tolist()
        wrong = totals if FACTS[point.func].allows_in_place else [sum(totals), None]
    return [(float(_OVER_RANKS[method.average](times[call])), wrong[call]) for call in range(2)]
