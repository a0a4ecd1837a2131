"""Selecting group calls, and what all changes to a plan have in common."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import array
from rayreplay.errors import InputError
from rayreplay.findings import Finding, Severity
from rayreplay.limits import MAX_TASKS
from rayreplay.model.plan import Plan
from rayreplay.units import plural

WAYS = ("send", "recv")
"""The prefixes of an AllToAllv's `_counts` and `_displs` columns."""


def select(plan: Plan, calls: np.ndarray) -> Plan:
    """Only these group calls, under the numbers that they have."""
    kept = plan.group_calls.filter(np.isin(array(plan.group_calls, "call"), calls))
    if len(kept) == len(plan.group_calls):
        return plan
    tasks = plan.tasks.filter(np.isin(array(plan.tasks, "call"), calls))
    message = f"Selected {len(kept):,} of the trace's {plural(len(plan.group_calls), 'group call')}."
    return noted(dataclasses.replace(plan, tasks=tasks, group_calls=kept), "selected-calls", message)


def noted(plan: Plan, rule: str, message: str, *details: str, severity: Severity = "note") -> Plan:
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


def holds(table: pa.Table, column: str, *texts: str) -> np.ndarray:
    """Where a column of text has one of these values."""
    return pc.is_in(table[column].cast(pa.string()), pa.array(texts, pa.string())).to_numpy()


def unmeasured(tasks: pa.Table, changed: np.ndarray) -> pa.ChunkedArray:
    """`recorded_us` without the changed tasks: the job's time says nothing about those."""
    return pc.if_else(changed, None, tasks["recorded_us"])


def lists(values: np.ndarray, lengths: np.ndarray) -> pa.ListArray:
    """A column of lists from their values end to end. A length of 0 gives null."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.astype(np.int64), mask=pa.array(lengths == 0))


def starts_within(sizes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Where each block starts if those of one list lie side by side."""
    before = np.cumsum(sizes) - sizes
    lengths = lengths[lengths > 0]
    return before - np.repeat(before[np.cumsum(lengths) - lengths], lengths)


def uneven_count(sent: np.ndarray, received: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The `count` of AllToAllv tasks, from their lists end to end; 0 for a task without lists."""
    totals = np.zeros((2, len(lengths)), np.int64)
    for total, counts in zip(totals, (sent, received), strict=True):
        np.add.at(total, np.repeat(np.arange(len(lengths)), lengths), counts)
    return totals.max(axis=0)


def packed(sent: np.ndarray, received: np.ndarray, lengths: np.ndarray) -> dict[str, pa.ListArray]:
    """The four list columns of AllToAllv tasks whose blocks have no gaps."""
    columns = {}
    for way, counts in zip(WAYS, (sent, received), strict=True):
        columns[f"{way}_counts"] = lists(counts, lengths)
        columns[f"{way}_displs"] = lists(starts_within(counts, lengths), lengths)
    return columns


def entries(tasks: pa.Table, column: str) -> tuple[np.ndarray, np.ndarray]:
    """A column of lists as their values end to end, and each task's length."""
    held = tasks[column].combine_chunks()
    return held.flatten().to_numpy(), held.value_lengths().fill_null(0).to_numpy()
