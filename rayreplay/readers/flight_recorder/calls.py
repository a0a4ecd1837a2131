"""Turns one dump's entries into library calls.

A batch (`batch_isend_irecv`) has an entry for each message and then an end marker, all with the same
sequence numbers:

    nccl:send 0->1    nccl:recv 0<-3    nccl:coalesced

Only the end marker's state and duration are kept up to date, so they stand for the whole batch.

Backends such as `nccl2` write no marker. Their batches are inferred later, as they are in a debug log. They
also call a batch's messages `completed` as soon as they are enqueued, so only a later collective that
finished shows that a message did.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from rayreplay import limits
from rayreplay.collectives import Func
from rayreplay.readers.flight_recorder.dump import Dump, Entry, StackFrame
from rayreplay.readers.pytorch.fields import Malformed, integer, text
from rayreplay.readers.pytorch.model import ProcessGroup, TorchCall
from rayreplay.readers.pytorch.names import BOOKKEEPING, DATATYPES, UNKNOWN_CALL, function, works_in_place
from rayreplay.readers.remarks import Remark

_Types = tuple[str, ...]
_Shapes = tuple[tuple[int, ...], ...]

_NO_GROUP = ProcessGroup("", "", ())
_MOST_FRAMES = 16
_PEER = re.compile(r"(?:->|<-)([0-9]+)$")
_UNFINISHED_STATES = {"started": "started", "completed": None}
"""An entry that is `completed` and not yet retired has no known state. It may have just finished, but PyTorch
says the same of a batch that was never launched."""
_OTHER_BACKEND = Remark(
    "other-backend", "Left out {calls} that used another backend than NCCL or RCCL.", "unsupported"
)


def _ends_batch(entry: Entry) -> bool:
    return entry.profiling_name.endswith("coalesced") and not entry.input_sizes


def _has_finished(entry: Entry) -> bool:
    return entry.state == "completed" and entry.retired


def _batch(entry: Entry) -> tuple[str, int, int]:
    """A key that the entries of one batch share."""
    return entry.process_group[0], entry.collective_seq_id, entry.p2p_seq_id


def read_calls(dump: Dump, entries: Sequence[Entry]) -> list[TorchCall]:
    """The calls, in the order in which the rank made them. Their groups do not have members yet."""
    ours = [entry for entry in entries if entry.uses_library]
    groups = {names: ProcessGroup(*names, ()) for names in {entry.process_group for entry in ours}}
    markers = {_batch(entry): entry for entry in ours if _ends_batch(entry)}
    messages = Counter(_batch(entry) for entry in ours if entry.is_p2p)
    # Groups in which "message 5 completed" means that messages 1 to 4 did too. That holds for batches,
    # and once nothing is in flight. Unbatched messages to different peers finish in any order.
    in_order = {key[0] for key, count in messages.items() if count > 1 or key in markers}
    idle = {pg_id for pg_id, status in dump.status.items() if status.enqueued == status.completed}
    in_order |= {entry.process_group[0] for entry in ours if entry.pg_id in idle}
    # The ring buffer may have overwritten the start of its oldest batch of collectives: skip the rest.
    cut = None if dump.whole or not ours or ours[0].is_p2p else markers.get(_batch(ours[0]))
    last_finished = {entry.process_group[0]: entry.record_id for entry in ours if _has_finished(entry)}
    last_collective = max(
        (one.record_id for one in ours if not one.is_p2p and _has_finished(one)), default=-1
    )
    launches: dict[object, int] = {}
    calls = []
    for entry in entries:
        key = _batch(entry)
        if not entry.uses_library:
            dump.remarks.count(_OTHER_BACKEND, dump.file, entry.line, entry.profiling_name)
        if not entry.uses_library or _ends_batch(entry) or (cut and key == _batch(cut)):
            continue
        # An end marker belongs to the entries before it, not to a later collective with the same numbers.
        marker = markers.get(key)
        outcome = marker if marker and marker.record_id > entry.record_id else entry
        finished = _has_finished(outcome)
        status = dump.status.get(entry.pg_id)
        if status and entry.is_p2p and not marker and key[0] in in_order and not dump.whole:
            # A dump of unfinished entries keeps the messages of a finished batch, but not its end marker.
            finished |= entry.p2p_seq_id <= status.completed
        unmarked = entry.is_p2p and not entry.marks_batches
        state = _UNFINISHED_STATES.get(outcome.state, "enqueued")
        if unmarked:
            if entry.retired or entry.pg_id in idle or entry.record_id < last_finished.get(key[0], -1):
                state = None
            finished = state is None and entry.record_id < last_collective
        for call in _calls(dump, entry, groups[entry.process_group]):
            call.launch = None if unmarked else launches.setdefault((key, entry.is_p2p), len(launches))
            call.grouped = True if outcome is marker or "coalesced" in entry.profiling_name else None
            call.finished = finished
            call.state = "completed" if finished else state
            call.recorded_us = outcome.duration_ms and outcome.duration_ms * 1000
            call.completed_us = (outcome.time_discovered_completed_ns or 0) / 1000 or None
            call.own_stream = entry.is_p2p and not (marker or unmarked) and messages[key] == 1
            call.stack = _stack(entry.frames[:_MOST_FRAMES])
            calls.append(call)
    return calls


@lru_cache(maxsize=1024)  # most entries come from the same few places
def _stack(frames: tuple[StackFrame, ...]) -> str | None:
    lines = (f"{text(frame.name)} at {text(frame.filename)}:{frame.line}" for frame in frames)
    return "\n".join(lines) or None


def _calls(dump: Dump, entry: Entry, group: ProcessGroup) -> list[TorchCall]:
    """One call, or one for each tensor of a coalesced collective. None if it cannot be replayed."""
    name = entry.profiling_name.partition(":")[2]
    try:
        calls = _unplaced_calls(
            name, entry.input_dtypes, entry.input_sizes, entry.output_dtypes, entry.output_sizes
        )
    except Malformed as error:
        raise Malformed(f"entry {entry.line}: {error}") from None
    if not calls and name not in BOOKKEEPING:
        types = ", ".join(sorted(set(map(text, entry.input_dtypes)))[:4])
        dump.remarks.count(UNKNOWN_CALL, dump.file, entry.line, f"{name} of {types}")
    time_us = entry.time_created_ns / 1000
    return [
        replace(
            call,
            group=group,
            sequence=entry.collective_seq_id if call.root is None else 0,
            line=entry.line,
            time_us=time_us if time_us > 0 else None,
            align_us=time_us,
        )
        for call in calls
    ]


@lru_cache(maxsize=1024)  # ranks and steps make the same calls
def _unplaced_calls(
    name: str, input_dtypes: _Types, input_sizes: _Shapes, output_dtypes: _Types, output_sizes: _Shapes
) -> list[TorchCall]:
    """The calls that an entry stands for, without their group, number, line and time."""
    func = function(name)
    # The type and the number of elements of each tensor.
    inputs = list(zip(input_dtypes, map(math.prod, input_sizes), strict=True))
    outputs = list(zip(output_dtypes, map(math.prod, output_sizes), strict=True))
    tensors, peer, received = inputs or outputs, None, 0
    if func in (Func.Send, Func.Recv) and tensors:
        found = _PEER.search(name)
        peer = integer(found and found[1], "the peer")
    elif name == "barrier" and not tensors:
        tensors = [("Float", 1)]
    elif func is Func.ReduceScatter:
        tensors = outputs
    elif func in (Func.Gather, Func.Scatter):
        # The root has a tensor for each member. The others have a placeholder without a type.
        tensors = [tensor for tensor in inputs + outputs if tensor[0] in DATATYPES][:1]
    elif func is Func.AllToAll and tensors:
        tensors = [(tensors[0][0], sum(elements for _, elements in inputs))]
        received = sum(elements for _, elements in outputs)
    if func is None or any(dtype not in DATATYPES for dtype, _ in tensors):
        return []
    return [
        TorchCall(
            group=_NO_GROUP,
            func=func,
            datatype=DATATYPES[dtype][0],
            count=integer(elements * DATATYPES[dtype][1], "a size", high=limits.MAX_CALL_BYTES),
            received=integer(received * DATATYPES[dtype][1], "a size", high=limits.MAX_CALL_BYTES),
            root=peer,
            tensors=max(len(inputs), len(outputs)),
            in_place=works_in_place(func, name),
            line=0,
        )
        for dtype, elements in tensors
    ]
