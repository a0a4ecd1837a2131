"""What `tune` found, in words, for the terminal and notebooks."""

import shlex
from functools import partial

from rich.console import Console

from rayreplay.experiments.tune.result import TUNER_ENV, VARIABLES_ENV, KindResult, TuneResult
from rayreplay.report.findings import STYLES
from rayreplay.report.notebook import paragraph_html, text_table_html
from rayreplay.report.overview import StatusLine
from rayreplay.report.text_table import TextTable, column, print_line
from rayreplay.results.comparison import Change
from rayreplay.units import plural

_LEGEND = "A choice reads algorithm/protocol/channels. The figure in brackets is the 95% interval."


def status_line(result: TuneResult) -> StatusLine:
    if result.verdict == "defaults":
        return StatusLine("good", "The defaults are best", "No candidate was shown to be faster.")
    if result.verdict == "inconclusive":
        return StatusLine("warning", "Cannot tell", "No gain was shown, and none was ruled out.")
    gains = []
    if result.change:
        rules = plural(len(result.rules), "rule")
        gains.append(f"With the tuner file's {rules}, the trace's time changes by {_change(result.change)}.")
    if result.variables_change:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in result.variables.items())
        gains.append(f"With only {variables}, it changes by {_change(result.variables_change)}.")
    return StatusLine("good", "Tuned", " ".join(gains))


def _change(change: Change) -> str:
    return f"{change.change_pct:+.1f}% ({change.low_pct:+.1f}% to {change.high_pct:+.1f}%)"


def _outcome(one: KindResult) -> str | None:
    if one.best is None:
        return "default is best" if one.ratios else None
    return "kept" if one.kept else "gain not shown" if one.change else "not confirmed"


def _table(result: TuneResult) -> TextTable:
    rows = [
        {
            "collective": one.kind.func.name,
            "size": one.kind.sizes,
            "ranks": one.kind.nranks,
            "nodes": one.kind.nodes,
            "calls": len(one.kind.calls),
            "share": f"{one.kind.share_pct:.1f}%",
            "default": one.default,
            "timed": len(one.ratios) if one.default else None,
            "best": one.best,
            "in the search": f"{one.ratios[one.best] - 1:+.1%}"
            if one.best in one.ratios and one.best
            else None,
            "on the trace": one.change and _change(one.change),
            "rule": _outcome(one),
        }
        for one in result.kinds
    ]
    left = ("collective", "default", "best", "rule")
    columns = [column(key, key, left=key in left) for key in rows[0]]
    return TextTable(rows, columns, optional=("timed", "calls", "in the search", "nodes", "default"))


def _usage(result: TuneResult) -> list[str]:
    if not result.folder:
        return []
    rules, variables = (shlex.quote(f"{result.folder}/{name}") for name in (TUNER_ENV, VARIABLES_ENV))
    lines = [f"To use the rules, with the folder at the same path on every node: source {rules}"] * bool(
        result.rules
    )
    if result.variables:
        lines.append(f"To use the variables{' instead' if result.rules else ''}: source {variables}")
    return [*lines, f"Every candidate's result is in {result.folder}/tune.json."]


def print_tuning(console: Console, result: TuneResult) -> None:
    say = partial(print_line, console)
    _table(result).print(console)
    if any(one.default for one in result.kinds):
        say(_LEGEND, "dim")
    for line in result.warnings:
        say(line, "yellow")
    status = status_line(result)
    say(str(status), STYLES[status.level])
    for line in _usage(result):
        say(line, whole=True)


def tuning_html(result: TuneResult) -> str:
    level, title, sentence = status_line(result)
    parts = [
        paragraph_html(sentence, f"{title}:", level),
        *(paragraph_html(line, "Note:", "warning") for line in result.warnings),
        text_table_html(_table(result)),
        *map(paragraph_html, _usage(result)),
    ]
    return f"<div>{''.join(parts)}</div>"
