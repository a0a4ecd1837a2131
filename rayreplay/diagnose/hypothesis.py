"""What a rule returns."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum

from rayreplay.findings import UNKNOWN_RULE, FindingKind, Location, Severity
from rayreplay.model.verdict import Action, Cause, Wait

MOST_LINES = 8
"""The most lines of one sort in a finding: locations, steps of a cycle, warnings or stack frames."""


class Weight(IntEnum):
    """How directly the evidence shows a cause. Only the heaviest errors of a run keep their culprits."""

    NONE = 0
    """The job failed, and nothing more is known."""
    SYMPTOM = 1
    """The job failed, but this shows only victims: a timeout, or a call that nobody finishes."""
    ABSENCE = 2
    """A rank never arrives where others wait, and is not seen to wait anywhere else."""
    POINTER = 3
    """Others name the rank or its host, as in `Connection closed by remote peer gpu-7`."""
    CONFLICT = 4
    """Calls that were made cannot complete: they differ, or wait for each other in a cycle."""
    LOCAL_ERROR = 5
    """The rank itself fails for a reason that no other rank can have caused, such as a GPU error."""


@dataclass
class Hypothesis:
    """A possible finding, before it is ranked against the others. It names tasks and events by their rows."""

    kind: FindingKind
    message: str
    """Its first sentence becomes the verdict's message if it wins."""
    shown: list[int] = field(default_factory=list)
    """The tasks whose log lines the finding points at, the most telling first."""
    row: int = -1
    """A task of the call at which the fault shows. Of two faults in calls, the earlier is listed first."""
    culprits: Collection[int] = ()
    """Ranks that are all at fault."""
    waiting: set[int] = field(default_factory=set)
    severity: Severity = "error"
    """An error says that the job failed. Warnings and notes never decide a verdict."""
    details: list[str] = field(default_factory=list)
    suspects: Collection[int] = ()
    """In place of culprits: the fault lies with some of these ranks, and the input does not show which."""
    hosts: Collection[str] = ()
    """Hosts at fault, besides those of the culprits."""
    cause: Cause = "unknown"
    weight: Weight = Weight.SYMPTOM
    events: list[int] = field(default_factory=list)
    """The events whose lines show it, the most telling first. They are listed before `shown`."""
    locations: list[Location] = field(default_factory=list)
    """Places in the input that are neither a task nor an event."""
    waits: list[Wait] = field(default_factory=list)
    action: Action | None = None
    """This and `advice` replace what `diagnose/advice.py` says for the cause."""
    advice: str = ""
    assumed: list[str] = field(default_factory=list)
    holds_if_stopped: bool = False
    """It shows a hang even if the job was then stopped from outside, which leaves ragged ends."""
    rule: str = UNKNOWN_RULE
    """Filled in by `apply_rules`."""
