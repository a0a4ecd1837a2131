"""What there is to say about a replay, as sentences and tables of text."""

from collections import Counter
from posixpath import basename
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.findings import name_ranks, rank_ranges
from rayreplay.report.cells import (
    Column,
    Row,
    TextTable,
    column,
    format_number,
    format_time,
    left_out,
    tabulate,
)
from rayreplay.report.findings import file_and_line
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import Stragglers
from rayreplay.results.tables import by_name_and_size, costliest, per_call, per_size, statistics
from rayreplay.units import format_size, plural

STYLES = {"good": "bold green", "warning": "bold yellow", "error": "bold red"}
_MOST_LISTED = 8
COLLECTIVE = column("collective", "name", left=True)
NRANKS = column("ranks", "nranks", "{:,}".format)
SIZE = column("size", "size_bytes", format_size)
_CALLS = column("calls", "calls", "{:,}".format)
_MEDIAN = column("median", "median_us", format_time)
_BUSBW = column("busbw GB/s", "busbw_gbps", format_number)
_RECORDED = column("in the job", "recorded_us", format_time)
_WRONG = Column("wrong", lambda row: f"{row['wrong']:,}" if row["wrong"] else "")


class RunStatus(NamedTuple):
    level: Literal["good", "warning", "error"]
    title: str
    sentence: str


def verdict(record: RunResult) -> RunStatus:
    """The outcome, claiming no more than was checked."""
    ran = f"{record.executed:,} of {plural(len(record.group_calls), 'group call')} ran"
    if isinstance(asked := record.options.get("repeat"), int) and asked > record.repetitions > 0:
        ran += f", in {record.repetitions:,} of {asked:,} repetitions"
    elif record.repetitions > 1:
        ran += f", {'' if record.complete else 'up to '}{record.repetitions:,} times each"
    if record.skipped:
        ran += f"; {record.skipped:,} cannot be replayed"
    if record.failed:
        ending = "" if record.complete else " The replay did not finish."
        return RunStatus("error", "Wrong data", f"{ran}; {record.failed:,} gave wrong data.{ending}")
    if record.stuck:
        return RunStatus("error", "Stuck", f"{ran} before the replay hung.")
    if not record.complete:
        state = "was cut off or is still going" if record.run["status"] == "running" else "stopped early"
        return RunStatus("warning", "Unfinished", f"{ran}. The replay {state}.")
    if not record.executed:
        return RunStatus("warning" if record.ok else "error", "Nothing replayed", f"{ran}.")
    checked = bool(array(record.calls, "checked").any())
    data = "Every element checked was right" if checked else "No data was checked"
    if record.skipped:
        return RunStatus("warning" if record.ok else "error", "Calls skipped", f"{ran}. {data}.")
    return RunStatus("good", "Passed" if checked else "Finished", f"{ran}. {data}.")


def headline(record: RunResult) -> str:
    """`4 ranks on 1 node, gpu backend, lockstep mode`."""
    ranks = plural(record.run["trace"]["world"], "rank")
    parts = [f"{ranks} on {plural(len(record.nodes), 'node')}" if record.nodes else ranks]
    parts += [f"{record.run[key]} {key}" for key in ("backend", "mode") if key in record.run]
    return ", ".join(parts)


def size_range(row: Row) -> str:
    """The sizes that a row of statistics covers."""
    return " to ".join(dict.fromkeys(format_size(row[key]) for key in ("smallest_bytes", "largest_bytes")))


def _share(record: RunResult) -> Column:
    total = array(record.calls, "time_us").sum() or 1
    return column("share", "total_us", lambda time_us: f"{time_us / total:.{1 + (time_us < total / 100)}%}")


def _spread(key: str, head: str, format: Any = format_time) -> Column:
    return Column(head, lambda row: format(row[key]) if row["samples"] > 1 else "")


def size_cells(record: RunResult, most: int) -> TextTable:
    """Time and bandwidth by collective and size."""
    table = per_size(record.calls)
    shown = costliest(table, most)
    columns = [
        COLLECTIVE,
        NRANKS,
        SIZE,
        _CALLS,
        _MEDIAN,
        _spread("p95_us", "p95"),
        _spread("p99_us", "p99"),
        _spread("spread_pct", "spread", "{:.0f}%".format),
        _RECORDED,
        column("algbw", "algbw_gbps", format_number),
        _BUSBW,
        _share(record),
    ]
    rows = shown.take(by_name_and_size(shown)).to_pylist()
    more = left_out(len(shown), len(table), "sizes that took the most time")
    return tabulate(rows, columns, more, spare=("algbw", "p99", "spread", "p95", "calls"))


def call_cells(record: RunResult, most: int) -> TextTable:
    """The group calls that took the most time."""
    table = per_call(record.calls)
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
        _share(record),
        Column("logged at", lambda row: file_and_line(basename(row["file"] or ""), row["line"]), left=True),
    ]
    return tabulate(costliest(table, most).to_pylist(), columns, left_out(most, len(table), "costliest"))


def communicator_cells(record: RunResult, most: int) -> TextTable:
    """The communicators that took the most time."""
    table = statistics(record.calls, ["comm"])
    rows = costliest(table, most).to_pylist()
    wanted = np.isin(array(record.communicators, "comm"), [row["comm"] for row in rows])
    known = {row["comm"]: row for row in record.communicators.filter(wanted).to_pylist()}
    for row in rows:
        row |= known.get(row["comm"], {"comm": "several", "nranks": None, "ranks": None, "name": None})
    columns = [
        column("comm", "comm"),
        column("name", "name", left=True),
        NRANKS,
        column("members", "ranks", _members, left=True),
        _CALLS,
        column("all repetitions", "total_us", format_time),
        _share(record),
    ]
    return tabulate(rows, columns, left_out(most, len(table), "costliest"))


def _members(ranks: list[int | None]) -> str:
    return rank_ranges((rank for rank in ranks if rank is not None), most=5)


def tuning_cells(record: RunResult, most: int) -> TextTable:
    """The algorithm and protocol that the job's log gave, by collective."""
    calls = record.calls.filter(array(record.calls, "algorithm") >= 0)
    table = statistics(calls, ["name", "nranks", "algorithm", "protocol"])
    rows = costliest(table, most).to_pylist()
    columns = [
        COLLECTIVE,
        NRANKS,
        column("algorithm", "algorithm", left=True),
        column("protocol", "protocol", left=True),
        Column("sizes", size_range),
        _CALLS,
        _share(record),
    ]
    rows.sort(key=lambda row: (row["name"], row["nranks"], row["smallest_bytes"]))
    return tabulate(rows, columns, left_out(most, len(table), "costliest"))


def layout_cells(record: RunResult, most: int) -> TextTable:
    """Which ranks ran on which node."""

    def distinct(key: str) -> Column:
        return Column(
            key,
            lambda row: ", ".join(dict.fromkeys(str(one[key]) for one in row["places"] if one.get(key))),
            left=True,
        )

    def numbers(head: str, key: str) -> Column:
        return Column(
            head,
            lambda row: rank_ranges(one[key] for one in row["places"] if isinstance(one.get(key), int)),
            left=True,
        )

    columns = [distinct("host"), numbers("ranks", "rank"), numbers("devices", "device")]
    return tabulate(
        ({"places": places} for places in record.nodes[:most]),
        [*columns, distinct("gpu"), distinct("library")],
        left_out(most, len(record.nodes), "first nodes"),
        spare=("devices", "library"),
    )


def straggler_lines(record: RunResult, found: Stragglers) -> list[str]:
    """Who is slow, and the evidence."""
    if found.unjudged:
        return [f"Slow ranks were not looked for: {found.unjudged}."]
    lines = [f"Slow node: {host} (most of its ranks are late)." for host in found.hosts[:_MOST_LISTED]]
    for slow in found.ranks[:_MOST_LISTED]:
        host = f" on {record.hosts[slow.rank]}" if slow.rank in record.hosts else ""
        where = "at the barrier before" if slow.at_barrier else "in"
        lines.append(
            f"Slow rank: {slow.rank}{host}. The others waited for it {where} {slow.late:,} of "
            f"{slow.calls:,} collectives, typically for {format_time(slow.delay_us)}."
        )
    if rest := found.ranks[_MOST_LISTED:]:
        lines.append(f"Also slow: {name_ranks(slow.rank for slow in rest)}.")
    return lines or ["No rank was consistently late."]


def event_lines(record: RunResult) -> list[str]:
    """The calls that were skipped, and where the replay had to start again."""
    lines = []
    if len(skipped := record.skipped_calls):
        reasons = Counter(skipped["skipped"].cast(pa.string()).to_pylist())
        why = ", ".join(f"{number:,} {reason}" for reason, number in reasons.most_common())
        lines.append(f"Skipped ({why}): group calls {rank_ranges(array(skipped, 'call').tolist())}.")
    restarts = record.run.get("restarts", [])
    lines += [
        f"Restarted at group call {one.get('call')} of repetition {one.get('repeat')}: {one.get('reason')}"
        for one in restarts[:_MOST_LISTED]
    ]
    if len(restarts) > _MOST_LISTED:
        lines.append(f"run.json lists {plural(len(restarts) - _MOST_LISTED, 'more restart')}.")
    if record.run.get("error"):
        lines.append(f"The replay ended early: {record.run['error']}")
    return lines
