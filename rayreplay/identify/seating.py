"""Turn a pool of like handles into communicators.

Jobs lay their ranks out on a mesh. On any mesh, the k-th holder of seat 0 shares a communicator with the
k-th holder of every other seat, so that is tried first. Only the communicators whose Send and Recv calls
then fail to meet are rebuilt, by following those calls from one member to the next.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from rayreplay.identify.fit import DRIFTS, Seats, blame, likely_seat, misfit, nearness, rounds, unfit
from rayreplay.identify.model import Handle, Worker
from rayreplay.identify.pools import Evidence
from rayreplay.identify.tracing import Tracer

_EFFORT = 500_000
"""Channels that may be compared in mending one pool."""


def seat_pool(pool: list[Handle], evidence: Evidence, known: Callable[[list[Worker]], bool]) -> list[Seats]:
    """The pool's communicators. `known` says whether some of these workers share a communicator already."""
    best: list[tuple[int, Seats]] = []
    for seats in _guesses(pool, evidence, known):
        scored = [(misfit(group, evidence), group) for group in _deal(pool, seats)]
        if not best or _total(scored) < _total(best):
            best = scored
        if not _total(best):
            break
    doubtful = [(points, group) for points, group in best if points]
    if doubtful:
        loose = {handle for _, group in doubtful for handle in group.values()}
        traced = Tracer([handle for handle in pool if handle in loose], evidence).communicators()
        rebuilt = [(misfit(group, evidence), group) for group in traced]
        if _total(rebuilt) < _total(doubtful) or not evidence.balanced(pool):
            doubtful = rebuilt
    mended = [_mend(group, evidence, _EFFORT // len(doubtful)) for _, group in doubtful]
    return [group for points, group in best if not points] + mended


def _mend(group: Seats, evidence: Evidence, effort: int) -> Seats:
    """Move members whose seat is a guess, while that helps. A fault that no seating cures is the job's."""
    nranks = next(iter(group.values())).nranks
    trials = effort // sum(1 + len(evidence.sequences.channels(handle)) for handle in group.values())
    current, points = group, misfit(group, evidence)
    while max((blamed := blame(current, evidence)).values(), default=0) >= DRIFTS:
        movable = [seat for seat, _ in blamed.most_common() if current[seat] not in evidence.seats]
        moves = ((seat, other) for seat in movable for other in range(nranks) if other != seat)
        for seat, other in islice(moves, trials):
            trials -= 1
            moved = {{seat: other, other: seat}.get(held, held): handle for held, handle in current.items()}
            if (fewer := misfit(moved, evidence)) < points:
                current, points = moved, fewer
                break
        else:
            return group
    return current


def _total(scored: list[tuple[int, Seats]]) -> int:
    return sum(points for points, _ in scored)


def _guesses(
    pool: list[Handle], evidence: Evidence, known: Callable[[list[Worker]], bool]
) -> Iterator[list[int]]:
    """Seats for the pool's handles, the likeliest layout first."""
    nranks = pool[0].nranks
    likely = [likely_seat(handle, evidence) for handle in pool]
    if any(seat is not None for seat in likely):
        holders = Counter(dict.fromkeys(range(nranks), 0))
        holders.update(seat for seat in likely if seat is not None)
        spare = iter(sorted((held + k, s) for s, held in holders.items() for k in range(rounds(pool) - held)))
        yield [next(spare)[1] if seat is None else seat for seat in likely]
        return
    strides = [stride for stride in range(1, rounds(pool) + 1) if rounds(pool) % stride == 0]
    # A new communicator most likely spans a new axis of the mesh.
    strides.sort(key=lambda stride: known([handle.worker for handle in pool[: stride * nranks : stride]]))
    if evidence.partial:
        yield from _beside_peers(pool, evidence)
    for stride in strides:
        yield [position // stride % nranks for position in range(len(pool))]
    yield from _beside_peers(pool, evidence)


def _beside_peers(pool: list[Handle], evidence: Evidence) -> Iterator[list[int]]:
    """Each handle in the seat that its peers suggest, if that makes no more communicators than needed."""
    seats = []
    for handle, near in nearness(pool, evidence).items():
        if not near:
            return
        seats.append(min(near, key=lambda seat: (unfit(handle, seat, evidence), -near[seat])))
    if max(Counter(seats).values()) <= rounds(pool) or pool[0].nranks < evidence.largest:
        yield seats


def _deal(pool: list[Handle], seats: list[int]) -> list[Seats]:
    groups: dict[int, Seats] = defaultdict(dict)
    dealt: Counter[int] = Counter()
    for handle, seat in zip(pool, seats, strict=True):
        groups[dealt[seat]][seat] = handle
        dealt[seat] += 1
    return list(groups.values())
