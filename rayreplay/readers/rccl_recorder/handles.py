"""Which communicator each `ncclComm_t` pointer stands for, within a process and across processes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rayreplay.columns.arrays import by_key
from rayreplay.readers.rccl_recorder.records import CallType, RecorderFile, communicates
from rayreplay.readers.remarks import Remark, Remarks

_FIRST_CALLS = 16
_LIFECYCLE = (CallType.CommInitDev, CallType.CommSplit, CallType.CommDestroy, CallType.CommAbort)
_GUESSED = Remark(
    "guessed-split-child",
    "RCCL does not record which communicator a split returned, and several splits fit those of {calls}. "
    "They were told apart by their first calls, then by order of use.",
)


@dataclass(eq=False, kw_only=True)
class CommPointer:
    """One `ncclComm_t` of one process, from its creation to its destruction: a row of the handles."""

    process: int = 0
    file: str
    pointer: int
    line: int
    """Where it was made, else where it is first seen."""
    nranks: int | None = None
    comm_rank: int | None = None
    device: int | None = None
    identity: str | None = None
    parent: "CommPointer | None" = None
    splits: list["CommSplit"] = field(default_factory=list)
    calls: int = 0
    first_collectives: list[tuple[int, ...]] = field(default_factory=list)
    """Its first collectives, which are the same on every member."""
    messages: dict[tuple[int, int], list[tuple[int, ...]]] = field(default_factory=dict)
    """The count and type of its first messages, by Send or Recv and peer."""


@dataclass(eq=False, kw_only=True)
class CommSplit:
    """One process's call of `ncclCommSplit`."""

    parent: CommPointer
    line: int
    colour: int
    key: int
    identity: str = ""
    place: tuple[int, int] | None = None
    """The child's size and this process's rank in it, if every member of the parent has a file."""


_FreeSplits = dict[int, list[CommSplit]]
"""By process: the splits whose child has not been found yet."""


def find_handles(records: RecorderFile) -> tuple[list[CommPointer], np.ndarray]:
    """One process's handles, and for each communication record the index of its handle.

    A pointer can be used again after its communicator is destroyed. It is then a new handle.
    """
    rows = records.rows
    by_pointer: dict[int, list[CommPointer]] = defaultdict(list)
    ended: dict[int, int] = {}  # by pointer, until it is used again: the line of the last destruction
    starts: dict[CommPointer, int] = {}
    seen: Counter[tuple[int, ...]] = Counter()

    def current(pointer: int, line: int, *, new: bool = False) -> CommPointer:
        if new or pointer in ended or not by_pointer[pointer]:
            by_pointer[pointer].append(CommPointer(file=records.file, pointer=pointer, line=line))
            since = ended.pop(pointer, 0)
            starts[by_pointer[pointer][-1]] = line if new else since
        return by_pointer[pointer][-1]

    for row in rows[np.isin(rows["type"], _LIFECYCLE)]:
        line, pointer, comm_id, nranks, rank = row[["line", "comm", "comm_id", "nranks", "rank"]].item()
        if row["type"] == CallType.CommInitDev:
            handle = current(pointer, line, new=True)
            handle.nranks, handle.comm_rank, handle.device = nranks, rank, int(row["root"])
            # With NCCL_COMM_ID set, one ID makes communicator after communicator.
            handle.identity = f"{comm_id:x}:{nranks}:{seen[comm_id, nranks, handle.device]}"
            seen[comm_id, nranks, handle.device] += 1
        elif row["type"] == CallType.CommSplit:
            parent = current(comm_id, line)
            parent.splits.append(CommSplit(parent=parent, line=line, colour=nranks, key=rank))
        else:
            current(pointer, line)
            ended[pointer] = line

    rows_of: dict[CommPointer, np.ndarray] = {}
    calls = np.flatnonzero(communicates(rows))
    for pointer, own in by_key(rows["comm"][calls], calls):
        lines = rows["line"][own]
        current(pointer, int(lines[-1]))
        cuts = np.searchsorted(lines, [starts[handle] for handle in by_pointer[pointer][1:]])
        for handle, part in zip(by_pointer[pointer], np.split(own, cuts), strict=True):
            if len(part):
                rows_of[handle] = part
                _describe(handle, rows, part)
    handles = [handle for own in by_pointer.values() for handle in own if handle.nranks or handle.splits]
    handles.sort(key=lambda handle: handle.line)
    handle_of_row = np.zeros(len(rows), np.int32)
    for number, handle in enumerate(handles):
        handle_of_row[rows_of.get(handle, [])] = number
    return handles, handle_of_row


def _describe(handle: CommPointer, rows: np.ndarray, own: np.ndarray) -> None:
    """Fill in what the handle's calls show. Without an Init record, they are all there is to go by."""
    first = rows[own[0]]
    handle.calls, handle.line = len(own), min(handle.line, int(first["line"]))
    if handle.identity is not None:
        return
    handle.nranks, handle.comm_rank, handle.device = (int(first[n]) for n in ("nranks", "rank", "device"))
    p2p = np.isin(rows["type"][own], (CallType.Send, CallType.Recv))
    handle.first_collectives = rows[own[~p2p][:_FIRST_CALLS]][["type", "count", "datatype"]].tolist()
    messages = rows[own[p2p][: 2 * _FIRST_CALLS * int(first["nranks"])]]
    for kind, peer, count, datatype in messages[["type", "root", "count", "datatype"]].tolist():
        handle.messages.setdefault((kind, peer), []).append((count, datatype))


def identify_children(handles: Sequence[CommPointer], remarks: Remarks) -> None:
    """Give identities to the communicators made by `ncclCommSplit`: children first, then their children.

    A split is recorded before its child exists. The child is a pointer that appears later with no Init
    record, and with the size and rank that the members' colours and keys imply. For example, if ranks
    0 to 3 split with colours 0, 0, 1, 1 and equal keys, then rank 3's child is rank 1 of 2.
    """
    unknown = [handle for handle in handles if handle.identity is None]
    parents = [handle for handle in handles if handle.identity is not None]
    members: dict[str, dict[int | None, CommPointer]] = defaultdict(dict)
    free: _FreeSplits = defaultdict(list)

    def assign(child: CommPointer, *, guess: bool) -> bool:
        scores = {split: _agreement(child, members[split.identity]) for split in _candidates(child, free)}
        best = sorted(
            scores, key=lambda split: (-scores[split], lacking.get(_claim(child, split), 0), split.line)
        )
        # Without guessing, take a split only if no other fits, or if the child's first calls agree
        # better with its known members than with any other split's.
        if not best or not (guess or len(best) == 1 or scores[best[0]] > max(scores[best[1]], 0)):
            return False
        if len(best) > 1 and child.calls:
            remarks.count(_GUESSED, child.file, child.line, calls=child.calls)
        split = best[0]
        free[child.process].remove(split)
        child.identity, child.parent = split.identity, split.parent
        if child.calls:
            members[split.identity][child.comm_rank] = child
        elif split.place:
            child.nranks, child.comm_rank = split.place
        return True

    while unknown and parents:
        for split in _identify_splits(parents):
            free[split.parent.process].append(split)
        lacking = _lacking(unknown, free)
        parents, guess = [], False
        while True:
            assigned = [child for child in unknown if assign(child, guess=guess)]
            parents += assigned
            unknown = [child for child in unknown if child.identity is None]
            if guess:
                break
            guess = not assigned


def _identify_splits(parents: Sequence[CommPointer]) -> list[CommSplit]:
    """The splits that made a child. The k-th split of a communicator is the same call on all its members."""
    calls: dict[tuple[str | None, int], list[CommSplit]] = defaultdict(list)
    for parent in parents:
        for number, split in enumerate(parent.splits):
            calls[parent.identity, number].append(split)
    made = []
    for (identity, number), splits in calls.items():
        sizes = Counter(split.colour for split in splits)
        ranks: Counter[int] = Counter()
        for split in sorted(splits, key=lambda split: (split.key, split.parent.comm_rank or 0)):
            if split.colour >= 0:
                split.identity = f"{identity}/{number}:{split.colour}"
                if len(splits) == split.parent.nranks:
                    split.place = sizes[split.colour], ranks[split.colour]
                ranks[split.colour] += 1
                made.append(split)
    return made


def _candidates(child: CommPointer, free: _FreeSplits) -> list[CommSplit]:
    place = None if child.nranks is None else (child.nranks, child.comm_rank)
    return [
        split
        for split in free[child.process]
        if split.line < child.line
        and (place is None or split.place in (None, place))
        and (child.device is None or split.parent.device in (None, child.device) or split.place is not None)
    ]


def _claim(child: CommPointer, split: CommSplit) -> tuple[object, ...]:
    """What assigning the child to the split would imply: that this communicator starts with this call."""
    return split.identity, *child.first_collectives[:1]


def _lacking(unknown: Sequence[CommPointer], free: _FreeSplits) -> dict[tuple[object, ...], int]:
    """For each claim, how many of the split's members have no child that starts with the same collective.

    It breaks ties: a communicator is unlikely to start with an AllGather if only one member has one.
    """
    sizes = Counter(split.identity for splits in free.values() for split in splits)
    claims = {(split, _claim(child, split)) for child in unknown for split in _candidates(child, free)}
    support = Counter(claim for _, claim in claims)
    return {claim: sizes[split.identity] - support[claim] for split, claim in claims}


def _agreement(child: CommPointer, members: dict[int | None, CommPointer]) -> int:
    """How many of the child's first calls agree with the members found so far. -1 if the first differ."""
    if not members or child.comm_rank is None:
        return 0
    pairs = [(child.first_collectives, next(iter(members.values())).first_collectives)]
    for (kind, peer), own in child.messages.items():
        if peer in members:
            mirrored = CallType.Recv if kind == CallType.Send else CallType.Send
            pairs.append((own, members[peer].messages.get((mirrored, child.comm_rank), [])))
    if any(own[:1] != other[:1] for own, other in pairs):
        return -1
    return sum(a == b for own, other in pairs for a, b in zip(own, other, strict=False))
