"""Give the logged ranks their global numbers, and say which ranks have no log."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise

import numpy as np

from rayreplay import limits
from rayreplay.columns.graph import components
from rayreplay.columns.grouped import group_by
from rayreplay.errors import InputError
from rayreplay.findings import Finding, name_ranks
from rayreplay.identify.handles import Communicator, LoggedRank
from rayreplay.units import plural


@dataclass(frozen=True)
class Numbering:
    """The ranks of a job."""

    size: int
    rank_of: dict[LoggedRank, int]
    world: Communicator | None
    """The communicator whose comm_ranks are the global ranks."""
    findings: tuple[Finding, ...]
    assumed: set[LoggedRank]
    """Those whose number the input does not state."""
    size_known: bool

    @cached_property
    def ranks_by_process(self) -> dict[int, list[int]]:
        by_process = group_by(self.rank_of, lambda logged: logged.process)
        return {process: [self.rank_of[logged] for logged in own] for process, own in by_process.items()}

    def members(self, communicator: Communicator) -> list[int | None]:
        """Global ranks by comm_rank, with None for those that nobody can name.

        In a communicator of all ranks, a single unknown member is the one rank that is left.
        """
        if communicator is self.world:
            return list(range(self.size))
        members = list(communicator.stated_ranks or [None] * communicator.nranks)
        for comm_rank, logged in communicator.logged_ranks.items():
            members[comm_rank] = self.rank_of[logged]
        if communicator.nranks == self.size and members.count(None) == 1:
            members[members.index(None)] = min(set(range(self.size)).difference(members))
        return members


@dataclass(frozen=True)
class StatedRanks:
    """What an attempt's events say about its global ranks."""

    rank_of: dict[LoggedRank, int]
    by_host: dict[str | None, list[int]]
    least_size: int


def number_ranks(
    logged_ranks: list[LoggedRank], communicators: list[Communicator], stated: StatedRanks
) -> Numbering:
    """Ranks as the format or the events state them, else as in the earliest communicator of all ranks.

    Those that are left get the free numbers, in an order that agrees with their comm_ranks.
    """
    size = max([len(logged_ranks), stated.least_size, *(found.nranks for found in communicators)])
    rank_of = {logged: logged.rank for logged in logged_ranks if logged.rank is not None}
    findings = []
    world = None
    assumed = set()
    size_known = bool(rank_of)
    if rank_of:
        listed = (rank or 0 for communicator in communicators for rank in communicator.stated_ranks or ())
        size = max(size, max(rank_of.values()) + 1, max(listed, default=0) + 1)
    elif world := _world([found for found in communicators if _agrees(found, stated, size)]):
        rank_of = {logged: comm_rank for comm_rank, logged in world.logged_ranks.items()}
        assumed = {handle.owner for handle in world.handles.values() if handle.comm_rank is None}
        size_known = True
    else:
        unknown = max((found.unknown_members for found in communicators if found.has_calls), default=0)
        size = max(size, len(logged_ranks) + unknown)
    if size > limits.MAX_RANKS:
        raise InputError(f"the job has {size:,} ranks: the limit is {limits.MAX_RANKS:,}")
    taken = set(rank_of.values())
    for logged, rank in stated.rank_of.items():
        if logged not in rank_of and rank not in taken:
            rank_of[logged] = rank
            taken.add(rank)
    if rest := [logged for logged in logged_ranks if logged not in rank_of]:
        rank_of |= _free_numbers(_by_comm_rank(rest, communicators), taken, stated)
        findings.append(_assumed_ranks([rank_of[logged] for logged in rest], everyone=not taken))
        if not taken and size == len(rest) and (sets := _separate_sets(rank_of, communicators)) > 1:
            findings.append(_unconnected_ranks(sets))
    if logged_ranks and (absent := set(range(size)).difference(rank_of.values())):
        findings.append(_absent_ranks(absent, size, exact=bool(world) or not rest))
    assumed = {logged for logged in assumed.union(rest) if stated.rank_of.get(logged) != rank_of[logged]}
    return Numbering(size, rank_of, world, tuple(findings), assumed, size_known)


def _agrees(communicator: Communicator, stated: StatedRanks, size: int) -> bool:
    """Whether it spans everyone, and its comm_ranks are the global ranks wherever events state those."""
    if communicator.nranks != size:
        return False
    return all(stated.rank_of.get(logged, rank) == rank for rank, logged in communicator.logged_ranks.items())


def _free_numbers(rest: list[LoggedRank], taken: set[int], stated: StatedRanks) -> dict[LoggedRank, int]:
    """The lowest free numbers, but a host whose ranks the events show gets those."""
    found: dict[LoggedRank, int] = {}
    for host, own in group_by(rest, lambda logged: logged.host).items():
        shown = [rank for rank in stated.by_host.get(host, ()) if rank not in taken]
        if len(shown) == len(own):
            found |= zip(own, shown, strict=True)
    used = taken.union(found.values())
    free = (rank for rank in count() if rank not in used)
    return found | dict(zip((logged for logged in rest if logged not in found), free, strict=False))


def _world(spanning: list[Communicator]) -> Communicator | None:
    """Of the communicators that span everyone, the one with most known members, and then the earliest."""
    return min(spanning, key=lambda found: (-len(found.logged_ranks), _creation_order(found)), default=None)


def _creation_order(communicator: Communicator) -> list[int]:
    """For each member, how many handles it had made before. No interleaving of lines changes this."""
    handles = (handle for _, handle in sorted(communicator.handles.items()))
    return [bisect_left(handle.owner.handles, handle.row, key=lambda own: own.row) for handle in handles]


def _by_comm_rank(logged_ranks: list[LoggedRank], communicators: list[Communicator]) -> list[LoggedRank]:
    """The ranks in their given order, changed only so that comm_ranks ascend in every communicator.

    Given A, B, C and a communicator in which C is 0 and B is 1, this is A, C, B. It is a topological sort
    that always takes the earliest rank whose predecessors are all placed.
    """
    index = {logged: position for position, logged in enumerate(logged_ranks)}
    later = defaultdict(list)
    predecessors: Counter[int] = Counter()
    for communicator in communicators:
        members = (logged for _, logged in sorted(communicator.logged_ranks.items()))
        for first, second in pairwise(index[logged] for logged in members if logged in index):
            later[first].append(second)
            predecessors[second] += 1
    # Ranks with predecessors are queued too, at the back, so that they are placed even if two communicators
    # order them in opposite ways.
    queue = sorted((predecessors[position] > 0, position) for position in range(len(logged_ranks)))
    placed: dict[int, LoggedRank] = {}
    while queue:
        _, position = heapq.heappop(queue)
        if position not in placed:
            placed[position] = logged_ranks[position]
            for follower in later[position]:
                predecessors[follower] -= 1
                if not predecessors[follower]:
                    heapq.heappush(queue, (False, follower))
    return list(placed.values())


def _assumed_ranks(ranks: list[int], *, everyone: bool) -> Finding:
    cause = f"The input does not give the number of {name_ranks(ranks)}"
    if everyone:
        cause = "No communicator in the input spans every rank"
    message = (
        f"{cause}, so numbers follow the order within communicators, then host, device and pid. "
        "They may differ from the job's own: go by host and pid."
    )
    return Finding(rule="assumed-ranks", kind="assumed", severity="note", message=message)


def _separate_sets(rank_of: dict[LoggedRank, int], communicators: list[Communicator]) -> int:
    """How many sets of ranks share no communicator with the others, if none has a member without a log."""
    if any(communicator.unknown_members for communicator in communicators):
        return 1
    members = [[rank_of[logged] for logged in found.logged_ranks.values()] for found in communicators]
    links = np.array([link for ranks in members for link in pairwise(ranks)], np.int64).reshape(-1, 2)
    return int(components(len(rank_of), links[:, 0], links[:, 1]).max()) + 1


def _unconnected_ranks(sets: int) -> Finding:
    message = (
        f"The ranks form {sets:,} sets that share no communicator, and were read as one job. "
        "If they are separate runs, pass each run's files on their own."
    )
    return Finding(rule="unconnected-ranks", kind="assumed", severity="warning", message=message)


def _absent_ranks(absent: set[int], size: int, *, exact: bool) -> Finding:
    message = (
        f"The input covers {size - len(absent):,} of {'' if exact else 'at least '}"
        f"{plural(size, 'rank')}: it has nothing from {name_ranks(absent)}. "
        "Absent ranks are never blamed, so a fault of theirs will not show. Add their logs if you have them."
    )
    return Finding(rule="absent-ranks", kind="partial", severity="warning", message=message)
