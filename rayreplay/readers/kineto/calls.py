"""Turns one trace's events into library calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import Struct

from rayreplay import limits
from rayreplay.collectives import FACTS, DataType, Func
from rayreplay.columns.intervals import Intervals
from rayreplay.readers.kineto.batches import BATCH, UNREAD_BATCH, batch_messages
from rayreplay.readers.kineto.events import MESSAGES, RankTrace, TraceEvent
from rayreplay.readers.pytorch.fields import Malformed, checked, integer, integers, library, text
from rayreplay.readers.pytorch.model import ProcessGroup, ProcessGroups, RankFile, TorchCall
from rayreplay.readers.pytorch.names import BOOKKEEPING, DATATYPES, UNKNOWN_CALL, function, works_in_place
from rayreplay.readers.remarks import Remark

_YEAR_2001_US = 1e15
_EVEN_ALL_TO_ALL = "allToAllSingleImpl"

_BARRIER = Remark(
    "assumed-barrier-size",
    "The profiler gives a barrier no size: an AllReduce of one float32 is assumed for {calls}.",
)
_SUMMED = Remark(
    "assumed-even-call",
    "The profiler gives only the total of a coalesced or uneven collective: one even call is assumed for "
    "each of {calls}.",
)


class _ListedGroup(Struct):
    pg_name: str
    pg_desc: str = ""
    ranks: Any = []


class _DistributedInfo(Struct):
    rank: int
    world_size: int
    pg_config: list[_ListedGroup] = []
    nccl_version: str | None = None


@dataclass(eq=False, kw_only=True)
class ProfiledRank(RankFile):
    window_us: tuple[float, float]
    """When its profiler started and stopped, on the clock of `align_us`."""
    untyped: set[TorchCall] = field(default_factory=set)
    """Messages of a batch whose data type is not recorded. They have that of the batch's first."""
    unread: set[ProcessGroup] = field(default_factory=set)
    """Groups with a batch whose messages are not recorded."""


class RankReader:
    """Reads one rank's calls."""

    def __init__(self, file: str, profile: RankTrace) -> None:
        info = checked(profile.info, _DistributedInfo, "distributedInfo")
        self._profile, self._known = profile, ProcessGroups()
        self._size = integer(info.world_size, "world_size", 1, limits.MAX_RANKS)
        self._rank = integer(info.rank, "its rank", high=self._size - 1)
        window_us = profile.start_us, profile.end_us
        self._file = ProfiledRank(
            rank=self._rank,
            file=file,
            library=library(info.nccl_version),
            host=profile.host,
            window_us=window_us,
        )
        self._groups: dict[str, ProcessGroup] = {}
        for listed in info.pg_config:
            members = integers(listed.ranks, "ranks", self._size - 1)
            if members and self._rank in members:
                self._add_group(listed.pg_name, listed.pg_desc, members)

    def read(self) -> ProfiledRank:
        events = self._profile.described() + self._profile.annotations + self._profile.messages
        requested: dict[int, list[TraceEvent]] = defaultdict(list)  # by thread: messages with no call yet
        waiting: dict[int, list[TorchCall]] = defaultdict(list)  # by thread: Sends and Recvs not yet launched
        for event in sorted(events, key=lambda event: event.start_us):
            try:
                if event.name in MESSAGES:
                    requested[event.thread].append(event)
                elif "Collective name" not in event.args:
                    self._launch(waiting.pop(event.thread, []), event)
                elif event.args["Collective name"] == BATCH:
                    self._batch(event, requested.pop(event.thread, []))
                elif call := self._call(event):
                    requested.pop(event.thread, None)
                    self._file.calls.append(call)
                    if call.p2p:
                        waiting[event.thread].append(call)
            except Malformed as error:
                raise Malformed(f"event {event.line}: {error}") from None
        has_world = any(len(group.members) == self._size for group in self._groups.values())
        if self._profile.size_known and not has_world:
            self._add_group("world", "", range(self._size))
        self._file.groups = list(self._groups.values())
        self._finish_times([call for call in self._file.calls if call.start_us is not None])
        return self._file

    def _finish_times(self, calls: list[TorchCall]) -> None:
        """Set how long the GPU computed during each call, and make its start count from the epoch."""
        starts_us = np.array([call.start_us for call in calls], float)
        ends_us = np.array([call.align_us for call in calls], float)
        computing = Intervals(*np.array(self._profile.computing).reshape(-1, 2).T)
        overlaps_us = np.round(computing.before(ends_us) - computing.before(starts_us), 3)
        for call, *times_us in zip(calls, self._profile.base_us + starts_us, overlaps_us, strict=True):
            call.start_us, call.overlapped_us = times_us

    def _launch(self, calls: list[TorchCall], annotation: TraceEvent) -> None:
        """`nccl:send` or `nccl:recv` follows an unbatched message, and `nccl:coalesced` ends a batch."""
        if annotation.name.startswith(("nccl:send", "nccl:recv")) and calls:
            calls[-1].launch, calls[-1].own_stream = calls[-1].line, True
        elif annotation.name == "nccl:coalesced":
            # Only the last span is the batch. Any before it are NCCL connecting the ranks on first use.
            spans = self._profile.spans.get(annotation.external_id, [])
            for call in calls:
                call.launch = annotation.line
                _set_duration(call, sorted(spans, key=lambda span: span.start_us)[-1:])

    def _batch(self, event: TraceEvent, requested: list[TraceEvent]) -> None:
        """Add the messages of a `batch_op_issue` event. They share its kernel."""
        messages = batch_messages(event, requested)
        events = [replace(event, args=event.args | args) for args in messages]
        calls = [call for call in map(self._call, events) if call]
        if not calls:
            self._file.unread.add(self._group(event.args))
            self._file.remarks.count(UNREAD_BATCH, self._file.file, event.line)
            return
        for call in calls:
            call.launch, call.grouped = event.line, True
        self._file.calls += calls
        typed = next((call for call in calls if call.func is Func.Send), calls[0])
        self._file.untyped.update(call for call in calls if call is not typed)

    def _call(self, event: TraceEvent) -> TorchCall | None:
        args = event.args
        name = text(args["Collective name"], "Collective name")
        if name in BOOKKEEPING:
            return None
        func, dtype = function(name), text(args.get("dtype", ""), "dtype")
        if func is None or (dtype not in DATATYPES and name != "barrier"):
            self._file.remarks.count(UNKNOWN_CALL, self._file.file, event.line, f"{name} of {dtype}")
            return None
        call = TorchCall(
            group=self._group(args),
            func=func,
            datatype=DataType.float32,
            count=1,
            line=event.line,
            launch=None if FACTS[func].p2p else event.line,
            in_place=works_in_place(func, name),
            align_us=event.end_us,
        )
        # A trace without a base time counts from the epoch, or else from a moment that it does not state.
        if not event.on_gpu and self._profile.base_us + event.start_us > _YEAR_2001_US:
            call.time_us = self._profile.base_us + event.start_us
        if name == "barrier":
            self._file.remarks.count(_BARRIER, self._file.file, event.line)
        else:
            self._size_call(call, name, args)
        call.root = _root(call, args)
        if event.external_id is not None:
            _set_duration(call, self._profile.kernels.get(event.external_id, []))
        return call

    def _size_call(self, call: TorchCall, name: str, args: dict[str, Any]) -> None:
        datatype, parts = DATATYPES[args["dtype"]]
        sent, received = (
            parts * integer(args.get(key), key, high=limits.MAX_CALL_BYTES // parts)
            for key in ("In msg nelems", "Out msg nelems")
        )
        nranks = len(call.group.members)
        call.datatype, call.count = datatype, max(sent, received)
        uneven = False
        if call.func is Func.AllToAll:
            call.count, call.received = sent, received
            call.send_counts = _splits(args.get("In split size", []), sent, nranks)
            call.recv_counts = _splits(args.get("Out split size", []), received, nranks)
            if name == _EVEN_ALL_TO_ALL:  # Its "splits" are the size of its one tensor.
                call.send_counts, call.recv_counts = _splits([], sent, nranks), _splits([], received, nranks)
        elif call.func in (Func.AllGather, Func.ReduceScatter):
            # The total is the same on every member, even where their shares differ.
            uneven = min(sent, received) * nranks != call.count
            call.count = -(-call.count // nranks)
        elif call.func in (Func.Gather, Func.Scatter):
            call.count = min(sent, received) or call.count
        if uneven or name.endswith("coalesced"):
            self._file.remarks.count(_SUMMED, self._file.file, call.line)

    def _group(self, args: dict[str, Any]) -> ProcessGroup:
        """The call's group. One made after the profiler began is not in `pg_config`, only in the event."""
        name = text(args.get("Process Group Name", ""), "Process Group Name")
        if name in self._groups:
            return self._groups[name]
        size = integer(args.get("Group size"), "Group size", 1, self._size)
        members = integers(args.get("Process Group Ranks", []), "Process Group Ranks", self._size - 1) or []
        if len(members) != size:
            # Lists are cut after 30 items. A stride below 1 means that the ranks are not evenly spaced.
            start = integer(args.get("Global rank start", 0), "Global rank start", -1)
            stride = integer(args.get("Global rank stride", -1), "Global rank stride", -1)
            spaced = range(start, self._size, stride)[:size] if stride > 0 and start >= 0 else ()
            members = [self._rank] if size == 1 else list(range(size) if size == self._size else spaced)
        if len(members) != size or self._rank not in members:
            raise Malformed(
                f"the members of process group {name} are not listed. Make groups before the profiler starts"
            )
        # Old traces give no name, so make one from the members, such as `0..7`.
        name = name or f"{members[0]}..{members[-1]}"
        return self._add_group(name, args.get("Process Group Description", ""), members)

    def _add_group(self, name: Any, description: Any, members: Sequence[int]) -> ProcessGroup:
        group = self._known.get(text(name, "pg_name"), text(description, "pg_desc"), members)
        self._groups[group.name] = group
        return group


def _set_duration(call: TorchCall, on_gpu: list[TraceEvent]) -> None:
    if on_gpu:
        call.align_us = max(event.end_us for event in on_gpu)
        call.start_us = min(event.start_us for event in on_gpu)
        call.recorded_us = round(call.align_us - call.start_us, 3)
        call.finished = True


def _root(call: TorchCall, args: dict[str, Any]) -> int | None:
    """`Rank` counts within the group. `Src Rank` and `Dst Rank` are global."""
    highest = len(call.group.members) - 1
    if "Rank" in args and (call.p2p or FACTS[call.func].rooted):
        return integer(args["Rank"], "the root or peer", high=highest)
    if call.p2p:
        peer = integer(args.get("Dst Rank" if call.func is Func.Send else "Src Rank"), "the peer")
        if peer not in call.group.members:
            raise Malformed(f"the peer, rank {peer}, is not in {call.group.label}")
        return call.group.members.index(peer)
    return None


def _splits(value: Any, total: int, nranks: int) -> np.ndarray | None:
    """The elements for each peer, or None if PyTorch shortened the list.

    PyTorch counts rows of the tensor: `[1, 3]` of 40 elements is [10, 30]. An empty list means even splits.
    """
    rows = integers(value, "the splits", limits.MAX_CALL_BYTES)
    rows = [1] * nranks if rows == [] else rows
    if rows is None or len(rows) != nranks or (total and (not sum(rows) or total % sum(rows))):
        return None
    return np.array(rows, np.int64) * (total // max(sum(rows), 1))
