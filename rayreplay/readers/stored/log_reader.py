"""A log that `convert` wrote: an ordinary debug log, and its `#` notes."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.limits import MAX_LINE_BYTES
from rayreplay.model.events import LIBRARY_WARNING, PROCESS_EVENTS
from rayreplay.model.logs import LOSSES, ParsedLogs
from rayreplay.readers import text
from rayreplay.readers.sources import Source
from rayreplay.readers.stored.log_writer import GUESSED, HEADER
from rayreplay.readers.stored.metadata import check_version, decode_finding, decoding, only_source

NAME = "converted log"


def recognises(head: bytes) -> bool:
    return head.startswith(HEADER.encode())


def read(sources: Sequence[Source]) -> ParsedLogs:
    source = only_source(sources)
    head = source.head().splitlines()
    with decoding(f"{source.name}:1"):
        check_version(int(head[0][len(HEADER) :]), source.name)
    logs = text.read(sources)
    processes = {(row["host"], row["pid"]): n for n, row in enumerate(logs.processes.to_pylist())}
    handles = {(row["process"], row["pointer"]): n for n, row in enumerate(logs.handles.to_pylist())}
    findings, losses, warnings = [], [], []
    call_lines = array(logs.calls, "line")
    for line, kind, body in _notes(source):
        with decoding(f"{source.name}:{line}"):
            note: dict[str, Any] = json.loads(body)
            if kind == b"finding":
                findings.append(decode_finding(note))
                continue
            process = processes.get((note["host"], note["pid"]))
            place = {"process": process, "file": source.name, "line": line}
            if kind == b"lost":
                place |= {"handle": handles.get((process, note["comm"])), "records": note["records"]}
                losses.append(place | {"before": int(np.searchsorted(call_lines, line))})
            else:
                warnings.append(place | {"kind": LIBRARY_WARNING, "text": note["text"]})
    with decoding(source.name):
        return dataclasses.replace(
            logs,
            losses=pa.concat_tables([logs.losses, pa.Table.from_pylist(losses, LOSSES)]),
            events=pa.concat_tables([logs.events, pa.Table.from_pylist(warnings, PROCESS_EVENTS)]),
            findings=(*findings, *logs.findings),
            guessed=GUESSED.encode() in head,
        )


def _notes(source: Source) -> list[tuple[int, bytes, bytes]]:
    """(line number, kind, JSON). Other lines that start with `#` are a user's comments."""
    with source.open() as stream:
        lines = enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1)
        starts = (b"# finding ", b"# lost ", b"# warning ")
        notes = [(number, line[2:].partition(b" ")) for number, line in lines if line.startswith(starts)]
    return [(number, kind, body) for number, (kind, _, body) in notes if body.startswith(b"{")]
