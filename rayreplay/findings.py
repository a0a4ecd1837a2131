"""Something wrong or assumed, as typed data."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import msgspec
from typing_extensions import Self

FindingKind = Literal[
    "missing",
    "mismatch",
    "deadlock",
    "damaged",
    "partial",
    "assumed",
    "unsupported",
    "stuck",
    "wrong_data",
    "crashed",
    "network",
    "setup",
    "slow",
    "stopped",
]
Severity = Literal["error", "warning", "note"]
UNKNOWN_RULE = "unknown"
"""The rule of a finding that was stored without one."""


@dataclass(frozen=True, kw_only=True)
class Location:
    """A place in the input. A field is None where the input does not say."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, doubt or assumption. Ranks are global."""

    rule: str = field(default=UNKNOWN_RULE, compare=False)
    """The stable id of what produced it, such as `skipped-call`. Sentences may be reworded; ids stay."""
    kind: FindingKind
    severity: Severity
    message: str
    culprits: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    """Ranks that are held up by the culprits and did nothing wrong."""
    suspects: tuple[int, ...] = ()
    """Where there is no culprit, the ranks among which the cause lies."""
    locations: tuple[Location, ...] = ()
    details: tuple[str, ...] = ()
    """Evidence, a line of plain text each: the differing calls, a cycle, warnings, stack frames."""

    def to_dict(self) -> dict[str, Any]:
        """The finding as `--json` prints it."""
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Raises `ValueError`, naming the key, if a value has the wrong type."""
        return msgspec.convert(data, cls)


def without_repeats(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Each finding once, where it first appears. A copy with a rule replaces one that was stored without."""
    kept: dict[Finding, Finding] = {}
    for finding in findings:
        if finding not in kept or kept[finding].rule == UNKNOWN_RULE:
            kept[finding] = finding
    return tuple(kept.values())


def rank_ranges(ranks: Iterable[int], *, most: int = 12) -> str:
    """Ranks as `0-3, 7`, cut after `most` ranges."""
    ranges: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if ranges and ranges[-1][1] == rank - 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges[:most])
    more = sum(last - first + 1 for first, last in ranges[most:])
    return f"{text} and {more:,} more" if more else text


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2`, for use in a sentence."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {rank_ranges(distinct)}"
