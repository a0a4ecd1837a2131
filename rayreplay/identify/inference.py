"""Communicators for handles that nothing in the input joins: logs without Init lines, or without commId.

`AllReduce: ... comm 0x55d0 [nranks=2]` says how large the communicator is, but not who else is in it. A
pairing is one answer for all such handles. It is built in two steps, `candidates` and then `comm_ranks`.
Where more than one fits, each strategy below gives its own, and `identify` picks among them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rayreplay.columns.grouped import group_by
from rayreplay.findings import Finding, Severity
from rayreplay.identify.candidates import (
    SIMILAR,
    Candidates,
    Observations,
    candidate_sets,
    creation_order,
    overlap,
)
from rayreplay.identify.comm_ranks import split_into_communicators
from rayreplay.identify.handles import CommHandle, Communicator, LoggedRank, Members, check_total_members
from rayreplay.identify.penalties import likely_comm_rank
from rayreplay.identify.sequences import Sequences
from rayreplay.units import plural


@dataclass(frozen=True)
class Pairing:
    """One way to join all handles into communicators."""

    communicators: list[Communicator]
    findings: tuple[Finding, ...] = ()
    guessed: bool = False
    """As in `Job`."""


class _Strategy(Enum):
    """How to choose where the calls leave a choice, in the order in which they are tried."""

    NEW_AXES = auto()
    """Prefer members that share no communicator yet: after the pair (0, 1), rank 0's next is (0, 2)."""
    BY_STAGE = auto()
    """Order the ranks by their stage in a pipeline, not by host and device."""
    BY_FIRST_CALL = auto()
    """Compare first collectives only, since a hang ends each rank's log at another call."""
    APART = auto()
    """Assume that logged ranks share only the largest communicators. Possible only with logs absent."""


def pairings(ranks: list[LoggedRank], stated: list[Communicator], sequences: Sequences) -> list[Pairing]:
    """The distinct pairings worth trying, the likeliest first. They all include the stated communicators."""
    joined = {handle for communicator in stated for handle in communicator.handles.values()}
    unjoined = [handle for logged in ranks for handle in logged.handles if handle not in joined]
    if not unjoined:
        return [Pairing(stated)]
    check_total_members(max(sum(handle.nranks for handle in logged.handles) for logged in ranks))
    largest = max(handle.nranks for logged in ranks for handle in logged.handles)
    known = _known_comm_ranks(unjoined, sequences, largest)
    seen = Observations(sequences=sequences, comm_ranks=known, ranks=len(ranks), largest=largest)
    remaining = _add_to_stated(stated, unjoined, seen)
    all_known = all(handle in known for handle in unjoined if handle.calls)
    found: dict[frozenset[frozenset[tuple[int, CommHandle]]], Pairing] = {}
    for strategy in _Strategy:
        if strategy is _Strategy.APART and not seen.partial:
            break
        builder = _PairingBuilder(ranks, stated, seen, strategy)
        builder.add(remaining)
        key = frozenset(frozenset(communicator.handles.items()) for communicator in builder.communicators)
        findings = tuple(_explain(unjoined, builder, seen))
        guessed = seen.partial and (builder.ambiguous or not all_known)
        found.setdefault(key, Pairing(stated + builder.communicators, findings, guessed))
        if not builder.ambiguous:
            break
    return list(found.values())


def _known_comm_ranks(handles: list[CommHandle], sequences: Sequences, largest: int) -> dict[CommHandle, int]:
    """The comm_ranks that the lines state or that in-place calls show."""
    in_place = {h: sequences.in_place_comm_rank(h) for h in handles if h.comm_rank is None}
    known = {handle: comm_rank for handle, comm_rank in in_place.items() if comm_rank is not None}
    # A log written by hand repeats one address, which would make every rank comm_rank 0.
    if not any(known.values()) and len({handle.owner for handle in known if handle.nranks == largest}) > 1:
        known = {}
    return known | {handle: handle.comm_rank for handle in handles if handle.comm_rank is not None}


def _add_to_stated(
    stated: list[Communicator], handles: list[CommHandle], seen: Observations
) -> list[CommHandle]:
    """Add handles whose Init line was lost to their communicators. Returns the handles that fit none.

    If Init lines name three members of a communicator of four, a fourth rank's handle with `nranks=4` and
    mostly the same calls is the last member.
    """
    sequences = seen.sequences
    incomplete = [found for found in stated if found.unknown_members]
    busiest = {found: max(found.handles.values(), key=lambda member: member.calls) for found in incomplete}
    calls = {found: sequences.signatures(member) for found, member in busiest.items()}
    owners = {found: set(found.logged_ranks.values()) for found in incomplete}
    by_size = group_by(incomplete, lambda found: found.nranks)
    remaining = []
    for handle in handles:
        comm_rank = likely_comm_rank(handle, seen)
        options = [
            found
            for found in by_size.get(handle.nranks, [])
            if found.unknown_members and comm_rank not in found.handles and handle.owner not in owners[found]
        ]
        own = sequences.signatures(handle) if options else set()
        similarity = {
            found: (overlap(own, calls[found]), sequences.digest(handle) == sequences.digest(busiest[found]))
            for found in options
        }
        best = max(options, key=similarity.__getitem__, default=None)
        if best is not None and similarity[best][0] >= SIMILAR:
            free = next(free for free in range(best.nranks) if free not in best.handles)
            best.handles[free if comm_rank is None else comm_rank] = handle
            owners[best].add(handle.owner)
        else:
            remaining.append(handle)
    return remaining


class _PairingBuilder:
    """Builds one pairing, one candidate set after another. Each set's result guides the next."""

    def __init__(
        self, ranks: list[LoggedRank], stated: list[Communicator], seen: Observations, strategy: _Strategy
    ) -> None:
        self.communicators: list[Communicator] = []
        self.interchangeable = 0
        """How many communicators could swap members with another."""
        self.unordered = 0
        """How many have members whose order nothing shows."""
        self.ambiguous = False
        """Another strategy might pair the handles differently."""
        self._seen = seen
        self._strategy = strategy
        self._subgroups: dict[LoggedRank, set[Communicator]] = defaultdict(set)
        """Each rank's communicators so far, other than those of all ranks."""
        self._order_known = all(logged.rank is not None for logged in ranks)
        self._set_order(sorted(ranks, key=lambda logged: logged.rank or 0))
        for communicator in stated:
            self._learn_from(communicator, certain=True)

    def _set_order(self, logged_ranks: list[LoggedRank]) -> None:
        self._position = {logged: position for position, logged in enumerate(logged_ranks)}
        by_stage = self._strategy is _Strategy.BY_STAGE
        self._subgroup_position = _stage_order(logged_ranks, self._seen) if by_stage else self._position

    def _learn_from(self, communicator: Communicator, *, certain: bool) -> None:
        """The first communicator of all ranks with `certain` comm_ranks gives the order of the ranks."""
        if communicator.nranks < self._seen.ranks:
            for handle in communicator.handles.values():
                self._subgroups[handle.owner].add(communicator)
        elif certain and not self._order_known and len(communicator.handles) == self._seen.ranks:
            self._order_known = True
            self._set_order([handle.owner for _, handle in sorted(communicator.handles.items())])

    def _repeats_an_axis(self, logged_ranks: list[LoggedRank]) -> bool:
        """Whether two of these ranks share a communicator already, and the strategy minds that."""
        subgroups = [communicator for logged in logged_ranks for communicator in self._subgroups[logged]]
        return self._strategy is _Strategy.NEW_AXES and len(set(subgroups)) < len(subgroups)

    def _shows_comm_ranks(self, handles: Candidates) -> bool:
        return any(h in self._seen.comm_ranks or self._seen.sequences.queues(h) for h in handles)

    def add(self, handles: list[CommHandle]) -> None:
        seen, by_first_call = self._seen, self._strategy is _Strategy.BY_FIRST_CALL
        by_size = group_by(handles, lambda handle: handle.nranks).values()
        sets = [one for same in by_size for one in candidate_sets(same, seen, by_first_call=by_first_call)]
        # Sets that show the order of the ranks come first. Then the busiest, so that it gets stride 1: it is
        # usually tensor-parallel, and so has adjacent ranks.
        sets.sort(
            key=lambda handles: (
                handles[0].nranks < seen.ranks,
                handles[0] not in seen.comm_ranks,
                not self._shows_comm_ranks(handles),
                -handles[0].calls,
            )
        )
        for candidates in sets:
            self._add_set(candidates)

    def _add_set(self, handles: Candidates) -> None:
        seen, nranks, nth = self._seen, handles[0].nranks, creation_order(handles)
        position = self._subgroup_position if nranks < seen.ranks else self._position
        # Every rank's first handle, then every rank's second. Links between pipeline stages, which have no
        # collectives, go rank by rank, since one stage's second handle is the next stage's first.
        links = all(handle.calls and not seen.sequences.digest(handle) for handle in handles)
        handles.sort(key=lambda handle: (0 if links else nth[handle], position[handle.owner], nth[handle]))
        apart = self._strategy is _Strategy.APART and nranks < seen.largest
        parts = [[handle] for handle in handles] if apart else [handles]
        split = [one for part in parts for one in split_into_communicators(part, seen, self._repeats_an_axis)]
        if any(handle.calls for handle in handles):
            self._count_guesses(handles, split)
        found = [Communicator(nranks, members) for members in split]
        self._deduce_members(found)
        for communicator in found:
            self._learn_from(communicator, certain=self._shows_comm_ranks(handles))
        self.communicators += found

    def _count_guesses(self, handles: Candidates, split: list[Members]) -> None:
        """Two communicators could swap members that have the same comm_rank and the same messages."""

        def role(comm_rank: int, handle: CommHandle) -> tuple[object, ...]:
            return comm_rank, *((key, q.digest) for key, q in self._seen.sequences.queues(handle).items())

        if len({handle.owner for handle in handles}) > handles[0].nranks:
            roles = [{role(*member) for member in members.items()} for members in split]
            times = Counter(one for own in roles for one in own)
            self.interchangeable += sum(any(times[one] > 1 for one in own) for own in roles)
            self.ambiguous = True
        elif self._seen.partial and handles[0].nranks < self._seen.largest and len(handles) > 1:
            self.interchangeable += len(split)
            self.ambiguous = True
        if not self._shows_comm_ranks(handles):
            self.unordered += len(split)

    def _deduce_members(self, found: list[Communicator]) -> None:
        """Add the ranks that never called these communicators, if they are just as many as are missing.

        In a job of 4 ranks, ranks 0-2 wait in a first AllReduce with `nranks=4`. The fourth member is rank 3.
        """
        seen = self._seen
        missing = sum(communicator.unknown_members for communicator in found)
        owners = {handle.owner for communicator in found for handle in communicator.handles.values()}
        if seen.ranks != seen.largest or not 0 < missing == seen.ranks - len(owners):
            return
        others = (logged for logged in self._position if logged not in owners)
        for communicator in found:
            free = [rank for rank in range(communicator.nranks) if rank not in communicator.handles]
            communicator.deduced.update(zip(free, others, strict=False))


def _stage_order(logged_ranks: list[LoggedRank], seen: Observations) -> dict[LoggedRank, int]:
    """Positions by pipeline stage, for when neither hosts nor pids follow the job's own order."""
    stage = {logged: _stage(logged, seen.sequences) for logged in logged_ranks}
    # Two middle stages may make just the same calls. Any split of their ranks will then do, as long as each
    # stage gets an equal share of every comm_rank. So sort by how far along each rank is among its equals.
    equals = group_by(logged_ranks, lambda r: (stage[r], *(seen.comm_ranks.get(h) for h in r.handles)))
    share = {logged: index / len(same) for same in equals.values() for index, logged in enumerate(same)}
    staged = sorted(logged_ranks, key=lambda logged: (stage[logged], share[logged]))
    return {logged: position for position, logged in enumerate(staged)}


def _stage(logged: LoggedRank, sequences: Sequences) -> tuple[int, int]:
    """A sort key for the rank's pipeline stage: 0 for the first, 1 for those in the middle, 2 for the last.

    The first stage sends before it receives. The last only receives, or has only one peer. Of two in the
    middle, the earlier makes more calls before its first Recv of the backward pass.
    """
    peers = {handle: {peer for peer, _ in sequences.queues(handle)} for handle in logged.handles}
    # The pipeline is on the smallest communicators on which the rank names some peers, but not all.
    links = [handle for handle in logged.handles if 0 < len(peers[handle]) < handle.nranks]
    smallest = min((handle.nranks for handle in links), default=0)
    links = [handle for handle in links if handle.nranks == smallest]
    firsts = sorted((q.first_row, sends) for h in links for (_, sends), q in sequences.queues(h).items())
    if not firsts or firsts[0][1]:
        return 0, 0
    receives = [row for row, sends in firsts if not sends]
    if len(receives) == len(firsts):
        return 2, 0
    if len(receives) == 1:
        return (2, 0) if sum(len(peers[handle]) for handle in links) == 1 else (1, 0)
    return 1, -sum(int(np.searchsorted(sequences.rows(handle), receives[1])) for handle in links)


def _explain(handles: list[CommHandle], builder: _PairingBuilder, seen: Observations) -> Iterator[Finding]:
    called = [handle for handle in handles if handle.calls]
    if not called:
        return
    if all(handle.bus_id is not None for handle in called):
        cause, remedy = "The Init lines do not tell the communicators apart", "NCCL 2.23 and later do"
    else:
        whose = plural(len({handle.owner for handle in called}), "rank")
        cause, remedy = f"Init lines are missing for {whose}", "NCCL_DEBUG_SUBSYS=INIT,COLL would decide"
    stated = all(handle.comm_rank is not None for handle in called)
    source = "the ranks that the lines state and the" if stated else "the"
    message = f"{cause}, so communicators were inferred from {source} call sequences."
    if builder.interchangeable:
        message += (
            f" For {plural(builder.interchangeable, 'communicator')} several pairings fit, and one was"
            " chosen: who shares them, and so who waits for whom, may differ from the job."
        )
    if builder.unordered:
        message += (
            f" Nothing shows the order of the members of {plural(builder.unordered, 'communicator')}, so rank"
            " numbers may differ from the job's own: go by host and pid."
        )
    if seen.partial:
        message += (
            " With ranks absent as well, calls that do not match may be taken for different communicators."
        )
    if builder.interchangeable or builder.unordered or seen.partial:
        message += f" {remedy}."
    severity: Severity = "warning" if builder.interchangeable else "note"
    yield Finding(rule="inferred-communicators", kind="assumed", severity=severity, message=message)
