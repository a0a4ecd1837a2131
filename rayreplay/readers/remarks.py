"""Turns something that is true of many calls, such as "sum is assumed", into a single finding."""

from collections import Counter
from dataclasses import dataclass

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


class Remarks:
    """For each remark: how many calls it applies to, where the first one is, and a few examples."""

    def __init__(self) -> None:
        self._calls: Counter[Remark] = Counter()
        self._first: dict[Remark, tuple[Location, list[str]]] = {}
        self._others: list[Finding] = []

    def count(self, remark: Remark, file: str, line: int | None, detail: str = "", *, calls: int = 1) -> None:
        """Note that the remark applies to more calls, the first of them at `line`."""
        if remark not in self._first:
            self._first[remark] = Location(file=file, line=line), []
        self._add(remark, calls, [detail] if detail else [])

    def update(self, other: "Remarks") -> None:
        """Add what was counted in another file."""
        self._others += other._others
        for remark, (location, details) in other._first.items():
            self._first.setdefault(remark, (location, []))
            self._add(remark, other._calls[remark], details)

    def _add(self, remark: Remark, calls: int, details: list[str]) -> None:
        self._calls[remark] += calls
        kept = self._first[remark][1]
        kept[:] = list(dict.fromkeys(kept + details))[:_MOST_DETAILS]

    def report(self, finding: Finding) -> None:
        """Add a finding that is not counted."""
        self._others.append(finding)

    def findings(self) -> tuple[Finding, ...]:
        counted = (
            Finding(
                rule=remark.rule,
                kind=remark.kind,
                severity=remark.severity,
                message=remark.text.format(calls=plural(self._calls[remark], "call")),
                locations=(location,),
                details=tuple(details),
            )
            for remark, (location, details) in self._first.items()
        )
        return (*self._others, *counted)
