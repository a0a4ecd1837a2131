"""What a rule returns."""

from collections.abc import Collection
from dataclasses import dataclass, field

from rayreplay.findings import UNKNOWN_RULE, FindingKind, Severity

MOST_LINES = 8
"""The most lines of one sort in a finding: locations, steps of a cycle, warnings or stack frames."""


@dataclass
class Hypothesis:
    """A possible finding, before it is ranked against the others. It names tasks by their rows."""

    kind: FindingKind
    message: str
    shown: list[int]
    """The tasks whose log lines the finding points at, the most telling first."""
    row: int = -1
    """A task of the call at which the fault shows, which decides its place in the ranking. -1 for a
    remark on the job as a whole, which is listed after the faults."""
    culprits: Collection[int] = ()
    waiting: set[int] = field(default_factory=set)
    severity: Severity = "error"
    details: list[str] = field(default_factory=list)
    tie: bool = False
    """Only some of the culprits are at fault, and the log does not show which."""
    disputed: list[int] = field(default_factory=list)
    """The operations at issue, if the blame could also lie with another of their ranks."""
    at_end: bool = False
    """It is about where the ranks are when their logs end, so an earlier fault may have caused it."""
    rule: str = UNKNOWN_RULE
    """Filled in by `apply_rules`."""
