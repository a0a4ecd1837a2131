"""The HTML report: one file, with no script and nothing to fetch."""

import os

from rayreplay.columns.grouped import GroupedValues, label_rows
from rayreplay.columns.tables import array
from rayreplay.findings import name_ranks
from rayreplay.report import overview, templating
from rayreplay.report.findings import finding_lines
from rayreplay.report.plots import PLOTS
from rayreplay.report.text_table import format_time, left_out
from rayreplay.results.differences import settings
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import find_stragglers
from rayreplay.units import first_few

_MAX_FINDINGS, _MAX_ROWS, _MAX_SIZES, _MAX_NODES, _MAX_INPUTS = 40, 12, 200, 512, 3


def write_page(result: RunResult, file: str | os.PathLike[str]) -> None:
    """Write the page to a file or URI."""
    templating.write_html(file, render_page(result))


def render_page(result: RunResult) -> str:
    environment = templating.environment(result.info.inputs)
    environment.filters["time"] = format_time
    stragglers = find_stragglers(result)
    return environment.get_template("page.html").render(
        result=result,
        inputs=first_few(result.info.inputs, _MAX_INPUTS) or "a table of tasks",
        status=overview.status_line(result),
        headline=overview.headline(result),
        figures=_figures(result),
        step_line=overview.step_line(result),
        locate_hint=overview.locate_hint(result),
        events=overview.event_lines(result),
        findings=[(finding, finding_lines(finding, False)) for finding in result.findings[:_MAX_FINDINGS]],
        more_findings=left_out(_MAX_FINDINGS, len(result.findings), "first findings"),
        calls=overview.costliest_calls_table(result, _MAX_ROWS),
        has_recorded=result.calls["recorded_us"].null_count < len(result.calls),
        communicators=overview.communicator_table(result, _MAX_ROWS),
        sizes=overview.size_table(result, _MAX_SIZES),
        tuning=overview.tuning_table(result, 2 * _MAX_ROWS),
        stragglers=stragglers,
        slow=name_ranks(one.rank for one in stragglers.ranks),
        straggler_lines=overview.straggler_lines(result, stragglers),
        layout=overview.layout_table(result, _MAX_NODES),
        settings=settings(result).items(),
        plot=lambda name: PLOTS[name](result).data_uri(),
    )


def _figures(result: RunResult) -> list[tuple[str, str, bool]]:
    """The tiles under the status line: label, value, and whether it is bad news."""
    steps, _ = label_rows(result.calls, ["repeat", "step"])  # the calls of one step run side by side
    step_us = GroupedValues(steps, array(result.calls, "time_us")).percentile(100)
    return [
        ("executed", f"{result.executed:,}", False),
        ("skipped", f"{result.skipped:,}", result.skipped > 0),
        ("failed", f"{result.failed:,}", result.failed > 0),
        ("repetitions", f"{result.repetitions:,}", False),
        ("call time per repetition", format_time(step_us.sum() / max(result.repetitions, 1)), False),
    ]
