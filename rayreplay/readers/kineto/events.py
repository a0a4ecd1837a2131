"""Streams a trace, keeping only the events that concern communication."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np

from rayreplay import limits
from rayreplay.readers.pytorch.fields import Malformed, integer, number, typed
from rayreplay.readers.sources import Source

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


@dataclass(slots=True, kw_only=True)
class TraceEvent:
    line: int
    """Its number in `traceEvents`, from 1."""
    name: str
    thread: int
    start_us: float
    end_us: float
    external_id: int | None
    """Links a kernel to the CPU event that launched it."""
    args: dict[str, Any]


@dataclass(kw_only=True)
class Profile:
    info: dict[str, Any]
    """`distributedInfo`."""
    calls: list[TraceEvent] = field(default_factory=list)
    """CPU events with a collective's metadata."""
    notes: list[TraceEvent] = field(default_factory=list)
    """The CPU's `nccl:` annotations, which show where a batch ends."""
    kernels: dict[int | None, list[TraceEvent]] = field(default_factory=lambda: defaultdict(list))
    spans: dict[int | None, list[TraceEvent]] = field(default_factory=lambda: defaultdict(list))
    """The annotations again, as the GPU ran them."""
    start_us: float = 0.0
    end_us: float = 0.0
    """These two: when the profiler was on."""


def read_events(source: Source) -> Profile:
    """Memory follows the number of calls, not the size of the trace."""
    events = Profile(info=typed(next(_items(source, "distributedInfo"), {}), dict, "distributedInfo"))
    for line, raw in enumerate(_items(source, "traceEvents.item"), 1):
        try:
            _keep(events, line, typed(raw, dict, "it"))
        except Malformed as error:
            raise Malformed(f"event {line}: {error}") from None
    return events


class _GuardedJson:
    """Valid UTF-8, which names of kernels are not always, and of bounded depth.

    The parser's memory grows with the square of the depth: 60 KB of brackets would take gigabytes.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = codecs.EncodedFile(stream, "utf-8", errors="replace")
        self._depth = self._quotes = 0
        self._escape = b""

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        plain = (self._escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * plain.endswith(b"\\")
        marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)
        if len(marks):
            quotes = self._quotes + np.cumsum(marks == ord('"'))
            steps = np.isin(marks, list(b"[{")).astype(np.int64) - np.isin(marks, list(b"]}"))
            depths = self._depth + np.cumsum(steps * (quotes % 2 == 0))
            if depths.max() > limits.MAX_JSON_DEPTH:
                raise Malformed(f"the JSON is damaged, or nested more than {limits.MAX_JSON_DEPTH} deep")
            self._depth, self._quotes = int(depths[-1]), int(quotes[-1])
        return data


def _items(source: Source, prefix: str) -> Iterator[Any]:
    import ijson  # Only this format needs it.

    with source.open() as stream:
        try:
            yield from ijson.items(_GuardedJson(stream), prefix)
        except (ijson.JSONError, ArithmeticError, ValueError) as error:
            raise Malformed("the JSON is cut short or damaged") from error


def _keep(events: Profile, line: int, raw: dict[str, Any]) -> None:
    name, category, args = raw.get("name"), raw.get("cat"), raw.get("args")
    if name == "Iteration Start: PyTorch Profiler":
        events.start_us = _time(raw, "ts")
    elif name == "Record Window End":
        events.end_us = _time(raw, "ts")
    if not isinstance(name, str) or not isinstance(args, dict) or raw.get("ph", "X") != "X":
        return
    kernel = category in ("kernel", "Kernel")
    described = "Collective name" in args
    if not described and not (name.startswith("nccl") and (kernel or name.startswith("nccl:"))):
        return
    start_us = _time(raw, "ts")
    thread, external_id = raw.get("tid"), args.get("External id")
    event = TraceEvent(
        line=line,
        name=name,
        thread=hash(thread) if isinstance(thread, int | str) else 0,
        start_us=start_us,
        end_us=start_us + _time(raw, "dur"),
        external_id=None if external_id is None else integer(external_id, "External id"),
        args=args,
    )
    if kernel:
        events.kernels[event.external_id].append(event)
    elif described:
        events.calls.append(event)
    elif category == "gpu_user_annotation":
        events.spans[event.external_id].append(event)
    else:
        events.notes.append(event)


def _time(raw: dict[str, Any], key: str) -> float:
    value = raw.get(key, 0)
    return number(float(value) if isinstance(value, Decimal) else value, key)
