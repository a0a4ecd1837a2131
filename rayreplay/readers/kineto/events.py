"""Streams a trace, keeping only the events that concern communication."""

import codecs
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
from msgspec import Struct

from rayreplay import limits
from rayreplay.readers.pytorch.fields import Malformed, Time, checked, integer
from rayreplay.readers.sources import Source
from rayreplay.units import format_size

MESSAGES = {"c10d::send": "send", "c10d::recv_": "recv"}
"""The operators through which a program asks any backend for a message, and the function of each."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds": ?([0-9]{1,19})[^0-9]')
_HOST = re.compile(rb'"host_name": ?"([\w.-]{1,253})"')
_TAIL_BYTES = 300


class _Timing(Struct):
    ts: Time = 0.0
    dur: Time = 0.0


@dataclass(slots=True, kw_only=True)
class TraceEvent:
    line: int
    """Its number in `traceEvents`, from 1."""
    name: str
    thread: int
    on_gpu: bool
    start_us: float
    end_us: float
    external_id: int | None
    """Links a kernel to the CPU event that launched it."""
    args: dict[str, Any]


@dataclass(kw_only=True)
class RankTrace:
    """The parts of one trace that concern communication. Its times count from `base_us`."""

    info: Any
    """`distributedInfo`."""
    calls: list[TraceEvent] = field(default_factory=list)
    """CPU events with a collective's metadata."""
    annotations: list[TraceEvent] = field(default_factory=list)
    """The CPU's `nccl:` annotations, which show where a batch ends."""
    messages: list[TraceEvent] = field(default_factory=list)
    """The CPU events of `MESSAGES`."""
    kernels: dict[int | None, list[TraceEvent]] = field(default_factory=lambda: defaultdict(list))
    spans: dict[int | None, list[TraceEvent]] = field(default_factory=lambda: defaultdict(list))
    """The same annotations on the GPU's timeline. These and the kernels are keyed by `external_id`."""
    computing: "array[float]" = field(default_factory=lambda: array("d"))
    """The start and the end of each kernel that does not communicate, one after the other."""
    start_us: float = 0.0
    end_us: float = 0.0
    """These two: when the profiler was on."""
    base_us: float = 0.0
    """Since the Unix epoch."""
    host: str | None = None
    size_known: bool = True
    """False if `world_size` is only a lower bound."""
    kept: int = 0
    """How many events it holds."""

    def add(self, events: list[TraceEvent], event: TraceEvent) -> None:
        """Append the event to one of the lists above."""
        self.kept += 1
        if self.kept > limits.MAX_TRACE_EVENTS:
            raise Malformed(f"it has more than the limit of {limits.MAX_TRACE_EVENTS:,} communication events")
        events.append(event)

    def described(self) -> list[TraceEvent]:
        """One event for each call, although its metadata is on the CPU event and on each of its kernels."""
        on_cpu = {event.external_id for event in self.calls}
        events = list(self.calls)
        for external_id, kernels in self.kernels.items():
            if external_id not in on_cpu:
                kernels = [kernel for kernel in kernels if "Collective name" in kernel.args]
                events += kernels if external_id is None else kernels[:1]
        return events


def read_profile(source: Source) -> RankTrace:
    """Of the events that do not concern communication, it keeps only two numbers for each kernel."""
    with source.open(is_json=True) as stream:
        profile = RankTrace(info=next(GuardedJson(stream).items("distributedInfo"), {}))
    with source.open(is_json=True) as stream:
        trace = GuardedJson(stream)
        for line, raw in enumerate(trace.items("traceEvents.item"), 1):
            try:
                _keep(profile, line, raw)
            except Malformed as error:
                raise Malformed(f"event {line}: {error}") from None
    profile.base_us, profile.host = trace.base_time_ns / 1000, trace.host
    return profile


class GuardedJson:
    """Streams JSON to the parser, with invalid UTF-8 replaced, and with limits on nesting and on an event.

    Kernel names are not always valid UTF-8. The parser's memory grows with the square of the depth:
    60 KB of brackets would take gigabytes. Its time grows with the square of a string's length.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = codecs.EncodedFile(stream, "utf-8", errors="replace")
        self._depth = self._quotes = self._event_bytes = 0
        self._escape = self._tail = b""
        self.base_time_ns = 0
        self.host: str | None = None

    def items(self, prefix: str) -> Iterator[Any]:
        import ijson  # Only this format needs it.

        try:
            yield from ijson.items(self, prefix, buf_size=1 << 18)
        except (ijson.JSONError, ArithmeticError, ValueError) as error:
            raise Malformed("the JSON is cut short or damaged") from error

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        # Some versions write the base time after the events. Spotting it here saves parsing them twice.
        if found := _BASE_TIME.search(self._tail + data):
            self.base_time_ns = int(found[1])
        if not self.host and (found := _HOST.search(self._tail + data)):
            self.host = found[1].decode()
        self._tail = data[-_TAIL_BYTES:]
        plain = (self._escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * plain.endswith(b"\\")
        marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)
        self._event_bytes += len(data)
        if len(marks):
            quotes = self._quotes + np.cumsum(marks == ord('"'))
            steps = np.isin(marks, list(b"[{")).astype(np.int64) - np.isin(marks, list(b"]}"))
            depths = self._depth + np.cumsum(steps * (quotes % 2 == 0))
            if depths.max() > limits.MAX_JSON_DEPTH:
                raise Malformed(f"the JSON is damaged, or nested more than {limits.MAX_JSON_DEPTH} deep")
            self._depth, self._quotes = int(depths[-1]), int(quotes[-1])
            # An event ends where a bracket leads back into the top level's list of events.
            if ((steps < 0) & (quotes % 2 == 0) & (depths <= 2)).any():
                self._event_bytes = 0
        if self._event_bytes > limits.MAX_EVENT_BYTES:
            limit = format_size(limits.MAX_EVENT_BYTES)
            raise Malformed(f"one event or value in it is larger than the limit of {limit}")
        return data


def _keep(profile: RankTrace, line: int, raw: Any) -> None:
    if not isinstance(raw, dict):
        raise Malformed("it is not an object")
    name, category, args = raw.get("name"), raw.get("cat"), raw.get("args")
    if name == "Iteration Start: PyTorch Profiler":
        profile.start_us = checked(raw, _Timing, "its time").ts
    elif name == "Record Window End":
        profile.end_us = checked(raw, _Timing, "its time").ts
    if not isinstance(name, str) or not isinstance(args, dict) or raw.get("ph", "X") != "X":
        return
    kernel = category in ("kernel", "Kernel")
    described = "Collective name" in args
    of_nccl = name.startswith("nccl") and (kernel or name.startswith("nccl:"))
    if not (described or of_nccl or name in MESSAGES):
        if kernel:
            timing = checked(raw, _Timing, "its time")
            profile.computing.extend((timing.ts, timing.ts + timing.dur))
        return
    timing = checked(raw, _Timing, "its time")
    thread, external_id = raw.get("tid"), args.get("External id")
    event = TraceEvent(
        line=line,
        name=name,
        thread=hash(thread) if isinstance(thread, int | str) else 0,
        on_gpu=kernel,
        start_us=timing.ts,
        end_us=timing.ts + timing.dur,
        external_id=None if external_id is None else integer(external_id, "External id"),
        args=args,
    )
    if kernel:
        profile.add(profile.kernels[event.external_id], event)
    elif described:
        profile.add(profile.calls, event)
    elif name in MESSAGES:
        profile.add(profile.messages, event)
    elif category == "gpu_user_annotation":
        profile.add(profile.spans[event.external_id], event)
    else:
        profile.add(profile.annotations, event)
