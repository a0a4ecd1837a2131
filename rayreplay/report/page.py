"""The HTML report: one file, with no script and nothing to fetch."""

import base64
import io
import os
import posixpath
import re
from functools import partial

import jinja2

from rayreplay.columns.grouped import GroupedValues, label_rows
from rayreplay.columns.tables import array
from rayreplay.findings import name_ranks
from rayreplay.report import overview
from rayreplay.report.cells import format_time, left_out, one_line
from rayreplay.report.findings import finding_lines
from rayreplay.report.plots import PLOTS
from rayreplay.results.differences import settings
from rayreplay.results.folder import Folder, path_text
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import find_stragglers

_MOST_FINDINGS, _MOST_ROWS, _MOST_SIZES, _MOST_NODES, _MOST_INPUTS = 40, 12, 200, 512, 3
_LONGEST_TEXT = 2000


def write_page(record: RunResult, file: str | os.PathLike[str]) -> None:
    """Write the page to a file or URI."""
    parent, name = posixpath.split(path_text(file))
    Folder(parent or ".").write_in_place(name, render_page(record).encode())


def render_page(record: RunResult) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rayreplay.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = partial(_text, folders=_private_folders(record))
    stragglers = find_stragglers(record)
    return environment.get_template("page.html").render(
        record=record,
        inputs=_inputs(record),
        verdict=overview.verdict(record),
        headline=overview.headline(record),
        figures=_figures(record),
        events=overview.event_lines(record),
        findings=[(finding, finding_lines(finding, False)) for finding in record.findings[:_MOST_FINDINGS]],
        more_findings=left_out(_MOST_FINDINGS, len(record.findings), "first findings"),
        calls=overview.call_cells(record, _MOST_ROWS),
        has_recorded=record.calls["recorded_us"].null_count < len(record.calls),
        communicators=overview.communicator_cells(record, _MOST_ROWS),
        sizes=overview.size_cells(record, _MOST_SIZES),
        tuning=overview.tuning_cells(record, 2 * _MOST_ROWS),
        stragglers=stragglers,
        slow=name_ranks(one.rank for one in stragglers.ranks),
        straggler_lines=overview.straggler_lines(record, stragglers),
        layout=overview.layout_cells(record, _MOST_NODES),
        settings=_settings(record),
        plot=lambda name: _plot_uri(name, record),
    )


def _private_folders(record: RunResult) -> list[str]:
    """What lies above the inputs, longest first. It may name a user or a customer, or hold a URI's key."""
    folders = set()
    for name in map(str, record.run.get("inputs", [])):
        above, last = posixpath.split(name.rstrip("/"))
        if not ("." in last or "://" in name):  # a folder's own name, such as `logs`, says too little
            above = posixpath.dirname(above)
        if above.strip("/") and (name.startswith("/") or "://" in name):
            folders.add(f"{above}/")
    return sorted(folders, key=len, reverse=True)


def _text(text: object, folders: list[str]) -> str:
    """Whatever the page shows of the run. It is made to be sent, so paths lose their `folders`."""
    line = str(text)
    for folder in folders:
        line = re.sub(rf"(?<![\w./]){re.escape(folder)}", ".../", line)
    line = one_line(line)
    return line if len(line) <= _LONGEST_TEXT else f"{line[:_LONGEST_TEXT]}..."


def _plot_uri(name: str, record: RunResult) -> str:
    image = io.BytesIO()
    PLOTS[name](record).savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _inputs(record: RunResult) -> str:
    inputs = [str(name) for name in record.run.get("inputs", [])]
    more = f" and {len(inputs) - _MOST_INPUTS:,} more" if len(inputs) > _MOST_INPUTS else ""
    return ", ".join(inputs[:_MOST_INPUTS]) + more or "a table of tasks"


def _figures(record: RunResult) -> list[tuple[str, str, bool]]:
    """The tiles under the verdict: label, value, and whether it is bad news."""
    steps, _ = label_rows(record.calls, ["repeat", "step"])  # the calls of one step run side by side
    in_calls_us = GroupedValues(steps, array(record.calls, "time_us")).percentile(100).sum() / max(
        record.repetitions, 1
    )
    return [
        ("executed", f"{record.executed:,}", False),
        ("skipped", f"{record.skipped:,}", record.skipped > 0),
        ("failed", f"{record.failed:,}", record.failed > 0),
        ("repetitions", f"{record.repetitions:,}", False),
        ("call time per repetition", format_time(in_calls_us), False),
    ]


def _settings(record: RunResult) -> list[tuple[str, str]]:
    rows = list(settings(record).items())
    rows += [
        (label, format_time(record.run[key] * 1e6))
        for label, key in (("set-up", "setup_s"), ("execution", "execution_s"))
        if key in record.run
    ]
    return rows
