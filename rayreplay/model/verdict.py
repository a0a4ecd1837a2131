"""A `Verdict`: how one run of a job ended, who is at fault, and what to do about it."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from rayreplay.findings import Location

Outcome = Literal["failed", "stopped", "no_fault"]
"""`stopped`: from outside, with nothing wrong before. `no_fault`: in what the input shows."""

Cause = Literal[
    "exception",
    "out_of_memory",
    "gpu_error",
    "gpu_stuck",
    "killed",
    "node_lost",
    "network",
    "setup",
    "stalled",  # a rank stopped making calls
    "mismatch",
    "deadlock",
    "unknown",
]
Action = Literal["drain", "fix_job", "retry", "investigate", "none"]


@dataclass(frozen=True, kw_only=True)
class Evidence(Location):
    """One event or call that a verdict rests on, and its place in the input."""

    text: str
    """As the input has it, so it must be escaped before it is shown. For a call, a description."""
    time_us: float | None = None
    """Since the Unix epoch, by its own host's clock."""


@dataclass(frozen=True, kw_only=True)
class Wait:
    """Ranks that wait in one place."""

    ranks: tuple[int, ...]
    waits_for: tuple[int, ...]
    """Empty if the input does not show for whom."""
    place: str
    """Such as `AllReduce 4,812 of process group 0`."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The answer for one run. Ranks are global."""

    outcome: Outcome = "no_fault"
    cause: Cause | None = None
    """None unless the run failed. With several independent faults, that of the first."""
    culprits: tuple[int, ...] = ()
    """The ranks that the evidence shows to be at fault."""
    hosts: tuple[str, ...] = ()
    """Their hosts, or the hosts at fault where no rank is: names, else addresses."""
    suspects: tuple[int, ...] = ()
    """Where there is no culprit, the ranks among which the cause lies."""
    action: Action = "none"
    message: str = "No fault found."
    """One sentence."""
    run: int = 1
    """Which run of the input this is, as `--run` numbers them."""
    rule: str | None = None
    """The id of the rule that decided."""
    evidence: tuple[Evidence, ...] = ()
    """The lines that show it, the most telling first."""
    waiting: tuple[int, ...] = ()
    """Ranks that were held up or brought down. If anyone is blamed or suspected, these did nothing wrong."""
    waits: tuple[Wait, ...] = ()
    """Who waits for whom."""
    advice: str = ""
    """What to do. Where the evidence cannot choose, the setting or experiment that would decide."""
    assumed: tuple[str, ...] = ()
    """What the verdict takes for granted, a sentence each."""
    examined: tuple[str, ...] = ()
    """What was looked at, such as `1,204 calls of 8 ranks`."""
    first_error: Evidence | None = None
    """The first error or timeout, which is the moment of failure. It may be a victim's."""

    def to_dict(self) -> dict[str, Any]:
        """The verdict as `--json` prints it."""
        return msgspec.json.decode(msgspec.json.encode(self))
