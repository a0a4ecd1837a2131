"""What is wrong with a job, root causes first, and which of its tasks cannot be replayed."""

from dataclasses import dataclass

import numpy as np

from rayreplay.columns.arrays import by_key, changes, marked, pair, sort_order
from rayreplay.diagnose import divergence, doubts, hangs, notes
from rayreplay.diagnose.evidence import MOST_LINES, Evidence, Fault
from rayreplay.diagnose.habits import Habits
from rayreplay.diagnose.waits import Waits, downstream
from rayreplay.findings import Finding, FindingKind, name_ranks
from rayreplay.match.losses import Losses
from rayreplay.match.realign import Alignment
from rayreplay.units import plural

_MOST_EXAMINED = 200
"""Faulty calls of one sort that are looked into, besides the first on each communicator."""
_MOST_FINDINGS = 32
_RAGGED = 4
"""From this many places at which logs end early, the logs are a likelier cause than the job."""


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    unfit: dict[FindingKind, np.ndarray]
    """The operations that cannot be replayed, as masks. A later reason overrides an earlier one."""
    ties: np.ndarray
    """Columns of two operations that wait for each other, and so belong in one group call."""


def diagnose(evidence: Evidence, alignment: Alignment, losses: Losses) -> Diagnosis:
    """Nothing is called a fault that the log's losses could explain."""
    rows, operations, order = evidence.rows, evidence.operations, evidence.order
    disputes = divergence.uneven_disputes(rows, operations)
    differs = operations.differs | marked(operations.of_row[disputes[0]], operations.size)
    cyclic = marked(operations.of_row[order.cycle >= 0], operations.size)

    blurred = marked(operations.of_row[losses.unreliable[rows.rank]], operations.size)
    blurred |= alignment.muddled[operations.channel]
    shaky = (blurred | operations.damaged | alignment.doubtful[operations.channel])[operations.of_row]
    unproven = (differs & blurred) | marked(
        operations.of_row[np.isin(order.cycle, order.cycle[shaky & (order.cycle >= 0)])], operations.size
    )
    differs, cyclic = differs & ~unproven, cyclic & ~unproven
    diverging = differs | (operations.incomplete & ~operations.stalled)

    faults, unexamined = _divergences(evidence, diverging, disputes)
    faults += _logged_deadlocks(evidence, cyclic)
    habits = Habits(evidence, losses)
    roots, ties = _follow_hang(evidence, losses, habits, faults, diverging, cyclic)
    for fault in (*faults, *roots):
        habits.review(fault)
    doubts.consequences(evidence, roots, diverging)
    faults += roots
    doubts.unplaced_losses(evidence, faults, losses)
    doubts.guessed_ranks(evidence, faults)
    findings = [evidence.finding(fault) for fault in _root_causes(evidence, faults, unexamined)]

    damaged = operations.damaged | unproven
    findings += notes.overtaken_calls(evidence)
    findings += notes.damaged_calls(evidence, damaged[operations.of_row], unproven=bool(unproven.any()))
    findings += notes.partial_calls(evidence, operations.partial[operations.of_row])
    unfit: dict[FindingKind, np.ndarray] = {
        "partial": operations.partial,
        "damaged": damaged,
        "missing": operations.incomplete,
        "mismatch": differs,
        "deadlock": cyclic | marked(ties.ravel(), operations.size),
    }
    return Diagnosis(findings, unfit, ties)


def _divergences(evidence: Evidence, diverging: np.ndarray, disputes: np.ndarray) -> tuple[list[Fault], int]:
    """A fault for each of the first group calls that diverge, and how many more there are."""
    rows, operations = evidence.rows, evidence.operations
    found = np.flatnonzero(diverging)
    comm, call = rows.comm[operations.first_row[found]], evidence.order.call[operations.first_row[found]]
    order = sort_order(pair(call, comm))
    found, comm, call = found[order], comm[order], call[order]
    starts = np.append(np.flatnonzero(changes(call, comm)), len(found))
    _, earliest = np.unique(comm[starts[:-1]], return_index=True)
    examined = np.union1d(earliest, np.arange(min(len(starts) - 1, _MOST_EXAMINED)))
    faults = []
    for index in examined.tolist():
        together = found[starts[index] : starts[index + 1]]
        operation, row = int(together[0]), operations.first_row[together[0]]
        own_disputes = disputes[:, operations.of_row[disputes[0]] == operation]
        if own_disputes.size:
            faults.append(divergence.uneven_mismatch(evidence, own_disputes))
        elif not operations.differs[operation]:
            faults.append(divergence.skipped_call(evidence, operation))
        elif rows.p2p[row]:
            messages = together[operations.differs[together] & rows.p2p[operations.first_row[together]]]
            faults.append(divergence.message_mismatch(evidence, messages.tolist()))
        else:
            faults.append(divergence.collective_mismatch(evidence, operation))
    return faults, len(starts) - 1 - len(examined)


def _logged_deadlocks(evidence: Evidence, cyclic: np.ndarray) -> list[Fault]:
    """The cycles among calls that were all enqueued."""
    order = evidence.order
    held = order.sequence[cyclic[evidence.operations.of_row[order.sequence]]]
    found = sorted((own for _, own in by_key(order.cycle[held], held)), key=lambda own: order.call[own[0]])
    faults, seen = [], set()
    for number, own in enumerate(found):
        comms = frozenset(evidence.rows.comm[own].tolist())
        if number < _MOST_EXAMINED or comms not in seen:
            waits = Waits(evidence, own)
            faults += [hangs.deadlock(evidence, waits, standoff) for standoff in waits.standoffs()]
        seen.add(comms)
    return faults


def _follow_hang(
    evidence: Evidence,
    losses: Losses,
    habits: Habits,
    faults: list[Fault],
    diverging: np.ndarray,
    cyclic: np.ndarray,
) -> tuple[list[Fault], np.ndarray]:
    """The roots of what blocks at the end of the log, and the ties. Also notes who waits for each fault."""
    operations, order = evidence.operations, evidence.order
    roots: list[Fault] = []
    ties: list[tuple[int, int]] = []
    if (blocking := operations.stalled | cyclic).any():
        blocked = downstream(evidence, blocking)[operations.of_row]
        waits = Waits(evidence, order.sequence[blocked[order.sequence]])
        roots = hangs.stopped_ranks(evidence, waits, diverging | blocking, losses)
        for standoff in waits.standoffs():
            pending = sorted(node - waits.ranks for node in standoff if node >= waits.ranks)
            if not cyclic[pending].any():
                roots.append(hangs.judge_standoff(evidence, waits, standoff, habits))
                if roots[-1].kind == "deadlock":
                    ties += [(pending[0], operation) for operation in pending[1:]]
        for fault in faults:
            fault.waiting |= waits.behind([waits.ranks + int(operations.of_row[fault.row])])
    return roots, np.array(ties, np.int64).reshape(-1, 2).T


def _root_causes(evidence: Evidence, faults: list[Fault], unexamined: int) -> list[Fault]:
    """The faults in the order in which the job met them, without those that repeat an earlier culprit."""
    call, step = evidence.order.call, evidence.order.step
    faults.sort(
        key=lambda fault: (
            fault.severity != "error",
            step[call[fault.row]],
            -len(fault.waiting.difference(fault.culprits)),
            call[fault.row],
        )
    )
    kept: list[Fault] = []
    blamed: dict[int, int] = {}
    repeats: dict[int, list[Fault]] = {}
    for fault in faults:
        known = [blamed[rank] for rank in fault.culprits if rank in blamed]
        if known and (fault.tie or len(known) == len(fault.culprits)):
            repeats.setdefault(min(known), []).append(fault)
        else:
            blamed |= {rank: len(kept) for rank in fault.culprits if rank not in blamed}
            kept.append(fault)
    for index, later in repeats.items():
        kept[index].waiting.update(*(fault.waiting for fault in later))
        row = later[0].row
        kept[index].details.append(
            f"The same ranks are party to {plural(len(later), 'later fault')}, starting with "
            f"{evidence.place(row)} ({later[0].kind})."
        )
    if unexamined:
        kept[0].details.append(
            f"The log has {plural(unexamined, 'more faulty group call')}, not looked into."
        )
    kept = _fold_ragged_ends(kept)
    if len(kept) > _MOST_FINDINGS:
        kept[_MOST_FINDINGS - 1 :] = _summarised(kept[_MOST_FINDINGS - 1 :])
    certain = {rank for fault in kept if fault.severity == "error" for rank in fault.culprits}
    for fault in kept:
        fault.waiting -= certain
    return kept


def _fold_ragged_ends(faults: list[Fault]) -> list[Fault]:
    """Many ranks that stop, each in another place, are one event and not as many faults."""
    stops = [fault for fault in faults if fault.cut_short and fault.severity == "error"]
    if len(stops) < _RAGGED:
        return faults
    first, *later = stops
    others = name_ranks(rank for fault in later for rank in fault.culprits)
    first.message += (
        f" The logs of {others} stop short too, in {len(later):,} other places: "
        "the job may have been killed, or its logs copied, while it was still running."
    )
    first.details += [fault.message for fault in later[:MOST_LINES]]
    return [
        fault for fault in faults if fault is first or not (fault.cut_short and fault.severity == "error")
    ]


def _summarised(faults: list[Fault]) -> list[Fault]:
    """One fault for all those of each kind."""
    merged = []
    for kind, severity in dict.fromkeys((fault.kind, fault.severity) for fault in faults):
        alike = [fault for fault in faults if (fault.kind, fault.severity) == (kind, severity)]
        culprits = {rank for fault in alike for rank in fault.culprits}
        merged.append(
            Fault(
                rule="more-faults",
                kind=kind,
                severity=severity,
                message=f"{plural(len(alike), 'more fault')} of this kind, by {name_ranks(culprits)}.",
                row=alike[0].row,
                culprits=culprits,
                waiting={rank for fault in alike for rank in fault.waiting},
                shown=[fault.shown[0] for fault in alike[:MOST_LINES]],
                details=[fault.message for fault in alike[:MOST_LINES]],
            )
        )
    return merged
