"""Findings on a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from rayreplay.findings import Finding, Location, name_ranks
from rayreplay.report.text_table import one_line
from rayreplay.units import plural, printable

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan", "good": "bold green"}
_MAX_FINDINGS, _MAX_DETAILS, _MAX_LOCATIONS = 10, 16, 4


def print_findings(console: Console, findings: Sequence[Finding], *, verbose: bool = False) -> None:
    """Each finding with its ranks, evidence and locations. Unless `verbose`, long lists are cut."""
    shown = findings if verbose else findings[:_MAX_FINDINGS]
    for finding in shown:
        title = Text.assemble((f"{finding.severity} [{finding.kind}]", STYLES[finding.severity]), " ")
        console.print(title + Text(printable(finding.message)))
        for line in finding_lines(finding, verbose):
            # Left unwrapped, so that columns stay aligned and a path can be copied.
            console.print(Text(f"    {printable(line)}"), soft_wrap=True)
        console.print()
    if hidden := findings[len(shown) :]:
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in hidden))
        console.print(f"{plural(len(hidden), 'more finding')} ({kinds}): --verbose lists them.\n")


def finding_lines(finding: Finding, verbose: bool) -> list[str]:
    """What is shown under a finding's message: ranks, evidence and locations."""
    lines = []
    if finding.culprits:
        lines.append(f"culprit: {name_ranks(finding.culprits)}")
    if finding.waiting:
        lines.append(f"waiting: {name_ranks(finding.waiting)}")
    details = [line for detail in finding.details for line in detail.split("\n")]
    places = [f"at {_place(at)}" for at in finding.locations if at.file or at.line or at.host]
    for items, most, noun in ((details, _MAX_DETAILS, "line"), (places, _MAX_LOCATIONS, "place")):
        if verbose or len(items) <= most + 1:
            lines += items
        else:
            lines += [*items[:most], f"... and {plural(len(items) - most, f'more {noun}')} (--verbose)"]
    return lines


def _place(location: Location) -> str:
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
