"""Sort handles of one size into pools: sets that make up whole communicators with like calls.

Handles with the same collectives belong together. A rank that went wrong has a sequence of its own, which
leaves its true class a member short. So classes that cannot fill whole communicators are merged again.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from rayreplay.identify.model import Handle
from rayreplay.identify.sequences import Sequences
from rayreplay.identify.workers import group_by

SIMILAR = 0.5
"""The `overlap` from which two handles may be one communicator, one of them gone wrong."""
_RIVALS = 32
"""Pools that are compared for each call that they have in common with a class."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What inference has to go on."""

    sequences: Sequences
    seats: Mapping[Handle, int]
    """The comm_ranks that are stated, or that in-place calls give away."""
    workers: int
    largest: int
    """The size of the largest communicator."""

    @property
    def partial(self) -> bool:
        """Some ranks certainly have no log."""
        return self.workers < self.largest

    def balanced(self, handles: list[Handle]) -> bool:
        """Whether the handles can fill whole communicators, none with a worker or a seat twice."""
        whole, rest = divmod(len(handles), handles[0].nranks)
        repeats = Counter(handle.worker for handle in handles)
        seats = Counter(self.seats[handle] for handle in handles if handle in self.seats)
        return not rest and max([*repeats.values(), *seats.values()]) <= whole


def make_pools(handles: list[Handle], evidence: Evidence, *, by_opening: bool) -> list[list[Handle]]:
    """Pools of handles that all have one size. `by_opening` compares only their first collectives."""
    sequences = evidence.sequences

    def likeness(handle: Handle) -> tuple[bool, object]:
        calls = sequences.collectives(handle)[:1].tobytes() if by_opening else sequences.digest(handle)
        return handle.calls > 0, calls

    classes = list(group_by(handles, likeness).values())
    # With logs absent, a short class is to be expected, and merging unlike calls would invent a fault.
    if not evidence.partial or handles[0].nranks == evidence.largest:
        whole, short = _sift(classes, evidence)
        merged, short = _sift(_merge_similar(short, evidence), evidence)
        rest = [handle for pool in short for handle in pool]
        classes = whole + merged + ([rest] if rest and _must_merge(rest, evidence) else short)
    return [part for pool in classes for part in _by_turn(pool, evidence)]


def _sift(classes: list[list[Handle]], evidence: Evidence) -> tuple[list[list[Handle]], list[list[Handle]]]:
    sifted = group_by(classes, evidence.balanced)
    return sifted.get(True, []), sifted.get(False, [])


def _must_merge(handles: list[Handle], evidence: Evidence) -> bool:
    """Whether unlike handles are one communicator all the same, because nothing else adds up."""
    if evidence.partial:
        return False
    once_each = len({handle.worker for handle in handles}) == len(handles)
    return evidence.balanced(handles) or (once_each and handles[0].nranks == evidence.workers)


def _merge_similar(classes: list[list[Handle]], evidence: Evidence) -> list[list[Handle]]:
    """Join classes where the less varied one makes mostly calls that the other makes too."""
    sequences = evidence.sequences
    pools: list[tuple[set[int], list[Handle]]] = []
    makers: dict[int, list[int]] = defaultdict(list)
    for members in sorted(classes, key=lambda members: (not members[0].calls, -len(members))):
        # Without collectives to go by, members share nothing but their Send/Recv sizes.
        sample = members[:1] if sequences.digest(members[0]) else members
        kinds = {kind for handle in sample for kind in sequences.kinds(handle)}
        rivals = sorted({index for kind in kinds for index in makers[kind][-_RIVALS:]})
        best = max((pools[index] for index in rivals), key=lambda pool: overlap(kinds, pool[0]), default=None)
        if best is not None and overlap(kinds, best[0]) >= SIMILAR:
            best[1].extend(members)
        else:
            for kind in kinds:
                makers[kind].append(len(pools))
            pools.append((kinds, list(members)))
    return [members for _, members in pools]


def overlap(first: set[int], second: set[int]) -> float:
    """The share of the smaller set that is in the other."""
    return len(first & second) / min(len(first), len(second)) if first and second else 0.0


def turns(pool: list[Handle]) -> dict[Handle, int]:
    """For each handle, how many of the pool's handles its worker made before it."""
    held = group_by(sorted(pool, key=lambda handle: handle.row), lambda handle: handle.worker)
    return {handle: turn for own in held.values() for turn, handle in enumerate(own)}


def _by_turn(pool: list[Handle], evidence: Evidence) -> list[list[Handle]]:
    """Where workers hold several like handles, the first of each go together, then the second."""
    turn = turns(pool)
    parts = list(group_by(pool, turn.__getitem__).values())
    if all(map(evidence.balanced, parts)) and not _links(pool, evidence):
        return parts
    return [pool] if evidence.balanced(pool) or _links(pool, evidence) else parts


def _links(pool: list[Handle], evidence: Evidence) -> bool:
    """Whether these are pairs that only send and receive. A rank's first may be its partner's second."""
    sequences = evidence.sequences
    return pool[0].nranks == 2 and all(len(sequences.channels(h)) in (1, 2) for h in pool)
