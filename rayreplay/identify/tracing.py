"""Rebuild communicators by following Send and Recv calls from one member to the next."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from rayreplay.identify.fit import (
    DRIFTS,
    IMPOSSIBLE,
    UNANSWERED,
    Seats,
    gap,
    likely_seat,
    misfit,
    nearness,
    rounds,
    unfit,
)
from rayreplay.identify.model import Handle, Worker
from rayreplay.identify.pools import Evidence
from rayreplay.identify.sequences import Channel
from rayreplay.identify.workers import group_by

_CANDIDATES = 64
"""Kinds of handle that are weighed for one seat."""
_SEEDS = 6
"""Seats that are tried for the first member."""


class Tracer:
    """Grows communicators one member at a time, each time with the handle that answers the others best."""

    def __init__(self, pool: list[Handle], evidence: Evidence) -> None:
        self._evidence = evidence
        self._channels = evidence.sequences.channels
        self._nranks = pool[0].nranks
        self._rounds = rounds(pool)
        self._near = nearness(pool, evidence)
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
        self._tolerance = IMPOSSIBLE - 1
        if self._nranks < evidence.largest and (evidence.partial or unbalanced):
            self._tolerance = DRIFTS - 1 if evidence.partial else UNANSWERED - 1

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
                tried.append((misfit(group, self._evidence), group))
                if not tried[-1][0]:
                    break
            group = min(tried, key=lambda attempt: attempt[0])[1]
            for handle in group.values():
                del self._free[handle], self._kinds[self._kind(handle)][handle]
            yield group

    def _appeal(self, handle: Handle, seat: int) -> tuple[float, float, float]:
        """How unlikely the seat is, judging by who in the pool names it."""
        channels = self._channels(handle)
        points = unfit(handle, seat, self._evidence)
        surplus = 0.0
        if not self._evidence.partial:
            points += sum(
                (seat, not sends, c.digest) not in self._naming for (_, sends), c in channels.items()
            )
            surplus = round(abs(len(channels) - self._mentions[seat] / self._rounds))
        return points, surplus, -self._near[handle][seat]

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
        def weigh(handle: Handle) -> tuple[int, tuple[float, float, float], int]:
            own = self._channels(handle)
            ends = expected.keys() | {end for end in own if end[0] in group}
            points = unfit(handle, seat, self._evidence) + sum(gap(own.get(e), expected.get(e)) for e in ends)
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
