"""Turns something that is true of many calls, such as "sum is assumed", into a single finding."""

from dataclasses import dataclass, field

from rayreplay.columns.grouped import group_by
from rayreplay.findings import Finding, FindingKind, Location, Severity
from rayreplay.units import plural

_MOST_DETAILS = 8


@dataclass(frozen=True)
class Remark:
    """A template for a finding. `{calls}` in its text becomes `1 call`, `2 calls` and so on."""

    rule: str
    text: str
    kind: FindingKind = "assumed"
    severity: Severity = "note"


@dataclass
class Remarks:
    """What a reader has noticed so far."""

    others: list[Finding] = field(default_factory=list)
    """Findings that stand by themselves."""
    counted: list[tuple[Remark, str, int | None, str, int]] = field(default_factory=list)

    def count(self, remark: Remark, file: str, line: int | None, detail: str = "", *, calls: int = 1) -> None:
        """Note that the remark applies to more calls, the first of them at `line`."""
        self.counted.append((remark, file, line, detail, calls))

    def findings(self) -> tuple[Finding, ...]:
        """One finding for each remark, with its total, its first place and a few of its details."""
        found = list(self.others)
        for remark, rows in group_by(self.counted, lambda row: row[0]).items():
            _, files, lines, details, calls = zip(*rows, strict=True)
            finding = Finding(
                rule=remark.rule,
                kind=remark.kind,
                severity=remark.severity,
                message=remark.text.format(calls=plural(sum(calls), "call")),
                locations=(Location(file=files[0], line=lines[0]),),
                details=tuple(dict.fromkeys(filter(None, details)))[:_MOST_DETAILS],
            )
            found.append(finding)
        return tuple(found)
