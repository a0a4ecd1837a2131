"""The second step of inference: split a candidate set into communicators, and give each handle its comm_rank.

Jobs lay their ranks out on a mesh, so regular splits are tried first. Four handles with `nranks=2`, in the
order of their ranks, are the pairs (0, 1) and (2, 3) with stride 1, or (0, 2) and (1, 3) with stride 2.
Communicators whose Sends and Recvs do not match then are rebuilt by `peer_search`, and last by swapping
members.

This is not an assignment problem in SciPy's sense: a handle's penalty depends on where the others are.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from rayreplay.identify.candidates import Candidates, Observations
from rayreplay.identify.handles import LoggedRank, Members
from rayreplay.identify.peer_search import PeerSearch
from rayreplay.identify.penalties import (
    DIVERGES,
    communicators_needed,
    handle_penalty,
    likely_comm_rank,
    member_penalties,
    neighbour_votes,
    penalty,
)

_SWAP_BUDGET = 500_000
"""How many queues may be compared while trying swaps in one candidate set. It bounds the time."""

Unlikely = Callable[[list[LoggedRank]], bool]
"""Says whether a communicator of these ranks should be tried after the others."""


def split_into_communicators(handles: Candidates, seen: Observations, unlikely: Unlikely) -> list[Members]:
    """The communicators with the lowest penalty that was found. `handles` are in the order of their ranks."""
    best: list[tuple[int, Members]] = []
    for comm_ranks in _guesses(handles, seen, unlikely):
        scored = [(penalty(members, seen), members) for members in _on_a_mesh(handles, comm_ranks)]
        if not best or _total(scored) < _total(best):
            best = scored
        if not _total(best):
            break
    imperfect = [(points, members) for points, members in best if points]
    if imperfect:
        free = {handle for _, members in imperfect for handle in members.values()}
        search = PeerSearch([handle for handle in handles if handle in free], seen)
        rebuilt = [(penalty(members, seen), members) for members in search.communicators()]
        if _total(rebuilt) < _total(imperfect) or not seen.complete(handles):
            imperfect = rebuilt
    swapped = [_swap_members(members, seen, _SWAP_BUDGET // len(imperfect)) for _, members in imperfect]
    return [members for points, members in best if not points] + swapped


def _swap_members(members: Members, seen: Observations, budget: int) -> Members:
    """Swap members whose comm_rank is a guess, as long as each swap lowers the penalty.

    If that does not make every Send and Recv match, the job itself has a fault, and no swap is kept.
    """
    nranks = next(iter(members.values())).nranks
    trials = budget // sum(1 + len(seen.sequences.queues(handle)) for handle in members.values())
    current, points = members, penalty(members, seen)
    while max((penalties := member_penalties(current, seen)).values(), default=0) >= DIVERGES:
        movable = [one for one, _ in penalties.most_common() if current[one] not in seen.comm_ranks]
        swaps = ((one, other) for one in movable for other in range(nranks) if other != one)
        for one, other in islice(swaps, trials):
            trials -= 1
            swapped = {{one: other, other: one}.get(old, old): handle for old, handle in current.items()}
            if (fewer := penalty(swapped, seen)) < points:
                current, points = swapped, fewer
                break
        else:
            return members
    return current


def _total(scored: list[tuple[int, Members]]) -> int:
    return sum(points for points, _ in scored)


def _guesses(handles: Candidates, seen: Observations, unlikely: Unlikely) -> Iterator[list[int]]:
    """Lists with a comm_rank for each handle, the likeliest first."""
    nranks, needed = handles[0].nranks, communicators_needed(handles)
    likely = [likely_comm_rank(handle, seen) for handle in handles]
    if any(comm_rank is not None for comm_rank in likely):
        # The other handles get the comm_ranks that are left, those with the fewest handles first.
        taken = Counter(likely)
        left = (rank for nth in range(needed) for rank in range(nranks) if nth >= taken[rank])
        yield [next(left) if comm_rank is None else comm_rank for comm_rank in likely]
        return
    strides = [stride for stride in range(1, needed + 1) if needed % stride == 0]
    strides.sort(key=lambda stride: unlikely([h.owner for h in handles[: stride * nranks : stride]]))
    if seen.partial:
        yield from _next_to_peers(handles, seen)
        yield from _by_device(handles, seen)
    for stride in strides:
        yield [position // stride % nranks for position in range(len(handles))]
    yield from _next_to_peers(handles, seen)


def _by_device(handles: Candidates, seen: Observations) -> Iterator[list[int]]:
    """Logs from devices 0, 2 and 3 of one host, with `nranks=4`, are likeliest those of ranks 0, 2 and 3."""
    devices = [handle.device for handle in handles if handle.device in range(handle.nranks)]
    one_host = len({handle.owner.host for handle in handles}) == 1
    if one_host and handles[0].nranks == seen.largest and len(set(devices)) == len(handles) > 1:
        yield [device or 0 for device in devices]


def _next_to_peers(handles: Candidates, seen: Observations) -> Iterator[list[int]]:
    """The guess in which each handle is next to its peers, unless it splits a communicator of all ranks."""
    comm_ranks = []
    for handle, votes in neighbour_votes(handles, seen).items():
        if not votes:
            return
        comm_ranks.append(min(votes, key=lambda rank: (handle_penalty(handle, rank, seen), -votes[rank])))
    if max(Counter(comm_ranks).values()) <= communicators_needed(handles) or handles[0].nranks < seen.largest:
        yield comm_ranks


def _on_a_mesh(handles: Candidates, comm_ranks: list[int]) -> list[Members]:
    """On any mesh, the k-th handle with comm_rank 0 goes with the k-th handle of every other comm_rank."""
    communicators: dict[int, Members] = defaultdict(dict)
    used: Counter[int] = Counter()
    for handle, comm_rank in zip(handles, comm_ranks, strict=True):
        communicators[used[comm_rank]][comm_rank] = handle
        used[comm_rank] += 1
    return list(communicators.values())
