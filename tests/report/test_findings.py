"""Findings on a terminal."""

from dataclasses import replace

from rayreplay.findings import Finding, Location
from rayreplay.report.console import console
from rayreplay.report.findings import print_findings

LONG = Finding(
    kind="damaged",
    severity="warning",
    message="Torn.",
    details=tuple(f"evidence {number}" for number in range(40)),
    locations=tuple(Location(file="job.log", line=number) for number in range(1, 31)),
)


def printed(capsys, findings, **options):
    print_findings(console(), findings, **options)
    return capsys.readouterr().out


def test_what_is_cut_short_is_counted(capsys):
    text = printed(capsys, [LONG] * 13)
    assert text.count("warning [damaged] Torn.") == 10
    assert "24 more lines" in text and "26 more places" in text
    assert "3 more findings (damaged)" in text


def test_verbose_cuts_nothing(capsys):
    text = printed(capsys, [LONG] * 13, verbose=True)
    assert (text.count("evidence 39"), text.count("at job.log:30"), "more" in text) == (13, 13, False)


def test_a_name_cannot_start_a_line_of_its_own(capsys):
    place = Location(rank=2, host="n1", pid=41, file="a\nNo fault found.", line=7)
    finding = Finding(kind="missing", severity="error", message="[b]x", culprits=(2,), locations=(place,))
    assert printed(capsys, [finding]).splitlines() == [
        "error [missing] [b]x",
        "    culprit: rank 2",
        "    at a\\nNo fault found.:7 (rank 2, host n1, pid 41)",
        "",
    ]


def test_a_brief_list_has_each_rules_first_warning_and_every_error(capsys):
    error, other = replace(LONG, severity="error"), replace(LONG, rule="other", message="Other.")
    print_findings(console(), [error, error, *[LONG] * 6, other], brief=True)
    text = capsys.readouterr().out
    assert [text.count(start) for start in ("error [", "warning [damaged] Torn.", "Other.")] == [2, 1, 1]
    assert "5 more findings" in text
