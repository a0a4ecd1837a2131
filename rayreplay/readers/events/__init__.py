"""Events from any text: a job's output, `dmesg`, an `ncclras` report.

`candidates` picks the lines of each chunk that may matter. `EventReader` takes those apart (`prefixes`) and
looks them up in the table of messages (`patterns`), with `messages` following what spans several lines.
"""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import make_table
from rayreplay.model.events import EVENTS, EventKind
from rayreplay.readers.events.candidates import Candidates, Line
from rayreplay.readers.events.messages import MessageReader
from rayreplay.readers.events.prefixes import Message, ParsedEvent, read_label, split_line

_FIRST_KEPT = 25
_ONCE = (EventKind.CONNECTION, EventKind.GPUDIRECT)
_NEW_ATTEMPT = (EventKind.RESTART, EventKind.WORKER_EXIT, EventKind.RENDEZVOUS)
_MAY_END_THE_OUTPUT = (EventKind.EXCEPTION, EventKind.WORKER_EXIT, EventKind.WORKER_SIGNALLED)
_NUMBERS_VARY = ("nccl_warn", "pytorch", "python", "runtime", "kernel")
"""The sources whose messages count as repeats if they differ only in their numbers."""
_DISTINCTIONS = ("peer", "group", "group_rank", "group_ranks", "status", "nic", "bus_id", "xid", "fatal")
_NO_NUMBERS = str.maketrans("", "", "0123456789abcdef")
_OPEN_EVENTS = 10_000
"""This many of the latest events are left as they are, since further lines may still change them."""


class EventReader:
    """Reads the candidates of consecutive chunks. Lines count from 0 through all files."""

    def __init__(self) -> None:
        self._events: list[ParsedEvent] = []
        self._file = 0
        self._last_lines: dict[int, int] = {}
        self._messages = MessageReader()
        self._seen: Counter[tuple[object, ...]] = Counter()
        self._last: dict[tuple[object, ...], ParsedEvent] = {}
        self._edges: dict[tuple[int, str, str], list[Line]] = {}

    def read(self, candidates: Candidates) -> None:
        self._last_lines |= candidates.last_lines
        for line in candidates.lines:
            if line.file != self._file:
                self._end_file()
                self._file = line.file
            for message in split_line(line.text, line.number, line.repeats):
                self._messages.read(message)
        self._keep(len(self._messages.events) - _OPEN_EVENTS)
        for label, rank, first, last in candidates.printers:
            self._edges.setdefault((first.file, label, rank), [first, last])[1] = last

    def finish(self) -> list[ParsedEvent]:
        """All events, in the order of their lines."""
        self._end_file()
        return sorted([*self._events, *self._output_events()], key=lambda event: event.line)

    def _end_file(self) -> None:
        last_line = self._last_lines.get(self._file, 0)
        for last in self._messages.events[-1:]:
            lines_after = last_line - last.line
            if last.kind in _MAY_END_THE_OUTPUT and "summary" not in last.fields and lines_after > 2:
                last.fields["lines_after"] = str(lines_after)
                if not self._messages.has_traceback_after(last.line):
                    last.fields["traceback_after"] = "no"
        self._messages.finish(last_line)
        self._keep(len(self._messages.events))
        self._forget_repeats()
        self._messages = MessageReader()

    def _keep(self, number: int) -> None:
        """Takes over the oldest events. Of a repeated message, the first few stay and the last."""
        events = self._messages.events
        for event in events[: max(number, 0)]:
            if not event.count:
                continue
            key = _repeat_key(event)
            self._seen[key] += 1
            if self._seen[key] > (1 if event.kind in _ONCE else _FIRST_KEPT):
                event.count += self._last[key].count if key in self._last else 0
                self._last[key] = event
                continue
            self._events.append(event)
            if event.kind in _NEW_ATTEMPT and len(self._seen) > 1:
                self._forget_repeats()
        del events[: max(number, 0)]

    def _forget_repeats(self) -> None:
        self._events += self._last.values()
        self._seen.clear()
        self._last.clear()

    def _output_events(self) -> list[ParsedEvent]:
        events = []
        for (_, printed, rank), edges in self._edges.items():
            label, pid = read_label(printed)
            for edge, line in zip(("first", "last"), edges, strict=True):
                last = split_line(line.text, line.number)[-1]
                prefix, fields = last.prefix, {"edge": edge} | ({"error": "yes"} if last.level == "E" else {})
                message = Message("", line.number, 1, label, int(rank) if rank else None, None, pid, prefix)
                events.append(event := message.event(EventKind.OUTPUT, None, fields))
                event.text = None
        return events


def _repeat_key(event: ParsedEvent) -> tuple[object, ...]:
    text = event.text or ""
    if event.kind in _ONCE or (event.source in _NUMBERS_VARY and event.kind != EventKind.WORKER_EXIT):
        text = text.translate(_NO_NUMBERS)
    who = (event.label, event.rank, event.host, event.pid, event.fields.get("launcher_pid"))
    ras = event.fields.get("comm_id") if event.source != "ras" else event.line  # each snapshot counts
    return (*who, event.kind, text, ras, *map(event.fields.get, _DISTINCTIONS))


def event_table(events: Sequence[ParsedEvent], file: pa.Array, line: object) -> pa.Table:
    """The `EVENTS` table, given its `file` and `line` columns."""
    names = ("time_us", "host", "pid", "rank", "text", "source", "label", "count")
    columns: dict[str, object] = {name: [getattr(event, name) for event in events] for name in names}
    columns["kind"] = [event.kind.value for event in events]
    columns["fields"] = [list(event.fields.items()) for event in events]
    return make_table(EVENTS, columns | {"file": file, "line": line})


def without_false_labels(events: pa.Table) -> pa.Table:
    """`3: ` and `node1: ` also occur in ordinary output. They are labels only if a job's lines have them."""
    shown = pc.or_(pc.not_equal(events["kind"], EventKind.OUTPUT.value), pc.is_valid(events["rank"]))
    labels = set(events["label"].filter(shown).drop_null().unique().to_pylist())
    sorts = {label.partition(":")[0] for label in labels} - {"host"} | {"ray", "pod"}
    printed = events["label"].drop_null().unique().to_pylist()
    false = [label for label in printed if label not in labels and label.partition(":")[0] not in sorts]
    return events.filter(pc.invert(pc.is_in(events["label"], pa.array(false)))) if false else events


def shows_a_job(events: pa.Table) -> bool:
    """False if the events could all be those of any program, as a traceback or a segmentation fault could."""
    general = [EventKind.EXCEPTION, EventKind.CRASH, EventKind.STOP, EventKind.WORKER_EXIT]
    general.append(EventKind.UNFINISHED_TRACEBACK)
    general_kind = pc.is_in(events["kind"], pa.array([kind.value for kind in general]))
    general_source = pc.is_in(events["source"], pa.array(["python", "runtime"]))
    anything = pc.or_(pc.and_(general_kind, general_source), pc.equal(events["kind"], EventKind.OUTPUT.value))
    shown = pc.or_(pc.invert(anything), pc.is_valid(events["rank"]))
    return bool(pc.any(shown).as_py())
