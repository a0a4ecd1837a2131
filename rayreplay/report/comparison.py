"""A comparison in words, for the terminal, notebooks and `--json`. Each of them says which run is which."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console

from rayreplay.columns.tables import array
from rayreplay.report.cells import (
    Column,
    TextTable,
    column,
    format_time,
    left_out,
    print_cells,
    print_line,
    tabulate,
)
from rayreplay.report.notebook import cells_html, paragraph_html
from rayreplay.report.overview import COLLECTIVE, NRANKS, SIZE, STYLES, RunStatus
from rayreplay.results.comparison import TIMER_US, Contrast
from rayreplay.results.result import RunResult
from rayreplay.units import plural

_MOST_ROWS = 25
_SHORT = {"no detectable change": "none seen", "inconclusive": "unclear"}


def verdict(contrast: Contrast) -> RunStatus:
    total = contrast.total
    figures = (
        f"B takes {total.change_pct:+.1f}% time against A (95% interval {total.low_pct:+.1f}% to "
        f"{total.high_pct:+.1f}%): {format_time(total.b_us)} against {format_time(total.a_us)} for the trace."
    )
    if changed := int(_changed(contrast).sum()):
        figures += f" Changed on their own: {changed:,} of {plural(len(contrast.rows), 'kind')} of call."
    if contrast.broke:
        return RunStatus("error", contrast.broke, f"Speed: {total.verdict}. {figures}")
    if total.verdict == "slower":
        return RunStatus("error", "B is slower than A", figures)
    if total.verdict == "faster":
        return RunStatus("good", "B is faster than A", figures)
    if total.verdict == "inconclusive":
        repeat = max(20, 4 * min(contrast.a.repetitions, contrast.b.repetitions))
        advice = f"The timings are too few or too noisy: run both with more repetitions (--repeat {repeat})."
        return RunStatus("warning", "Cannot tell", f"{figures} {advice}")
    return RunStatus("good", "RunStatus", f"no detectable change. {figures}")


def _changed(contrast: Contrast) -> np.ndarray:
    return np.isin(contrast.rows["verdict"].to_pylist(), ["slower", "faster"])


def _label(record: RunResult) -> str:
    started = f"started {record.run['started']}, " if "started" in record.run else ""
    return f"{record.folder or 'unsaved results'} ({started}{plural(record.repetitions, 'repetition')})"


def _sides(contrast: Contrast) -> list[str]:
    return [f"A, the reference: {_label(contrast.a)}", f"B, judged against it: {_label(contrast.b)}"]


def _assumption(contrast: Contrast) -> str:
    return (
        f"Assumed: equal runs differ by up to {contrast.drift_pct:g}%, or by {TIMER_US:g} us a call. "
        "Repetitions within a run cannot show that drift; set it with --drift."
    )


def _difference_cells(contrast: Contrast) -> TextTable:
    rows = [{"what": what, "a": a or "-", "b": b or "-"} for what, a, b in contrast.differences]
    heads = {"what": "what differed", "a": "A", "b": "B"}
    return tabulate(rows, [column(head, key, left=True) for key, head in heads.items()])


def _row_cells(contrast: Contrast) -> TextTable:
    """The rows that changed, then those that weigh most."""
    rows = contrast.rows
    shown = np.sort(np.lexsort((-array(rows, "share_pct"), ~_changed(contrast)))[:_MOST_ROWS])
    columns = [
        COLLECTIVE,
        column("comm", "comm"),
        NRANKS,
        SIZE,
        column("type", "datatype", left=True),
        column("calls", "calls", "{:,}".format),
        column("share", "share_pct", "{:.1f}%".format),
        column("A", "a_us", format_time),
        column("B", "b_us", format_time),
        column("B vs A", "change_pct", "{:+.1f}%".format),
        Column("interval", lambda row: f"{row['low_pct']:+.0f}% to {row['high_pct']:+.0f}%"),
        Column("change", lambda row: _SHORT.get(row["verdict"], f"B {row['verdict']}"), left=True),
    ]
    more = left_out(len(shown), len(rows), "kinds of call that changed or weigh most")
    return tabulate(rows.take(shown).to_pylist(), columns, more, spare=("type", "ranks", "calls", "A", "B"))


def _why_it_passes(contrast: Contrast, fail_over_pct: float) -> str | None:
    """Where the verdict alone might suggest another exit status."""
    total = contrast.total
    if contrast.regressed(fail_over_pct):
        return None
    if total.verdict == "slower":
        return f"Exit status 0: the slowdown is within --fail-over {fail_over_pct:g}."
    if total.verdict == "inconclusive" and total.high_pct > fail_over_pct:
        return f"Exit status 0: a slowdown of over {fail_over_pct:g}% is neither shown nor ruled out."
    return None


def print_comparison(console: Console, contrast: Contrast, fail_over_pct: float) -> None:
    say = partial(print_line, console)
    for line in _sides(contrast):
        say(line, "bold", whole=True)
    console.print()
    print_cells(console, _difference_cells(contrast))
    print_cells(console, _row_cells(contrast))
    if not contrast.differences:
        say("The runs had the same library, settings and nodes.")
    for line in contrast.warnings:
        say(line, "yellow")
    say(_assumption(contrast))
    level, title, sentence = verdict(contrast)
    say(f"{title}: {sentence}", STYLES[level])
    if reason := _why_it_passes(contrast, fail_over_pct):
        say(reason, "yellow")


def comparison_html(contrast: Contrast) -> str:
    level, title, sentence = verdict(contrast)
    parts = [
        paragraph_html(sentence, f"{title}:", level),
        *map(paragraph_html, _sides(contrast)),
        *(paragraph_html(line, "Note:", "warning") for line in contrast.warnings),
        cells_html(_difference_cells(contrast)),
        cells_html(_row_cells(contrast)),
        paragraph_html(_assumption(contrast)),
    ]
    return f"<div>{''.join(parts)}</div>"


def comparison_json(contrast: Contrast, fail_over_pct: float) -> dict[str, Any]:
    _, title, sentence = verdict(contrast)
    return {
        "a": contrast.a.folder,
        "b": contrast.b.folder,
        **dataclasses.asdict(contrast.total),
        "regression": contrast.regressed(fail_over_pct),
        "message": f"{title}: {sentence}",
        "drift_pct": contrast.drift_pct,
        "same_trace": contrast.same_trace,
        "differences": [difference._asdict() for difference in contrast.differences],
        "warnings": contrast.warnings,
        "rows": contrast.rows.to_pylist(),
    }
