"""Findings on a terminal."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.report.text_table import one_line
from rayreplay.units import plural

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan", "good": "bold green"}
_MAX_FINDINGS, _MAX_DETAILS, _MAX_LOCATIONS = 10, 16, 4
_MAX_BRIEF_FINDINGS = 5
_LONGEST_LINE = 240


def print_findings(
    console: Console, findings: Sequence[Finding], *, verbose: bool = False, brief: bool = False
) -> None:
    """Each finding with its ranks, evidence and locations.

    Unless `verbose`, long lists are cut. If `brief`, only errors keep more than their first location, and
    a rule has only its first warning or note.
    """
    rows = list(range(len(findings)))
    if brief and not verbose:
        firsts = {findings[row].rule: row for row in reversed(rows) if findings[row].severity != "error"}
        rows = [row for row in rows if findings[row].severity == "error" or row in firsts.values()]
    shown = rows if verbose else rows[: _MAX_BRIEF_FINDINGS if brief else _MAX_FINDINGS]
    for finding in (findings[row] for row in shown):
        title = Text.assemble((f"{finding.severity} [{finding.kind}]", STYLES[finding.severity]), " ")
        print_paragraph(console, title, finding.message, indent=4)
        if brief and finding.severity != "error":
            finding = replace(finding, details=(), locations=finding.locations[:1])
        for line in finding_lines(finding, verbose):
            # Left unwrapped, so that columns stay aligned and a path can be copied.
            console.print(Text(f"    {one_line(line)}"), soft_wrap=True)
        console.print()
    if hidden := [] if verbose else [finding for row, finding in enumerate(findings) if row not in shown]:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in hidden))
        console.print(f"{plural(len(hidden), 'more finding')} ({kinds}): --verbose lists them.\n")


def print_paragraph(console: Console, lead: Text, text: str, *, indent: int) -> None:
    """`lead` and then the text, wrapped. Its later lines are indented, so none can pass for a verdict."""
    lines = textwrap.wrap(
        one_line(text),
        max(console.width, 40),
        initial_indent=" " * len(lead),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(lead + Text("\n".join(lines)[len(lead) :]), soft_wrap=True)


def finding_lines(finding: Finding, verbose: bool) -> list[str]:
    """What is shown under a finding's message: ranks, evidence and locations."""
    roles = {"culprit": finding.culprits, "suspect": finding.suspects, "waiting": finding.waiting}
    lines = [f"{role}: {name_ranks(ranks)}" for role, ranks in roles.items() if ranks]
    # The later lines of one detail, such as a traceback, are marked so that none can pass for a line of ours.
    details = [line for detail in finding.details for line in detail.replace("\n", "\n| ").split("\n")]
    places = [f"at {place(at)}" for at in finding.locations if at.file or at.line or at.host]
    for items, most, noun in ((details, _MAX_DETAILS, "line"), (places, _MAX_LOCATIONS, "place")):
        if verbose or len(items) <= most + 1:
            lines += items
        else:
            lines += [*items[:most], f"... and {plural(len(items) - most, f'more {noun}')} (--verbose)"]
    return lines


def shortened(line: str) -> str:
    """A line of a log, cut to about two lines of a terminal."""
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."


def place(location: Location) -> str:
    """`job.log:12 (rank 3, host n1, pid 41)`, with whatever is known of that."""
    known = {"rank": location.rank, "host": location.host, "pid": location.pid}
    who = ", ".join(f"{name} {value}" for name, value in known.items() if value is not None)
    where = file_and_line(location.file, location.line)
    return one_line(f"{where} ({who})" if where and who else where or who)


def file_and_line(file: str | None, line: int | None) -> str:
    """`job.log:12`, as editors and terminals take it."""
    if line is None:
        return file or ""
    return f"{file}:{line}" if file else f"line {line}"
