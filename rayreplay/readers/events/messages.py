"""From the messages of one file to its events. Some events take several lines."""

import re
from dataclasses import replace

from rayreplay.model.events import WARN_SOURCE, EventKind
from rayreplay.readers.events import patterns
from rayreplay.readers.events.candidates import LAST_ERROR, ROOT_CAUSE
from rayreplay.readers.events.exceptions import ExceptionReader
from rayreplay.readers.events.patterns.entry import Continuation, Pattern
from rayreplay.readers.events.prefixes import Message, ParsedEvent, add_fields
from rayreplay.readers.events.ras_text import RasReader

_LIBRARY_TABLES = {
    "INFO": patterns.INFO,
    "WARN": patterns.WARN,
    "ATTN": patterns.WARN,
    "FATAL": patterns.WARN,
}
_FAULTS = (EventKind.OUT_OF_MEMORY, EventKind.GPU_ERROR, EventKind.SETUP_ERROR, EventKind.COMM_ERROR)
_GOES_ON = re.compile(r"(?i)\b(?:warn(?:ing)?|info|retry(?:ing)?|skip(?:ping)?|ignor(?:ed|ing)|caught)\b")
_MOST_LINES_APART = 16
"""How far apart two lines of one message may be, in output that has no labels."""


class MessageReader:
    """Appends to `events`. An event that later lines replace or discredit gets the count 0."""

    def __init__(self) -> None:
        self.events: list[ParsedEvent] = []
        self._exceptions, self._ras = ExceptionReader(self.events), RasReader(self.events)
        self._continued: dict[tuple[str | None, str], tuple[ParsedEvent, int]] = {}
        """By label and source, the latest event and its latest line."""
        self._of_torchrun: dict[str | None, Message] = {}
        """By label, torchrun's latest message."""
        self._root_cause_next: set[str | None] = set()
        self._errors: dict[str | None, ParsedEvent] = {}
        self._quoting: dict[tuple[str | None, int | None], ParsedEvent | None] = {}
        """The streams whose latest line was `Last error:`, each with the error that it belongs to."""

    def has_traceback_after(self, line: int) -> bool:
        return self._exceptions.last_header > line

    def finish(self, last_line: int) -> None:
        self.events += self._exceptions.unfinished(last_line)

    def read(self, message: Message) -> None:
        before = len(self.events)
        if table := _LIBRARY_TABLES.get(message.level):
            self._read_library(message, table)
        elif len(message.level) <= 1:
            self._read_other(message)
        latest = self.events[-1] if len(self.events) > before else None
        if latest and latest.source not in ("nccl", WARN_SOURCE) and "quoted" not in latest.fields:
            self._errors[message.label] = latest

    def _read_library(self, message: Message, table: list[Pattern]) -> None:
        if (match := patterns.classify(message.text.strip(), table)) and (kind := match[0].kind):
            fatal = {"fatal": "yes"} if message.level == "FATAL" else {}
            self.events.append(event := message.event(kind, match[0].source, match[1] | fatal))
            if kind == EventKind.RAS_MISSING:  # it is about the peer, and not about who says so
                event.host = event.pid = event.label = None

    def _read_other(self, message: Message) -> None:
        text, stream = message.text, (message.label, message.rank)
        if stream in self._quoting and self._read_quoted(message, self._quoting.pop(stream)):
            return
        if text.rstrip().endswith(LAST_ERROR):
            error = self._errors.get(message.label)
            self._quoting[stream] = error if error and message.line - error.line <= 2 else None
        elif ROOT_CAUSE in text:
            self._root_cause_next.add(message.label)
        elif "traceback : Traceback" in text:
            self._expect_recorded_traceback(message)
        elif not (self._exceptions.read(message) or self._ras.read(message)):
            self._read_message(message)

    def _read_quoted(self, message: Message, error: ParsedEvent | None) -> bool:
        """The line after `Last error:`. Without NCCL_DEBUG it is the only place where a WARN shows."""
        match = patterns.classify(message.text.strip(), patterns.WARN)
        if not match or match[0].kind in (None, EventKind.LIBRARY_WARNING):
            return False
        event = message.event(EventKind(match[0].kind), "pytorch", match[1] | {"quoted": "yes"})
        if error and message.rank in (None, error.rank):
            event.rank, event.time_us = error.rank, event.time_us or error.time_us
            event.fields |= {name: error.fields[name] for name in ("clock", "repeat") if name in error.fields}
        self.events.append(event)
        return True

    def _expect_recorded_traceback(self, message: Message) -> None:
        """With `@record`, torchrun's summary repeats the traceback of the worker that it has just named."""
        fields = {"fatal": "yes", "repeat": "yes"}
        worker, line = self._continued.get((message.label, "torchrun"), (None, 0))
        if worker and worker.count and message.line - line <= _MOST_LINES_APART:
            named = {"host": worker.host, "pid": worker.pid, "rank": worker.rank}
            fields |= {name: str(value) for name, value in named.items() if value is not None}
        self._exceptions.expect(message, fields)
        self._exceptions.read(message)

    def _read_message(self, message: Message) -> None:
        match = patterns.classify(message.text.rstrip(), patterns.OTHER)
        if not match or not (kind := match[0].kind):
            return
        pattern, fields = match
        if pattern.source == "torchrun":
            previous, self._of_torchrun[message.label] = self._of_torchrun.get(message.label), message
            if previous and replace(previous, line=previous.line + 1) == message:  # it was shipped twice
                return
        if isinstance(pattern, Continuation):
            self._continue(message, pattern, fields)
            return
        if pattern.source == "pytorch" and message.level not in ("E", "F"):
            if not message.level and _is_quoted(pattern, message.text):
                return
            if message.level or (kind in _FAULTS and _GOES_ON.search(message.text)):
                fields.setdefault("fatal", "no")
        event = message.event(kind, pattern.source, fields)
        if "summary" in fields:
            event.count = 0  # until its exit code has been read
            if message.label in self._root_cause_next:
                self._root_cause_next.remove(message.label)
                event.fields["summary"] = "root_cause"
        if pattern.source == "ray":  # Ray's label is that of the process that reports
            event.label, event.pid = None, event.pid if "pid" in fields else None
        self.events.append(event)
        self._continued[message.label, pattern.source] = event, message.line

    def _continue(self, message: Message, pattern: Pattern, fields: dict[str, str]) -> None:
        key = (message.label, pattern.source)
        event, line = self._continued.get(key, (None, 0))
        if not event and pattern.source == "ray" and (error := self._errors.get(message.label)):
            event, line = error, error.line  # it was the text of an exception
        if not event or event.kind != pattern.kind:
            return
        if not message.label and message.line - line > _MOST_LINES_APART:
            return
        columns = {name for name in ("host", "pid", "rank") if getattr(event, name) is not None}
        if pattern.source == "torchrun" and fields.keys() & (columns | event.fields.keys()):
            # Two hosts' messages alternate, and nothing tells which line is whose.
            event.count = 0 if "summary" in event.fields else event.count
            del self._continued[key]
            return
        add_fields(event, fields)
        self._continued[key] = event, message.line
        if "summary" in event.fields and "exit_code" in fields:
            event.count = 1
            event.text = f"rank {event.rank} on {event.host}: {' '.join(message.text.split())}"


def _is_quoted(pattern: Pattern, text: str) -> bool:
    """Whether the message is a string in source code or in a dump of settings."""
    found = pattern.compiled.search(text)
    return bool(found and text[: found.start()].endswith(("'", '"', "`")))
