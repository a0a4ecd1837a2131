"""Divide each process's handles among its ranks.

Most processes are one rank. One that called `ncclCommInitAll`, as nccl-tests does with `-g 8`, is eight.
"""

import re
from collections import Counter
from functools import lru_cache

from rayreplay import limits
from rayreplay.columns.grouped import group_by
from rayreplay.errors import InputError
from rayreplay.identify.handles import CommHandle, LoggedRank
from rayreplay.identify.sequences import Sequences
from rayreplay.model.logs import ParsedLogs


def find_logged_ranks(logs: ParsedLogs, handles: list[CommHandle], sequences: Sequences) -> list[LoggedRank]:
    """The ranks that have a log. Sets each handle's `owner`.

    They are sorted by host, device and pid, which is how launchers usually number them, and which does not
    depend on how their lines were interleaved.
    """
    hosts, pids = (logs.processes[name].to_pylist() for name in ("host", "pid"))
    by_process = group_by(handles, lambda handle: handle.process)
    gpus = [gpu for own in by_process.values() for gpu in _split_by_gpu(own, sequences)]
    shared_size = _size_shared_on_a_gpu(gpus, sequences, no_pids=all(pid is None for pid in pids))
    found = []
    for gpu in gpus:
        for own in _split_by_member(gpu, sequences, shared_size):
            first = next((handle for handle in own if handle.bus_id is not None), own[0])
            rank = next((handle.rank for handle in own if handle.rank is not None), None)
            process = first.process
            found.append(LoggedRank(process, hosts[process], pids[process], first.device, own, rank))
            for handle in own:
                handle.owner = found[-1]
    if len(found) > limits.MAX_RANKS:
        raise InputError(f"the input has {len(found):,} ranks: the limit is {limits.MAX_RANKS:,}")
    return sorted(found, key=_launch_order)


def _launch_order(logged: LoggedRank) -> tuple[object, ...]:
    first = logged.handles[0]
    tie_breaks = (first.bus_id or "", first.comm_rank or 0, first.file or "")
    return _sortable(logged.host or ""), logged.device or 0, logged.pid or 0, *tie_breaks


@lru_cache(maxsize=64)
def _sortable(host: str) -> str:
    """Numbers inside a host's name count as numbers, so that node9 comes before node10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), host)


def _split_by_gpu(handles: list[CommHandle], sequences: Sequences) -> list[list[CommHandle]]:
    """One process's handles, in a list for each GPU that it drives.

    An Init line names the GPU: `cudaDev 1 busId 2b000`. A call's `[1]` prefix only names the calling
    thread's current device, which may be any, so by itself it splits nothing.
    """
    if any(handle.rank is not None for handle in handles):
        stated = next(handle.rank for handle in handles if handle.rank is not None)
        return list(group_by(handles, lambda handle: stated if handle.rank is None else handle.rank).values())
    bus_of: dict[int | None, object] = {h.device: h.bus_id for h in handles if h.bus_id is not None}
    buses = {handle.bus_id for handle in handles} - {None}
    if len(buses) <= 1 and not _devices_repeat_each_other(handles, sequences):
        return [handles]
    return list(group_by(handles, lambda h: h.bus_id or bus_of.get(h.device, h.device)).values())


def _comm_key(handle: CommHandle, sequences: Sequences) -> object:
    """What all members of a communicator have in common, even if one goes wrong later."""
    return handle.identity or (handle.nranks, sequences.first_collective(handle))


def _devices_repeat_each_other(handles: list[CommHandle], sequences: Sequences) -> bool:
    """Whether every device makes calls that another makes too, as the ranks in one process do.

    `[0] AllReduce count 64 comm 0xa` and `[1] AllReduce count 64 comm 0xb` from one pid are two ranks.
    """
    devices = {handle.device for handle in handles}
    if len(devices) == 1:
        return False
    alike = group_by(handles, lambda handle: _comm_key(handle, sequences))
    used = [{handle.device for handle in same} for same in alike.values()]
    return devices == {device for together in used if len(together) > 1 for device in together}


def _size_shared_on_a_gpu(gpus: list[list[CommHandle]], sequences: Sequences, *, no_pids: bool) -> int | None:
    """The size of the largest communicator, if several of its members seem to be on one GPU.

    One thread that drives four GPUs without `cudaSetDevice` prints `[0]` on every call. Four handles with
    `nranks=4` and the same first call are then four ranks. Where lines show no pid, two different
    comm_ranks are proof enough, since the other members' logs may be absent.
    """
    largest = max((handle.nranks for own in gpus for handle in own), default=0)
    if len(gpus) >= largest:
        return None
    unknown = [h for own in gpus for h in own if h.nranks == largest and h.identity is None and h.calls]
    for alike in group_by(unknown, lambda handle: _comm_key(handle, sequences)).values():
        comm_ranks = Counter(
            sequences.in_place_comm_rank(handle) if handle.comm_rank is None else handle.comm_rank
            for handle in alike
        )
        if len(comm_ranks.keys() - {None}) >= (2 if no_pids else largest):
            return largest
        if len(alike) == comm_ranks[None] == largest and _may_be_members(alike, sequences):
            # One rank that made four such communicators in turn looks the same, but it finishes with each
            # before it starts on the next. Here each handle's first call precedes every handle's last.
            spans = [sequences.rows(h)[[0, -1]] for h in alike if h.process == alike[0].process]
            if max(first for first, _ in spans) < min(last for _, last in spans):
                return largest
    return None


def _may_be_members(handles: list[CommHandle], sequences: Sequences) -> bool:
    """If the handles have only messages and are a whole communicator, some Recv answers each Send."""
    directions = Counter(sends for handle in handles for _, sends in sequences.queues(handle))
    return bool(sequences.first_collective(handles[0])) or directions[True] == directions[False]


def _split_by_member(
    handles: list[CommHandle], sequences: Sequences, shared_size: int | None
) -> list[list[CommHandle]]:
    """Split what looks like one GPU into ranks, if it has several members of one communicator.

    Each handle goes to the rank of the handle that it was split from; else to the rank that used the same
    thread or stream before; else to the first, second, ... rank by comm_rank or order of creation.
    """
    if len(handles) == 1 or handles[0].rank is not None:
        return [handles]
    alike = group_by(handles, lambda h: _comm_key(h, sequences) if shared_size else h.identity or h.row)
    members_here = [
        len({handle.row if handle.comm_rank is None else handle.comm_rank for handle in same})
        for same in alike.values()
        if same[0].identity or same[0].nranks == shared_size
    ]
    ranks_here = min(max(members_here, default=1), max(handle.nranks for handle in handles))
    if ranks_here == 1:
        return [handles]
    local_rank: dict[int, int] = {}
    user_of: dict[tuple[str, int | None], int] = {}
    for same in sorted(alike.values(), key=lambda same: -same[0].nranks):
        ids = [[(name, sequences.first_value(h, name)) for name in ("tid", "stream")] for h in same]
        users = Counter(used for own in ids for used in own)
        comm_ranks = sorted({handle.comm_rank for handle in same if handle.comm_rank is not None})
        for position, (handle, own) in enumerate(zip(same, ids, strict=True)):
            # A thread or a stream identifies a rank only if no other member of the communicator uses it.
            unique = [used for used in own if users[used] == 1 and used[1]]
            ordered = len(comm_ranks) == ranks_here and handle.comm_rank in comm_ranks
            local = comm_ranks.index(handle.comm_rank or 0) if ordered else position % ranks_here
            local = next((user_of[used] for used in unique if used in user_of), local)
            local_rank[handle.row] = local if handle.parent is None else local_rank.get(handle.parent, local)
            if len(same) > 1:
                user_of.update(dict.fromkeys(unique, local_rank[handle.row]))
    return list(group_by(handles, lambda handle: local_rank[handle.row]).values())
