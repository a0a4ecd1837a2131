"""The communicators that the input itself names."""

from collections import Counter
from collections.abc import Hashable

from rayreplay import limits
from rayreplay.identify.model import Communicator, Handle, Worker, refuse
from rayreplay.model.logs import ParsedLogs


def stated_communicators(recording: ParsedLogs, workers: list[Worker]) -> list[Communicator]:
    """Handles joined by their identity or their list of members. The others are left to inference."""
    lists = recording.handles["members"]
    found: dict[Hashable, Communicator] = {}
    unseated: list[tuple[Communicator, Handle]] = []
    for worker in workers:
        repeats: Counter[Hashable] = Counter()
        for handle in worker.handles:
            key: Hashable = handle.identity
            if handle.nranks == 1:
                key = handle.row
            elif key is None and handle.lists_members:
                likeness = (handle.name, *lists[handle.row].as_py())
                key = (likeness, repeats[likeness])
                repeats[likeness] += 1
            elif key is None:
                continue
            if key not in found:
                found[key] = Communicator(handle.nranks)
            communicator = found[key]
            if communicator.members is None and handle.lists_members:
                communicator.members = _checked(handle, lists[handle.row].as_py())
            if handle.comm_rank is None or handle.comm_rank in communicator.seats:
                unseated.append((communicator, handle))
            else:
                communicator.seats[handle.comm_rank] = handle
    for communicator, handle in sorted(unseated, key=lambda pair: pair[1].worker.rank or 0):
        communicator.seats[_seat(communicator, handle)] = handle
    return list(found.values())


def _checked(handle: Handle, members: list[int | None]) -> list[int | None]:
    named = [member for member in members if member is not None]
    if len(members) != handle.nranks or len(set(named)) != len(named):
        raise refuse(handle, f"a communicator of {handle.nranks:,} ranks does not list that many members")
    if not all(0 <= member < limits.MAX_RANKS for member in named):
        raise refuse(
            handle, f"a communicator lists a rank outside the limits, 0 and {limits.MAX_RANKS - 1:,}"
        )
    return members


def _seat(communicator: Communicator, handle: Handle) -> int:
    """The seat that the list of members gives the handle, else the first that is free."""
    rank, members = handle.worker.rank, communicator.members or []
    listed = rank is not None and rank in members
    for seat in [members.index(rank)] if listed else range(communicator.nranks):
        if seat not in communicator.seats:
            return seat
    raise refuse(handle, f"more ranks use this communicator than the {communicator.nranks:,} that it has")
