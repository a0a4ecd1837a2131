"""A replay's summary, for the terminal and for `--json`."""

from functools import partial
from typing import Any

from rich.console import Console

from rayreplay.columns.tables import array
from rayreplay.model.plan import Plan
from rayreplay.report import diagnosis, overview
from rayreplay.report.cells import print_cells, print_line
from rayreplay.report.findings import print_findings
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import find_stragglers

_MOST_SIZES, _MOST_NODES = 30, 8


def input_counts(read: Plan) -> dict[str, int]:
    """The keys that `check` has too. They describe the input, whatever the options have made of it."""
    counts = diagnosis.summary_json(read)
    return {key: counts[key] for key in ("ranks", "communicators", "tasks", "group_calls")}


def summary_json(record: RunResult) -> dict[str, Any]:
    """The object that `run --json` prints."""
    stragglers = find_stragglers(record)
    return {
        **{key: record.run["trace"][key] for key in ("ranks", "communicators", "tasks")},
        "group_calls": len(record.group_calls),
        **record.run.get("read", {}),
        "replayed_ranks": record.run["trace"]["world"],
        "selected": len(record.group_calls),
        "skipped": record.skipped,
        "findings": [finding.to_dict() for finding in record.findings],
        "backend": record.run.get("backend"),
        "executed": record.executed,
        "failed": record.failed,
        "complete": record.complete,
        "error": record.run.get("error"),
        "slow_ranks": [slow.rank for slow in stragglers.ranks],
        "slow_hosts": list(stragglers.hosts),
        "restarts": record.run.get("restarts", []),
        "caveat": record.caveat,
        "out": record.folder,
    }


def print_summary(console: Console, record: RunResult, *, verbose: bool = False) -> None:
    """Findings, layout, timings and the verdict. Unless `verbose`, long lists are cut."""
    say = partial(print_line, console)
    print_findings(console, record.findings, verbose=verbose)
    say(overview.headline(record), "bold")
    print_cells(console, overview.layout_cells(record, len(record.nodes) if verbose else _MOST_NODES))
    print_cells(console, overview.size_cells(record, len(record.calls) if verbose else _MOST_SIZES))
    if record.caveat:
        say(record.caveat, "yellow")
    stragglers = find_stragglers(record)
    for line in () if stragglers.unjudged else overview.straggler_lines(record, stragglers):
        say(line, "yellow" if stragglers.ranks else "")
    for line in overview.event_lines(record):
        say(line, "yellow")
    verdict = overview.verdict(record)
    say(f"{verdict.title}: {verdict.sentence}", overview.STYLES[verdict.level])
    if record.folder:
        hint = "" if record.complete or record.stuck else " (--resume completes them)"
        say(f"Results are in {record.folder}{hint}", whole=True)
    console.print()
    # Scripts written for rccl_replayer read these four lines.
    say(f"Executed group calls: {record.executed}")
    say(f"Skipped group calls: {record.skipped}")
    say(f"Failed group calls: {record.failed}")
    say(f"Execution Time: {_execution_s(record):.6f} seconds")


def _execution_s(record: RunResult) -> float:
    """A driver that was killed left no figure, so the rows have to give it."""
    ends = array(record.calls, "start_us") + array(record.calls, "time_us")
    return record.run.get("execution_s", ends.max(initial=0) / 1e6)
