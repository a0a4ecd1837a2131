"""Give workers their global ranks, and say who has no log."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from rayreplay import limits
from rayreplay.columns.graph import components
from rayreplay.errors import InputError
from rayreplay.findings import Finding, name_ranks
from rayreplay.identify.model import Communicator, Worker
from rayreplay.units import plural


@dataclass(frozen=True)
class Numbering:
    """The ranks of a job."""

    size: int
    rank_of: dict[Worker, int]
    world: Communicator | None
    """The communicator whose seats are the global ranks."""
    findings: tuple[Finding, ...]

    def members(self, communicator: Communicator) -> list[int | None]:
        """Global ranks by seat, with None for those that nobody can name."""
        if communicator is self.world:
            return list(range(self.size))
        members = list(communicator.members or [None] * communicator.nranks)
        for seat, worker in communicator.workers.items():
            members[seat] = self.rank_of[worker]
        if communicator.nranks == self.size and members.count(None) == 1:
            members[members.index(None)] = min(set(range(self.size)).difference(members))
        return members


def number_ranks(workers: list[Worker], communicators: list[Communicator]) -> Numbering:
    """Ranks as the format states them, else as in the earliest communicator that spans everyone."""
    size = max([len(workers), *(communicator.nranks for communicator in communicators)])
    rank_of = {worker: worker.rank for worker in workers if worker.rank is not None}
    findings = []
    world = None
    if rank_of:
        listed = (rank or 0 for communicator in communicators for rank in communicator.members or ())
        size = max(size, max(rank_of.values()) + 1, max(listed, default=0) + 1)
    elif world := _world(communicators, size):
        rank_of = {worker: seat for seat, worker in world.workers.items()}
    else:
        size = max([size, *(len(workers) + found.vacancies for found in communicators if found.called)])
    if size > limits.MAX_RANKS:
        raise InputError(f"the job has {size:,} ranks: the limit is {limits.MAX_RANKS:,}")
    if rest := [worker for worker in workers if worker not in rank_of]:
        taken = set(rank_of.values())
        free = (rank for rank in count() if rank not in taken)
        rank_of |= zip(_in_seat_order(rest, communicators), free, strict=False)
        findings.append(_assumed([rank_of[worker] for worker in rest], everyone=not taken))
        if not taken and (sets := _separate_sets(rank_of, communicators)) > 1:
            findings.append(_maybe_runs(sets))
    if absent := set(range(size)).difference(rank_of.values()):
        findings.append(_partial(absent, size, exact=bool(world) or not rest))
    return Numbering(size, rank_of, world, tuple(findings))


def _world(communicators: list[Communicator], size: int) -> Communicator | None:
    spanning = [communicator for communicator in communicators if communicator.nranks == size]
    most = max((len(communicator.workers) for communicator in spanning), default=0)
    return min((found for found in spanning if len(found.workers) == most), key=_age, default=None)


def _age(communicator: Communicator) -> list[int]:
    """When each member made it. Handles are compared within a process only: interleaving plays no part."""
    return [
        bisect_left(h.worker.handles, h.row, key=lambda own: own.row)
        for _, h in sorted(communicator.seats.items())
    ]


def _in_seat_order(workers: list[Worker], communicators: list[Communicator]) -> list[Worker]:
    """The workers in their given order, changed only so that seats ascend in every communicator."""
    index = {worker: position for position, worker in enumerate(workers)}
    later = defaultdict(list)
    blockers: Counter[int] = Counter()
    for communicator in communicators:
        seated = [index[worker] for _, worker in sorted(communicator.workers.items()) if worker in index]
        for first, second in pairwise(seated):
            later[first].append(second)
            blockers[second] += 1
    # The blocked ones wait at the back, in case communicators contradict each other.
    queue = sorted((blockers[position] > 0, position) for position in range(len(workers)))
    placed: dict[int, Worker] = {}
    while queue:
        _, position = heapq.heappop(queue)
        if position not in placed:
            placed[position] = workers[position]
            for follower in later[position]:
                blockers[follower] -= 1
                if not blockers[follower]:
                    heapq.heappush(queue, (False, follower))
    return list(placed.values())


def _assumed(ranks: list[int], *, everyone: bool) -> Finding:
    cause = (
        "No communicator in the input spans every rank"
        if everyone
        else f"The input does not give the number of {name_ranks(ranks)}"
    )
    return Finding(
        rule="assumed-ranks",
        kind="assumed",
        severity="note",
        message=f"{cause}, so numbers follow the order within communicators, then host, device and pid. "
        "They may differ from the job's own: go by host and pid.",
    )


def _separate_sets(rank_of: dict[Worker, int], communicators: list[Communicator]) -> int:
    """How many sets of ranks share no communicator with the others, if none has a member without a log."""
    if any(communicator.vacancies for communicator in communicators):
        return 1
    seated = [[rank_of[worker] for worker in found.workers.values()] for found in communicators]
    links = np.array([link for ranks in seated for link in pairwise(ranks)], np.int64).reshape(-1, 2)
    return int(components(len(rank_of), links[:, 0], links[:, 1]).max()) + 1


def _maybe_runs(sets: int) -> Finding:
    return Finding(
        rule="unconnected-ranks",
        kind="assumed",
        severity="warning",
        message=f"The ranks form {sets:,} sets that share no communicator, and were read as one job. "
        "If they are separate runs, pass each run's files on their own.",
    )


def _partial(absent: set[int], size: int, *, exact: bool) -> Finding:
    return Finding(
        rule="absent-ranks",
        kind="partial",
        severity="warning",
        message=f"The input covers {size - len(absent):,} of {'' if exact else 'at least '}"
        f"{plural(size, 'rank')}: it has nothing from {name_ranks(absent)}. "
        "Absent ranks are never blamed, so a fault of theirs will not show. Add their logs if you have them.",
    )
