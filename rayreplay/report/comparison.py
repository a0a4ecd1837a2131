"""A comparison in words, for the terminal, notebooks and `--json`. Each of them says which run is which."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console

from rayreplay.columns.tables import array
from rayreplay.report.findings import STYLES
from rayreplay.report.notebook import paragraph_html, text_table_html
from rayreplay.report.overview import CALLS, COLLECTIVE, NRANKS, SIZE, StatusLine
from rayreplay.report.text_table import Column, TextTable, column, format_time, left_out, print_line
from rayreplay.results.comparison import TIMER_US, RunComparison
from rayreplay.results.result import RunResult
from rayreplay.units import plural

_MAX_ROWS = 25
_SHORT = {"no detectable change": "none seen", "inconclusive": "unclear"}


def status_line(comparison: RunComparison) -> StatusLine:
    total = comparison.total
    failure = comparison.failure or _other_failure(comparison)
    if comparison.rounds == 0:
        return StatusLine("error", failure or "Cannot tell", "No round was timed on both sides.")
    figures = (
        f"B takes {total.change_pct:+.1f}% time against A (95% interval {total.low_pct:+.1f}% to "
        f"{total.high_pct:+.1f}%): {format_time(total.b_us)} against {format_time(total.a_us)} for the trace."
    )
    if changed := int(_changed(comparison.rows).sum()):
        figures += f" Changed on their own: {changed:,} of {plural(len(comparison.rows), 'kind')} of call."
    if failure:
        return StatusLine("error", failure, f"Speed: {total.conclusion}. {figures}")
    if total.conclusion == "slower":
        return StatusLine("error", "B is slower than A", figures)
    if total.conclusion == "faster":
        return StatusLine("good", "B is faster than A", figures)
    if total.conclusion == "inconclusive":
        repeat = max(20, 4 * min(comparison.a.repetitions, comparison.b.repetitions))
        advice = f"The timings are too few or too noisy: run both with more repetitions (--repeat {repeat})."
        if comparison.rounds:
            advice = "The rounds are too few or differ too much: raise --rounds or --repeat."
        return StatusLine("warning", "Cannot tell", f"{figures} {advice}")
    return StatusLine("good", "Verdict", f"no detectable change. {figures}")


def _other_failure(comparison: RunComparison) -> str | None:
    """`ab` made the runs itself, so it also leads with a failure that is no regression."""
    titles = {"A": "A failed and B did not", "AB": "A and B both failed"}
    return None if comparison.rounds is None else titles.get(comparison.failed_sides)


def _changed(rows: pa.Table) -> np.ndarray:
    return np.isin(rows["verdict"].to_pylist(), ["slower", "faster"])


def _label(result: RunResult) -> str:
    repetitions = plural(result.repetitions, "repetition")
    return f"{result.folder or 'unsaved results'} (started {result.info.started}, {repetitions})"


def _sides(comparison: RunComparison) -> list[str]:
    if comparison.rounds is not None:
        each = plural(comparison.a.info.options["repeat"], "repetition")
        return [
            f"B is judged against the reference A. They ran in turn on the same nodes: "
            f"{plural(comparison.rounds, 'timed round')}, with fresh ranks and {each} in each run."
        ]
    return [f"A, the reference: {_label(comparison.a)}", f"B, judged against it: {_label(comparison.b)}"]


def _step(comparison: RunComparison) -> list[str]:
    if (step := comparison.step) is None:
        return []
    return [
        f"Step time: {format_time(step.b_us)} in B against {format_time(step.a_us)} in A, "
        f"{step.change_pct:+.1f}% (95% interval {step.low_pct:+.1f}% to {step.high_pct:+.1f}%). "
        "The verdict is on the time in calls, which includes waiting for late ranks."
    ]


def _drift(comparison: RunComparison) -> list[str]:
    assumed = f"Assumed: equal runs differ by up to {comparison.drift_pct:g}%, or by {TIMER_US:g} us a call."
    if comparison.rounds is None:
        return [f"{assumed} `rayreplay ab` measures that drift, and --drift sets it."]
    if comparison.rounds > 1:
        return [
            f"Measured: runs of the same side differed by up to {comparison.drift_pct:.1f}%. "
            "The interval comes from how B compared with A in each round."
        ]
    return [f"{assumed} One round cannot measure that drift."] if comparison.rounds else []


def _difference_table(comparison: RunComparison) -> TextTable:
    rows = [{"what": what, "a": a or "-", "b": b or "-"} for what, a, b in comparison.differences]
    headers = {"what": "what differed", "a": "A", "b": "B"}
    return TextTable(rows, [column(header, key, left=True) for key, header in headers.items()])


def kind_table(rows: pa.Table) -> TextTable:
    """The rows that changed, then those that weigh most."""
    order = np.lexsort((-array(rows, "share_pct"), ~_changed(rows)))
    shown = rows.take(np.sort(order[:_MAX_ROWS])).to_pylist()
    columns = [
        COLLECTIVE,
        column("comm", "comm"),
        NRANKS,
        SIZE,
        column("type", "datatype", left=True),
        CALLS,
        column("share", "share_pct", "{:.1f}%".format),
        column("A", "a_us", format_time),
        column("B", "b_us", format_time),
        column("B vs A", "change_pct", "{:+.1f}%".format),
        Column("interval", lambda row: f"{row['low_pct']:+.0f}% to {row['high_pct']:+.0f}%"),
        Column("change", lambda row: _SHORT.get(row["verdict"], f"B {row['verdict']}"), left=True),
    ]
    more = left_out(len(shown), len(rows), "kinds of call that changed or weigh most")
    return TextTable(shown, columns, more, optional=("type", "ranks", "calls", "A", "B"))


def _why_it_passes(comparison: RunComparison, fail_over_pct: float) -> str | None:
    """Why the exit status is 0 although B is, or may be, slower. Otherwise None."""
    total = comparison.total
    if comparison.regressed(fail_over_pct):
        return None
    if total.conclusion == "slower":
        return f"Exit status 0: the slowdown is within --fail-over {fail_over_pct:g}."
    if total.conclusion == "inconclusive" and total.high_pct > fail_over_pct:
        return f"Exit status 0: a slowdown of over {fail_over_pct:g}% is neither shown nor ruled out."
    return None


def print_comparison(console: Console, comparison: RunComparison, fail_over_pct: float) -> None:
    say = partial(print_line, console)
    for line in _sides(comparison):
        say(line, "bold", whole=True)
    console.print()
    _difference_table(comparison).print(console)
    kind_table(comparison.rows).print(console)
    if not comparison.differences:
        say("The runs had the same library, settings and nodes.")
    for line in comparison.warnings:
        say(line, "yellow")
    for line in (*_drift(comparison), *_step(comparison)):
        say(line)
    status = status_line(comparison)
    say(str(status), STYLES[status.level])
    if reason := _why_it_passes(comparison, fail_over_pct):
        say(reason, "yellow")


def comparison_html(comparison: RunComparison) -> str:
    level, title, sentence = status_line(comparison)
    parts = [
        paragraph_html(sentence, f"{title}:", level),
        *map(paragraph_html, _sides(comparison)),
        *(paragraph_html(line, "Note:", "warning") for line in comparison.warnings),
        text_table_html(_difference_table(comparison)),
        text_table_html(kind_table(comparison.rows)),
        *map(paragraph_html, [*_drift(comparison), *_step(comparison)]),
    ]
    return f"<div>{''.join(parts)}</div>"


def _or_null(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


def comparison_json(comparison: RunComparison, fail_over_pct: float) -> dict[str, Any]:
    total = {key: _or_null(value) for key, value in dataclasses.asdict(comparison.total).items()}
    return {
        "a": comparison.a.folder,
        "b": comparison.b.folder,
        "verdict": total.pop("conclusion"),
        **total,
        "regression": comparison.regressed(fail_over_pct),
        "message": str(status_line(comparison)),
        "drift_pct": _or_null(comparison.drift_pct),
        "rounds": comparison.rounds,
        "step": dataclasses.asdict(comparison.step) if comparison.step else None,
        "same_trace": comparison.same_trace,
        "differences": [difference._asdict() for difference in comparison.differences],
        "warnings": comparison.warnings,
        "rows": comparison.rows.to_pylist(),
    }
