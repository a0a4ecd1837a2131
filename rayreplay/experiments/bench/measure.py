"""Runs a sweep the way nccl-tests does: calls are timed back to back, and checked in separate rounds."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.cluster.engine import Engine
from rayreplay.cluster.progress import Progress
from rayreplay.collectives import FACTS, Func
from rayreplay.columns.tables import array
from rayreplay.experiments.bench.points import Method, Point
from rayreplay.experiments.bench.request import Request
from rayreplay.experiments.bench.store import SweepStore
from rayreplay.experiments.bench.table import SweepTable
from rayreplay.findings import Finding
from rayreplay.model.options import Options
from rayreplay.rank.contract import Settings

_OVER_RANKS = (lambda times: times[0], np.mean, np.min, np.max)  # by the value of --average


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepResult:
    """What `rayreplay.bench` returns, and `bench --json` prints."""

    collective: str
    ranks: int
    backend: str
    ok: bool
    """No element was wrong, no rank crashed, and the bandwidth reached the minimum, if there was one."""
    wrong: int
    avg_busbw_gbps: float
    min_busbw_gbps: float | None
    rows: pa.Table = dataclasses.field(repr=False)
    """Two for each size: out of place, then in place."""
    findings: tuple[Finding, ...]
    """The crashes."""
    caveat: str | None
    out: str | None

    def to_dict(self) -> dict[str, Any]:
        findings = [finding.to_dict() for finding in self.findings]
        return vars(self) | {"rows": self.rows.to_pylist(), "findings": findings}


class Measured(NamedTuple):
    """One point's figures, and the `RANK_ROWS` that they come from."""

    halves: list[tuple[float, int | None]]
    """Out of place, then in place: microseconds per call, and wrong elements or None if unchecked."""
    timed: pa.Table
    checked: pa.Table | None


def bench(request: Request, out: str | os.PathLike[str] | None, write: Callable[[str], None]) -> SweepResult:
    """Pass each part of the table to `write` as soon as it is known. `out` gets the points that finish."""
    sweep, method, options = request.sweep, request.method, request.options
    table, progress = SweepTable(request.min_busbw_gbps), Progress(options.progress)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(Engine(options, progress))
        store = stack.enter_context(SweepStore(out, engine, method)) if out is not None else None
        for number, point in enumerate(sweep.points()):
            halves, timed, checked = measure(engine, point, method, options)
            if not number:
                write(table.header(sweep, method, engine.describe()))
                progress.shown = False  # from here on the rows show the progress
            write(table.row(point, halves))
            if store:
                store.add(point, timed, checked)
        crashes, setup = tuple(crash.finding for crash in engine.crashes), engine.describe()
        write(table.footer(crashes))
    return SweepResult(
        collective="SendRecv" if sweep.func == Func.Send else sweep.func.name,
        ranks=sweep.ranks,
        backend=setup.backend,
        ok=not (table.wrong or crashes or table.too_slow),
        wrong=table.wrong,
        avg_busbw_gbps=table.avg_busbw_gbps,
        min_busbw_gbps=request.min_busbw_gbps,
        rows=pa.Table.from_pylist(table.rows),
        findings=crashes,
        caveat=setup.caveat,
        out=store.location if store else None,
    )


def measure(engine: Engine, point: Point, method: Method, options: Options) -> Measured:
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
    checked = None
    if method.check:
        checking = dataclasses.replace(timed, validate=True, warmup=0, burst=1, repeat=method.check)
        checked = engine.measure(plan, checking)
        totals = np.bincount(array(checked, "call"), array(checked, "wrong"), 2).astype(int).tolist()
        wrong = totals if FACTS[point.func].allows_in_place else [sum(totals), None]
    halves = [(float(_OVER_RANKS[method.average](times[call])), wrong[call]) for call in range(2)]
    return Measured(halves, rows, checked)
