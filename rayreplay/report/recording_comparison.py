"""A comparison of recordings in words, for the terminal, notebooks and `--json`."""

import dataclasses
from typing import Any

from rich.console import Console

from rayreplay.findings import name_ranks
from rayreplay.profiling.job_profile import JobProfile
from rayreplay.report import profile
from rayreplay.report.comparison import kind_table
from rayreplay.report.findings import STYLES
from rayreplay.report.notebook import paragraph_html, text_table_html
from rayreplay.report.overview import StatusLine
from rayreplay.report.text_table import Column, Row, TextTable, column, format_time, print_line
from rayreplay.results.recordings import Recorded, RecordingComparison
from rayreplay.units import first_few

_WHERE = {"transfers": "in transfers", "waiting": "in waiting", "between": "between the calls"}


def status_line(comparison: RecordingComparison) -> StatusLine:
    total = comparison.total
    figures = (
        f"{'A step takes' if comparison.whole_steps else 'The calls of a step take'} "
        f"{format_time(total.b_us)} in B against {format_time(total.a_us)} in A: {total.change_pct:+.1f}% "
        f"(95% interval {total.low_pct:+.1f}% to {total.high_pct:+.1f}%)."
    )
    if part := comparison.change_in:
        where = _WHERE[part]
        if part == "between" and comparison.parts["transfers"][0] is None:
            where += " or in transfers"
        sentence = f"the change is mostly {where}. {figures}"
        return StatusLine(
            "error" if total.change_pct > 0 else "good", f"B is {total.conclusion} than A", sentence
        )
    if total.conclusion == "inconclusive":
        return StatusLine("warning", "Cannot tell", f"the steps are too few or differ too much. {figures}")
    return StatusLine("good", "Verdict", f"no detectable change. {figures}")


def _name(side: Recorded) -> str | None:
    return first_few(side.inputs, 3) or None if isinstance(side, JobProfile) else side.folder


def _sides(comparison: RecordingComparison) -> list[str]:
    lines = []
    for label, side in (("A, the reference", comparison.a), ("B, judged against it", comparison.b)):
        what = (
            profile.headline(side) if isinstance(side, JobProfile) else f"a replay in {side.info.mode} mode"
        )
        lines.append(f"{label}: {_name(side) or 'unsaved'} ({what})")
    return lines


def _causes(comparison: RecordingComparison) -> list[str]:
    """The stragglers and slow groups of each side."""
    lines = []
    for label, side in (("A", comparison.a), ("B", comparison.b)):
        if isinstance(side, JobProfile):
            if late := side.lateness.stragglers:
                lines.append(f"In {label} the others wait for {name_ranks(one.rank for one in late)}.")
            lines += [
                f"In {label} transfers are slow among {name_ranks(one.ranks)}."
                for one in side.slow_groups[:3]
            ]
    return [f"{' '.join(lines)} `rayreplay profile` says more."] if lines else []


def _parts_table(comparison: RecordingComparison) -> TextTable:
    def change(row: Row) -> str:
        if row["a"] is None or row["b"] is None:
            return ""
        return f"{'-' if row['b'] < row['a'] else '+'}{format_time(abs(row['b'] - row['a']))}"

    rows = [
        {"part": profile.PART_NAMES[name], "a": a_us, "b": b_us}
        for name, (a_us, b_us) in comparison.parts.items()
        if a_us is not None or b_us is not None
    ]
    times = [column("A", "a", format_time), column("B", "b", format_time), Column("change", change)]
    return TextTable(rows, [column("a step on the average rank", "part", left=True), *times])


def _drift(comparison: RecordingComparison) -> str:
    return f"Assumed: equal runs differ by up to {comparison.drift_pct:g}%. --drift sets that."


def print_comparison(console: Console, comparison: RecordingComparison, fail_over_pct: float) -> None:
    for line in _sides(comparison):
        print_line(console, line, "bold", whole=True)
    console.print()
    _parts_table(comparison).print(console)
    if len(comparison.rows):
        print_line(console, "Transfer times, without the wait for the last rank:")
        kind_table(comparison.rows).print(console)
    for line in (*comparison.warnings, *_causes(comparison)):
        print_line(console, line, "yellow")
    print_line(console, _drift(comparison))
    status = status_line(comparison)
    print_line(console, str(status), STYLES[status.level])
    if comparison.total.conclusion == "slower" and not comparison.regressed(fail_over_pct):
        print_line(console, f"Exit status 0: the slowdown is within --fail-over {fail_over_pct:g}.", "yellow")


def comparison_html(comparison: RecordingComparison) -> str:
    level, title, sentence = status_line(comparison)
    parts = [
        paragraph_html(sentence, f"{title}:", level),
        *map(paragraph_html, [*_sides(comparison), *_causes(comparison)]),
        *(paragraph_html(line, "Note:", "warning") for line in comparison.warnings),
        text_table_html(_parts_table(comparison)),
        text_table_html(kind_table(comparison.rows)),
        paragraph_html(_drift(comparison)),
    ]
    return f"<div>{''.join(parts)}</div>"


def comparison_json(comparison: RecordingComparison, fail_over_pct: float) -> dict[str, Any]:
    """The keys of a comparison of replays, and `change_in` and `parts`."""
    total = dataclasses.asdict(comparison.total)
    return {
        "a": _name(comparison.a),
        "b": _name(comparison.b),
        "verdict": total.pop("conclusion"),
        **total,
        "change_in": comparison.change_in,
        "parts": {name: {"a_us": a_us, "b_us": b_us} for name, (a_us, b_us) in comparison.parts.items()},
        "regression": comparison.regressed(fail_over_pct),
        "message": str(status_line(comparison)),
        "drift_pct": comparison.drift_pct,
        "rounds": None,
        "same_trace": None,
        "differences": [],
        "warnings": comparison.warnings,
        "rows": comparison.rows.to_pylist(),
    }
