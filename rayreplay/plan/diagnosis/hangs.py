"""The roots of a hang: ranks that never make a call, and ranks that wait for each other."""

from collections import Counter, defaultdict

import numpy as np

from rayreplay.findings import name_ranks
from rayreplay.plan.diagnosis.divergence import absent_call
from rayreplay.plan.diagnosis.evidence import MOST_LINES, Evidence, Fault, verb
from rayreplay.plan.diagnosis.waits import Waits
from rayreplay.units import plural

ENQUEUED = "A log shows that calls were enqueued, not that they finished."


def stopped_ranks(evidence: Evidence, waits: Waits, faulty: np.ndarray) -> list[Fault]:
    """A fault for each call that lacks ranks which nothing holds up. `faulty` is by operation.

    A rank whose log ends in a group call that another rank spoilt is waiting, and `waits` is told so.
    """
    operations, call = evidence.operations, evidence.order.call
    spoilt: dict[int, list[int]] = defaultdict(list)
    for operation in np.flatnonzero(faulty).tolist():
        spoilt[call[operations.first_row[operation]]].append(operation)
    owed: dict[int, list[int]] = defaultdict(list)
    for operation in sorted(waits.lacking, key=lambda operation: call[operations.first_row[operation]]):
        for rank in waits.lacking[operation]:
            if rank not in waits.pending:
                owed[rank].append(operation)

    by_call: dict[int, dict[int, int]] = defaultdict(dict)
    for rank, debts in owed.items():
        first, last = call[operations.first_row[debts[0]]], evidence.last_row(rank)
        if last is not None and call[last] < first and call[last] in spoilt:
            waits.add([(rank, waits.ranks + spoilt[call[last]][0])])
        else:
            by_call[first][rank] = debts[0]
    return [
        missing_call(evidence, waits, next(iter(debts.values())), list(debts)) for debts in by_call.values()
    ]


def missing_call(evidence: Evidence, waits: Waits, operation: int, culprits: list[int]) -> Fault:
    operations = evidence.operations
    held = operations.rows(operation)
    row = int(held[0])
    named = [rank for rank in culprits if rank in waits.lacking[operation]]
    message = f"{evidence.who(named)} never {verb(named, 'make')} {absent_call(evidence, operation)}."
    if others := set(culprits).difference(named):
        message += f" {evidence.who(others)} {verb(others, 'lack')} other parts of that group call."

    places = [
        waits.pending.get(rank, evidence.last_row(rank)) for rank in sorted(culprits)[: MOST_LINES // 2]
    ]
    shown = [place for place in places if place is not None]
    details = [
        f"rank {evidence.rows.rank[place]} "
        f"{'goes on to' if evidence.rows.rank[place] in waits.pending else 'ends with'} "
        f"{evidence.call(place)}, {evidence.place(place)}"
        for place in shown
    ]
    if not any(rank in waits.pending for rank in culprits):
        message += " A log that was cut short would look the same."
        if any(operations.partial[operations.of_row[place]] for place in shown):
            details.append("A last call that needs a rank with no log may be waiting for that rank.")
    if silent := [rank for rank in culprits if evidence.last_row(rank) is None]:
        details.append(f"no calls at all from {name_ranks(silent)}")
    shown += held[:MOST_LINES].tolist()
    return Fault(
        kind="missing",
        message=message,
        row=row,
        culprits=culprits,
        waiting=waits.behind(culprits),
        shown=shown,
        details=details,
    )


def judge_standoff(evidence: Evidence, waits: Waits, standoff: set[int]) -> Fault:
    """A deadlock, unless the log shows that a rank went past a call without making it."""
    operations, call = evidence.operations, evidence.order.call
    debts = {
        node - waits.ranks: owing
        for node in sorted(standoff)
        if (owing := [rank for rank in waits.lacking.get(node - waits.ranks, ()) if rank in standoff])
    }
    debtors = {tuple(owing) for owing in debts.values()}
    for operation in sorted(debts, key=lambda operation: call[operations.first_row[operation]])[:MOST_LINES]:
        if len(debtors) == 1 or _went_past(evidence, waits, operation, debts[operation][0]):
            return missing_call(evidence, waits, operation, debts[operation])
    return deadlock(evidence, waits, standoff)


def _went_past(evidence: Evidence, waits: Waits, operation: int, rank: int) -> bool:
    """Whether a rank that lacks an operation has done the rest of it, or is one call short of its peers."""
    rows, call = evidence.rows, evidence.order.call
    row, pending = evidence.operations.first_row[operation], waits.pending.get(rank)
    if pending is None:
        return False
    if call[row] in call[evidence.rank_starts[rank] : pending + 1] and call[row] != call[pending]:
        return True
    # The ranks that it has joined made, just before, a call like the one that it lacks.
    peers = np.array(
        [other for other in waits.pending.values() if _camp(evidence, other) == _camp(evidence, pending)]
    )
    peers = peers[~np.isin(rows.rank[peers], waits.lacking[operation])]
    further = peers - evidence.rank_starts[rows.rank[peers]] > pending - evidence.rank_starts[rank]
    alike = (rows.signature[peers - 1] == rows.signature[row]) & (rows.nranks[peers - 1] == rows.nranks[row])
    return 2 * np.count_nonzero(further & alike) > len(peers)


def _camp(evidence: Evidence, row: int) -> tuple[bool, int]:
    """Equal for the tasks of one collective, and for all messages on one communicator."""
    p2p = bool(evidence.rows.p2p[row])
    return p2p, int(evidence.rows.comm[row] if p2p else evidence.operations.of_row[row])


def deadlock(evidence: Evidence, waits: Waits, standoff: set[int]) -> Fault:
    """Blames the ranks that the largest camp waits for."""
    rows, operations = evidence.rows, evidence.operations
    caught = sorted(rank for rank in standoff if rank in waits.pending)
    camp = {rank: _camp(evidence, row) for rank, row in waits.pending.items()}
    sizes = Counter(camp.values())
    camps = sorted({camp[rank] for rank in caught}, key=lambda name: (-sizes[name], name))
    majority = [rank for rank in camp if camp[rank] == camps[0]]
    nodes = {node for rank in majority for node in waits.waits_for[rank]}
    awaited = {rank for node in nodes for rank in waits.waits_for[node]}
    culprits = [rank for rank in caught if rank in awaited and camp[rank] != camps[0]]
    usual = waits.pending[majority[0]]
    tie = not culprits or sizes[camps[0]] == sizes[camps[1]]
    if not tie:
        stray = waits.pending[culprits[0]]
        message = (
            f"{evidence.who(culprits)} {verb(culprits, 'depart')} from the others: {name_ranks(majority)} "
            f"wait in {evidence.call(usual)} on {evidence.communicator(usual)}, while rank {culprits[0]} "
            f"first enters {evidence.call(stray)} on {evidence.communicator(stray)}. "
            "They wait for each other in a cycle."
        )
    elif len(caught) == 1:
        culprits = caught
        message = f"{evidence.who(caught)} waits for a call of its own that comes in a later group."
    else:
        culprits = caught
        message = (
            f"{evidence.who(caught)} wait for each other in a cycle. No call has a majority, so the log "
            "does not show which of them is out of order."
        )

    loop = waits.loop(standoff, culprits[0])[: MOST_LINES + 1]
    details, shown = [], []
    for rank, operation, other in loop[:MOST_LINES]:
        held = operations.rows(operation)
        row = int(held[rows.rank[held] == rank][0])
        arrives = "never enqueues it" if other in waits.lacking.get(operation, ()) else "enqueues it later"
        details.append(
            f"rank {rank} waits in {evidence.call(row)}, {evidence.place(row)}, "
            f"for rank {other}, which {arrives}"
        )
        shown.append(row)
    if len(loop) > MOST_LINES:
        details.append(f"and so on, back to rank {culprits[0]}")
    if (carried_on := min(evidence.rank_ends[rows.rank[row]] - row for row in shown) - 1) > MOST_LINES:
        details.append(f"Each of them logged at least {plural(carried_on, 'later call')}. {ENQUEUED}")
    return Fault(
        kind="deadlock",
        message=message,
        row=shown[0],
        tie=tie,
        culprits=culprits,
        waiting=waits.behind(standoff),
        shown=shown,
        details=details,
    )
