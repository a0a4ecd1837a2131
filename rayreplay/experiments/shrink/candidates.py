"""Turns the search's candidates into jobs, and keeps the smallest that has failed so far."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rayreplay.columns.tables import array
from rayreplay.diagnose.plan import build_plan
from rayreplay.experiments.shrink.search import Candidate, Fails, smaller_candidates
from rayreplay.model.job import Job
from rayreplay.model.plan import Plan
from rayreplay.transform import cap_sizes
from rayreplay.transform.subset import subset
from rayreplay.units import format_size, plural

_CALLS_PER_RANK = 4


class TraceSize(NamedTuple):
    ranks: int
    calls: int
    """Group calls."""
    bytes: int
    """The sum of their sizes."""

    def __str__(self) -> str:
        return f"{plural(self.ranks, 'rank')}, {plural(self.calls, 'group call')}, {format_size(self.bytes)}"


def size_of(plan: Plan) -> TraceSize:
    total = int(array(plan.group_calls, "size_bytes").sum())
    return TraceSize(len(plan.ranks), len(plan.group_calls), total)


class SearchSpace:
    """The parts of one plan. `calls` are the group calls that may be in them."""

    def __init__(self, plan: Plan, calls: np.ndarray) -> None:
        self._plan = plan
        self.whole = Candidate(tuple(range(len(plan.ranks))), tuple(calls.tolist()))
        self.best = self.whole

    def job(self, candidate: Candidate) -> Job:
        job = subset(self._plan, candidate.ranks, candidate.calls)
        if candidate.max_bytes is None:
            return job
        capped = cap_sizes(build_plan(job), candidate.max_bytes)
        return subset(capped, range(len(capped.ranks)), array(capped.group_calls, "call"))

    def plan(self, candidate: Candidate) -> Plan | None:
        """None if no call is left, as when every Send has lost its receiver."""
        job = self.job(candidate)
        return build_plan(job) if len(job.tasks) else None

    def search(
        self, start: Candidate, fails: Fails, likely: Sequence[int], say: Callable[[str], None]
    ) -> None:
        """Shrink a candidate that fails. `best` follows each step, so that an interrupt loses nothing."""
        for found in smaller_candidates(start, fails, self._largest_bytes, likely):
            if _order(found) < _order(self.best):
                self.best = found
                capped = "" if found.max_bytes is None else f" of at most {format_size(found.max_bytes)}"
                ranks, calls = plural(len(found.ranks), "rank"), plural(len(found.calls), "group call")
                say(f"Still fails with {ranks} and {calls}{capped}")

    def _largest_bytes(self, candidate: Candidate) -> int:
        return int(array(build_plan(self.job(candidate)).group_calls, "size_bytes").max())


def _order(candidate: Candidate) -> tuple[float, ...]:
    """Smaller is better. A rank costs a GPU, so it weighs as much as several calls."""
    return _CALLS_PER_RANK * len(candidate.ranks) + len(candidate.calls), candidate.max_bytes or math.inf
