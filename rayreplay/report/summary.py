"""A replay's summary, for the terminal and for `--json`."""

from dataclasses import asdict
from functools import partial
from typing import Any

from rich.console import Console

from rayreplay.report import overview
from rayreplay.report.findings import STYLES, print_findings
from rayreplay.report.text_table import print_line
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import find_stragglers
from rayreplay.results.tables import per_size

_MAX_SIZES, _MAX_NODES = 30, 8


def summary_json(result: RunResult) -> dict[str, Any]:
    """The object that `run --json` prints."""
    stragglers = find_stragglers(result)
    return {
        **{key: getattr(result.info.trace, key) for key in ("ranks", "communicators", "tasks")},
        "group_calls": len(result.group_calls),
        **result.info.read,
        "replayed_ranks": result.info.trace.world,
        "selected": len(result.group_calls),
        "skipped": result.skipped,
        "findings": [finding.to_dict() for finding in result.findings],
        "backend": result.info.backend,
        "executed": result.executed,
        "failed": result.failed,
        "crashed": result.crashed,
        "complete": result.complete,
        "error": result.info.error,
        "step": asdict(result.info.step) if result.info.step else None,
        "slow_ranks": [slow.rank for slow in stragglers.ranks],
        "slow_hosts": list(stragglers.hosts),
        "restarts": [asdict(restart) for restart in result.info.restarts],
        "caveat": result.info.caveat,
        "suggestion": overview.locate_hint(result),
        "out": result.folder,
        "setup_s": result.info.setup_s,
        "execution_s": result.info.execution_s,
        "timings": _timings(result),
    }


def _timings(result: RunResult) -> list[dict[str, Any]]:
    """Statistics by collective, number of ranks and size. JSON has no NaN, so that becomes null."""
    rows = per_size(result.calls).to_pylist() if len(result.calls) else []
    return [{name: None if value != value else value for name, value in row.items()} for row in rows]


def print_summary(console: Console, result: RunResult, *, verbose: bool = False) -> None:
    """Findings, layout, timings and the status line. Unless `verbose`, long lists are cut."""
    say = partial(print_line, console)
    print_findings(console, result.findings, verbose=verbose)
    say(overview.headline(result), "bold")
    overview.layout_table(result, len(result.nodes) if verbose else _MAX_NODES).print(console)
    overview.size_table(result, len(result.calls) if verbose else _MAX_SIZES).print(console)
    if step_line := overview.step_line(result):
        say(step_line, "bold")
    if result.info.caveat:
        say(result.info.caveat, "yellow")
    stragglers = find_stragglers(result)
    for line in () if stragglers.not_checked else overview.straggler_lines(result, stragglers):
        say(line, "yellow" if stragglers.ranks else "")
    for line in overview.event_lines(result):
        say(line, "yellow")
    status = overview.status_line(result)
    say(str(status), STYLES[status.level])
    if suggestion := overview.locate_hint(result):
        say(suggestion)
    if result.folder:
        hint = "" if result.complete or result.stuck else " (--resume completes them)"
        say(f"Results are in {result.folder}{hint}", whole=True)
    console.print()
    # Scripts written for rccl_replayer read these four lines.
    say(f"Executed group calls: {result.executed}")
    say(f"Skipped group calls: {result.skipped}")
    say(f"Failed group calls: {result.failed}")
    say(f"Execution Time: {result.info.execution_s:.6f} seconds")
