"""Python tracebacks and C++'s `terminate called`, each as one event."""

import re
from dataclasses import dataclass, field, replace

from rayreplay.model.events import EventKind
from rayreplay.readers.events import patterns
from rayreplay.readers.events.prefixes import Message, ParsedEvent, add_fields

FRAME_SIGN = 'File "'
SIGNS = [
    "Traceback (most recent call last)",
    "The above exception was the direct cause",
    "During handling of the above exception",
    "Exception ignored ",
    "Exception in thread ",
    "--- Logging error ---",
    " terminated with the following error:",
    "terminate called after throwing",
    "what():",
    "Error:",
    "Error(",
    "Exception:",
    "AssertionError",
    "KeyboardInterrupt",
]
"""Text that marks a line which this module reads, as does being just after a frame."""

_FRAME = re.compile(r'File "(?P<file>[^"]{1,500})", line (?P<line>\d+)(?:, in (?P<function>\S+)|\s*$)')
_RAISED = re.compile(r"(?P<type>[A-Za-z_][\w.<>]{0,200})(?:\([\w.]+\))?(?:: ?(?P<message>.*)|\s*)$")
_SURELY_A_TYPE = re.compile(r"(?:Error|Exception|Interrupt|Exit|Group|StopIteration)$|\.[A-Z]\w+$")
_MAYBE_A_TYPE = re.compile(r"^(?:[A-Z][a-z0-9]+){2,}$|^\w+\.(?:\w*error|timeout)$")
_NCCL_RESULT = re.compile(r"nccl[A-Z]\w+$")  # `ncclRemoteError: A call failed` continues another error
_CAUGHT = re.compile(r"Exception ignored |Exception in thread |--- Logging error ---")
_SPAWNED = re.compile(r"-- Process (?P<local_rank>\d+) terminated with the following error:")
_RAY_TASK = re.compile(r"ray::\S+ \(pid=(?P<pid>\d+), ip=(?P<address>[\w.:]+)")
_THROWN = re.compile(r"terminate called after throwing an instance of '([^']*)'")
_LAUNCHER_FILE = re.compile(r"torch/distributed/(?:launcher/api|elastic/agent/server/api)\.py")
_MOST_LINES_APART = 10_000
"""After this many lines of other output, a traceback that never ended is forgotten."""


@dataclass
class _Traceback:
    """What one stream has printed so far of a traceback, or of a chain of them."""

    line: int
    unfinished: int = 0
    """Tracebacks that have begun and not ended. More than one means that processes share the stream."""
    header: Message | None = None
    interleaved: bool = False
    outermost: re.Match[str] | None = None
    innermost: re.Match[str] | None = None
    in_launcher: bool = False
    fields: dict[str, str] = field(default_factory=dict)
    """What the lines before it said about it."""
    earlier: ParsedEvent | None = None
    """The exception that this one was raised from."""
    while_handling: bool = False


class ExceptionReader:
    """Follows the tracebacks of each label and rank separately, so that their lines may alternate."""

    def __init__(self, events: list[ParsedEvent]) -> None:
        self._events = events
        self._open: dict[tuple[object, ...], _Traceback] = {}
        self._latest: dict[tuple[object, ...], ParsedEvent] = {}
        self._thrown: dict[str | None, ParsedEvent] = {}
        self.last_header = -1
        """The line of the latest `Traceback (most recent call last)`."""

    def expect(self, message: Message, fields: dict[str, str]) -> None:
        """Gives fields to the next traceback in a message's stream."""
        self._open[_stream(message)] = _Traceback(message.line, fields=fields)

    def read(self, message: Message) -> bool:
        """Takes a message if it is part of a traceback."""
        text, stream = message.text, _stream(message)
        state = self._open.get(stream)
        if state and message.line - state.line > _MOST_LINES_APART:
            state = None
        if "Traceback (most recent call last)" in text:
            if "Original Traceback" in text:  # a DataLoader worker's, which follows the main process's
                state = self._chain(message, while_handling=False)
                state.fields = _only(state.earlier, "fatal")
            state = self._open[stream] = state or _Traceback(message.line)
            state.unfinished += 1
            self.last_header = message.line
            state.interleaved |= state.unfinished > 1
            state.line, state.outermost, state.header = message.line, None, message
        elif FRAME_SIGN in text and (frame := _FRAME.search(text)):
            state = self._open[stream] = state or _Traceback(message.line)
            state.line, state.outermost, state.innermost = message.line, state.outermost or frame, frame
            state.in_launcher |= bool(_LAUNCHER_FILE.search(frame["file"]))
        elif "he above exception" in text:
            self._chain(message, while_handling="During handling" in text)
        elif _CAUGHT.search(text):
            self.expect(message, {"fatal": "no"})
        elif found := _SPAWNED.search(text) or _RAY_TASK.search(text):
            self.expect(message, found.groupdict() | {"fatal": "yes"})
        else:
            return self._read_cpp(message) or self._read_raised(message, state)
        return True

    def unfinished(self, last_line: int) -> list[ParsedEvent]:
        """At the end of a file: the uncaught exceptions that it does not get as far as naming."""
        events = []
        for state in self._open.values():
            header, ends_the_file = state.header, state.line == last_line
            if not header or state.fields or not header.text.lstrip().startswith("Traceback"):
                continue
            if _is_uncaught(header):
                if state.outermost or ends_the_file:
                    events.append(header.event(EventKind.UNFINISHED_TRACEBACK, "python", {"fatal": "yes"}))
            elif ends_the_file and state.outermost and not (header.level or _starts_at_a_handler(state)):
                events.append(header.event(EventKind.UNFINISHED_TRACEBACK, "python", {}))
        return events

    def _chain(self, message: Message, *, while_handling: bool) -> _Traceback:
        earlier = self._latest.pop(_stream(message), None)
        state = _Traceback(message.line, earlier=earlier, while_handling=while_handling)
        self._open[_stream(message)] = state
        return state

    def _read_raised(self, message: Message, state: _Traceback | None) -> bool:
        """The line that ends a traceback, such as `KeyError: 'tokens'`."""
        # It starts two columns left of the frames, whatever a logger puts in front of each line.
        column = (
            max(state.innermost.start() - 2, 0)
            if state and state.innermost
            else int(message.rank is not None)
        )
        if message.text[column:].startswith(" "):
            if not (state and state.innermost and message.text[column:].startswith("    ")):
                return False
            state.line = message.line  # a frame's source code
            return True
        raised = _RAISED.match(message.text, column) if not message.text[:column][-1:].isalnum() else None
        raised = raised or _RAISED.match(message.text)
        if not raised or _NCCL_RESULT.match(name := raised["type"]):
            return False
        uncaught = _is_uncaught(message)
        after_frame = bool(state and state.unfinished and state.innermost)
        plausible = after_frame and (uncaught or _MAYBE_A_TYPE.search(name))
        if not plausible and not _SURELY_A_TYPE.search(name):
            return False
        event = _exception(replace(message, text=raised[0]), name)
        if state and not (state.unfinished or state.innermost):
            state = None
        if state:
            self._finish(message, state)
        if not event or (event.kind == EventKind.EXCEPTION and not state and not uncaught):
            return True
        if uncaught:
            event.fields["fatal"] = "yes"
        elif message.level or (state and _starts_at_a_handler(state)):
            event.fields["fatal"] = "no"
        if state:
            event = _with_traceback(event, state)
        if not state or event is not state.earlier:
            self._events.append(event)
        self._latest[_stream(message)] = event
        return True

    def _finish(self, message: Message, state: _Traceback) -> None:
        self._latest.pop(_stream(message), None)
        state.unfinished -= 1
        if state.unfinished <= 0:
            del self._open[_stream(message)]

    def _read_cpp(self, message: Message) -> bool:
        """`terminate called after throwing an instance of 'TYPE'`, and then `what():  MESSAGE`."""
        if found := _THROWN.search(message.text):
            if event := _exception(replace(message, text=found[1]), found[1]):
                event.source, event.text, event.fields["fatal"] = "runtime", found[0], "yes"
                self._thrown[message.label] = event
                self._events.append(event)
            return True
        before, mark, what = message.text.partition("what():")
        if not mark or before.strip():
            return False
        thrown = self._thrown.pop(message.label, None)
        name = thrown.fields["type"] if thrown else "std::exception"
        if thrown:
            thrown.count = 0
        if event := _exception(replace(message, text=f"{name}: {what.strip()}"), name):
            event.source, event.fields["fatal"] = "runtime", "yes"
            if "thread terminated with exception" in what:  # which the watchdog has logged, with its rank
                event.fields["repeat"] = "yes"
            self._events.append(event)
        return True


def _stream(message: Message) -> tuple[object, ...]:
    return message.label, message.pid, message.rank, message.fields.get("local_rank")


def _is_uncaught(message: Message) -> bool:
    """PyTorch puts `[rank3]: ` in front of a traceback only from the hook for uncaught exceptions."""
    return message.rank is not None and message.text.startswith(" ") and not message.level


def _only(event: ParsedEvent | None, name: str) -> dict[str, str]:
    return {name: event.fields[name]} if event and name in event.fields else {}


def _exception(message: Message, name: str) -> ParsedEvent | None:
    """The event for the text of an exception, or None if it only reports that a worker failed."""
    match = patterns.classify(message.text, patterns.EXCEPTION)
    if not match or not match[0].kind:
        return None
    pattern, fields = match
    if pattern.kind == EventKind.TIMEOUT and "WorkNCCL" in message.text:
        fields["repeat"] = "yes"
    source = "python" if pattern.source == "pytorch" else pattern.source
    event = message.event(match[0].kind, source, fields | {"type": name})
    if source == "ray":  # the label is that of the process that reports
        event.label, event.pid = None, event.pid if "pid" in fields else None
    return event


def _starts_at_a_handler(state: _Traceback) -> bool:
    """An uncaught exception's traceback starts at the program's top. A caught one's starts at its `try`."""
    if not state.outermost or not state.header or state.interleaved:
        return False
    function, file = state.outermost["function"], state.outermost["file"]
    if function == "<module>":
        return "-packages/" in file
    return function not in (None, "_run_module_as_main", "_bootstrap")


def _with_traceback(event: ParsedEvent, state: _Traceback) -> ParsedEvent:
    """Adds the frames' fields. Of a chain of exceptions, returns the one that says what went wrong."""
    if (frame := state.innermost) and not state.interleaved:
        function = f" in {frame['function']}" if frame["function"] else ""
        event.fields["frame"] = f"{frame['file']}:{frame['line']}{function}"
    if state.in_launcher and not state.interleaved:
        event.source = "torchrun"
        if event.kind in (EventKind.STORE_LOST, EventKind.STORE_WAIT):
            event.kind = EventKind.RENDEZVOUS_ERROR
    add_fields(event, state.fields)
    if not (earlier := state.earlier) or state.interleaved:
        return event
    # `finally: dist.barrier()` fails after the real error, and `raise RuntimeError from` hides a timeout.
    failed_cleanup = state.while_handling and event.kind not in (EventKind.OUT_OF_MEMORY, EventKind.GPU_ERROR)
    failed_cleanup &= event.kind != EventKind.EXCEPTION
    if event.kind == EventKind.STOP:  # Ctrl-C ended a clean-up only if it came while waiting for other ranks
        failed_cleanup &= "torch/distributed/" in event.fields.get("frame", "")
    if event.source != "torchrun" and (earlier.kind != EventKind.EXCEPTION or failed_cleanup):
        earlier.fields.pop("fatal", None)
        earlier.fields |= _only(event, "fatal")
        return earlier
    earlier.count = 0
    event.fields["cause"] = earlier.fields.get("cause") or earlier.text or ""
    return event
