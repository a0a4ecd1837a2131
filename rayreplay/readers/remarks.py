"""Counts the calls to which a remark applies, so that each remark becomes one finding."""

from collections import Counter
from dataclasses import dataclass

from rayreplay.findings import Finding, FindingKind, Location, Severity
from rayreplay.units import plural

_MOST_DETAILS = 8


@dataclass(frozen=True)
class Remark:
    """A finding in the making. `{calls}` in its text stands for `1 call`, `2 calls` and so on."""

    rule: str
    kind: FindingKind
    severity: Severity
    text: str


class Remarks:
    """The remarks of one reading, each with its count, its first place and a few examples."""

    def __init__(self) -> None:
        self._calls: Counter[Remark] = Counter()
        self._first: dict[Remark, tuple[Location, list[str]]] = {}
        self._others: list[Finding] = []

    def count(self, remark: Remark, file: str, line: int | None, detail: str = "", *, calls: int = 1) -> None:
        """Note that the remark applies to more calls, the first of them at `line`."""
        if remark not in self._first:
            self._first[remark] = Location(file=file, line=line), []
        self._calls[remark] += calls
        details = self._first[remark][1]
        if detail and len(details) < _MOST_DETAILS and detail not in details:
            details.append(detail)

    def report(self, finding: Finding) -> None:
        """Add a finding that stands by itself."""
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
