"""From the ranks' calls to a `ParsedLogs`."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rayreplay.collectives import FACTS, ITEM_BYTES, REDUCES, Op
from rayreplay.columns.tables import make_table
from rayreplay.errors import InputError
from rayreplay.limits import MAX_CALL_BYTES
from rayreplay.model.logs import CALLS, HANDLES, PROCESSES, ParsedLogs
from rayreplay.readers.pytorch.align import align
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile, TorchCall
from rayreplay.readers.pytorch.settle import settle
from rayreplay.readers.remarks import Remarks
from rayreplay.units import format_size


def in_rank_order(ranks: Sequence[RankFile]) -> list[RankFile]:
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
        raise InputError(f"{ranks[0].file}: no file of this {format} input holds a call to replay.")
    _refuse_absurd_sizes(ranks)
    align(ranks, remarks)
    settle(ranks, remarks)
    if not any(rank.calls for rank in ranks):
        raise InputError(
            f"{ranks[0].file}: the ranks' files have no call in common. Are they from the same run and time?"
        )

    # Every member with a file holds the group, even if it never got as far as listing it.
    groups = dict.fromkeys(
        group for rank in ranks for group in (*rank.groups, *(call.group for call in rank.calls))
    )
    identities = {group: f"{number}:{group.name}" for number, group in enumerate(groups)}
    process = {rank.rank: number for number, rank in enumerate(ranks)}
    holds = [
        (ranks[process[member]], group) for group in groups for member in group.members if member in process
    ]
    holds.sort(key=lambda hold: hold[0].rank)
    handle = {hold: number for number, hold in enumerate(holds)}
    unlisted = {group: group.members for group in groups}  # One handle of each will do.

    calls = [call for rank in ranks for call in rank.calls]
    func = np.array([call.func for call in calls])
    return ParsedLogs(
        calls=make_table(
            CALLS,
            {
                "handle": [handle[rank, call.group] for rank in ranks for call in rank.calls],
                "func": func,
                "count": [call.count for call in calls],
                "datatype": [call.datatype for call in calls],
                "op": np.where(REDUCES[func], Op.sum, -1),
                "root": [call.root for call in calls],
                "in_place": [call.in_place for call in calls],
                "send_counts": [call.send_counts for call in calls],
                "send_displs": [_packed(call.send_counts) for call in calls],
                "recv_counts": [call.recv_counts for call in calls],
                "recv_displs": [_packed(call.recv_counts) for call in calls],
                "op_count": [call.sequence or None for call in calls],
                "recorded_us": [call.recorded_us for call in calls],
                "stack": [call.stack for call in calls],
                "file": [rank.file for rank in ranks for _ in rank.calls],
                "line": [call.line or None for call in calls],
                "stream": _numbered([_stream(call) for call in calls]),
                "group": _numbered([_launch(rank, call) for rank in ranks for call in rank.calls]),
            },
        ),
        processes=make_table(
            PROCESSES, {"library": [rank.library for rank in ranks], "file": [rank.file for rank in ranks]}
        ),
        handles=make_table(
            HANDLES,
            {
                "process": [process[rank.rank] for rank, _ in holds],
                "nranks": [len(group.members) for _, group in holds],
                "identity": [identities[group] for _, group in holds],
                "comm_rank": [group.comm_ranks[rank.rank] for rank, group in holds],
                "rank": [rank.rank for rank, _ in holds],
                "members": [unlisted.pop(group, None) for _, group in holds],
                "name": [group.label for _, group in holds],
                "file": [rank.file for rank, _ in holds],
            },
        ),
        findings=remarks.findings(),
    )


def _refuse_absurd_sizes(ranks: Sequence[RankFile]) -> None:
    for rank in ranks:
        for call in rank.calls:
            facts = FACTS[call.func]
            # An all-to-all's count is still its total here.
            blocks = len(call.group.members) if facts.wide_send != facts.wide_recv else 1
            if max(call.count, call.received) * blocks * int(ITEM_BYTES[call.datatype]) > MAX_CALL_BYTES:
                raise InputError(
                    f"{rank.file}:{call.line}: the call is larger than {format_size(MAX_CALL_BYTES)}."
                )


def _packed(counts: np.ndarray | None) -> np.ndarray | None:
    return None if counts is None else np.cumsum(counts) - counts


def _launch(rank: RankFile, call: TorchCall) -> tuple[RankFile, int] | None:
    """An `isend` overlaps with the calls after it. If it finished, the planner may join them as it needs."""
    return None if call.launch is None or (call.own_stream and call.finished) else (rank, call.launch)


def _stream(call: TorchCall) -> tuple[ProcessGroup, int | None]:
    return call.group, call.root if call.own_stream else None


def _numbered(keys: Sequence[object]) -> list[int | None]:
    numbers: dict[object, int] = {}
    return [None if key is None else numbers.setdefault(key, len(numbers)) for key in keys]
