"""The first step of inference: sort handles into candidate sets, each one or more whole communicators.

Members of a communicator make the same collectives. In a job of 8 ranks with tensor parallelism of 2, the
8 handles with `nranks=2` and equal calls are one candidate set. `comm_ranks` then splits it into 4 pairs.

A rank that went wrong has calls of its own. If one of those 8 skips a call, there are sets of 7 and 1, and
neither makes whole pairs. Such incomplete sets are merged again, so that the fault can be found.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from rayreplay.columns.grouped import group_by
from rayreplay.identify.handles import CommHandle
from rayreplay.identify.sequences import Sequences

Candidates = list[CommHandle]

SIMILAR = 0.5
"""The `overlap` from which two handles may be one communicator, one of them gone wrong."""
_MOST_COMPARED = 32
"""For each call of an incomplete set, how many other sets with that call it is compared with."""


@dataclass(frozen=True, kw_only=True)
class Observations:
    """What the logs show, for inference to work from."""

    sequences: Sequences
    comm_ranks: Mapping[CommHandle, int]
    """Those that are stated, or that in-place calls show."""
    ranks: int
    """How many ranks have a log."""
    largest: int
    """The size of the largest communicator."""

    @property
    def partial(self) -> bool:
        """Some ranks certainly have no log."""
        return self.ranks < self.largest

    def complete(self, handles: Candidates) -> bool:
        """Whether the handles can make whole communicators, none with a rank or a comm_rank twice."""
        whole, rest = divmod(len(handles), handles[0].nranks)
        owners = Counter(handle.owner for handle in handles)
        comm_ranks = Counter(self.comm_ranks[handle] for handle in handles if handle in self.comm_ranks)
        return not rest and max([*owners.values(), *comm_ranks.values()]) <= whole


def candidate_sets(handles: list[CommHandle], seen: Observations, *, by_first_call: bool) -> list[Candidates]:
    """The sets among handles that all have one size. `by_first_call` compares only first collectives."""
    compared = seen.sequences.first_collective if by_first_call else seen.sequences.digest
    sets = list(group_by(handles, lambda handle: (handle.calls > 0, compared(handle))).values())
    # With logs absent, an incomplete set is to be expected, and merging unlike calls would invent a fault.
    if not seen.partial or handles[0].nranks == seen.largest:
        complete = [one for one in sets if seen.complete(one)]
        merged = _merge_similar([one for one in sets if not seen.complete(one)], seen.sequences)
        complete += [one for one in merged if seen.complete(one)]
        incomplete = [one for one in merged if not seen.complete(one)]
        rest = [handle for one in incomplete for handle in one]
        sets = complete + ([rest] if rest and _must_merge(rest, seen) else incomplete)
    return [part for one in sets for part in _split_by_creation(one, seen)]


def _must_merge(handles: Candidates, seen: Observations) -> bool:
    """Whether handles with unlike calls belong together all the same, because nothing else adds up.

    In a job of 2 ranks, one handle each with `nranks=2` is one communicator, whatever was called on it.
    """
    if seen.partial:
        return _in_step_on_one_host(handles, seen)
    one_each = len({handle.owner for handle in handles}) == len(handles)
    return seen.complete(handles) or (one_each and handles[0].nranks == seen.ranks)


def _in_step_on_one_host(handles: Candidates, seen: Observations) -> bool:
    """Whether the logged ranks are on one host, have one handle each, and start at one opCount above 0."""
    op_counts = {seen.sequences.first_value(handle, "op_count") for handle in handles}
    alone = len(handles) == seen.ranks and all(len(handle.owner.handles) == 1 for handle in handles)
    return alone and len({handle.owner.host for handle in handles}) == len(op_counts) == 1 and all(op_counts)


def _merge_similar(sets: list[Candidates], sequences: Sequences) -> list[Candidates]:
    """Join each set, the largest first, to the earlier one that shares most of its calls, if any does."""
    merged: list[tuple[set[int], Candidates]] = []
    sets_with: dict[int, list[int]] = defaultdict(list)
    for handles in sorted(sets, key=lambda handles: (not handles[0].calls, -len(handles))):
        # With collectives, one handle's calls stand for the set. With only messages, each may differ.
        sample = handles[:1] if sequences.digest(handles[0]) else handles
        calls = {signature for handle in sample for signature in sequences.signatures(handle)}
        others = sorted({index for signature in calls for index in sets_with[signature][-_MOST_COMPARED:]})
        best = max((merged[i] for i in others), key=lambda other: overlap(calls, other[0]), default=None)
        if best is not None and overlap(calls, best[0]) >= SIMILAR:
            best[1].extend(handles)
        else:
            for signature in calls:
                sets_with[signature].append(len(merged))
            merged.append((calls, list(handles)))
    return [handles for _, handles in merged]


def overlap(first: set[int], second: set[int]) -> float:
    """The share of the smaller set that is in the other."""
    return len(first & second) / min(len(first), len(second)) if first and second else 0.0


def creation_order(handles: Candidates) -> dict[CommHandle, int]:
    """For each handle, how many of these handles its rank made before it."""
    by_owner = group_by(sorted(handles, key=lambda handle: handle.row), lambda handle: handle.owner)
    return {handle: nth for own in by_owner.values() for nth, handle in enumerate(own)}


def _split_by_creation(handles: Candidates, seen: Observations) -> list[Candidates]:
    """Where ranks have several like handles, each rank's first go together, then each rank's second.

    Pairs that only link two pipeline stages are the exception: stage 1's first handle leads to stage 0 and
    its second to stage 2, for which it is the first.
    """
    parts = list(group_by(handles, creation_order(handles).__getitem__).values())
    if handles[0].nranks == 2 and all(len(seen.sequences.queues(handle)) in (1, 2) for handle in handles):
        return [handles]
    return [handles] if seen.complete(handles) and not all(map(seen.complete, parts)) else parts
