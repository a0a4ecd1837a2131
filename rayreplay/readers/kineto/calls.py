"""A trace's events as library calls."""

from collections import defaultdict
from typing import Any

import numpy as np

from rayreplay import limits
from rayreplay.collectives import FACTS, DataType, Func
from rayreplay.readers.kineto.events import Profile, TraceEvent
from rayreplay.readers.pytorch.fields import (
    DATATYPES,
    UNKNOWN_CALL,
    Malformed,
    ProcessGroups,
    function,
    integer,
    integers,
    library,
    text,
    typed,
    works_in_place,
)
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile, TorchCall
from rayreplay.readers.remarks import Remark, Remarks

# Recorded like collectives, but they move no data of their own.
_BOOKKEEPING = {"wait", "init", "broadcastUniqueNCCLID", "coalesced"}

_BARRIER = Remark(
    "assumed-barrier-size",
    "assumed",
    "note",
    "The profiler gives a barrier no size: an AllReduce of one float32 is assumed for {calls}.",
)
_SUMMED = Remark(
    "assumed-even-call",
    "assumed",
    "note",
    "The profiler gives only the total of a coalesced or uneven collective: one even call is assumed for "
    "each of {calls}.",
)


class RankReader:
    """Reads one rank's calls."""

    def __init__(self, file: str, events: Profile, groups: ProcessGroups, remarks: Remarks) -> None:
        self._file, self._events, self._known, self._remarks = file, events, groups, remarks
        size = integer(events.info.get("world_size"), "world_size", 1, limits.MAX_RANKS)
        self._rank = integer(events.info.get("rank"), "its rank", high=size - 1)
        self._groups: dict[str, ProcessGroup] = {}
        for listed in typed(events.info.get("pg_config", []), list, "pg_config"):
            members = integers(typed(listed, dict, "pg_config").get("ranks", []), "ranks", size - 1)
            if members and self._rank in members:
                self._add_group(listed.get("pg_name"), listed.get("pg_desc", ""), members)
        self._size = size

    def read(self) -> RankFile:
        """Each call once, although its metadata is on the CPU event and on each of its kernels."""
        events = self._events
        on_cpu = {event.external_id for event in events.calls}
        described = list(events.calls)
        for external_id, kernels in events.kernels.items():
            if external_id not in on_cpu:
                kernels = [kernel for kernel in kernels if "Collective name" in kernel.args]
                described += kernels if external_id is None else kernels[:1]
        calls: list[TorchCall] = []
        waiting: dict[int, list[TorchCall]] = defaultdict(list)  # by thread: Sends and Recvs not yet launched
        for event in sorted(described + events.notes, key=lambda event: event.start_us):
            try:
                if "Collective name" not in event.args:
                    self._launch(waiting.pop(event.thread, []), event)
                elif call := self._call(event):
                    calls.append(call)
                    if call.p2p:
                        waiting[event.thread].append(call)
            except Malformed as error:
                raise Malformed(f"event {event.line}: {error}") from None
        if not any(len(group.members) == self._size for group in self._groups.values()):
            self._add_group("world", "", list(range(self._size)))
        return RankFile(
            rank=self._rank,
            file=self._file,
            library=library(events.info.get("nccl_version")),
            groups=list(self._groups.values()),
            calls=calls,
        )

    def _launch(self, calls: list[TorchCall], note: TraceEvent) -> None:
        """An unbatched Send or Recv has an annotation of its own. A batch has one at its end."""
        if note.name.startswith(("nccl:send", "nccl:recv")) and calls:
            calls[-1].launch, calls[-1].own_stream = calls[-1].line, True
        elif note.name == "nccl:coalesced":
            # Earlier spans are the library connecting the ranks, on a batch's first use.
            spans = self._events.spans.get(note.external_id, [])
            for call in calls:
                call.launch = note.line
                _time(call, sorted(spans, key=lambda span: span.start_us)[-1:])

    def _call(self, event: TraceEvent) -> TorchCall | None:
        args = event.args
        name = text(args["Collective name"], "Collective name")
        if name in _BOOKKEEPING:
            return None
        func, dtype = function(name), text(args.get("dtype", ""), "dtype")
        if func is None or (dtype not in DATATYPES and name != "barrier"):
            self._remarks.count(UNKNOWN_CALL, self._file, event.line, f"{name} of {dtype}")
            return None
        call = TorchCall(
            group=self._group(args),
            func=func,
            datatype=DataType.float32,
            count=1,
            line=event.line,
            launch=None if FACTS[func].p2p else event.line,
            in_place=works_in_place(func, name),
            time_us=event.end_us,
        )
        if name == "barrier":
            self._remarks.count(_BARRIER, self._file, event.line)
        else:
            self._size_call(call, name, args, *DATATYPES[dtype])
        call.root = _root(call, args)
        if event.external_id is not None:
            _time(call, self._events.kernels.get(event.external_id, []))
        return call

    def _size_call(
        self, call: TorchCall, name: str, args: dict[str, Any], datatype: DataType, parts: int
    ) -> None:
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
        elif call.func in (Func.AllGather, Func.ReduceScatter):
            # The total is the same on every member, even where their shares differ.
            uneven = min(sent, received) * nranks != call.count
            call.count = -(-call.count // nranks)
        elif call.func in (Func.Gather, Func.Scatter):
            call.count = min(sent, received) or call.count
        if uneven or name.endswith("coalesced"):
            self._remarks.count(_SUMMED, self._file, call.line)

    def _group(self, args: dict[str, Any]) -> ProcessGroup:
        """`pg_config` lacks the groups that were made after the profiler began."""
        name = text(args.get("Process Group Name", ""), "Process Group Name")
        if name in self._groups:
            return self._groups[name]
        size = integer(args.get("Group size"), "Group size", 1, self._size)
        members = integers(args.get("Process Group Ranks", []), "Process Group Ranks", self._size - 1) or []
        if len(members) != size:
            # Lists are cut after 30 items. A stride below 1 means that the ranks are not evenly spaced.
            start = integer(args.get("Global rank start", 0), "Global rank start", -1)
            stride = integer(args.get("Global rank stride", -1), "Global rank stride", -1)
            members = list(
                range(self._size) if size == self._size else range(start, self._size, max(stride, 1))
            )
            members = members[:size] if size == self._size or (stride > 0 and start >= 0) else []
        if len(members) != size or self._rank not in members:
            raise Malformed(
                f"the members of process group {name} are not listed. Make groups before the profiler starts"
            )
        # Old traces name no group, so their members have to.
        return self._add_group(
            name or f"{members[0]}..{members[-1]}", args.get("Process Group Description", ""), members
        )

    def _add_group(self, name: Any, description: Any, members: list[int]) -> ProcessGroup:
        group = self._known.get(text(name, "pg_name"), text(description, "pg_desc"), tuple(members))
        self._groups[group.name] = group
        return group


def _time(call: TorchCall, on_gpu: list[TraceEvent]) -> None:
    if on_gpu:
        call.time_us = max(event.end_us for event in on_gpu)
        call.recorded_us = round(call.time_us - min(event.start_us for event in on_gpu), 3)
        call.finished = True


def _root(call: TorchCall, args: dict[str, Any]) -> int | None:
    """`Rank` counts within the group. `Src Rank` and `Dst Rank` are global."""
    highest = len(call.group.members) - 1
    if "Rank" in args and (call.p2p or FACTS[call.func].rooted):
        return integer(args["Rank"], "the root or peer", high=highest)
    if call.p2p:
        peer = integer(args.get("Dst Rank" if call.func is Func.Send else "Src Rank"), "the peer")
        return integer(call.group.comm_ranks.get(peer), "the peer", high=highest)
    return None


def _splits(value: Any, total: int, nranks: int) -> np.ndarray | None:
    """Splits count rows, and no splits at all means even ones. None if they were cut short."""
    rows = integers(value, "the splits", limits.MAX_CALL_BYTES)
    rows = [1] * nranks if rows == [] else rows
    if rows is None or len(rows) != nranks or (total and (not sum(rows) or total % sum(rows))):
        return None
    return np.array(rows, np.int64) * (total // max(sum(rows), 1))
