"""From a job to its plan: match the tasks, diagnose the result, and mark what cannot be replayed."""

from typing import get_args

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import marked, runs_within
from rayreplay.columns.tables import replace
from rayreplay.diagnose.aftermath import without_aftermath
from rayreplay.diagnose.call_faults import order_call_faults
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.ranking import rank_hypotheses
from rayreplay.diagnose.rules import apply_rules
from rayreplay.diagnose.verdict import as_finding, as_hypothesis, reach_verdict
from rayreplay.findings import Finding, FindingKind, Severity, without_repeats
from rayreplay.match import match
from rayreplay.match.describe import describe
from rayreplay.match.loops import call_weights, check_loops
from rayreplay.match.matching import Matching
from rayreplay.match.ordering import Order, order_calls
from rayreplay.model.job import Job
from rayreplay.model.plan import Plan, Weights
from rayreplay.model.verdict import Verdict


def build_plan(job: Job) -> Plan:
    """Match the tasks across ranks, order them in group calls, and say what is wrong."""
    tasks, outline, weights, verdict, findings = _match_and_diagnose(job)
    return Plan(
        tasks=tasks,
        communicators=job.communicators,
        ranks=job.ranks,
        group_calls=describe(tasks, outline),
        findings=without_repeats(findings),
        events=job.events,
        verdict=verdict,
        runs=(verdict,),
        weights=weights,
    )


def verdict_on(job: Job) -> Verdict:
    """The verdict alone, which takes less work than a plan."""
    return _diagnose(job)[1]


def _diagnose(job: Job) -> tuple[JobFacts, Verdict, list[Finding]]:
    events = EventFacts(job)
    job = without_aftermath(events)
    matching = match(job)
    check_loops(matching)
    calls = JobFacts(matching)
    on_calls = order_call_faults(calls, apply_rules("check", calls)) if len(job.tasks) else []
    on_calls += [as_hypothesis(finding) for finding in job.findings if finding.severity == "error"]
    ranked = rank_hypotheses(events, on_calls, apply_rules("check_events", events))
    findings = [as_finding(events, calls.words, hypothesis) for hypothesis in ranked]
    findings += [finding for finding in job.findings if finding.severity != "error"]
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    return calls, reach_verdict(events, calls, ranked), findings


def _match_and_diagnose(job: Job) -> tuple[pa.Table, pa.Table, Weights | None, Verdict, list[Finding]]:
    """The tasks with their group, operation and call; each call's `step` and `skipped`; and the rest.

    The matching's arrays are freed on return, before `describe` makes its own. That lowers the peak memory.
    """
    facts, verdict, findings = _diagnose(job)
    matching = facts.matching

    # Operations that wait for each other go in one group call, so that a replay can reproduce the hang.
    pairs = [(each.operations[0], other) for each in facts.hang.deadlocks for other in each.operations[1:]]
    ties = np.array(pairs, np.int64).reshape(-1, 2).T
    rows, operations = matching.rows, matching.operations
    order = order_calls(rows, operations, matching.order.logged, ties) if pairs else matching.order

    group = runs_within(~order.joined, rows.opens_rank)
    tasks = replace(rows.job.tasks, group=group, operation=operations.of_row, call=order.call)
    skipped = _reasons_to_skip(matching, order, ties)
    outline = pa.table({"call": np.arange(len(order.step)), "step": order.step, "skipped": skipped})
    weights = None if job.weights is None else Weights(rows.weights, call_weights(rows.weights, order.call))
    return tasks, outline, weights, verdict, findings


def _reasons_to_skip(matching: Matching, order: Order, ties: np.ndarray) -> pa.Array:
    """By group call: why it cannot be replayed, or null. Where several reasons hold, the last one wins."""
    operations = matching.operations
    reasons: dict[FindingKind, np.ndarray] = {
        "partial": operations.partial,
        "damaged": matching.damaged,
        "missing": operations.incomplete,
        "mismatch": matching.differs,
        "deadlock": matching.cyclic | marked(ties.ravel(), operations.size),
    }
    reason = np.full(len(order.step), -1, np.int32)
    for code, mask in enumerate(reasons.values()):
        reason[order.call[operations.first_row[mask]]] = code
    return pa.DictionaryArray.from_arrays(pa.array(reason, mask=reason < 0), list(reasons))
