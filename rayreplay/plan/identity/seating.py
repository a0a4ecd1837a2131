"""Turn a pool of like handles into communicators.

Jobs lay their ranks out on a mesh. On any mesh, the k-th holder of seat 0 shares a communicator with the
k-th holder of every other seat, so that is tried first. Only the communicators whose Send and Recv calls
then fail to meet are rebuilt, by following those calls from one member to the next.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from rayreplay.plan.identity.model import Handle, Worker
from rayreplay.plan.identity.pools import Evidence
from rayreplay.plan.identity.sequences import Channel
from rayreplay.plan.identity.workers import group_by

Seats = dict[int, Handle]

# What speaks against a seating, in points.
_TALKS_TO_ITSELF = 1
_DRIFTS = 3  # a channel starts alike at both ends, then differs
_UNANSWERED = 9
_IMPOSSIBLE = 10**9

_CANDIDATES = 64
_SEEDS = 6


def seat_pool(pool: list[Handle], evidence: Evidence, known: Callable[[list[Worker]], bool]) -> list[Seats]:
    """The pool's communicators. `known` says whether some of these workers share a communicator already."""
    best: list[tuple[int, Seats]] = []
    for seats in _guesses(pool, evidence, known):
        scored = [(_misfit(group, evidence), group) for group in _deal(pool, seats)]
        if not best or _total(scored) < _total(best):
            best = scored
        if not _total(best):
            break
    doubtful = [(misfit, group) for misfit, group in best if misfit]
    if doubtful:
        loose = {handle for _, group in doubtful for handle in group.values()}
        rebuilt = list(_Tracer([handle for handle in pool if handle in loose], evidence).communicators())
        scored = [(_misfit(group, evidence), group) for group in rebuilt]
        if evidence.partial or _total(scored) < _total(doubtful) or not evidence.balanced(pool):
            return [group for misfit, group in best if not misfit] + rebuilt
    return [group for _, group in best]


def _total(scored: list[tuple[int, Seats]]) -> int:
    return sum(misfit for misfit, _ in scored)


def likely_seat(handle: Handle, evidence: Evidence) -> int | None:
    """The seat that is known, or that is left over in a pair where the handle names only one peer."""
    if handle in evidence.seats or handle.nranks != 2:
        return evidence.seats.get(handle)
    peers = {peer for peer, _ in evidence.sequences.channels(handle)}
    return 1 - peers.pop() if peers in ({0}, {1}) else None


def _guesses(
    pool: list[Handle], evidence: Evidence, known: Callable[[list[Worker]], bool]
) -> Iterator[list[int]]:
    """Seats for the pool's handles, the likeliest layout first."""
    nranks = pool[0].nranks
    likely = [likely_seat(handle, evidence) for handle in pool]
    if any(seat is not None for seat in likely):
        holders = Counter(dict.fromkeys(range(nranks), 0))
        holders.update(seat for seat in likely if seat is not None)
        spare = iter(
            sorted((held + k, s) for s, held in holders.items() for k in range(_rounds(pool) - held))
        )
        yield [next(spare)[1] if seat is None else seat for seat in likely]
        return
    strides = [stride for stride in range(1, _rounds(pool) + 1) if _rounds(pool) % stride == 0]
    # A new communicator most likely spans a new axis of the mesh.
    strides.sort(key=lambda stride: known([handle.worker for handle in pool[: stride * nranks : stride]]))
    for stride in strides:
        yield [position // stride % nranks for position in range(len(pool))]


def _rounds(pool: list[Handle]) -> int:
    return -(-len(pool) // pool[0].nranks)


def _deal(pool: list[Handle], seats: list[int]) -> list[Seats]:
    groups: dict[int, Seats] = defaultdict(dict)
    dealt: Counter[int] = Counter()
    for handle, seat in zip(pool, seats, strict=True):
        groups[dealt[seat]][seat] = handle
        dealt[seat] += 1
    return list(groups.values())


def _gap(own: Channel | None, other: Channel | None) -> int:
    if own is None or other is None:
        return 0 if own is other else _UNANSWERED
    return 0 if own.digest == other.digest else _DRIFTS if own.first == other.first else _UNANSWERED


def _unfit(handle: Handle, seat: int, evidence: Evidence) -> int:
    """What speaks against the handle in this seat, whoever the other members are."""
    if evidence.seats.get(handle, seat) != seat:
        return _IMPOSSIBLE
    channels = evidence.sequences.channels(handle)
    send, recv = channels.get((seat, True)), channels.get((seat, False))
    # In an all-to-all, a scatter or a gather, a rank names every peer, itself included.
    lonely = (send or recv) is not None and len(channels) <= handle.nranks
    foreign = seat in evidence.sequences.foreign_roots(handle)
    return _gap(send, recv) + lonely * _TALKS_TO_ITSELF + foreign * _TALKS_TO_ITSELF


def _misfit(group: Seats, evidence: Evidence) -> int:
    if len({handle.worker for handle in group.values()}) < len(group):
        return _IMPOSSIBLE
    points = 0
    channels = {seat: evidence.sequences.channels(handle) for seat, handle in group.items()}
    for seat, handle in group.items():
        points += _unfit(handle, seat, evidence)
        for (peer, sends), channel in channels[seat].items():
            if peer in channels and peer != seat:
                points += _gap(channel, channels[peer].get((seat, not sends)))
            elif peer != seat and not evidence.partial:
                points += 2 * _UNANSWERED
    return points


class _Tracer:
    """Grows communicators one member at a time, each time with the handle that answers the others best."""

    def __init__(self, pool: list[Handle], evidence: Evidence) -> None:
        self._evidence = evidence
        self._channels = evidence.sequences.channels
        self._nranks = pool[0].nranks
        self._rounds = _rounds(pool)
        self._free = dict.fromkeys(pool)
        self._position = {handle: position for position, handle in enumerate(pool)}
        # Handles of one kind are interchangeable, so only the first free one of each is ever weighed.
        self._kinds = {kind: dict.fromkeys(same) for kind, same in group_by(pool, self._kind).items()}
        self._naming: dict[tuple[int, bool, int], list[dict[Handle, None]]] = defaultdict(list)
        self._mentions: Counter[int] = Counter()
        for same in self._kinds.values():
            for (peer, sends), channel in self._channels(next(iter(same))).items():
                self._naming[peer, sends, channel.digest].append(same)
                self._mentions[peer] += len(same)
        # A member that fits worse than this is more likely to belong to a communicator of absent ranks.
        unbalanced = len(pool) % self._nranks or not self._seats_add_up(pool)
        self._tolerance = _IMPOSSIBLE - 1
        if self._nranks < evidence.largest and (evidence.partial or unbalanced):
            self._tolerance = _DRIFTS - 1 if evidence.partial else _UNANSWERED - 1

    def _seats_add_up(self, pool: list[Handle]) -> bool:
        seats = Counter(likely_seat(handle, self._evidence) for handle in pool)
        return all(held <= self._rounds for seat, held in seats.items() if seat is not None)

    def _kind(self, handle: Handle) -> tuple[object, ...]:
        channels = tuple((end, channel.digest) for end, channel in self._channels(handle).items())
        roots = frozenset(self._evidence.sequences.foreign_roots(handle))
        return self._evidence.seats.get(handle), channels, roots

    def communicators(self) -> Iterator[Seats]:
        while self._free:
            seed = next((handle for handle in self._free if self._channels(handle)), next(iter(self._free)))
            known = self._evidence.seats.get(seed)
            seats = range(self._nranks) if known is None else [known]
            tried = []
            for seat in sorted(seats, key=lambda seat: self._appeal(seed, seat))[:_SEEDS]:
                group = self._grow(seed, seat)
                tried.append((_misfit(group, self._evidence), group))
                if not tried[-1][0]:
                    break
            group = min(tried, key=lambda attempt: attempt[0])[1]
            for handle in group.values():
                del self._free[handle], self._kinds[self._kind(handle)][handle]
            yield group

    def _appeal(self, handle: Handle, seat: int) -> tuple[float, float, int]:
        """How unlikely the seat is, judging by who in the pool names it. Neighbours talk the most."""
        channels = self._channels(handle)
        points = _unfit(handle, seat, self._evidence)
        surplus = 0.0
        if not self._evidence.partial:
            points += sum(
                (seat, not sends, c.digest) not in self._naming for (_, sends), c in channels.items()
            )
            surplus = round(abs(len(channels) - self._mentions[seat] / self._rounds))
        distance = sum(
            min((peer - seat) % self._nranks, (seat - peer) % self._nranks) for peer, _ in channels
        )
        return points, surplus, distance

    def _grow(self, seed: Handle, first: int) -> Seats:
        group: Seats = {}
        taken: set[Worker] = set()
        expected: dict[int, dict[tuple[int, bool], Channel]] = defaultdict(dict)
        untried = dict.fromkeys(range(self._nranks))
        called: dict[int, None] = {}
        handle: Handle | None = seed
        seat = first
        while True:
            del untried[seat]
            called.pop(seat, None)
            if handle is not None:
                group[seat] = handle
                taken.add(handle.worker)
                for (peer, sends), channel in self._channels(handle).items():
                    if peer in untried:
                        expected[peer][seat, not sends] = channel
                        called[peer] = None
            if not untried or len(group) == len(self._free):
                return group
            seat = next(iter(called or untried))
            handle = self._choose(seat, expected[seat], group, taken)

    def _choose(
        self, seat: int, expected: dict[tuple[int, bool], Channel], group: Seats, taken: set[Worker]
    ) -> Handle | None:
        def weigh(handle: Handle) -> tuple[int, tuple[float, float, int], int]:
            own = self._channels(handle)
            ends = expected.keys() | {end for end in own if end[0] in group}
            points = _unfit(handle, seat, self._evidence) + sum(
                _gap(own.get(e), expected.get(e)) for e in ends
            )
            return points, self._appeal(handle, seat), self._position[handle]

        answering = [self._naming.get((*end, channel.digest), []) for end, channel in expected.items()]
        best = None
        for kinds in (min(filter(None, answering), key=len, default=[]), self._kinds.values()):
            firsts = (next((handle for handle in same if handle.worker not in taken), None) for same in kinds)
            fitting = (h for h in firsts if h is not None and self._evidence.seats.get(h, seat) == seat)
            weighed = [(weigh(handle), handle) for handle in islice(fitting, _CANDIDATES)]
            best = min(weighed + ([best] if best else []), key=lambda item: item[0], default=None)
            if best and not best[0][0]:
                break
        return best[1] if best and best[0][0] <= self._tolerance else None
