"""A profile as sentences and tables, for the terminal, notebooks and `--json`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from rich.console import Console

from rayreplay.columns.tables import array
from rayreplay.findings import Finding, name_ranks, rank_ranges
from rayreplay.profiling.job_profile import JobProfile
from rayreplay.profiling.outliers import FEWEST_LATE_STEPS
from rayreplay.report.findings import STYLES, print_findings
from rayreplay.report.notebook import findings_html, paragraph_html, text_table_html
from rayreplay.report.overview import CALLS, COLLECTIVE, NRANKS, SIZE, StatusLine
from rayreplay.report.text_table import (
    Column,
    TextTable,
    column,
    format_number,
    format_time,
    left_out,
    print_line,
)
from rayreplay.units import first_few, plural

MAX_ROWS = 12
PART_NAMES = {"transfers": "transfers", "waiting": "waiting for other ranks", "between": "between the calls"}
_BASES = {
    "device": "times on the GPU",
    "durations": "enqueue times and durations",
    "enqueue": "enqueue times",
}


def status_line(profile: JobProfile) -> StatusLine:
    found, steps = profile.lateness, profile.steps
    step = f"{'A step' if steps.repeats else 'The input'} takes {format_time(steps.time_us)}."
    if stragglers := found.stragglers:
        hosts = first_few(sorted({one.host for one in stragglers if one.host}), 3)
        who = name_ranks(one.rank for one in stragglers) + (f" on {hosts}" if hosts else "")
        late = f"{'up to ' * (len(stragglers) > 1)}{format_time(stragglers[0].late_us)}"
        title = "Straggler" if len(stragglers) == 1 else "Stragglers"
        return StatusLine("warning", title, f"{who}, late by {late} in each step. {step}")
    groups = [group.ranks for group in profile.slow_groups]
    if groups := groups + [one.ranks for one in found.suspects if one.doubt == "slow group"]:
        more = f", and in {plural(len(groups) - 1, 'more group')}" if groups[1:] else ""
        return StatusLine(
            "warning", "Slow group", f"time is lost among {name_ranks(groups[0])}{more}. {step}"
        )
    if suspects := [rank for one in found.suspects if one.doubt != "occasional" for rank in one.ranks]:
        return StatusLine("warning", "Cannot tell", f"{name_ranks(suspects)} may be late. {step}")
    if len(found.steps) < FEWEST_LATE_STEPS:
        reason = "two ranks with times" if profile.timed_ranks < 2 else f"{FEWEST_LATE_STEPS} whole steps"
        return StatusLine("warning", "Cannot tell", f"ruling out a straggler takes at least {reason}. {step}")
    among = "" if len(found.ranks) == len(profile.plan.ranks) else f" of the {len(found.ranks):,} with times"
    return StatusLine("good", "No straggler", f"no rank{among} is steadily later than the others. {step}")


def headline(profile: JobProfile) -> str:
    """`8 ranks, 20 steps of 7 group calls, from enqueue times`."""
    steps = profile.steps
    calls = round(np.median(np.bincount(steps.of_call + 1, minlength=len(steps) + 1)[1:]))
    counted = f"{plural(len(steps), 'step')} of " * steps.repeats + plural(calls, "group call")
    return f"{plural(len(profile.plan.ranks), 'rank')}, {counted}, from {_BASES[profile.basis]}"


def parts_table(profile: JobProfile) -> TextTable:
    parts = {name: time_us for name, time_us in profile.breakdown.usual().items() if time_us is not None}
    names = PART_NAMES | ({} if "transfers" in parts else {"between": "between the calls, and transfers"})
    total_us = sum(parts.values()) or 1
    rows = [
        {"part": names[name], "us": time_us, "share": time_us / total_us} for name, time_us in parts.items()
    ]
    columns = [column("time", "us", format_time), column("share", "share", "{:.0%}".format)]
    return TextTable(rows, [column("a step on the average rank", "part", left=True), *columns])


def _time_columns(profile: JobProfile) -> list[Column]:
    step_us = profile.steps.times_us.mean() or 1  # the times per step are means too
    return [
        column("per step", "per_step_us", format_time),
        column("share", "per_step_us", lambda time_us: f"{time_us / step_us:.1%}"),
    ]


def size_table(profile: JobProfile, most: int) -> TextTable:
    """The costliest collectives and sizes, over all communicators of one size."""
    table = profile.costs_by("name", "nranks", "size_bytes")
    columns = [
        *(COLLECTIVE, NRANKS, SIZE, CALLS),
        column("transfer", "transfer_us", format_time),
        column("wait", "wait_us", format_time),
        column("busbw GB/s", "busbw_gbps", format_number),
        *_time_columns(profile),
    ]
    rows = table.slice(0, most).to_pylist()
    return TextTable(rows, columns, left_out(most, len(table), "costliest"), optional=("calls", "share"))


def communicator_table(profile: JobProfile, most: int) -> TextTable:
    """The costliest communicators. Each one's time is that on its own average member."""
    table, communicators = profile.costs_by("comm"), profile.plan.communicators
    table = table.filter(table["comm"].is_valid())
    scale = profile.timed_ranks / np.minimum(array(communicators, "nranks"), profile.timed_ranks)
    scale = scale[array(table, "comm")]
    order = np.argsort(-array(table, "per_step_us") * scale, kind="stable")[:most]
    rows = table.take(order).to_pylist()
    for row, factor in zip(rows, scale[order].tolist(), strict=True):
        row |= communicators.slice(row["comm"], 1).to_pylist()[0]
        row |= {name: row[name] * factor for name in ("per_step_us", "wait_per_step_us")}
    columns = [
        column("comm", "comm"),
        column("name", "name", left=True),
        column("members", "ranks", lambda ranks: rank_ranges(set(ranks) - {None}, most=5), left=True),
        CALLS,
        *_time_columns(profile),
    ]
    if profile.basis != "enqueue":
        columns.append(column("of it waiting", "wait_per_step_us", format_time))
    return TextTable(rows, columns, left_out(most, len(table), "costliest"), optional=("name", "calls"))


def print_profile(
    console: Console, profile: JobProfile, findings: Sequence[Finding], *, verbose: bool
) -> None:
    status = status_line(profile)
    print_line(console, str(status), STYLES[status.level])
    console.print()
    print_findings(console, [one for one in findings if one.kind == "slow"], verbose=verbose)
    print_line(console, headline(profile), "bold")
    console.print()
    most = len(profile.calls) if verbose else MAX_ROWS
    for table in (parts_table(profile), size_table(profile, most), communicator_table(profile, most)):
        table.print(console)
    print_findings(
        console, [one for one in findings if one.kind != "slow"], verbose=verbose, brief=not verbose
    )


def profile_html(profile: JobProfile, findings: Sequence[Finding]) -> str:
    level, title, sentence = status_line(profile)
    tables = (parts_table(profile), size_table(profile, MAX_ROWS))
    head = paragraph_html(f"{sentence} {headline(profile)}.", f"{title}:", level)
    return f"<div>{head}{findings_html(findings)}{''.join(map(text_table_html, tables))}</div>"


def profile_json(profile: JobProfile, findings: Sequence[Finding]) -> dict[str, Any]:
    steps = profile.steps
    return {
        "message": str(status_line(profile)),
        "ranks": len(profile.plan.ranks),
        "times": profile.basis,
        "steps": len(steps) if steps.repeats else 0,
        "step_us": steps.time_us if steps.repeats else None,
        "parts_us": profile.breakdown.usual(),
        "stragglers": [
            {key: value for key, value in asdict(one).items() if key != "task"}
            for one in profile.lateness.stragglers
        ],
        "slow_groups": [asdict(group) for group in profile.slow_groups],
        "costs": profile.costs.to_pylist(),
        "findings": [finding.to_dict() for finding in findings],
    }
