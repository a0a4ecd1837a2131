"""A size sweep in the columns and words of nccl-tests, which existing scripts parse."""

import statistics
from collections.abc import Sequence
from typing import Any

from rayreplay.collectives import FACTS, DataType, Op, bus_factor
from rayreplay.experiments.bench.points import Method, Point, Sweep
from rayreplay.findings import Finding
from rayreplay.model.run_info import RankSetup
from rayreplay.units import printable

TYPE_NAMES = {datatype: datatype.name for datatype in DataType} | {
    DataType.float16: "half",
    DataType.float32: "float",
    DataType.float64: "double",
    DataType.fp8_e4m3: "f8e4m3",
    DataType.fp8_e5m2: "f8e5m2",
}
OP_NAMES = {op: op.name for op in Op} | {Op.premulsum: "mulsum"}

_NOT_IN_PLACE = "This collective has no in-place form: those columns time the out-of-place call again."
_CALL = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_HALF = "  {:>7}  {:>6}  {:>6}  {:>6}"


class SweepTable:
    """The text of a sweep, and its figures so far."""

    def __init__(self, min_busbw_gbps: float | None = None) -> None:
        self.min_busbw_gbps = min_busbw_gbps
        self.rows: list[dict[str, Any]] = []
        """Two for each line of the table: out of place, then in place."""

    @property
    def wrong(self) -> int:
        return sum(row["wrong"] or 0 for row in self.rows)

    @property
    def avg_busbw_gbps(self) -> float:
        return statistics.fmean(row["busbw_gbps"] for row in self.rows)

    @property
    def too_slow(self) -> bool:
        return self.avg_busbw_gbps < (self.min_busbw_gbps or 0)

    def header(self, sweep: Sweep, method: Method, setup: RankSetup) -> str:
        step = f"{sweep.stepfactor}(factor)" if sweep.stepfactor > 1 else f"{sweep.stepbytes}(bytes)"
        notes = [
            f"nRanks {sweep.ranks} minBytes {sweep.minbytes} maxBytes {sweep.maxbytes} step: {step} "
            f"warmup iters: {method.warmup_iters} iters: {method.iters} agg iters: {method.agg_iters} "
            f"validation: {method.check} graph: {method.cudagraph}",
            None if FACTS[sweep.func].allows_in_place else _NOT_IN_PLACE,
            setup.caveat,
            setup.socket_warning,
        ]
        devices = [
            printable(f"#  Rank {rank.rank:2} on {rank.host:>10}")
            + ("" if rank.gpu is None else f" device {rank.device:2} {rank.gpu}")
            for rank in setup.placement
        ]
        columns = [
            _CALL.format(*[""] * 5) + f"{'out-of-place':^33}{'in-place':^33}",
            _CALL.format("size", "count", "type", "redop", "root")
            + _HALF.format("time", "algbw", "busbw", "#wrong") * 2,
            _CALL.format("(B)", "(elements)", "", "", "") + _HALF.format("(us)", "(GB/s)", "(GB/s)", "") * 2,
        ]
        lines = [*(f"# {note}" for note in notes if note), "#", "# Using devices", *devices, "#"]
        return "\n".join([*lines, *("#" + line[1:] for line in columns)])

    def row(self, point: Point, halves: Sequence[tuple[float, int | None]]) -> str:
        op = "none" if point.op is None else OP_NAMES[point.op]
        root = -1 if point.root is None else point.root
        line = _CALL.format(point.size_bytes, point.count, TYPE_NAMES[point.datatype], op, root)
        for half, (time_us, wrong) in enumerate(halves):
            algbw = point.size_bytes / time_us / 1e3 if time_us else 0.0
            busbw = algbw * float(bus_factor(point.func, point.ranks))
            line += _HALF.format(
                _fit(time_us, 7), _fit(algbw, 6), _fit(busbw, 6), "N/A" if wrong is None else wrong
            )
            self.rows.append(
                {
                    "size_bytes": point.size_bytes,
                    "count": point.count,
                    "datatype": point.datatype.name,
                    "op": None if point.op is None else point.op.name,
                    "root": point.root,
                    "in_place": bool(half) and FACTS[point.func].allows_in_place,
                    "time_us": time_us,
                    "algbw_gbps": algbw,
                    "busbw_gbps": busbw,
                    "wrong": wrong,
                }
            )
        return line

    def footer(self, crashes: Sequence[Finding] = ()) -> str:
        lines = []
        for crash in crashes:
            lines += [
                f"# error [crashed] {printable(crash.message)}\n",
                *(f"#   {one}\n" for one in crash.details),
            ]
        judged = "" if self.min_busbw_gbps is None else "FAILED" if self.too_slow else "OK"
        return "".join(lines) + (
            f"# Out of bounds values : {self.wrong} {'FAILED' if self.wrong or crashes else 'OK'}\n"
            f"# Avg bus bandwidth    : {self.avg_busbw_gbps:g} {judged}\n#"
        )


def _fit(value: float, width: int) -> str:
    """With as many decimals, up to two, as the column has room for."""
    return next((text for places in (2, 1, 0) if len(text := f"{value:.{places}f}") <= width), f"{value:.0e}")
