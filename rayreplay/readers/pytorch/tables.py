"""From the ranks' calls to a `ParsedLogs`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, ITEM_BYTES, REDUCES, Op
from rayreplay.columns.tables import make_table
from rayreplay.errors import InputError
from rayreplay.limits import MAX_CALL_BYTES
from rayreplay.model.logs import CALLS, HANDLES, PROCESSES, TIMES, ParsedLogs
from rayreplay.readers.pytorch.align import align
from rayreplay.readers.pytorch.model import AnyRankFile, ProcessGroup, RankFile, TorchCall
from rayreplay.readers.pytorch.unrecorded import fill_unrecorded
from rayreplay.readers.remarks import Remarks
from rayreplay.units import format_size

# Fields of a `TorchCall` that become columns unchanged.
_COPIED = ["count", "datatype", "root", "in_place", "send_counts", "recv_counts"]
_COPIED += [*TIMES, "state", "stack", "grouped"]


def in_rank_order(ranks: Sequence[AnyRankFile]) -> list[AnyRankFile]:
    """The files sorted by rank. Two of one rank are refused."""
    ordered = sorted(ranks, key=lambda rank: rank.rank)
    for one, other in pairwise(ordered):
        if one.rank == other.rank:
            raise InputError(
                f"{one.file} and {other.file} are both from rank {one.rank}. Give one file per rank, "
                "all from the same run."
            )
    return ordered


def build_logs(format: str, ranks: Sequence[RankFile], remarks: Remarks) -> ParsedLogs:
    """Align the ranks' calls, fill in what is not recorded, and make the tables."""
    if not any(rank.calls for rank in ranks):
        reason = f"no file of this {format} input holds a call to replay."
        return ParsedLogs(why_no_calls=f"{ranks[0].file}: {reason}")
    _refuse_absurd_sizes(ranks)
    align(ranks, remarks)
    fill_unrecorded(ranks, remarks)
    if not any(rank.calls for rank in ranks):
        reason = "the ranks' files have no call in common. Are they from the same run and time?"
        return ParsedLogs(why_no_calls=f"{ranks[0].file}: {reason}")

    # Every member with a file gets a handle, even if it hung before it listed the group.
    groups = dict.fromkeys(
        group for rank in ranks for group in (*rank.groups, *(call.group for call in rank.calls))
    )
    process = {rank.rank: number for number, rank in enumerate(ranks)}
    rows: list[dict[str, Any]] = []
    for number, group in enumerate(groups):
        shared = {"identity": f"{number}:{group.name}", "nranks": len(group.members), "name": group.label}
        present = [(comm_rank, rank) for comm_rank, rank in enumerate(group.members) if rank in process]
        for comm_rank, rank in present:
            row = {"process": process[rank], "rank": rank, "comm_rank": comm_rank, "group": group}
            rows.append(shared | row | {"file": ranks[process[rank]].file})
        rows[-len(present)]["members"] = list(group.members)  # one handle of a group is enough to list them
    rows.sort(key=lambda row: row["rank"])
    processes = [{"library": each.library, "host": each.host, "file": each.file} for each in ranks]
    return ParsedLogs(
        calls=_calls(ranks, {(row["rank"], row["group"]): number for number, row in enumerate(rows)}),
        processes=pa.Table.from_pylist(processes, PROCESSES),
        handles=pa.Table.from_pylist(rows, HANDLES),
        findings=remarks.findings(),
    )


def _calls(ranks: Sequence[RankFile], handles: dict[tuple[int, ProcessGroup], int]) -> pa.Table:
    calls = [call for rank in ranks for call in rank.calls]
    func = np.array([call.func for call in calls])
    columns = {
        "handle": [handles[rank.rank, call.group] for rank in ranks for call in rank.calls],
        "func": func,
        "op": np.where(REDUCES[func], Op.sum, -1),
        "send_displs": [_packed(call.send_counts) for call in calls],
        "recv_displs": [_packed(call.recv_counts) for call in calls],
        "op_count": [call.sequence or None for call in calls],
        "file": [rank.file for rank in ranks for _ in rank.calls],
        "line": [call.line or None for call in calls],
        "stream": _numbered([(call.group, call.root if call.own_stream else None) for call in calls]),
        "group": _numbered([_launch(rank, call) for rank in ranks for call in rank.calls]),
    }
    return make_table(CALLS, columns | {name: [getattr(call, name) for call in calls] for name in _COPIED})


def _refuse_absurd_sizes(ranks: Sequence[RankFile]) -> None:
    for rank in ranks:
        for call in rank.calls:
            facts = FACTS[call.func]
            # An all-to-all's count is still its total here.
            blocks = len(call.group.members) if facts.wide_send != facts.wide_recv else 1
            if max(call.count, call.received) * blocks * int(ITEM_BYTES[call.datatype]) > MAX_CALL_BYTES:
                limit = format_size(MAX_CALL_BYTES)
                raise InputError(f"{rank.file}:{call.line}: the call is larger than {limit}.")


def _packed(counts: np.ndarray | None) -> np.ndarray | None:
    return None if counts is None else np.cumsum(counts) - counts


def _launch(rank: RankFile, call: TorchCall) -> tuple[RankFile, int] | None:
    """A key for the call's group. None leaves the group to be inferred.

    That is the case for an unbatched message that finished. An `isend` runs beside the calls after it, so
    a ring in which every rank calls `isend` and then `irecv` is no deadlock.
    """
    return None if call.launch is None or (call.own_stream and call.finished) else (rank, call.launch)


def _numbered(keys: Sequence[object]) -> list[int | None]:
    numbers: dict[object, int] = {}
    return [None if key is None else numbers.setdefault(key, len(numbers)) for key in keys]
