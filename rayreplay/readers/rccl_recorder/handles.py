"""Which communicator each pointer stands for, within a process and across them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rayreplay.readers.rccl_recorder.records import CallType, RecorderFile, communicates
from rayreplay.readers.remarks import Remark, Remarks

_FIRST_CALLS = 16
_LIFECYCLE = (CallType.CommInitDev, CallType.CommSplit, CallType.CommDestroy, CallType.CommAbort)
_GUESSED = Remark(
    "guessed-split-child",
    "assumed",
    "note",
    "RCCL does not record which communicator a split returned, and several splits fit those of {calls}. "
    "They were told apart by their first calls, then by order of use.",
)


@dataclass(eq=False, kw_only=True)
class CommPointer:
    process: int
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
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Its communication records."""
    opening: list[tuple[int, ...]] = field(default_factory=list)
    """Its first collectives, which are the same on every member."""
    messages: dict[tuple[int, int], list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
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


def find_handles(process: int, records: RecorderFile) -> list[CommPointer]:
    """One process's handles. A pointer can be used again after its communicator is destroyed."""
    rows = records.rows
    lives: dict[int, list[CommPointer]] = defaultdict(list)
    ended: dict[int, int] = {}  # by pointer, while nothing lives there: the line of the last destruction
    starts: dict[CommPointer, int] = {}
    seen: Counter[tuple[int, ...]] = Counter()

    def current(pointer: int, line: int, *, new: bool = False) -> CommPointer:
        if new or pointer in ended or not lives[pointer]:
            lives[pointer].append(CommPointer(process=process, file=records.file, pointer=pointer, line=line))
            since = ended.pop(pointer, 0)
            starts[lives[pointer][-1]] = line if new else since
        return lives[pointer][-1]

    for row in rows[np.isin(rows["type"], _LIFECYCLE)]:
        line, pointer, comm_id, nranks, rank = (
            int(row[n]) for n in ("line", "comm", "comm_id", "nranks", "rank")
        )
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

    calls = np.flatnonzero(communicates(rows))
    calls = calls[np.argsort(rows["comm"][calls], kind="stable")]
    pointers, firsts = np.unique(rows["comm"][calls], return_index=True)
    for pointer, own in zip(pointers.tolist(), np.split(calls, firsts)[1:], strict=True):
        lines = rows["line"][own]
        current(pointer, int(lines[-1]))
        cuts = np.searchsorted(lines, [starts[handle] for handle in lives[pointer][1:]])
        for handle, part in zip(lives[pointer], np.split(own, cuts), strict=True):
            if len(part):
                _give_rows(handle, rows, part)
    handles = [handle for life in lives.values() for handle in life if handle.nranks or handle.splits]
    return sorted(handles, key=lambda handle: handle.line)


def _give_rows(handle: CommPointer, rows: np.ndarray, own: np.ndarray) -> None:
    first = rows[own[0]]
    handle.rows, handle.line = own, min(handle.line, int(first["line"]))
    if handle.identity is not None:
        return
    handle.nranks, handle.comm_rank, handle.device = (int(first[n]) for n in ("nranks", "rank", "device"))
    p2p = np.isin(rows["type"][own], (CallType.Send, CallType.Recv))
    handle.opening = rows[own[~p2p][:_FIRST_CALLS]][["type", "count", "datatype"]].tolist()
    messages = rows[own[p2p][: 2 * _FIRST_CALLS * int(first["nranks"])]]
    for kind, peer, count, datatype in messages[["type", "root", "count", "datatype"]].tolist():
        handle.messages[kind, peer].append((count, datatype))


def adopt_children(handles: Sequence[CommPointer], remarks: Remarks) -> None:
    """Give identities to the communicators that were split off, a generation at a time.

    A split is recorded before its child exists. The child is a pointer that appears later with no Init
    record, and with the size and rank that the members' colours and keys imply.
    """
    orphans = [handle for handle in handles if handle.identity is None]
    parents = [handle for handle in handles if handle.identity is not None]
    members: dict[str, dict[int | None, CommPointer]] = defaultdict(dict)
    free: dict[int, list[CommSplit]] = defaultdict(list)

    def adopt(child: CommPointer, *, guess: bool) -> bool:
        scores = {split: _likeness(child, members[split.identity]) for split in _candidates(child, free)}
        best = sorted(
            scores, key=lambda split: (-scores[split], lacking.get(_claim(child, split), 0), split.line)
        )
        # Being the only one that fits is clear. So is agreeing best with members that are known.
        if not best or not (guess or len(best) == 1 or scores[best[0]] > max(scores[best[1]], 0)):
            return False
        if len(best) > 1 and len(child.rows):
            remarks.count(_GUESSED, child.file, child.line, calls=len(child.rows))
        split = best[0]
        free[child.process].remove(split)
        child.identity, child.parent = split.identity, split.parent
        if len(child.rows):
            members[split.identity][child.comm_rank] = child
        elif split.place:
            child.nranks, child.comm_rank = split.place
        return True

    while orphans and parents:
        for split in _identify_splits(parents):
            free[split.parent.process].append(split)
        lacking = _lacking(orphans, free)
        parents, guess = [], False
        while True:
            adopted = [child for child in orphans if adopt(child, guess=guess)]
            parents += adopted
            orphans = [child for child in orphans if child.identity is None]
            if guess:
                break
            guess = not adopted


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


def _candidates(child: CommPointer, free: dict[int, list[CommSplit]]) -> list[CommSplit]:
    place = None if child.nranks is None else (child.nranks, child.comm_rank)
    return [
        split
        for split in free[child.process]
        if split.line < child.line
        and (place is None or split.place in (None, place))
        and (child.device is None or split.parent.device in (None, child.device) or split.place is not None)
    ]


def _claim(child: CommPointer, split: CommSplit) -> tuple[object, ...]:
    return split.identity, *child.opening[:1]


def _lacking(
    orphans: Sequence[CommPointer], free: dict[int, list[CommSplit]]
) -> dict[tuple[object, ...], int]:
    """For each split and first collective, how many members have no child that could bear that out."""
    sizes = Counter(split.identity for splits in free.values() for split in splits)
    claims = {(split, _claim(child, split)) for child in orphans for split in _candidates(child, free)}
    backers = Counter(claim for _, claim in claims)
    return {claim: sizes[split.identity] - backers[claim] for split, claim in claims}


def _likeness(child: CommPointer, members: dict[int | None, CommPointer]) -> int:
    """How many of the child's first calls agree with the members found so far. -1 if the first differ."""
    if not members or child.comm_rank is None:
        return 0
    pairs: list[tuple[list[Any], list[Any]]] = [(child.opening, next(iter(members.values())).opening)]
    for (kind, peer), own in child.messages.items():
        if peer in members:
            mirrored = CallType.Recv if kind == CallType.Send else CallType.Send
            pairs.append((own, members[peer].messages.get((mirrored, child.comm_rank), [])))
    if any(own[:1] != other[:1] for own, other in pairs):
        return -1
    return sum(a == b for own, other in pairs for a, b in zip(own, other, strict=False))
