"""Divide each process's handles among the ranks that live in it. Most processes hold one rank."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.identify.model import Handle, Worker
from rayreplay.identify.sequences import Sequences
from rayreplay.model.logs import ParsedLogs

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items under their keys, both in order of appearance."""
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def find_workers(recording: ParsedLogs, handles: list[Handle], sequences: Sequences) -> list[Worker]:
    """The workers by host, device and pid: launchers' usual order, and one that no interleaving changes."""
    hosts, pids = (recording.processes[name].to_pylist() for name in ("host", "pid"))
    by_process = group_by(handles, lambda handle: handle.process)
    gpus = [gpu for held in by_process.values() for gpu in _by_gpu(held, sequences)]
    crowded = _crowded_size(gpus, sequences, unnamed=all(pid is None for pid in pids))
    workers = []
    for gpu in gpus:
        for held in _lanes(gpu, sequences, crowded):
            first = next((handle for handle in held if handle.bus_id is not None), held[0])
            rank = next((handle.rank for handle in held if handle.rank is not None), None)
            worker = Worker(
                first.process, hosts[first.process], pids[first.process], first.device, held, rank
            )
            workers.append(worker)
            for handle in held:
                handle.worker = worker
    if len(workers) > limits.MAX_RANKS:
        raise InputError(f"the input has {len(workers):,} ranks: the limit is {limits.MAX_RANKS:,}")
    return sorted(workers, key=_launch_order)


def _launch_order(worker: Worker) -> tuple[object, ...]:
    # Numbers inside a host's name count as numbers, so that node9 comes before node10.
    host = re.sub(r"\d+", lambda digits: digits[0].zfill(20), worker.host or "")
    first = worker.handles[0]
    return (
        host,
        worker.device or 0,
        worker.pid or 0,
        first.bus_id or "",
        first.comm_rank or 0,
        first.file or "",
    )


def _by_gpu(held: list[Handle], sequences: Sequences) -> list[list[Handle]]:
    if any(handle.rank is not None for handle in held):
        stated = next(handle.rank for handle in held if handle.rank is not None)
        return list(group_by(held, lambda handle: stated if handle.rank is None else handle.rank).values())
    # An Init line names the GPU. A call's `[dev]` prefix only names the calling thread's current one.
    buses: dict[int | None, object] = {
        handle.device: handle.bus_id for handle in held if handle.bus_id is not None
    }
    named = len({handle.bus_id for handle in held} - {None})
    if named <= 1 and not _twins_on_several_devices(held, sequences):
        return [held]
    return list(group_by(held, lambda h: h.bus_id or buses.get(h.device, h.device)).values())


def _opening(handle: Handle, sequences: Sequences) -> tuple[int, bytes]:
    """What all members of a communicator have in common, even if one goes wrong later."""
    return handle.nranks, sequences.collectives(handle)[:1].tobytes()


def _twins_on_several_devices(held: list[Handle], sequences: Sequences) -> bool:
    """Whether every device repeats another's calls, as the ranks in one process do."""
    devices = {handle.device for handle in held}
    if len(devices) == 1:
        return False
    twins = group_by(held, lambda handle: handle.identity or _opening(handle, sequences))
    spreads = [{handle.device for handle in same} for same in twins.values()]
    return devices == {device for spread in spreads if len(spread) > 1 for device in spread}


def _crowded_size(gpus: list[list[Handle]], sequences: Sequences, *, unnamed: bool) -> int | None:
    """The size of the largest communicator, if it is full only with several members under one `[dev]`.

    Where lines name no process, several seats of it are several ranks even if some are absent.
    """
    largest = max((handle.nranks for held in gpus for handle in held), default=0)
    if len(gpus) >= largest:
        return None
    unknown = [h for held in gpus for h in held if h.nranks == largest and h.identity is None and h.calls]
    for twins in group_by(unknown, lambda handle: _opening(handle, sequences)).values():
        seats = Counter(
            sequences.in_place_seat(handle) if handle.comm_rank is None else handle.comm_rank
            for handle in twins
        )
        if len(seats.keys() - {None}) >= (2 if unnamed else largest):
            return largest
        if len(twins) == seats[None] == largest:
            # One rank's successive communicators look the same, but their calls do not alternate.
            spans = [sequences.rows(h)[[0, -1]] for h in twins if h.process == twins[0].process]
            if max(first for first, _ in spans) < min(last for _, last in spans):
                return largest
    return None


def _lanes(held: list[Handle], sequences: Sequences, crowded: int | None) -> list[list[Handle]]:
    """Part the handles of what looks like one GPU, where it holds several seats of one communicator."""
    if len(held) == 1 or held[0].rank is not None:
        return [held]
    kin = group_by(held, lambda h: h.identity or (_opening(h, sequences) if crowded else h.row))
    widths = [
        len({handle.row if handle.comm_rank is None else handle.comm_rank for handle in same})
        for same in kin.values()
        if same[0].identity or same[0].nranks == crowded
    ]
    width = min(max(widths, default=1), max(handle.nranks for handle in held))
    if width == 1:
        return [held]
    lane_of: dict[int, int] = {}
    by_mark: dict[tuple[str, int | None], int] = {}
    for same in sorted(kin.values(), key=lambda same: -same[0].nranks):
        marks = [[(name, sequences.first_value(h, name)) for name in ("tid", "stream")] for h in same]
        repeats = Counter(mark for own in marks for mark in own)
        seats = sorted({handle.comm_rank for handle in same if handle.comm_rank is not None})
        for position, (handle, own) in enumerate(zip(same, marks, strict=True)):
            # A thread or a stream tells lanes apart only if no other twin uses it.
            telling = [mark for mark in own if repeats[mark] == 1 and mark[1]]
            lane = (
                seats.index(handle.comm_rank)
                if len(seats) == width and handle.comm_rank in seats
                else position
            )
            lane = next((by_mark[mark] for mark in telling if mark in by_mark), lane % width)
            lane_of[handle.row] = lane if handle.parent is None else lane_of.get(handle.parent, lane)
            if len(same) > 1:
                by_mark.update(dict.fromkeys(telling, lane_of[handle.row]))
    return list(group_by(held, lambda handle: lane_of[handle.row]).values())
