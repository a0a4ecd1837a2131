"""A dump's entries as library calls."""

import re
from collections import Counter
from collections.abc import Mapping

from rayreplay import limits
from rayreplay.collectives import Func
from rayreplay.errors import InputError
from rayreplay.readers.flight_recorder.dump import Dump, Entry
from rayreplay.readers.pytorch.fields import (
    DATATYPES,
    UNKNOWN_CALL,
    Malformed,
    function,
    integer,
    works_in_place,
)
from rayreplay.readers.pytorch.model import ProcessGroup, TorchCall
from rayreplay.readers.remarks import Remark, Remarks

_PEER = re.compile(r"(?:->|<-)([0-9]+)$")
_OTHER_BACKEND = Remark(
    "other-backend", "unsupported", "note", "Left out {calls} that used another backend than NCCL or RCCL."
)

_Launch = tuple[str, int, int]


def uses_library(entry: Entry) -> bool:
    return entry.backend in ("nccl", "rccl")


def closes_batch(entry: Entry) -> bool:
    """The mark after a batch. It has the batch's sequence numbers, and its true state."""
    return entry.name.endswith("coalesced") and not entry.inputs


def _launch(entry: Entry) -> _Launch:
    return entry.group_name, entry.collective_sequence, entry.p2p_sequence


def read_calls(dump: Dump, groups: Mapping[str, ProcessGroup], remarks: Remarks) -> list[TorchCall]:
    """The calls, in the order in which the rank made them."""
    entries = [entry for entry in dump.entries if uses_library(entry)]
    marks = {_launch(entry): entry for entry in entries if closes_batch(entry)}
    batched = Counter(_launch(entry) for entry in entries if entry.p2p)
    # Unbatched messages finish in any order, so the status says nothing of them until the group is idle.
    batching = {key[0] for key, calls in batched.items() if calls > 1 or key in marks}
    batching |= {entry.group_name for entry in entries if len(set(dump.status.get(entry.group_id, ()))) == 1}
    # The ring buffer may have overwritten the start of its oldest batch of collectives.
    cut = None if dump.whole or not entries or entries[0].p2p else marks.get(_launch(entries[0]))
    launches: dict[object, int] = {}
    calls = []
    for entry in dump.entries:
        key = _launch(entry)
        if not uses_library(entry):
            remarks.count(_OTHER_BACKEND, dump.file, entry.line, f"{entry.backend}:{entry.name}")
        if not uses_library(entry) or closes_batch(entry) or (cut and key == _launch(cut)):
            continue
        try:
            found = _calls(entry, groups[entry.group_name], dump.rank)
        except Malformed as error:
            raise InputError(f"{dump.file}: entry {entry.line}: {error}.") from None
        if not found:
            types = ", ".join(sorted({dtype for dtype, _ in entry.inputs})[:4])
            remarks.count(UNKNOWN_CALL, dump.file, entry.line, f"{entry.name} of {types}")
        # A mark closes the entries before it, not a later collective with the same numbers.
        mark = marks.get(key)
        outcome = mark if mark and mark.record > entry.record else entry
        finished = outcome.finished
        if entry.p2p and not mark and entry.group_name in batching and not dump.whole:
            # A dump of unfinished entries keeps a finished batch, but not its mark.
            completed = dump.status.get(entry.group_id, (0, -1))[1]
            finished |= entry.p2p_sequence <= completed
        for call in found:
            call.launch = launches.setdefault((key, entry.p2p), len(launches))
            call.finished, call.recorded_us = finished, outcome.recorded_us
            call.own_stream = entry.p2p and not mark and batched[key] == 1
        calls += found
    return calls


def _calls(entry: Entry, group: ProcessGroup, rank: int) -> list[TorchCall]:
    """One call, or one per tensor of a coalesced collective. None if it cannot be replayed."""
    func = function(entry.name)
    nranks = len(group.members)
    root = None
    received = 0
    tensors = entry.inputs or entry.outputs
    if func is None or not tensors:
        return []
    if func in (Func.Send, Func.Recv):
        peer = _PEER.search(entry.name)
        root = integer(peer and peer[1], "the peer", high=nranks - 1)
    elif func is Func.ReduceScatter:
        tensors = entry.outputs
    elif func in (Func.Gather, Func.Scatter):
        # The root has a tensor for each member. The others have a placeholder without a type.
        if any(len(side) == nranks for side in (entry.inputs, entry.outputs)):
            root = group.comm_ranks[rank]
        tensors = [tensor for tensor in entry.inputs + entry.outputs if tensor[0] in DATATYPES][:1]
    elif func is Func.AllToAll:
        tensors = [(tensors[0][0], sum(elements for _, elements in entry.inputs))]
        received = sum(elements for _, elements in entry.outputs)
    if any(dtype not in DATATYPES for dtype, _ in tensors):
        return []
    return [
        TorchCall(
            group=group,
            func=func,
            datatype=DATATYPES[dtype][0],
            count=integer(elements * DATATYPES[dtype][1], "the size", high=limits.MAX_CALL_BYTES),
            received=integer(received * DATATYPES[dtype][1], "the size", high=limits.MAX_CALL_BYTES),
            root=root,
            in_place=works_in_place(func, entry.name),
            sequence=0 if func in (Func.Send, Func.Recv) else entry.collective_sequence,
            line=entry.line,
            time_us=entry.time_us,
            stack=entry.stack,
        )
        for dtype, elements in tensors
    ]
