"""Shrinks a trace while `check` still has the same finding. It needs neither Ray nor a GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np

from rayreplay.columns.tables import array, text_in
from rayreplay.errors import InputError
from rayreplay.experiments.shrink.candidates import SearchSpace
from rayreplay.experiments.shrink.outcome import Smallest
from rayreplay.experiments.shrink.search import Candidate
from rayreplay.findings import Finding
from rayreplay.model.plan import Plan
from rayreplay.results.schema import FAULTY

_FEW_RANKS, _FEW_CALLS = 4, 10


def shrink_by_check(plan: Plan, say: Callable[[str], None]) -> Smallest:
    if plan.verdict.outcome != "failed":
        raise InputError(
            "there is nothing to shrink, since `check` finds no fault in this input. "
            "To keep a hang, a crash or wrong data that shows in a replay, add --replay"
        )
    # Calls that lost a record are left out on all ranks, so the smaller trace has no damage.
    intact = array(plan.group_calls, "call")[~text_in(plan.group_calls, "skipped", "damaged")]
    candidates = SearchSpace(plan, intact)
    goal, whole, failure = _Goal(plan, candidates), candidates.whole, None
    say(f"Keeping: {goal.finding.message}")
    likely, exactly = _likely_calls(plan, goal.finding), partial(goal.is_met, exactly=True)
    try:
        candidates.search(whole, exactly, likely, say)
        # Where two ranks disagree, `check` blames the one that breaks the job's repetition. The search above
        # keeps other ranks to show that repetition. The earlier calls of those two may show it as well.
        parties = {at.rank for at in goal.finding.locations if at.rank is not None}
        start = whole._replace(ranks=tuple(sorted(parties.union(goal.finding.culprits))))
        if len(start.ranks) < len(candidates.best.ranks) and exactly(start):
            candidates.search(start, exactly, (), say)
        if len(candidates.best.ranks) > _FEW_RANKS or len(candidates.best.calls) > _FEW_CALLS:
            candidates.search(whole, partial(goal.is_met, exactly=False), likely, say)
    except KeyboardInterrupt as interrupt:
        failure = interrupt
    best = candidates.best
    found = first_error(candidates.plan(best))
    assert found is not None
    return Smallest(
        job=candidates.job(best), ranks=best.ranks, fault=found, original=goal.finding, failure=failure
    )


def first_error(plan: Plan | None) -> Finding | None:
    findings = plan.findings if plan else ()
    return next((finding for finding in findings if finding.severity == "error"), None)


class _Goal:
    """The finding to keep: the first error that the calls show without the job's other output."""

    def __init__(self, plan: Plan, candidates: SearchSpace) -> None:
        alone = candidates.plan(candidates.whole) if len(plan.tasks) else None
        found = first_error(alone)
        if alone is None or found is None or not _agrees(found, alone, plan):
            replay = ", and --replay looks for a fault in a replay" if len(plan.tasks) else ""
            raise InputError(
                "there is nothing to shrink, since the job's calls alone do not show its failure: "
                f"{plan.verdict.message}\n`rayreplay convert` packs the whole input into one file{replay}"
            )
        self.finding, self._blamed, self._candidates = found, set(alone.verdict.culprits), candidates

    def is_met(self, candidate: Candidate, *, exactly: bool) -> bool:
        """Whether the candidate's first error is of the same kind, with no new culprit.

        `exactly` also asks for the same rule and the same culprits. Without it a culprit may become a
        suspect, as when only two ranks are left to disagree.
        """
        wanted, ranks = self.finding, candidate.ranks
        kept = set(wanted.culprits or wanted.suspects or ranks).intersection(ranks)
        # With no culprit, keep two ranks: any call that never finished would do as the fault of one.
        if not kept or (not wanted.culprits and len(ranks) < 2):
            return False
        smaller = self._candidates.plan(candidate)
        found = first_error(smaller)
        if smaller is None or found is None or found.kind != wanted.kind:
            return False
        # Without the call that it waits in, a rank seems to have stopped by itself, and would be blamed.
        if not self._blamed.issuperset(ranks[rank] for rank in smaller.verdict.culprits):
            return False
        culprits, suspects = ({ranks[rank] for rank in each} for each in (found.culprits, found.suspects))
        if not wanted.culprits:
            return found.rule == wanted.rule and not culprits and suspects.issubset(wanted.suspects)
        return (found.rule, culprits) == (wanted.rule, kept) if exactly else kept <= culprits | suspects


def _agrees(found: Finding, alone: Plan, plan: Plan) -> bool:
    """Whether the calls alone blame nobody new, and show what the whole input does."""
    rules = {finding.rule for finding in plan.findings if finding.severity == "error"}
    is_known = bool(found.culprits) or found.rule in rules
    return is_known and set(alone.verdict.culprits).issubset(plan.verdict.culprits)


def _likely_calls(plan: Plan, finding: Finding) -> list[int]:
    """The group calls whose lines the finding points at. For an input without lines, all faulty ones."""
    rank, line = array(plan.tasks, "rank"), array(plan.tasks, "line")
    shown = np.zeros(len(plan.tasks), bool)
    for at in finding.locations:
        if at.line is not None:
            shown |= (rank == at.rank) & (line == at.line)
    if shown.any():
        return array(plan.tasks, "call")[shown].tolist()
    return array(plan.group_calls, "call")[text_in(plan.group_calls, "skipped", *FAULTY)].tolist()
