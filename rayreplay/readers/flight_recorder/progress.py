"""How far each rank got in each group, whether or not its dump still holds the calls."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from rayreplay.columns.grouped import group_by
from rayreplay.readers.flight_recorder.dump import Dump, Entry, GroupEntries
from rayreplay.readers.pytorch.align import last_joined
from rayreplay.readers.pytorch.model import collectives_by_group, remove
from rayreplay.readers.remarks import Remark, Remarks

_UNNUMBERED = Remark(
    "unusable-sequence-numbers",
    "Left out {calls}: this PyTorch counts batches of Send and Recv as collectives, so dumps that have "
    "lost their oldest entries cannot be lined up. Raise TORCH_NCCL_TRACE_BUFFER_SIZE.",
    "unsupported",
    "warning",
)


def summarise(dump: Dump, entries: Sequence[Entry]) -> dict[str, GroupEntries]:
    """The dump's `summaries`."""
    by_name = group_by([each for each in entries if each.uses_library], lambda each: each.process_group[0])
    # If the oldest entry is a message, it may be the rest of a batch whose start was overwritten.
    intact = dump.gapless and not entries[0].is_p2p
    return {
        name: GroupEntries(
            line=own[0].line,
            process_group=own[0].process_group,
            pg_id=own[0].pg_id,
            last_collective=max(entry.collective_seq_id for entry in own),
            last_p2p=own[-1].p2p_seq_id,
            all_p2p=intact and len({entry.p2p_seq_id for entry in own if entry.is_p2p}) == own[-1].p2p_seq_id,
            counts_batches=any(
                entry.is_p2p and entry.collective_seq_id > before.collective_seq_id
                for before, entry in pairwise(own)
                if dump.gapless and entry.record_id == before.record_id + 1
            ),
        )
        for name, own in by_name.items()
    }


def mark_progress(dumps: Sequence[Dump], remarks: Remarks) -> None:
    """Set each dump's `made` and `all_p2p`."""
    by_rank = {dump.rank: dump for dump in dumps}
    for group in {call.group for dump in dumps for call in dump.calls if call.p2p}:
        for dump in (by_rank[member] for member in group.members if member in by_rank):
            if dump.whole or ((own := dump.summaries.get(group.name)) and own.all_p2p):
                dump.all_p2p.add(group)

    if any(dump.counts_from_zero for dump in dumps):  # A dump without entries cannot show it.
        for status in (status for dump in dumps for status in dump.status.values()):
            status.enqueued += 1
    ids = {dump: _pg_ids(dump) for dump in dumps}
    for group, members in collectives_by_group(dumps).items():
        entries = {dump: dump.summaries.get(group.name) for dump in members}
        if all(dump.whole for dump in members):
            for dump, calls in members.items():
                dump.made[group] = len(calls)
                for sequence, call in enumerate(calls, 1):
                    call.sequence = sequence
        elif any(own and own.counts_batches for own in entries.values()):
            for dump, calls in members.items():
                if calls:
                    remarks.count(_UNNUMBERED, dump.file, calls[0].line, group.label, calls=len(calls))
                remove([dump], calls)
        else:
            joined = last_joined(members.values())
            # Ranks whose `pg_status` has the same keys made their groups in the same order, so a rank
            # with no entry for this group can take the group's `pg_id` from the first such peer.
            knowing = [dump for dump in reversed(members) if group.name in ids[dump]]
            peers_id = {frozenset(dump.status): ids[dump][group.name] for dump in knowing}
            for dump, own in entries.items():
                pg_id = ids[dump].get(group.name, peers_id.get(frozenset(dump.status)))
                made = _last_made(dump, own, pg_id, ids[dump])
                # If the rank's last call was a Send or Recv, `pg_status` counts those instead. So a
                # number from there that is lower than a finished collective's is not believed.
                if made is not None and (own or dump.whole or made >= joined or not dump.status):
                    dump.made[group] = made


def _pg_ids(dump: Dump) -> dict[str, int]:
    """The key in `pg_status` of each group name, as far as this dump shows it."""
    stated = {name: own.pg_id for name, own in dump.summaries.items()}
    # Names that are numbers rise as groups are made, and so do ids: "0", "2", "5" are ids 0, 1, 2.
    if len(dump.config) == len(dump.status) and all(name.isdecimal() for name in dump.config):
        in_order = dict(zip(sorted(dump.config, key=int), sorted(dump.status), strict=True))
        if stated.items() <= in_order.items():
            return in_order
    return stated


def _last_made(dump: Dump, own: GroupEntries | None, pg_id: int | None, ids: Mapping[str, int]) -> int | None:
    """The number of the rank's last collective in a group, or an upper bound. None if there is none."""
    enqueued = {key: status.enqueued for key, status in dump.status.items()}
    if own:
        # Every entry carries the count so far. Only a filtered dump can lack the group's last entry.
        if dump.gapless or own.last_p2p:
            return own.last_collective
        return max(own.last_collective, enqueued.get(own.pg_id, 0))
    if dump.whole:
        return 0
    if pg_id in enqueued:
        return enqueued[pg_id]
    if not dump.empty and not enqueued:
        return None
    # The group is one of those in `pg_status` whose names are not known.
    return max((number for key, number in enqueued.items() if key not in ids.values()), default=0)
