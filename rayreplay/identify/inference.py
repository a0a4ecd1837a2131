"""Communicators for handles that nothing in the input joins: logs without Init lines, or without commId."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayreplay.findings import Finding
from rayreplay.identify.fit import Seats, likely_seat
from rayreplay.identify.model import Communicator, Handle, Worker, check_seats
from rayreplay.identify.pools import SIMILAR, Evidence, make_pools, overlap, turns
from rayreplay.identify.seating import seat_pool
from rayreplay.identify.sequences import Sequences
from rayreplay.identify.workers import group_by
from rayreplay.units import plural


@dataclass(frozen=True)
class Pairing:
    """One way to join the handles."""

    communicators: list[Communicator]
    findings: tuple[Finding, ...] = ()
    guessed: bool = False
    """As in `Job`."""


@dataclass(frozen=True, kw_only=True)
class _Strategy:
    new_axes: bool = False
    """Where seats are unknown, prefer members that share no communicator yet, as on a mesh."""
    by_stage: bool = False
    """Order the workers by their place in a pipeline, not by host and device."""
    by_opening: bool = False
    """Compare first collectives only, since a hang ends each rank's log at another call."""
    apart: bool = False
    """Take it that no two logged ranks share a sub-communicator. Possible only with logs absent."""


_STRATEGIES = (
    _Strategy(new_axes=True),
    _Strategy(by_stage=True),
    _Strategy(by_opening=True),
    _Strategy(apart=True),
)


def pairings(workers: list[Worker], stated: list[Communicator], sequences: Sequences) -> list[Pairing]:
    """The distinct pairings worth trying, the likeliest first. They all include the stated communicators."""
    seated = {handle for communicator in stated for handle in communicator.seats.values()}
    loose = [handle for worker in workers for handle in worker.handles if handle not in seated]
    if not loose:
        return [Pairing(stated)]
    check_seats(max(sum(handle.nranks for handle in worker.handles) for worker in workers))
    largest = max(handle.nranks for worker in workers for handle in worker.handles)
    seats = _known_seats(loose, sequences, largest)
    evidence = Evidence(sequences=sequences, seats=seats, workers=len(workers), largest=largest)
    unplaced = _fill_vacancies(stated, loose, evidence)
    found: dict[frozenset[tuple[tuple[int, int], ...]], Pairing] = {}
    for strategy in _STRATEGIES if evidence.partial else _STRATEGIES[:-1]:
        layout = _Layout(workers, stated, evidence, strategy)
        layout.place(unplaced)
        key = frozenset(tuple(sorted((s, h.row) for s, h in c.seats.items())) for c in layout.communicators)
        findings = tuple(_explain(loose, layout, evidence))
        guessed = evidence.partial and (layout.has_rivals or not all(h in seats for h in loose if h.calls))
        found.setdefault(key, Pairing(stated + layout.communicators, findings, guessed))
        if not layout.has_rivals:
            break
    return list(found.values())


def _known_seats(loose: list[Handle], sequences: Sequences, largest: int) -> dict[Handle, int]:
    seats = {
        h: seat for h in loose if h.comm_rank is None and (seat := sequences.in_place_seat(h)) is not None
    }
    widest = [handle for handle in seats if handle.nranks == largest]
    # A log written by hand repeats one address, which would put every rank in seat 0.
    if not any(seats.values()) and len({handle.worker for handle in widest}) > 1:
        seats = {}
    return seats | {handle: handle.comm_rank for handle in loose if handle.comm_rank is not None}


def _fill_vacancies(stated: list[Communicator], loose: list[Handle], evidence: Evidence) -> list[Handle]:
    """Return a handle whose Init line was lost to its communicator. Gives those that fit none."""
    sequences = evidence.sequences
    vacant = [found for found in stated if found.vacancies]
    busiest = {found: max(found.seats.values(), key=lambda member: member.calls) for found in vacant}
    kinds = {found: sequences.kinds(member) for found, member in busiest.items()}
    present = {found: set(found.workers.values()) for found in vacant}
    by_size = group_by(vacant, lambda found: found.nranks)
    unplaced = []
    for handle in loose:
        seat = likely_seat(handle, evidence)
        options = [
            found
            for found in by_size.get(handle.nranks, [])
            if found.vacancies and seat not in found.seats and handle.worker not in present[found]
        ]
        own = sequences.kinds(handle) if options else set()
        likeness = {
            found: (overlap(own, kinds[found]), sequences.digest(handle) == sequences.digest(busiest[found]))
            for found in options
        }
        best = max(options, key=likeness.__getitem__, default=None)
        if best is not None and likeness[best][0] >= SIMILAR:
            free = next(free for free in range(best.nranks) if free not in best.seats)
            best.seats[free if seat is None else seat] = handle
            present[best].add(handle.worker)
        else:
            unplaced.append(handle)
    return unplaced


class _Layout:
    """Builds one pairing, pool by pool, from an order of the workers."""

    def __init__(
        self, workers: list[Worker], stated: list[Communicator], evidence: Evidence, strategy: _Strategy
    ) -> None:
        self.communicators: list[Communicator] = []
        self.interchangeable = 0
        """How many communicators could swap members with another."""
        self.unordered = 0
        """How many have members whose order nothing shows."""
        self.has_rivals = False
        """Another strategy might pair the handles differently."""
        self._evidence = evidence
        self._strategy = strategy
        self._shared: dict[Worker, set[Communicator]] = defaultdict(set)
        self._settled = all(worker.rank is not None for worker in workers)
        self._order(sorted(workers, key=lambda worker: worker.rank or 0))
        for communicator in stated:
            self._learn(communicator, certain=True)

    def _order(self, workers: list[Worker]) -> None:
        self._position = {worker: position for position, worker in enumerate(workers)}
        self._staged = _stage_order(workers, self._evidence) if self._strategy.by_stage else self._position

    def _learn(self, communicator: Communicator, *, certain: bool) -> None:
        if communicator.nranks < self._evidence.workers:
            for handle in communicator.seats.values():
                self._shared[handle.worker].add(communicator)
        elif certain and not self._settled and len(communicator.seats) == self._evidence.workers:
            self._settled = True
            self._order([handle.worker for _, handle in sorted(communicator.seats.items())])

    def _acquainted(self, workers: list[Worker]) -> bool:
        shared = [communicator for worker in workers for communicator in self._shared[worker]]
        return self._strategy.new_axes and len(set(shared)) < len(shared)

    def _shows_seats(self, pool: list[Handle]) -> bool:
        evidence = self._evidence
        return any(handle in evidence.seats or evidence.sequences.channels(handle) for handle in pool)

    def place(self, handles: list[Handle]) -> None:
        evidence = self._evidence
        by_size = group_by(handles, lambda handle: handle.nranks).values()
        pools = [
            pool
            for same in by_size
            for pool in make_pools(same, evidence, by_opening=self._strategy.by_opening)
        ]
        # Those that show the workers' order come first; then the busiest, whose ranks are usually adjacent.
        pools.sort(
            key=lambda pool: (
                pool[0].nranks < evidence.workers,
                pool[0] not in evidence.seats,
                not self._shows_seats(pool),
                -pool[0].calls,
            )
        )
        for pool in pools:
            turn = turns(pool)
            order = self._staged if pool[0].nranks < evidence.workers else self._position
            links = all(not evidence.sequences.digest(handle) and handle.calls for handle in pool)
            pool.sort(key=lambda handle: (0 if links else turn[handle], order[handle.worker], turn[handle]))
            apart = self._strategy.apart and pool[0].nranks < evidence.largest
            parts = [[handle] for handle in pool] if apart else [pool]
            groups = [group for part in parts for group in seat_pool(part, evidence, self._acquainted)]
            self._weigh_doubt(pool, groups)
            found = [Communicator(pool[0].nranks, seats) for seats in groups]
            self._name_silent(found)
            for communicator in found:
                self._learn(communicator, certain=self._shows_seats(pool))
            self.communicators += found

    def _weigh_doubt(self, pool: list[Handle], groups: list[Seats]) -> None:
        if not any(handle.calls for handle in pool):
            return
        channels = self._evidence.sequences.channels
        roles = [
            {
                (seat, *((end, c.digest) for end, c in channels(handle).items()))
                for seat, handle in group.items()
            }
            for group in groups
        ]
        holders = Counter(role for own in roles for role in own)
        if len({handle.worker for handle in pool}) > pool[0].nranks:
            self.interchangeable += sum(any(holders[role] > 1 for role in own) for own in roles)
            self.has_rivals = True
        elif self._evidence.partial and pool[0].nranks < self._evidence.largest and len(pool) > 1:
            self.interchangeable += len(groups)
            self.has_rivals = True
        if not self._shows_seats(pool):
            self.unordered += len(groups)

    def _name_silent(self, found: list[Communicator]) -> None:
        """Seat the workers that never called, where they are as many as the seats that are left."""
        evidence = self._evidence
        vacancies = sum(communicator.vacancies for communicator in found)
        present = {handle.worker for communicator in found for handle in communicator.seats.values()}
        if evidence.workers != evidence.largest or not 0 < vacancies == evidence.workers - len(present):
            return
        silent = (worker for worker in self._position if worker not in present)
        for communicator in found:
            free = [seat for seat in range(communicator.nranks) if seat not in communicator.seats]
            communicator.silent.update(zip(free, silent, strict=False))


def _stage_order(workers: list[Worker], evidence: Evidence) -> dict[Worker, int]:
    """Positions by pipeline stage, for when neither hosts nor pids follow the job's own order."""
    stage = {worker: _stage(worker, evidence.sequences) for worker in workers}
    # Stages can be alike in everything. Then any split will do that gives each a like share of every role.
    roles = group_by(workers, lambda w: (stage[w], *(evidence.seats.get(handle) for handle in w.handles)))
    share = {worker: index / len(same) for same in roles.values() for index, worker in enumerate(same)}
    staged = sorted(workers, key=lambda worker: (stage[worker], share[worker]))
    return {worker: position for position, worker in enumerate(staged)}


def _stage(worker: Worker, sequences: Sequences) -> tuple[int, int]:
    """The first stage sends before it receives, and earlier ones do more before the backward pass arrives."""
    chain = [
        handle
        for handle in worker.handles
        if 0 < len({peer for peer, _ in sequences.channels(handle)}) < handle.nranks
    ]
    narrowest = min((handle.nranks for handle in chain), default=0)
    chain = [handle for handle in chain if handle.nranks == narrowest]
    ends = sorted((c.row, sends) for handle in chain for (_, sends), c in sequences.channels(handle).items())
    if not ends or ends[0][1]:
        return 0, 0
    if len(ends) == 1 or not any(sends for _, sends in ends):
        return 2, 0
    receives = [row for row, sends in ends if not sends]
    if len(receives) == 1:
        peers = {(handle, peer) for handle in chain for peer, _ in sequences.channels(handle)}
        return (2, 0) if len(peers) == 1 else (1, 0)
    return 1, -sum(int(np.searchsorted(sequences.rows(handle), receives[1])) for handle in chain)


def _explain(loose: list[Handle], layout: _Layout, evidence: Evidence) -> Iterator[Finding]:
    called = [handle for handle in loose if handle.calls]
    if not called:
        return
    if all(handle.bus_id is not None for handle in called):
        lack, cure = "The Init lines do not tell the communicators apart", "NCCL 2.23 and later do"
    else:
        whose = plural(len({handle.worker for handle in called}), "rank")
        lack = f"Init lines are missing for {whose}"
        cure = "NCCL_DEBUG_SUBSYS=INIT,COLL would decide"
    stated = all(handle.comm_rank is not None for handle in called)
    source = "the ranks that the lines state and the" if stated else "the"
    message = f"{lack}, so communicators were inferred from {source} call sequences."
    if layout.interchangeable:
        message += (
            f" For {plural(layout.interchangeable, 'communicator')} several pairings fit, and one was chosen:"
            " who shares them, and so who waits for whom, may differ from the job."
        )
    if layout.unordered:
        message += (
            f" Nothing shows the order of the members of {plural(layout.unordered, 'communicator')}, so rank"
            " numbers may differ from the job's own: go by host and pid."
        )
    if evidence.partial:
        message += (
            " With ranks absent as well, calls that do not match may be taken for different communicators."
        )
    if layout.interchangeable or layout.unordered or evidence.partial:
        message += f" {cure}."
    yield Finding(
        rule="inferred-communicators",
        kind="assumed",
        severity="warning" if layout.interchangeable else "note",
        message=message,
    )
