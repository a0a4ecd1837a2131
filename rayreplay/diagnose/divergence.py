"""Calls on which ranks disagree, and calls that a rank leaves out before carrying on."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from rayreplay.collectives import Func
from rayreplay.columns.arrays import by_key, changes, pair, sort_order, spread
from rayreplay.diagnose.evidence import MOST_LINES, Evidence, Fault, side_by_side, verb
from rayreplay.findings import name_ranks
from rayreplay.match.matching import Operations
from rayreplay.match.rows import TaskColumns

_TIE = "There is no majority, so the log does not show which is right."


def uneven_disputes(rows: TaskColumns, operations: Operations) -> np.ndarray:
    """A column for each AllToAllv transfer whose ends disagree: their rows, then their counts."""
    held = np.flatnonzero((rows.func == Func.AllToAllv) & ~operations.differs[operations.of_row])
    if not len(held):
        return np.zeros((4, 0), np.int64)
    ends = []
    for name in "send_counts", "recv_counts":
        lists = rows.job.tasks[name].take(held).combine_chunks()
        owner, peer = spread(pc.list_value_length(lists).fill_null(0).to_numpy())
        seats = rows.comm_rank[held[owner]], peer
        ends.append(
            (held[owner], *(seats if name == "send_counts" else seats[::-1]), lists.flatten().to_numpy())
        )
    row, sender, receiver, count = (np.concatenate(column) for column in zip(*ends, strict=True))
    transfer = pair(pair(operations.of_row[row], sender), receiver)
    order = sort_order(transfer)
    second = np.flatnonzero(~changes(transfer[order]) & changes(count[order]))
    sends, receipts = order[second - 1], order[second]
    return np.stack([row[sends], row[receipts], count[sends], count[receipts]])


def collective_mismatch(evidence: Evidence, operation: int) -> Fault:
    rows, held = evidence.rows, evidence.operations.rows(operation)
    _, form = np.unique(rows.signature[held], return_inverse=True)
    sides = sorted((side for _, side in by_key(form, held)), key=lambda side: (-len(side), side[0]))
    tie = len(sides[0]) == len(sides[1])
    culprits = evidence.ranks_of(np.concatenate(sides if tie else sides[1:]))
    fields, table = _comparison(evidence, sides[:MOST_LINES])
    usual = int(sides[0][0])
    if tie:
        message = f"{evidence.who(culprits)} disagree on the {fields} of {evidence.place(usual)}. {_TIE}"
    else:
        message = (
            f"{evidence.who(culprits)} {verb(culprits, 'differ')} in {fields} from "
            f"{name_ranks(evidence.ranks_of(sides[0]))}, which call {evidence.call(usual)} "
            f"as {evidence.place(usual)}."
        )
    return Fault(
        rule="collective-mismatch",
        kind="mismatch",
        message=message,
        row=usual,
        tie=tie,
        disputed=[operation] * tie,
        culprits=culprits,
        waiting=set(evidence.ranks_of(held)),
        shown=[*(int(side[0]) for side in sides[1:MOST_LINES]), usual],
        details=table,
    )


def _comparison(evidence: Evidence, sides: list[np.ndarray]) -> tuple[str, list[str]]:
    """The fields in which the sides differ, and a table with a line for each side."""
    arguments = [evidence.arguments(side[0]) for side in sides]
    names = list(dict.fromkeys(name for side in arguments for name in side))
    differing = [name for name in names if len({side[name] for side in arguments if name in side}) > 1]
    if evidence.rows.p2p[sides[0][0]]:
        differing.remove("function")
    table = [["", *(f"{name}*" if name in differing else name for name in names)]]
    for side, values in zip(sides, arguments, strict=True):
        table.append([name_ranks(evidence.ranks_of(side)), *(values.get(name, "-") for name in names)])
    named = ["function"] if "function" in differing else differing
    return " and ".join(filter(None, [", ".join(named[:-1]), named[-1]])), side_by_side(table)


def message_mismatch(evidence: Evidence, operations: list[int]) -> Fault:
    """The Sends of one group call that differ from their Recvs."""
    ends = np.stack([evidence.operations.rows(operation) for operation in operations], axis=1)
    culprits, tie = _common_end(evidence, ends)
    first = next(
        end
        for end in ends.T
        if evidence.rows.rank[end[0]] in culprits or evidence.rows.rank[end[1]] in culprits
    )
    fields, table = _comparison(evidence, [first[:1], first[1:]])
    if tie:
        message = f"{evidence.who(culprits)} disagree on the {fields} of {evidence.place(first[0])}. {_TIE}"
    else:
        message = (
            f"{evidence.who(culprits)} disagrees with its peers on the {fields} of several messages "
            f"on {evidence.communicator(first[0])}."
        )
    return _pairwise(evidence, ends, culprits, message, table)


def uneven_mismatch(evidence: Evidence, disputes: np.ndarray) -> Fault:
    """The columns of `uneven_disputes` that belong to one operation."""
    culprits, tie = _common_end(evidence, disputes[:2])
    rank, row = evidence.rows.rank, int(disputes[0, 0])
    details = [
        f"rank {rank[sender]} sends {sent:,} to rank {rank[receiver]}, which expects {expected:,}"
        for sender, receiver, sent, expected in disputes.T[:MOST_LINES].tolist()
    ]
    against = (
        f"disagree on the counts of {{}}. {_TIE}" if tie else "disagrees with its peers on the counts of {}."
    )
    message = f"{evidence.who(culprits)} " + against.format(f"the AllToAllv that is {evidence.place(row)}")
    fault = _pairwise(evidence, disputes[:2], culprits, message, details)
    fault.waiting.update(evidence.ranks_of(evidence.operations.rows(evidence.operations.of_row[row])))
    return fault


def _common_end(evidence: Evidence, ends: np.ndarray) -> tuple[list[int], bool]:
    """The ranks that are party to most of these disputes, and whether there are several."""
    parties = Counter(rank for both in evidence.rows.rank[ends].T.tolist() for rank in set(both))
    most = max(parties.values())
    culprits = [rank for rank, disputes in parties.items() if disputes == most]
    return culprits, len(culprits) > 1


def _pairwise(
    evidence: Evidence, ends: np.ndarray, culprits: list[int], message: str, details: list[str]
) -> Fault:
    held = ends.T.ravel()
    blamed = np.isin(evidence.rows.rank[held], culprits)
    return Fault(
        rule="message-mismatch" if evidence.rows.p2p[held[0]] else "alltoallv-mismatch",
        kind="mismatch",
        message=message,
        row=int(held[0]),
        culprits=culprits,
        tie=len(culprits) > 1,
        disputed=[int(evidence.operations.of_row[held[0]])] * (len(culprits) > 1),
        waiting=set(evidence.ranks_of(held)),
        shown=[*held[blamed][: MOST_LINES // 2].tolist(), *held[~blamed][:MOST_LINES].tolist()],
        details=details,
    )


def skipped_call(evidence: Evidence, operation: int) -> Fault:
    """A call that some ranks lack, although the calls after it match again."""
    held, lacking = evidence.operations.rows(operation), evidence.operations.lacking(operation)
    row, makers = int(held[0]), evidence.ranks_of(held)
    if len(makers) < len(lacking):
        message = (
            f"{evidence.who(makers)} {verb(makers, 'make')} a call that the other {len(lacking):,} ranks "
            f"leave out: {evidence.call(row)}, {evidence.place(row)}."
        )
        culprits, waiting, shown = makers, lacking, held[:MOST_LINES].tolist()
    else:
        message = f"{evidence.who(lacking)} {verb(lacking, 'skip')} {absent_call(evidence, operation)}."
        following = [_next_in_channel(evidence, operation, rank) for rank in lacking[: MOST_LINES // 2]]
        culprits, waiting = lacking, makers
        shown = [*(row for row in following if row is not None), *held[:MOST_LINES].tolist()]
    return Fault(
        rule="extra-call" if len(makers) < len(lacking) else "skipped-call",
        kind="missing",
        message=f"{message} The calls after it were enqueued, and match if this one is left out.",
        row=row,
        culprits=culprits,
        disputed=[operation],
        waiting=set(waiting),
        shown=shown,
    )


def absent_call(evidence: Evidence, operation: int) -> str:
    """An incomplete operation, as the object of a sentence about the ranks that lack it."""
    held = evidence.operations.rows(operation)
    row, makers = int(held[0]), name_ranks(evidence.ranks_of(held))
    if evidence.rows.p2p[row]:
        partner = "Send" if evidence.rows.receives[row] else "Recv"
        return f"the {partner} for {makers}'s {evidence.call(row)}, {evidence.place(row)}"
    return f"the {evidence.call(row)} that {makers} enqueued as {evidence.place(row)}"


def _next_in_channel(evidence: Evidence, operation: int, rank: int) -> int | None:
    own = np.arange(evidence.rank_starts[rank], evidence.rank_ends[rank])
    operations = evidence.operations
    later = own[
        (operations.of_row[own] > operation)
        & (operations.channels.of_row[own] == operations.channel[operation])
    ]
    return int(later[0]) if len(later) else evidence.last_row(rank)
