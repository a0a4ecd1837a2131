"""The communicators that were still being set up when the output ends."""

from collections import defaultdict
from itertools import pairwise

import pyarrow as pa

from rayreplay.identify.handles import Communicator
from rayreplay.identify.numbering import Numbering
from rayreplay.model.job import SETUPS


def find_setups(handles: pa.Table, numbering: Numbering, communicators: list[Communicator]) -> pa.Table:
    """The `SETUPS` table. A handle with calls is ready, even if its `Init COMPLETE` line was lost."""
    ready = handles["ready"].to_pylist()
    waiting = {
        found: [
            handle for handle in found.handles.values() if ready[handle.row] is False and not handle.calls
        ]
        for found in communicators
    }
    if not any(waiting.values()):
        return SETUPS.empty_table()
    members = {found: numbering.members(found) for found in communicators}
    strides: dict[int, set[float | None]] = defaultdict(set)
    for ranks in members.values():
        if None not in ranks:
            strides[len(ranks)].add(_stride(ranks))
    rows = []
    for found, own in waiting.items():
        if own:
            started = {numbering.rank_of[handle.owner] for handle in own}
            completed = {numbering.rank_of[handle.owner] for handle in found.handles.values()} - started
            first = min(own, key=lambda handle: handle.row)
            ranks = _fill_gaps(members[found], strides[found.nranks], numbering.size)
            row = {"nranks": found.nranks, "ranks": ranks, "file": first.file, "line": first.line}
            rows.append(row | {"started": sorted(started), "completed": sorted(completed)})
    return pa.Table.from_pylist(rows, SETUPS)


def _stride(ranks: list[int | None]) -> float | None:
    """The step from each member to the next, if all known members agree on one."""
    known = [(place, rank) for place, rank in enumerate(ranks) if rank is not None]
    steps = {(high - low) / (end - start) for (start, low), (end, high) in pairwise(known)}
    return steps.pop() if len(steps) == 1 else None


def _fill_gaps(ranks: list[int | None], other_strides: set[float | None], size: int) -> list[int | None]:
    """A member that never started printed nothing, but [0, None, 4, 6] can only lack rank 2.

    Any two members have some step, so two count only if a whole communicator of that size has the same.
    """
    known = [(place, rank) for place, rank in enumerate(ranks) if rank is not None]
    stride = _stride(ranks)
    if not stride or stride % 1 or (len(known) < 3 and stride not in other_strides):
        return ranks
    first_place, first_rank = known[0]
    filled = [first_rank + (place - first_place) * int(stride) for place in range(len(ranks))]
    return list(filled) if 0 <= min(filled) <= max(filled) < size else ranks
