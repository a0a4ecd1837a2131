"""What there is to say about a replay, as sentences and tables of text."""

from collections import Counter
from posixpath import basename
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.findings import name_ranks, rank_ranges
from rayreplay.model.plan import GAPS_INCLUDE_TRANSFERS
from rayreplay.report.findings import file_and_line
from rayreplay.report.text_table import Column, Row, TextTable, column, format_number, format_time, left_out
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import Stragglers
from rayreplay.results.tables import by_name_and_size, costliest, per_call, per_size, statistics
from rayreplay.units import format_size, plural

_MAX_LISTED = 8
COLLECTIVE = column("collective", "name", left=True)
NRANKS = column("ranks", "nranks", "{:,}".format)
SIZE = column("size", "size_bytes", format_size)
CALLS = column("calls", "calls", "{:,}".format)
_MEDIAN = column("median", "median_us", format_time)
_BUSBW = column("busbw GB/s", "busbw_gbps", format_number)
_RECORDED = column("in the job", "recorded_us", format_time)
_WRONG = Column("wrong", lambda row: f"{row['wrong']:,}" if row["wrong"] else "")


class StatusLine(NamedTuple):
    """The conclusion of a report, such as `Passed: 21 of 21 group calls ran.` `level` sets its colour."""

    level: Literal["good", "warning", "error"]
    title: str
    sentence: str

    def __str__(self) -> str:
        return f"{self.title}: {self.sentence}"


def status_line(result: RunResult) -> StatusLine:
    """How the replay went. It says `Passed` only if data was checked, and `Finished` otherwise."""
    ran = f"{result.executed:,} of {plural(len(result.group_calls), 'group call')} ran"
    if isinstance(asked := result.info.options.get("repeat"), int) and asked > result.repetitions > 0:
        ran += f", in {result.repetitions:,} of {asked:,} repetitions"
    elif result.repetitions > 1:
        ran += f", {'' if result.complete else 'up to '}{result.repetitions:,} times each"
    if result.skipped:
        ran += f"; {result.skipped:,} cannot be replayed"
    if result.failed:
        ending = "" if result.complete else " The replay did not finish."
        return StatusLine("error", "Wrong data", f"{ran}; {result.failed:,} gave wrong data.{ending}")
    if result.crashed:
        ranks = name_ranks(rank for one in result.findings if one.kind == "crashed" for rank in one.culprits)
        ending = "New processes finished the replay." if result.complete else "The replay did not finish."
        return StatusLine("error", "Crashed", f"{ran}; {ranks} crashed. {ending}")
    if result.stuck:
        return StatusLine("error", "Stuck", f"{ran} before the replay hung.")
    if not result.complete:
        state = "was cut off or is still going" if result.info.status == "running" else "stopped early"
        return StatusLine("warning", "Unfinished", f"{ran}. The replay {state}.")
    if not result.executed:
        return StatusLine("warning" if result.ok else "error", "Nothing replayed", f"{ran}.")
    checked = bool(array(result.calls, "checked").any())
    data = "Every element checked was right" if checked else "No data was checked"
    if result.skipped:
        return StatusLine("warning" if result.ok else "error", "Calls skipped", f"{ran}. {data}.")
    return StatusLine("good", "Passed" if checked else "Finished", f"{ran}. {data}.")


def headline(result: RunResult) -> str:
    """`4 ranks on 1 node, gpu backend, lockstep mode`."""
    ranks = plural(result.info.trace.world, "rank")
    nodes = f" on {plural(len(result.nodes), 'node')}" if result.nodes else ""
    return f"{ranks}{nodes}, {result.info.backend} backend, {result.info.mode} mode"


def step_line(result: RunResult) -> str | None:
    """A paced replay's step time beside the job's."""
    if (step := result.info.step) is None:
        return None
    times = (
        f"{format_time(step.replayed_us)} replayed, {format_time(step.recorded_us)} recorded "
        f"({step.replayed_us / step.recorded_us - 1:+.1%})"
    )
    if step.steps:
        line = f"Step time: {times}, over {plural(step.steps, 'step')}."
    else:
        line = f"From the first call to the last: {times}. These calls hold no whole step of the job."
    if any(finding.rule == GAPS_INCLUDE_TRANSFERS for finding in result.findings):
        line += " The input has no durations, so the replayed time includes the job's transfers too."
    if array(result.calls, "host_bound").mean() > 0.5:
        line += " Most calls had to wait for the host to issue them, so the replayed time may be too long."
    return line


def size_range(row: Row) -> str:
    """The sizes that a row of statistics covers."""
    return " to ".join(dict.fromkeys(format_size(row[key]) for key in ("smallest_bytes", "largest_bytes")))


def _share(result: RunResult) -> Column:
    total = array(result.calls, "time_us").sum() or 1
    return column("share", "total_us", lambda time_us: f"{time_us / total:.{1 + (time_us < total / 100)}%}")


def _spread(key: str, header: str, format: Any = format_time) -> Column:
    """A column that stays empty for a single sample, which has no spread."""
    return Column(header, lambda row: format(row[key]) if row["samples"] > 1 else "")


def size_table(result: RunResult, most: int) -> TextTable:
    """Time and bandwidth by collective and size."""
    table = per_size(result.calls)
    shown = costliest(table, most)
    columns = [
        COLLECTIVE,
        NRANKS,
        SIZE,
        CALLS,
        _MEDIAN,
        _spread("p95_us", "p95"),
        _spread("p99_us", "p99"),
        _spread("spread_pct", "spread", "{:.0f}%".format),
        _RECORDED,
        column("algbw", "algbw_gbps", format_number),
        _BUSBW,
        _share(result),
    ]
    rows = shown.take(by_name_and_size(shown)).to_pylist()
    more = left_out(len(shown), len(table), "sizes that took the most time")
    return TextTable(rows, columns, more, optional=("algbw", "p99", "spread", "p95", "calls"))


def costliest_calls_table(result: RunResult, most: int) -> TextTable:
    """The group calls that took the most time."""
    table = per_call(result.calls)
    columns = [
        column("call", "call"),
        COLLECTIVE,
        column("comm", "comm"),
        NRANKS,
        SIZE,
        _MEDIAN,
        _spread("p95_us", "p95"),
        _RECORDED,
        _BUSBW,
        _WRONG,
        _share(result),
        Column("logged at", lambda row: file_and_line(basename(row["file"] or ""), row["line"]), left=True),
    ]
    return TextTable(costliest(table, most).to_pylist(), columns, left_out(most, len(table), "costliest"))


def communicator_table(result: RunResult, most: int) -> TextTable:
    """The communicators that took the most time."""
    table = statistics(result.calls, ["comm"])
    rows = costliest(table, most).to_pylist()
    wanted = np.isin(array(result.communicators, "comm"), [row["comm"] for row in rows])
    known = {row["comm"]: row for row in result.communicators.filter(wanted).to_pylist()}
    for row in rows:
        row |= known.get(row["comm"], {"comm": "several", "nranks": None, "ranks": None, "name": None})
    columns = [
        column("comm", "comm"),
        column("name", "name", left=True),
        NRANKS,
        column("members", "ranks", lambda ranks: rank_ranges(set(ranks) - {None}, most=5), left=True),
        CALLS,
        column("all repetitions", "total_us", format_time),
        _share(result),
    ]
    return TextTable(rows, columns, left_out(most, len(table), "costliest"))


def tuning_table(result: RunResult, most: int) -> TextTable:
    """The algorithm and protocol that the job's log gave, by collective."""
    calls = result.calls.filter(array(result.calls, "algorithm") >= 0)
    table = statistics(calls, ["name", "nranks", "algorithm", "protocol"])
    rows = costliest(table, most).to_pylist()
    columns = [
        COLLECTIVE,
        NRANKS,
        column("algorithm", "algorithm", left=True),
        column("protocol", "protocol", left=True),
        Column("sizes", size_range),
        CALLS,
        _share(result),
    ]
    rows.sort(key=lambda row: (row["name"], row["nranks"], row["smallest_bytes"]))
    return TextTable(rows, columns, left_out(most, len(table), "costliest"))


def layout_table(result: RunResult, most: int) -> TextTable:
    """Which ranks ran on which node."""
    rows = [
        {
            "host": places[0].host,
            "ranks": rank_ranges(place.rank for place in places),
            "devices": rank_ranges(place.device for place in places if place.device is not None),
            "gpu": ", ".join(dict.fromkeys(place.gpu for place in places if place.gpu)),
            "library": ", ".join(dict.fromkeys(place.library for place in places if place.library)),
            "transport": ", ".join(dict.fromkeys(place.transport for place in places if place.transport)),
        }
        for places in result.nodes[:most]
    ]
    keys = ("host", "ranks", "devices", "gpu", "transport", "library")
    columns = [column(key, key, left=True) for key in keys]
    more = left_out(most, len(result.nodes), "first nodes")
    return TextTable(rows, columns, more, optional=("devices", "library"))


def straggler_lines(result: RunResult, found: Stragglers) -> list[str]:
    """Who is slow, and the evidence."""
    if found.not_checked:
        return [f"Slow ranks were not looked for: {found.not_checked}."]
    lines = [f"Slow node: {host} (most of its ranks are late)." for host in found.hosts[:_MAX_LISTED]]
    for slow in found.ranks[:_MAX_LISTED]:
        host = f" on {result.hosts[slow.rank]}" if slow.rank in result.hosts else ""
        where = "at the barrier before" if slow.at_barrier else "in"
        lines.append(
            f"Slow rank: {slow.rank}{host}. The others waited for it {where} {slow.late:,} of "
            f"{slow.calls:,} collectives, typically for {format_time(slow.delay_us)}."
        )
    if rest := found.ranks[_MAX_LISTED:]:
        lines.append(f"Also slow: {name_ranks(slow.rank for slow in rest)}.")
    return lines or ["No rank was consistently late."]


def locate_hint(result: RunResult) -> str | None:
    """A pointer to `locate`, where one replay on all ranks cannot show which node is at fault."""
    hangs = [one for one in result.findings if one.rule == "stuck-call" and not one.culprits]
    if result.failed and result.info.trace.world > 1:
        problem = "Wrong data spreads to every rank that receives it"
    elif hangs and not result.info.options.get("include_faulty"):
        problem = "One node that hangs inside a collective holds all ranks there"
    elif result.ok and len(result.nodes) > 1:
        problem = "One slow node or link would slow all ranks of a collective alike"
    else:
        return None
    return f"{problem}. To find such a node, run `rayreplay locate` with the same input."


def event_lines(result: RunResult) -> list[str]:
    """The calls that were skipped, and where the replay had to start again."""
    lines = []
    if len(skipped := result.skipped_calls):
        reasons = Counter(skipped["skipped"].cast(pa.string()).to_pylist())
        why = ", ".join(f"{number:,} {reason}" for reason, number in reasons.most_common())
        lines.append(f"Skipped ({why}): group calls {rank_ranges(array(skipped, 'call').tolist())}.")
    restarts = result.info.restarts
    lines += [
        f"Restarted at group call {one.call} of repetition {one.repeat}: {one.reason}"
        for one in restarts[:_MAX_LISTED]
    ]
    if len(restarts) > _MAX_LISTED:
        lines.append(f"run.json lists {plural(len(restarts) - _MAX_LISTED, 'more restart')}.")
    if result.info.error:
        lines.append(f"The replay ended early: {result.info.error}")
    return lines
