"""Fills in the roots and all-to-all splits that PyTorch does not record.

All members of a collective get the same guess, so that a guess never looks like a mismatch.
"""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from rayreplay import limits
from rayreplay.collectives import FACTS, Func
from rayreplay.errors import InputError
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile, TorchCall, collectives_by_group
from rayreplay.readers.remarks import Remark, Remarks

_OPERATOR = Remark("assumed-operator", "PyTorch does not record the operator: sum is assumed for {calls}.")
_ROOT = Remark("assumed-root", "The root is not recorded for {calls}: the lowest possible one is assumed.")
_SPLITS = Remark(
    "assumed-splits",
    "The all-to-all splits are not recorded for {calls}: each rank's totals are kept, and spread as "
    "evenly as they allow.",
)

_Members = dict[RankFile, TorchCall]
"""One collective, on the ranks that hold it."""


def fill_unrecorded(ranks: Sequence[RankFile], remarks: Remarks) -> None:
    """Give the ranks' calls their roots and splits, in place. The calls must be aligned."""
    splits = 0
    for group, held in collectives_by_group(ranks).items():
        for row in zip_longest(*held.values()):
            kinds: dict[object, _Members] = {}
            for rank, call in zip(held, row, strict=True):
                if call:
                    kinds.setdefault((call.func, call.datatype), {})[rank] = call
            for calls in kinds.values():
                rank, first = next(iter(calls.items()))
                if FACTS[first.func].reduces:
                    remarks.count(_OPERATOR, rank.file, first.line, calls=len(calls))
                if FACTS[first.func].rooted:
                    _fill_root(group, calls, remarks)
                if first.func is not Func.AllToAll or _use_known_splits(group, calls, remarks):
                    continue
                splits += len(calls) * len(group.members)
                if splits > limits.MAX_SPLITS:
                    raise InputError(
                        f"{rank.file}: the uneven all-to-all calls need more than {limits.MAX_SPLITS:,} "
                        "splits in all. Give the files of fewer ranks."
                    )
                if not _fit_splits(group, calls):
                    _split_evenly(group, calls)


def _fill_root(group: ProcessGroup, calls: _Members, remarks: Remarks) -> None:
    rank, first = next(iter(calls.items()))
    # Older profilers write the caller's own rank where newer ones write the root.
    own = len(calls) > 1 and all(call.root == group.comm_ranks[rank.rank] for rank, call in calls.items())
    root = None if own else next((call.root for call in calls.values() if call.root is not None), None)
    if root is None:
        remarks.count(_ROOT, rank.file, first.line, calls=len(calls))
        # The root of a Gather or Scatter can tell from its own file, so here it is a rank without one.
        others = {rank.rank for rank in calls} if first.func in (Func.Gather, Func.Scatter) else set()
        root = next((place for place, member in enumerate(group.members) if member not in others), 0)
    for call in calls.values():
        if own or call.root is None:
            call.root = root


def _use_known_splits(group: ProcessGroup, calls: _Members, remarks: Remarks) -> bool:
    """Finish an all-to-all that is even, or whose splits are all recorded. False if it is neither."""
    nranks = len(group.members)
    rank, first = next(iter(calls.items()))
    sides = (counts for call in calls.values() for counts in (call.send_counts, call.recv_counts))
    recorded = [counts for counts in sides if counts is not None]
    complete = len(recorded) == 2 * len(calls)
    if not complete:
        remarks.count(_SPLITS, rank.file, first.line, calls=len(calls))
    totals = {total for call in calls.values() for total in (call.count, call.received)}
    if len(totals) == 1 and first.count % nranks == 0 and all(np.ptp(counts) == 0 for counts in recorded):
        for call in calls.values():
            call.count //= nranks
            call.send_counts = call.recv_counts = None
        return True
    if complete:
        _make_uneven(calls)
    return complete


def _make_uneven(calls: _Members) -> None:
    for call in calls.values():
        call.func, call.count = Func.AllToAllv, max(call.count, call.received)


def _split_evenly(group: ProcessGroup, calls: _Members) -> None:
    """Splits for totals that cannot add up. Their ends disagree, which is reported as a mismatch."""
    nranks = len(group.members)
    for call in calls.values():
        call.send_counts = (call.count + np.arange(nranks)) // nranks
        call.recv_counts = (call.received + np.arange(nranks)) // nranks
    _make_uneven(calls)


def _fit_splits(group: ProcessGroup, calls: _Members) -> bool:
    """Invent splits that add up to every rank's totals. False if there are none."""
    sent = [call.count for call in calls.values()]
    received = [call.received for call in calls.values()]
    places = [group.comm_ranks[rank.rank] for rank in calls]
    absent = np.setdiff1d(np.arange(len(group.members)), places)
    # The members that do not hold the call act as one more rank, which makes up the difference.
    total = max(sum(sent), sum(received)) * len(group.members) // len(calls)
    sent.append(total - sum(sent))
    received.append(total - sum(received))
    if total >= 2**62 or (not len(absent) and (sent[-1] or received[-1])):
        return False
    matrix = _spread(np.array(sent), np.array(received))

    def by_comm_rank(shares: np.ndarray) -> np.ndarray:
        counts = np.zeros(len(group.members), np.int64)
        counts[places] = shares[:-1]
        if len(absent):
            counts[absent] = (shares[-1] + np.arange(len(absent))) // len(absent)
        return counts

    for index, call in enumerate(calls.values()):
        call.send_counts, call.recv_counts = by_comm_rank(matrix[index]), by_comm_rank(matrix[:, index])
    _make_uneven(calls)
    return True


def _spread(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A matrix of whole numbers with these row and column sums, each about in proportion to both.

    For example, rows [40, 80] and columns [30, 90] give about [[10, 30], [20, 60]].
    """
    # Shrunk a little, so that rounding never hands out more than there is.
    shares = columns / max(columns.sum(), 1) * (1 - 2**-40)
    matrix = np.outer(rows, shares).astype(np.int64)
    # Hand out what rounding left over from the top left: each row's rest fills the columns in turn.
    row_rest, column_rest = rows - matrix.sum(axis=1), columns - matrix.sum(axis=0)
    row_ends, column_ends = np.cumsum(row_rest), np.cumsum(column_rest)
    starts = np.maximum.outer(row_ends - row_rest, column_ends - column_rest)
    return matrix + np.maximum(np.minimum.outer(row_ends, column_ends) - starts, 0)
