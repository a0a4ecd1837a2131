"""Findings that are nobody's fault: what was assumed, and what the input does not hold."""

import numpy as np

from rayreplay.columns.arrays import changes, distinct
from rayreplay.diagnose.evidence import MOST_LINES, SHOWS_GROUPS, Evidence, Fault
from rayreplay.findings import Finding, FindingKind, Severity, name_ranks
from rayreplay.match.grouping import Seams
from rayreplay.units import plural


def _note(
    evidence: Evidence, rule: str, kind: FindingKind, severity: Severity, message: str, mask: np.ndarray
) -> Finding:
    """A finding that points at the first few group calls with a task in `mask`."""
    held = np.flatnonzero(mask)
    _, firsts = np.unique(evidence.order.call[held], return_index=True)
    shown = held[firsts[: MOST_LINES // 2]].tolist()
    return evidence.finding(
        Fault(
            rule=rule, kind=kind, severity=severity, message=message, row=shown[0], culprits=(), shown=shown
        )
    )


def _calls(evidence: Evidence, mask: np.ndarray) -> str:
    return plural(len(distinct(evidence.order.call[mask])), "group call")


def assumed_groups(evidence: Evidence, logged: Seams) -> list[Finding]:
    rows = evidence.rows
    if (inferred := evidence.order.joined & ~logged.joined).any():
        message = (
            "The log does not show how calls were grouped. Groups were assumed for "
            f"{_calls(evidence, inferred)}: all-to-all, gather and scatter by their shape, and elsewhere the "
            "smallest that cannot deadlock. If the job made these calls one at a time, that hides a "
            f"deadlock. {SHOWS_GROUPS}"
        )
        return [_note(evidence, "inferred-groups", "assumed", "warning", message, inferred)]
    if (unknown := logged.open & ~changes(rows.comm, rows.op_count)).any():
        message = (
            "The log does not show how Send and Recv calls were grouped. They can all run one at a time, "
            f"and were assumed to. {SHOWS_GROUPS}"
        )
        return [_note(evidence, "ungrouped-messages", "assumed", "note", message, unknown)]
    return []


def overtaken_calls(evidence: Evidence) -> list[Finding]:
    if not (overtaken := evidence.order.overtaken >= 0).any():
        return []
    held = np.flatnonzero(overtaken)
    first = held[
        evidence.order.overtaken[held] == evidence.order.overtaken[held[evidence.order.call[held].argmin()]]
    ]
    openers: dict[int, list[int]] = {}
    for row in first[changes(evidence.rows.rank[first])].tolist():
        openers.setdefault(int(evidence.operations.of_row[row]), []).append(row)
    sides = sorted(openers.values(), key=len)[:MOST_LINES]
    message = (
        f"{evidence.who(evidence.ranks_of(held))} enqueue {_calls(evidence, overtaken)} in different "
        "orders. The calls are on different streams and the ranks carried on, so the job got past them, "
        "but it can deadlock whenever a GPU has no room to run them at once. A replay uses one order."
    )
    details = [
        f"first on {name_ranks(evidence.ranks_of(side))}: {evidence.call(side[0])}, {evidence.place(side[0])}"
        for side in sides
    ]
    shown = [side[0] for side in sides]
    fault = Fault(
        rule="stream-order",
        kind="deadlock",
        severity="warning",
        message=message,
        row=shown[0],
        culprits=(),
        shown=shown,
        details=details,
    )
    return [evidence.finding(fault)]


def damaged_calls(evidence: Evidence, damaged: np.ndarray, *, unproven: bool) -> list[Finding]:
    if not damaged.any():
        return []
    message = f"Records that the log lost leave {_calls(evidence, damaged)} that cannot be replayed."
    if unproven:
        message += " Some of these disagree or seem to deadlock, but the losses could explain that."
    return [_note(evidence, "damaged-calls", "damaged", "warning", message, damaged)]


def partial_calls(evidence: Evidence, partial: np.ndarray) -> list[Finding]:
    """Said here only if nothing has said that ranks are absent."""
    if not partial.any() or any(finding.kind == "partial" for finding in evidence.rows.job.findings):
        return []
    message = (
        f"Ranks that have no log take part in {_calls(evidence, partial)}, checked among the others only."
    )
    return [_note(evidence, "partial-calls", "partial", "warning", message, partial)]
