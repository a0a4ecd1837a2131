"""A log that `convert` wrote: an ordinary debug log, and its `#` notes."""

import dataclasses
import json

import msgspec
import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.findings import Finding
from rayreplay.limits import MAX_LINE_BYTES
from rayreplay.model.events import LIBRARY_WARNING, PROCESS_EVENTS
from rayreplay.model.logs import LOSSES, ParsedLogs
from rayreplay.readers import text
from rayreplay.readers.fragments import Format, Fragment, merge
from rayreplay.readers.sources import Source
from rayreplay.readers.stored.converted import check_version, decoding, only_fragment, only_source
from rayreplay.readers.stored.log_writer import GUESSED, HEADER


class _ProcessNote(msgspec.Struct):
    """A `# lost` or a `# warning` note."""

    host: str | None
    pid: int | None
    comm: int | None = None  # the pointer that the call lines show
    records: int | None = None
    text: str | None = None


def recognises(head: bytes) -> bool:
    return head.startswith(HEADER.encode())


def parse(source: Source) -> Fragment[ParsedLogs]:
    head = source.head().splitlines()
    with decoding(f"{source.name}:1"):
        check_version(int(head[0][len(HEADER) :]), source.name)
    logs = merge([text.FORMAT.parse(source)])
    processes = {(row["host"], row["pid"]): n for n, row in enumerate(logs.processes.to_pylist())}
    handles = {(row["process"], row["pointer"]): n for n, row in enumerate(logs.handles.to_pylist())}
    findings, losses, warnings = [], [], []
    call_lines = array(logs.calls, "line")
    for line, kind, body in _notes(source):
        with decoding(f"{source.name}:{line}"):
            if kind == b"finding":
                findings.append(msgspec.convert(json.loads(body), Finding))
                continue
            note = msgspec.convert(json.loads(body), _ProcessNote)
            process = processes.get((note.host, note.pid))
            place = {"process": process, "file": source.name, "line": line}
            if kind == b"lost":
                place |= {"handle": handles.get((process, note.comm)), "records": note.records}
                losses.append(place | {"before": int(np.searchsorted(call_lines, line))})
            else:
                warnings.append(place | {"kind": LIBRARY_WARNING, "text": note.text})
    with decoding(source.name):
        logs = dataclasses.replace(
            logs,
            losses=pa.concat_tables([logs.losses, pa.Table.from_pylist(losses, LOSSES)]),
            events=pa.concat_tables([logs.events, pa.Table.from_pylist(warnings, PROCESS_EVENTS)]),
            findings=(*findings, *logs.findings),
            guessed=GUESSED.encode() in head,
        )
    return Fragment(format=FORMAT, calls=logs)


def _notes(source: Source) -> list[tuple[int, bytes, bytes]]:
    """(line number, kind, JSON). Other lines that start with `#` are a user's comments."""
    with source.open() as stream:
        lines = enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1)
        starts = (b"# finding ", b"# lost ", b"# warning ")
        notes = [(number, line[2:].partition(b" ")) for number, line in lines if line.startswith(starts)]
    return [(number, kind, body) for number, (kind, _, body) in notes if body.startswith(b"{")]


FORMAT: Format[ParsedLogs] = Format(
    name="converted log", recognises=recognises, parse=parse, combine=only_fragment, select=only_source
)
