"""Selecting group calls, and what all changes to a plan have in common."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.arrays import starts_within
from rayreplay.columns.tables import array, list_column, replace
from rayreplay.errors import InputError
from rayreplay.findings import Finding, Severity
from rayreplay.limits import MAX_TASKS
from rayreplay.match.describe import describe
from rayreplay.model.logs import TIMES
from rayreplay.model.plan import PACE, Plan
from rayreplay.units import plural

DIRECTIONS = ("send", "recv")
"""The prefixes of an AllToAllv's `_counts` and `_displs` columns."""
OBSERVED = (*TIMES, "state")
"""What was observed of a call in the job. A task that the job never made has null in these columns."""


def without_pace(tasks: pa.Table, where: np.ndarray | bool = True) -> pa.Table:
    """The tasks with null in the columns of `PACE`, if they have those: on all rows, or the marked ones."""
    mask = pa.array(np.broadcast_to(where, len(tasks)))
    names = [name for name in PACE.names if name in tasks.column_names]
    return replace(tasks, **{name: pc.if_else(mask, None, tasks[name]) for name in names})


def select(plan: Plan, calls: np.ndarray) -> Plan:
    """Only these group calls, under the numbers that they have."""
    kept = plan.group_calls.filter(np.isin(array(plan.group_calls, "call"), calls))
    if len(kept) == len(plan.group_calls):
        return plan
    tasks = plan.tasks.filter(np.isin(array(plan.tasks, "call"), calls))
    message = f"Selected {len(kept):,} of the trace's {plural(len(plan.group_calls), 'group call')}."
    return with_finding(dataclasses.replace(plan, tasks=tasks, group_calls=kept), "selected-calls", message)


def with_tasks(plan: Plan, tasks: pa.Table) -> Plan:
    """The plan with other tasks in the same group calls, whose names and sizes are worked out again."""
    return dataclasses.replace(plan, tasks=tasks, group_calls=describe(tasks, plan.group_calls))


def with_finding(plan: Plan, rule: str, message: str, *details: str, severity: Severity = "note") -> Plan:
    """The plan with a finding that says how it departs from the trace."""
    finding = Finding(rule=rule, kind="assumed", severity=severity, message=message, details=details)
    return dataclasses.replace(plan, findings=(*plan.findings, finding))


def check_size(tasks: int, change: str) -> None:
    """Refuse a change before it takes all memory."""
    if tasks > MAX_TASKS:
        raise InputError(
            f"{change} would give over {MAX_TASKS:,} tasks, which is the limit: "
            "cut the trace first, with `rayreplay convert --calls A:B`"
        )


def call_rows(plan: Plan) -> np.ndarray:
    """For each task, its row of the group calls. After a selection that is not its `call`."""
    return np.searchsorted(array(plan.group_calls, "call"), array(plan.tasks, "call"))


def all_to_all_v_count(sent: np.ndarray, received: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The `count` of AllToAllv tasks, which is the larger of all that each sends and all that it receives.

    `sent` and `received` are the tasks' lists end to end. A task without lists gets 0.
    """
    totals = np.zeros((2, len(lengths)), np.int64)
    for total, counts in zip(totals, (sent, received), strict=True):
        np.add.at(total, np.repeat(np.arange(len(lengths)), lengths), counts)
    return totals.max(axis=0)


def packed_lists(sent: np.ndarray, received: np.ndarray, lengths: np.ndarray) -> dict[str, pa.ListArray]:
    """The four list columns of AllToAllv tasks whose blocks have no gaps."""
    columns = {}
    for direction, counts in zip(DIRECTIONS, (sent, received), strict=True):
        columns[f"{direction}_counts"] = list_column(counts, lengths)
        columns[f"{direction}_displs"] = list_column(starts_within(counts, lengths), lengths)
    return columns
