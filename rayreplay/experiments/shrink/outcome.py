"""What a search ends with."""

from dataclasses import dataclass

from rayreplay.findings import Finding
from rayreplay.model.job import Job
from rayreplay.model.options import Options
from rayreplay.model.run_info import RunInfo


@dataclass(frozen=True, kw_only=True)
class ReplayFault:
    """How the smallest job failed when it was replayed."""

    status: str
    """`wrong_data`, `hung` or `crashed`."""
    message: str
    call: int | None
    """The group call that the message names."""
    info: RunInfo
    """What it ran on."""
    options: Options
    """The options that replay the job, with enough repetitions to show a fault that comes and goes."""


@dataclass(frozen=True, kw_only=True)
class Smallest:
    job: Job
    ranks: tuple[int, ...]
    """For each rank of the job, its number before the search."""
    fault: Finding | ReplayFault
    original: Finding | None = None
    """The finding of `check` before the search."""
    reproduced: bool | None = None
    """Whether one more replay showed the fault again. None if there was none."""
    failure: BaseException | None = None
    """What ended the search early, such as Ctrl-C."""
