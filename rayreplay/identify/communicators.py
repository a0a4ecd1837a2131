"""The communicators that the input itself names."""

from collections import Counter
from collections.abc import Hashable

from rayreplay import limits
from rayreplay.identify.handles import CommHandle, Communicator, LoggedRank, error_at
from rayreplay.model.logs import ParsedLogs


def stated_communicators(logs: ParsedLogs, logged_ranks: list[LoggedRank]) -> list[Communicator]:
    """Handles joined by their identity (a log's commId) or their list of members (PyTorch's formats).

    A handle with `nranks=1` is a communicator by itself. All others are left to `inference`.
    """
    lists = logs.handles["members"]
    found: dict[Hashable, Communicator] = {}
    without_comm_rank: list[tuple[Communicator, CommHandle]] = []
    for logged in logged_ranks:
        repeats: Counter[Hashable] = Counter()
        for handle in logged.handles:
            key: Hashable = handle.identity
            if handle.nranks == 1:
                key = handle.row
            elif key is None and handle.lists_members:
                # Of two groups with the same name and members, each rank's second is the same one.
                description = (handle.name, *lists[handle.row].as_py())
                key = (description, repeats[description])
                repeats[description] += 1
            elif key is None:
                continue
            communicator = found.setdefault(key, Communicator(handle.nranks))
            if communicator.stated_ranks is None and handle.lists_members:
                communicator.stated_ranks = _checked(handle, lists[handle.row].as_py())
            if handle.comm_rank is None or handle.comm_rank in communicator.handles:
                without_comm_rank.append((communicator, handle))
            else:
                communicator.handles[handle.comm_rank] = handle
    for communicator, handle in sorted(without_comm_rank, key=lambda pair: pair[1].owner.rank or 0):
        communicator.handles[_free_comm_rank(communicator, handle)] = handle
    return list(found.values())


def _checked(handle: CommHandle, members: list[int | None]) -> list[int | None]:
    named, most = [member for member in members if member is not None], limits.MAX_RANKS
    if len(members) != handle.nranks or len(set(named)) != len(named):
        raise error_at(handle, f"a communicator of {handle.nranks:,} ranks does not list that many members")
    if not all(0 <= member < most for member in named):
        raise error_at(handle, f"a communicator lists a rank outside the limits, 0 and {most - 1:,}")
    return members


def _free_comm_rank(communicator: Communicator, handle: CommHandle) -> int:
    """The handle's place in the list of members, else the first comm_rank that is free."""
    rank, members = handle.owner.rank, communicator.stated_ranks or []
    listed = rank is not None and rank in members
    for comm_rank in [members.index(rank)] if listed else range(communicator.nranks):
        if comm_rank not in communicator.handles:
            return comm_rank
    raise error_at(handle, f"more ranks use this communicator than the {communicator.nranks:,} that it has")
