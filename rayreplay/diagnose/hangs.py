"""The roots of a hang: ranks that never make a call, and ranks that wait for each other."""

from collections import defaultdict

import numpy as np

from rayreplay.columns.arrays import marked
from rayreplay.columns.tables import array
from rayreplay.diagnose.divergence import absent_call
from rayreplay.diagnose.evidence import MOST_LINES, SHOWS_GROUPS, Evidence, Fault, verb
from rayreplay.diagnose.habits import Habits
from rayreplay.diagnose.waits import Waits
from rayreplay.findings import name_ranks
from rayreplay.match.losses import Losses
from rayreplay.units import plural

_CALLS_COMPARED = 3


def stopped_ranks(evidence: Evidence, waits: Waits, faulty: np.ndarray, losses: Losses) -> list[Fault]:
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
    unseen: dict[int, int] = {}
    open_ended = _may_wait_unseen(evidence)
    for rank, debts in owed.items():
        owed_calls, row = call[operations.first_row[debts]], evidence.last_row(rank)
        last = None if row is None or call[row] in owed_calls else call[row]
        if last is not None and last in spoilt:
            waits.add([(rank, waits.ranks + spoilt[last][0])])
        elif (last is not None and open_ended[last]) or losses.ends_log(rank):
            unseen[rank] = debts[0]
        else:
            by_call[owed_calls[0]][rank] = debts[0]
    faults = [
        missing_call(evidence, waits, next(iter(debts.values())), list(debts)) for debts in by_call.values()
    ]
    return [*faults, _held_out_of_sight(evidence, waits, unseen)] if unseen else faults


def _may_wait_unseen(evidence: Evidence) -> np.ndarray:
    """By call: no rank is seen to get past an operation of it that lacks a log or a record."""
    operations, group, order = evidence.operations, evidence.group, evidence.order
    carries_on = group < group[evidence.rank_ends[evidence.rows.rank] - 1]
    unproven = (operations.partial | operations.damaged) & ~marked(
        operations.of_row[carries_on], operations.size
    )
    for operation in np.flatnonzero(unproven & operations.damaged).tolist():
        ends = [end for end in map(evidence.last_row, operations.excused(operation)) if end is not None]
        step = order.step[order.call[operations.first_row[operation]]]
        unproven[operation] = not (order.step[order.call[ends]] > step).any()
    return marked(order.call[operations.first_row[unproven]], len(order.step))


def _held_out_of_sight(evidence: Evidence, waits: Waits, debts: dict[int, int]) -> Fault:
    """Ranks that never make a call, but may be waiting for something that the input does not show."""
    rows, ranks = evidence.rows, list(debts)
    fault = missing_call(evidence, waits, debts[ranks[0]], ranks[:1])
    logged = array(rows.job.ranks, "logged")
    suspects: set[int] = set()
    for last in (row for row in map(evidence.last_row, ranks) if row is not None):
        members = rows.job.communicators["ranks"][int(rows.comm[last])].as_py()
        needed = [members[rows.root[last]]] if rows.p2p[last] else members
        suspects.update(rank for rank in needed if rank is not None and not logged[rank])
        suspects.update(evidence.operations.excused(evidence.operations.of_row[last]))
    fault.message = (
        f"{evidence.who(ranks)} {verb(ranks, 'stop')} before calls that other ranks enqueued, but may be "
        "waiting for a rank that has no log, or in a call whose record was lost."
    )
    if suspects:
        fault.message += f" If the job hung, look at the logs of {name_ranks(suspects)}."
    fault.rule, fault.disputed, fault.cut_short = "unseen-wait", [], False
    fault.severity, fault.culprits, fault.waiting = "warning", (), waits.behind(ranks).union(ranks)
    return fault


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
    if cut_short := not any(rank in waits.pending for rank in culprits):
        message += " A log that was cut short would look the same."
        if len(named) > len(held) and not evidence.rows.p2p[row]:
            makers = name_ranks(evidence.ranks_of(held))
            message += f" So would a call too many on {makers}, as when ranks get unequal amounts of data."
        if operations.partial.any():
            message += " Nor can a wait for a rank that has no log be ruled out."
    if silent := [rank for rank in culprits if evidence.last_row(rank) is None]:
        details.append(f"no calls at all from {name_ranks(silent)}")
    shown += held[:MOST_LINES].tolist()
    return Fault(
        rule="stopped-rank" if cut_short else "bypassed-call",
        kind="missing",
        message=message,
        row=row,
        culprits=culprits,
        disputed=[operation],
        cut_short=cut_short,
        waiting=waits.behind(culprits),
        shown=shown,
        details=details,
    )


def judge_standoff(evidence: Evidence, waits: Waits, standoff: set[int], habits: Habits) -> Fault:
    """A deadlock, unless the log shows that a rank went past a call without making it."""
    operations, call = evidence.operations, evidence.order.call
    debts = {
        node - waits.ranks: owing
        for node in sorted(standoff)
        if (owing := [rank for rank in waits.lacking.get(node - waits.ranks, ()) if rank in standoff])
    }
    # With one debtor, the others have done all that it waits for. A rank that is not pending is only in
    # the standoff because it shares a group call with a debtor.
    all_pending = all(node >= waits.ranks or node in waits.pending for node in standoff)
    plain = not all_pending or len({tuple(owing) for owing in debts.values()}) == 1
    for operation in sorted(debts, key=lambda operation: call[operations.first_row[operation]])[:MOST_LINES]:
        if plain or _went_past(evidence, waits, operation, debts[operation][0]):
            stray = habits.stray(deadlock(evidence, waits, standoff)) if all_pending else None
            if stray is None or debts[operation] == [stray.rank]:
                return missing_call(evidence, waits, operation, debts[operation])
            break
    return deadlock(evidence, waits, standoff)


def _went_past(evidence: Evidence, waits: Waits, operation: int, rank: int) -> bool:
    """Whether a rank that lacks an operation has done the rest of its group call, or is that call short."""
    rows, call, starts = evidence.rows, evidence.order.call, evidence.rank_starts
    row, pending = evidence.operations.first_row[operation], waits.pending[rank]
    if call[row] != call[pending] and call[row] in call[starts[rank] : pending]:
        return True
    # The ranks that it has joined made a call like the one that it lacks, after what it made itself.
    peers = np.array(
        [waits.pending[peer] for peer in set(waits.camp[rank]).difference(waits.lacking[operation])], int
    )
    group = np.arange(np.searchsorted(evidence.group, evidence.group[row], side="right") - row)

    def alike(own: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        own, theirs = np.maximum(own, 0), np.maximum(theirs, 0)
        return (
            (rows.signature[own] == rows.signature[theirs]) & (rows.nranks[own] == rows.nranks[theirs])
        ).all(axis=1)

    back, skipped = np.arange(-_CALLS_COMPARED, 0), peers[:, None] - len(group)
    follows = alike(pending + back, skipped + back) & ~alike(pending + back, peers[:, None] + back)
    follows |= skipped[:, 0] - starts[rows.rank[peers]] == pending - starts[rank]
    return 2 * int((follows & alike(row + group, skipped + group)).sum()) > len(peers)


def _could_be_one_group(evidence: Evidence, standoff: set[int], waits: Waits) -> bool:
    """Whether every rank enqueued all the calls at issue, and the log does not show a group end."""
    after = [waits.pending[rank] + 1 for rank in standoff if rank in waits.pending]
    if any(node - waits.ranks in waits.lacking for node in standoff):
        return False
    return bool(evidence.order.joinable.take(after, mode="clip").all())


def deadlock(evidence: Evidence, waits: Waits, standoff: set[int]) -> Fault:
    """Blames the ranks that the largest camp waits for."""
    rows, operations = evidence.rows, evidence.operations
    caught = sorted(rank for rank in standoff if rank in waits.pending)
    camps = {waits.camp[rank][0]: waits.camp[rank] for rank in caught}
    majority, *others = sorted(camps.values(), key=len, reverse=True)
    nodes = {node for rank in majority for node in waits.waits_for[rank]}
    awaited = {rank for node in nodes for rank in waits.waits_for[node]}
    culprits = [rank for rank in caught if rank in awaited and waits.camp[rank] is not majority]
    usual = waits.pending[majority[0]]
    tie = not culprits or len(majority) == len(others[0])
    if not tie:
        stray = waits.pending[culprits[0]]
        message = (
            f"{evidence.who(culprits)} {verb(culprits, 'depart')} from the others: {name_ranks(majority)} "
            f"wait in {evidence.call(usual)} on {evidence.communicator(usual)}, while rank {culprits[0]} "
            f"first enters {evidence.call(stray)} on {evidence.communicator(stray)}. "
            "They wait for each other in a cycle."
        )
        if 0 < len(partners := waits.lacking.get(operations.of_row[stray], ())) < len(majority):
            message += f" It would look the same if {name_ranks(partners)} had skipped the latter call."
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
    if joinable := _could_be_one_group(evidence, standoff, waits):
        details.append(f"If each rank made these calls in one group, they do not deadlock. {SHOWS_GROUPS}")
    if (carried_on := min(evidence.rank_ends[rows.rank[row]] - row for row in shown) - 1) > MOST_LINES:
        details.append(
            f"Each of them logged at least {plural(carried_on, 'later call')}, "
            "but a log shows only that a call was enqueued, not that it finished."
        )
    return Fault(
        rule="deadlock",
        kind="deadlock",
        # Messages are grouped with other calls far more often than collectives are with each other.
        severity="warning" if joinable and rows.p2p[shown].any() else "error",
        message=message,
        row=shown[0],
        tie=tie,
        culprits=culprits,
        disputed=sorted(node - waits.ranks for node in standoff if node >= waits.ranks),
        waiting=waits.behind(standoff),
        shown=shown,
        details=details,
    )
