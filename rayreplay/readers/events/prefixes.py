"""Takes a line apart into who printed it, when, and the message.

  3: [default1]:[rank7]:[E314 09:41:07.010958045 ProcessGroupNCCL.cpp:629] [Rank 7] Watchdog caught ...
  '-''---------''------''-------------------------------------------------''--------------------------'
label  local rank  rank                      a logger's prefix                        the message
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

from rayreplay.model.events import EventKind
from rayreplay.readers.events.times import read_time

# These patterns go to both Python's `re` and Arrow's RE2, so they use only what the two share.
_STAMP = r"\[?\d{4}-\d\d-\d\d[T ][\d:.,+-]+Z?\]?:? (?:std(?:out|err) [FP] )?"
_NAME = r"[a-z0-9.-]*\d[a-z0-9.-]*"
_LABELS = {
    "task": r" *(\d{1,6}):(?: |$)",
    "mpi": r"\[(?:[\w.@-]+,(?:mpirank:)?)?(\d{1,6})(?:,[\w.-]+)?\](?: ?<std\w+>: ?| )",
    "ray": r"\((?:[^()]*[ ,])?(?:pid=\d+|raylet)(?:, ip=([\w.:]+))?\)(?: |$)",
    "pod": r"\[pod/([\w.-]+)/[\w.-]+\](?: |$)",
    "host": rf"({_NAME})(?::| +\|)(?: |$)",
}
_ANY_LABEL = "|".join(re.sub(r"(?<!\\)\((?!\?)(?!\))", "(?:", label) for label in _LABELS.values())
LABEL = rf"^(?:{_STAMP})?(?P<label>{_ANY_LABEL})"
"""A launcher's label at the start of a line."""

_HEAD = re.compile(rf"(?:{LABEL})?(?:{_STAMP})?(?:\[(?!rank)[a-z_]+(?P<local_rank>\d{{1,4}})\]:)?", re.ASCII)
_RANK = re.compile(r"\[rank(\d{1,7})\]:", re.ASCII)
_LEVEL = re.compile(r"NCCL (INFO|WARN|ATTN|CALL|TRACE)(?: |$)|\[(FATAL) ERROR\]: ")
_STARTS_MESSAGE = re.compile(r"NCCL [A-Z]|\[(?:rank|FATAL)")
_PROCESS = re.compile(r"(?<![\w.-])([\w.-]*):(\d{1,10}):\d{1,18} (?:\[-?\d+\] )?", re.ASCII)
_LOGGER = re.compile(
    # PyTorch's C++ and torchrun: `[E314 09:41:07.01 File.cpp:629] `, `W0314 09:41:07.01 77 api.py:897] `
    r"\[?\b(?P<level>[IWEF])(?:\d{3,4} [\d:.]+)? +(?:(?P<pid>\d{1,7}) |\d+ )?[\w./<>+-]+\.\w+:\d+\] ?"
    # vLLM: `ERROR 03-14 09:41:07 [core.py:581] `
    r"|\b(?P<word>INFO|WARNING|ERROR) \d\d-\d\d [\d:.]+ \[?[\w./-]+:\d+\] ?"
    # torchrun 2.2, after a date: `torch.distributed.elastic.multiprocessing.api: [ERROR] `
    r"|\btorch\.distributed\.[\w.]+: \[[A-Z]+\] ?"
    # The kernel, through syslog or dmesg
    r"|(?: (?P<host>[\w.-]+) kernel: |^(?=\[ *\d+\.\d{6}\] ))(?:\[ *(?P<uptime>\d+\.\d{6})\] )?"
    r"|^\[\w{3} \w{3} [ \d]\d [\d:]+ \d{4}\] ",
    re.ASCII,
)
_LONGEST_PREFIX = 400


@dataclass(slots=True)
class ParsedEvent:
    """A row of `EVENTS` while it is being read. `line` counts from 0 through all files."""

    kind: EventKind
    source: str | None
    text: str | None
    fields: dict[str, str]
    line: int
    time_us: float | None = None
    label: str | None = None
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    count: int = 1


@dataclass(slots=True)
class Message:
    """What one process printed on one line."""

    text: str
    line: int
    count: int = 1
    label: str | None = None
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    prefix: str = ""
    level: str = ""
    """NCCL's `INFO`, `WARN` and so on, or the first letter of a logger's level."""
    fields: dict[str, str] = field(default_factory=dict)

    def event(self, kind: EventKind, source: str | None, fields: dict[str, str]) -> ParsedEvent:
        """This message as an event."""
        event = ParsedEvent(kind, source, self.text.strip(), dict(self.fields), self.line, count=self.count)
        event.label, event.rank, event.host, event.pid = self.label, self.rank, self.host, self.pid
        event.time_us, no_year = read_time(self.prefix) if self.prefix else (None, False)
        if no_year:
            event.fields["clock"] = "no_year"
        if source != "torchrun":
            event.fields.pop("launcher_pid", None)
        add_fields(event, fields)
        return event


def add_fields(event: ParsedEvent, fields: dict[str, str]) -> None:
    """Adds fields to an event. Those that have a column go there."""
    for name, value in fields.items():
        if name == "host":
            event.host = value
        elif name in ("pid", "rank"):
            setattr(event, name, int(value) if len(value) < 10 else None)
        elif name == "time":
            event.time_us = read_time(value)[0]
            event.fields.pop("clock", None)
        else:
            event.fields[name] = value


@lru_cache(maxsize=1 << 14)
def read_label(printed: str) -> tuple[str | None, int | None]:
    """A label as the `label` column has it, and the pid in it."""
    if printed.startswith("nvidia-nvswitch"):  # a device in the output of `dmesg -t`, not a host
        return None, None
    for sort, pattern in _LABELS.items():
        if found := re.match(pattern, printed, re.ASCII):
            pid = re.search(r"pid=(\d{1,9})\b", printed)
            return f"{sort}:{found[1] or ''}", int(pid[1]) if pid else None
    return None, None


def split_line(text: str, line: int, count: int = 1) -> list[Message]:
    """The messages on a line. There are several where processes wrote to it at once."""
    prefix, mark, said = text.partition("NCCL INFO ")
    if mark and not _STARTS_MESSAGE.search(said) and (who := _printer_of(prefix)):
        return [
            Message(said, line, count, who.label, who.rank, who.host, who.pid, who.prefix, "INFO", who.fields)
        ]
    return list(_split_any_line(text, line, count))


@lru_cache(maxsize=1024)
def _printer_of(prefix: str) -> Message | None:
    """What the text before `NCCL INFO` shows, if it is only a prefix. A process prints it many times."""
    first, *others = _split_any_line(f"{prefix}NCCL INFO ", 0, 1)
    return first if first.level == "INFO" and not (first.text or others) else None


def _split_any_line(text: str, line: int, count: int) -> Iterator[Message]:
    head = _HEAD.match(text)
    assert head  # every part of it is optional
    label, pid = read_label(head["label"]) if head["label"] else (None, None)
    fields = {"local_rank": head["local_rank"]} if head["local_rank"] else {}
    first, *tagged = _RANK.split(text[head.end() :])
    pieces: list[tuple[int | None, str]] = [(None, first)] if first.strip() or not tagged else []
    pieces += zip(map(int, tagged[::2]), tagged[1::2], strict=True)
    for rank, piece in pieces:
        message = Message(piece, line, count, label, rank, None, pid, head[0], "", dict(fields))
        if "NCCL " in piece or "[FATAL" in piece:
            yield from _split_records(message)
        else:
            yield _without_logger(message)


def _split_records(whole: Message) -> Iterator[Message]:
    """Cuts a message before each of NCCL's records, such as `node1:41:60 [0] init.cc:80 NCCL WARN text`."""
    text, message, start = whole.text, whole, 0
    for level in _LEVEL.finditer(text):
        before = text[max(start, level.start() - _LONGEST_PREFIX) : level.start()]
        process = [None, *_PROCESS.finditer(before)][-1]
        if level[2] and not process:
            continue  # any program may print `[FATAL ERROR]`
        end = level.start() - len(before) + process.start() if process else level.start()
        if message is not whole or end > _LONGEST_PREFIX // 10:
            yield _without_logger(replace(message, text=text[start:end]))
        message = replace(whole, prefix=whole.prefix + before, level=level[1] or level[2], host=None)
        # A record that is glued to other text may be another process's.
        message.rank = whole.rank if end <= 1 else None
        if process:
            message.host, message.pid = process[1] or None, int(process[2])
        start = level.end()
    message.text = text[start:]
    yield _without_logger(message)


def _without_logger(message: Message) -> Message:
    if message.level or not (found := _LOGGER.search(message.text, 0, _LONGEST_PREFIX)):
        return message
    message.prefix += message.text[: found.end()]
    message.text = message.text[found.end() :]
    message.level = (found["level"] or found["word"] or "")[:1]
    message.host = found["host"]
    if found["pid"]:
        message.fields["launcher_pid"] = found["pid"]
    if found["uptime"]:
        message.fields["uptime"] = found["uptime"]
    return message
