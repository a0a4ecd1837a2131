"""How far each rank got in each group, whether or not its dump still holds the calls."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from rayreplay.readers.flight_recorder.calls import uses_library
from rayreplay.readers.flight_recorder.dump import Dump, Entry
from rayreplay.readers.pytorch.align import last_joined
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile, TorchCall, collectives_by_group, remove
from rayreplay.readers.remarks import Remark, Remarks

_UNNUMBERED = Remark(
    "unusable-sequence-numbers",
    "unsupported",
    "warning",
    "Left out {calls}: this PyTorch counts batches of Send and Recv as collectives, so dumps that have "
    "lost their oldest entries cannot be lined up. Raise TORCH_NCCL_TRACE_BUFFER_SIZE.",
)


def mark_progress(dumps: Mapping[RankFile, Dump], remarks: Remarks) -> None:
    """Set each rank's `made` and `all_p2p`."""
    entries = {rank: _by_group_name(dump) for rank, dump in dumps.items()}
    used = dict.fromkeys(call.group for rank in dumps for call in rank.calls if call.p2p)
    logged = {rank.rank: rank for rank in dumps}
    for group in used:
        for rank in (logged[member] for member in group.members if member in logged):
            if _holds_all_messages(dumps[rank], entries[rank][group.name]):
                rank.all_p2p.add(group)

    ids = {rank: _local_ids(dump) for rank, dump in dumps.items()}
    for group, calls in collectives_by_group(list(dumps)).items():
        if all(dumps[rank].whole for rank in calls):
            _number_in_order(group, calls)
        elif any(_counts_batches(entries[rank][group.name]) for rank in calls if dumps[rank].gapless):
            for rank, own_calls in calls.items():
                if own_calls:
                    remarks.count(
                        _UNNUMBERED, rank.file, own_calls[0].line, group.label, calls=len(own_calls)
                    )
                remove([rank], own_calls)
        else:
            joined = last_joined([call for own_calls in calls.values() for call in own_calls])
            for rank in calls:
                dump, own = dumps[rank], entries[rank][group.name]
                # Ranks whose dumps have the same ids have made their groups in the same order.
                alike = (
                    ids[peer] for peer in (rank, *calls) if dumps[peer].status.keys() == dump.status.keys()
                )
                local_id = next((known[group.name] for known in alike if group.name in known), None)
                made = _last_made(dump, own, local_id, ids[rank])
                # After a Send or Recv the status holds that count instead, which can be any lower number.
                if made is not None and (own or dump.whole or made >= joined or not dump.status):
                    rank.made[group] = made


def _by_group_name(dump: Dump) -> dict[str, list[Entry]]:
    entries = defaultdict(list)
    for entry in filter(uses_library, dump.entries):
        entries[entry.group_name].append(entry)
    return entries


def _holds_all_messages(dump: Dump, own: list[Entry]) -> bool:
    if dump.whole:
        return True
    # The oldest entry may be the rest of a batch whose start was overwritten.
    held = {entry.p2p_sequence for entry in own if entry.p2p}
    cut = dump.gapless and dump.entries[0].p2p
    return bool(own) and dump.gapless and not cut and len(held) == own[-1].p2p_sequence


def _number_in_order(group: ProcessGroup, calls: Mapping[RankFile, list[TorchCall]]) -> None:
    for rank, own in calls.items():
        rank.made[group] = len(own)
        for sequence, call in enumerate(own, 1):
            call.sequence = sequence


def _counts_batches(entries: list[Entry]) -> bool:
    return any(
        entry.p2p and entry.collective_sequence > before.collective_sequence
        for before, entry in pairwise(entries)
        if entry.record == before.record + 1
    )


def _local_ids(dump: Dump) -> dict[str, int]:
    """The rank's key in `pg_status` for each group's name, as far as its own dump shows."""
    stated = {entry.group_name: entry.group_id for entry in dump.entries if uses_library(entry)}
    # Names that are numbers count up as groups are made, and so do the ids.
    if len(dump.config) == len(dump.status) and all(name.isdecimal() for name in dump.config):
        in_order = dict(zip(sorted(dump.config, key=int), sorted(dump.status), strict=True))
        if stated.items() <= in_order.items():
            return in_order
    return stated


def _last_made(dump: Dump, own: list[Entry], local_id: int | None, ids: Mapping[str, int]) -> int | None:
    """The last collective that the rank made in a group, erring high. None if nothing bounds it."""
    if own:
        # Every entry carries the count so far. Only a filtered dump can lack the group's last entry.
        held = max(entry.collective_sequence for entry in own)
        if dump.gapless or own[-1].p2p_sequence:
            return held
        return max(held, dump.status.get(own[-1].group_id, (0, 0))[0])
    if dump.whole:
        return 0
    if local_id in dump.status:
        return dump.status[local_id][0]
    if dump.entries and not dump.status:
        return None
    return max((status[0] for key, status in dump.status.items() if key not in ids.values()), default=0)
