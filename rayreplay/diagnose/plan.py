"""From a job's tasks to its group calls and findings."""

from collections.abc import Mapping
from typing import get_args

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import runs_within
from rayreplay.columns.tables import replace
from rayreplay.diagnose import diagnose
from rayreplay.diagnose.alibis import check_alibis
from rayreplay.diagnose.evidence import Evidence
from rayreplay.diagnose.notes import assumed_groups
from rayreplay.findings import Finding, FindingKind, Severity
from rayreplay.match.channels import Channels
from rayreplay.match.describe import describe
from rayreplay.match.grouping import logged_groups
from rayreplay.match.losses import Losses
from rayreplay.match.matching import Operations
from rayreplay.match.ordering import NO_TIES, Order, order_calls
from rayreplay.match.patterns import recognise_patterns
from rayreplay.match.realign import realign
from rayreplay.match.relocate import relocate_gaps
from rayreplay.match.rows import TaskColumns
from rayreplay.model.job import Job
from rayreplay.model.plan import GROUP_CALLS, Plan


def build_plan(job: Job) -> Plan:
    """Match the tasks across ranks, order them in group calls, and say what is wrong."""
    tasks, group_calls, findings = job.tasks, GROUP_CALLS.empty_table(), [*job.findings]
    if len(tasks):
        tasks, outline, findings[:0] = _place_tasks(TaskColumns(job))
        group_calls = describe(tasks, outline)
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    return Plan(
        tasks=tasks,
        communicators=job.communicators,
        ranks=job.ranks,
        group_calls=group_calls,
        findings=tuple(dict.fromkeys(findings)),
    )


def _place_tasks(rows: TaskColumns) -> tuple[pa.Table, pa.Table, list[Finding]]:
    """The tasks with `group`, `operation` and `call`; each call's `step` and `skipped`; the findings."""
    losses, logged = Losses(rows), logged_groups(rows)
    operations = Operations(rows, Channels(rows))
    alignment = realign(rows, losses, operations)
    if alignment.gapped:
        operations = Operations(rows, operations.channels, alignment.gapped)

    def arrange(operations: Operations, ties: np.ndarray = NO_TIES) -> Order:
        joined = logged.joined | recognise_patterns(rows, operations, logged)
        return order_calls(rows, operations, logged._replace(joined=joined), ties)

    operations, order = relocate_gaps(rows, losses, operations, arrange(operations), arrange)
    if operations.gapped:
        operations = check_alibis(Evidence(rows, operations, order), losses, alignment.muddled)
    evidence = Evidence(rows, operations, order)
    diagnosis = diagnose(evidence, alignment, losses)
    findings = diagnosis.findings + assumed_groups(evidence, logged)
    if diagnosis.ties.size:
        order = arrange(operations, diagnosis.ties)

    group = runs_within(~order.joined, rows.opens_rank)
    tasks = replace(rows.job.tasks, group=group, operation=operations.of_row, call=order.call)
    skipped = _reasons(diagnosis.unfit, order.call[operations.first_row], len(order.step))
    return (
        tasks,
        pa.table({"call": np.arange(len(order.step)), "step": order.step, "skipped": skipped}),
        findings,
    )


def _reasons(unfit: Mapping[FindingKind, np.ndarray], call: np.ndarray, calls: int) -> pa.Array:
    reason = np.full(calls, -1, np.int32)
    for code, mask in enumerate(unfit.values()):
        reason[call[mask]] = code
    return pa.DictionaryArray.from_arrays(pa.array(reason, mask=reason < 0), list(unfit))
