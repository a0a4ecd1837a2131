"""What `check` prints: the verdict, the other findings, the job's traffic, and the verdict once more."""

from collections import Counter
from typing import Any, get_args

from rich.console import Console
from rich.text import Text

from rayreplay.findings import Severity
from rayreplay.model.plan import Plan
from rayreplay.report import verdict
from rayreplay.report.diagnosis import print_overview, print_tasks, summary_json
from rayreplay.report.findings import STYLES, place, print_findings, print_paragraph, shortened
from rayreplay.report.text_table import one_line, print_line
from rayreplay.units import plural

_MAX_EVIDENCE, _MAX_DETAILS = 3, 10
_LABEL_WIDTH = 13


def check_json(plan: Plan) -> dict[str, Any]:
    runs = [run.to_dict() for run in plan.runs]
    return {"verdict": plan.verdict.to_dict(), "runs": runs, **summary_json(plan)}


def print_check(console: Console, plan: Plan, *, verbose: bool = False) -> None:
    explanation = verdict.explain(plan)
    style = STYLES[verdict.level(plan)]
    print_line(console, f"{verdict.title(plan)}.", style, whole=True)
    _print_explanation(console, explanation, verbose)
    verdict.runs_table(plan, verbose=verbose).print(console)
    for sentence in verdict.recurring_hosts(plan):
        print_line(console, sentence, STYLES["warning"])
        console.print()
    print_findings(console, explanation.other_findings, verbose=verbose, brief=not verbose)
    print_overview(console, plan, verbose=verbose)
    if verbose and len(plan.tasks):
        print_tasks(console, plan)
    severities = Counter(finding.severity for finding in plan.findings)
    counts = ", ".join(plural(severities[name], name) for name in get_args(Severity) if severities[name])
    last = Text(one_line(verdict.title(plan, complete=True)), style)
    console.print(last + Text(f" ({counts})." if counts else ".", "not bold default"), soft_wrap=True)


def _print_explanation(console: Console, explanation: verdict.Explanation, verbose: bool) -> None:
    if explanation.message:
        print_paragraph(console, Text("  "), explanation.message, indent=2)
        console.print()
    lines = []
    for evidence in explanation.evidence if verbose else explanation.evidence[:_MAX_EVIDENCE]:
        lines.append(Text(one_line(evidence.text if verbose else shortened(evidence.text))))
        if where := place(evidence):
            lines.append(Text(f"  at {where}", "dim"))
    details = explanation.details if verbose else [*map(shortened, explanation.details[:_MAX_DETAILS])]
    lines += [Text(one_line(detail)) for detail in details]
    if hidden := len(explanation.details) - len(details):
        lines.append(Text(f"... and {plural(hidden, 'more line')} (--verbose)", "dim"))
    for number, line in enumerate(lines):
        # Left unwrapped, so that columns stay aligned and a path can be copied.
        console.print(Text.assemble(_label("" if number else "evidence:"), line), soft_wrap=True)
    for label, sentence in explanation.facts:
        print_paragraph(console, _label(f"{label}:"), sentence, indent=_LABEL_WIDTH)
    console.print()


def _label(label: str) -> Text:
    return Text.assemble((f"  {label}".ljust(_LABEL_WIDTH), "bold"))
