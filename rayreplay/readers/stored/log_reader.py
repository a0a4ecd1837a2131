"""A log that `convert` wrote: an ordinary debug log, and its `#` notes."""

import dataclasses
import json
import re
import tempfile
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import array, replace
from rayreplay.errors import InputError
from rayreplay.filesystem import FilePath
from rayreplay.findings import Finding, Location
from rayreplay.limits import MAX_LINE_BYTES
from rayreplay.model.events import PROCESS_EVENTS
from rayreplay.model.logs import LOSSES, TIMES, ParsedLogs
from rayreplay.readers import text
from rayreplay.readers.fragments import Format, Fragment, merge
from rayreplay.readers.sources import Source
from rayreplay.readers.stored import job_tables
from rayreplay.readers.stored.converted import check_version, decoding, only_fragment, only_source
from rayreplay.readers.stored.log_writer import GUESSED, HEADER


class _ProcessNote(msgspec.Struct):
    """A `# lost` note, or a `# warning` note from before `convert` kept all events."""

    host: str | None
    pid: int | None
    comm: int | None = None  # the pointer that the call lines show
    records: int | None = None
    text: str | None = None


class _JobNote(msgspec.Struct):
    size_known: bool = True


_NOTE = re.compile(rb"# ([a-z_]+) (?=\{)")
_NOTE_TYPES: dict[str, Any] = {
    "finding": Finding,
    "lost": _ProcessNote,
    "warning": _ProcessNote,
    "at": Location,
    "times": dict[str, float | None],
    "job": _JobNote,
    **dict.fromkeys(job_tables.SCHEMAS, dict[str, Any]),
}
_Notes = dict[str, list[tuple[int, Any]]]


def recognises(head: bytes) -> bool:
    return head.startswith(HEADER.encode())


def parse(source: Source) -> Fragment[ParsedLogs]:
    head = source.head().splitlines()
    with decoding(f"{source.name}:1"):
        check_version(int(head[0][len(HEADER) :]), source.name)
    try:
        # The text reader gets a copy without the notes, or it would read the lines that they quote.
        with tempfile.NamedTemporaryFile(prefix="rayreplay-") as copy:
            notes = _split_off_notes(source, copy)
            copy.flush()
            logs = merge([text.FORMAT.parse(Source(source.name, FilePath(copy.name)))])
    except OSError as error:
        raise InputError(f"cannot copy {source.name} to a temporary file: {error.strerror}") from None
    with decoding(source.name):
        losses, warnings = _losses_and_warnings(logs, notes, source.name)
        logs = dataclasses.replace(
            logs,
            losses=pa.concat_tables([logs.losses, losses]),
            events=warnings,
            findings=(*(finding for _, finding in notes["finding"]), *logs.findings),
            guessed=GUESSED.encode() in head,
        )
        if times := notes["times"]:
            above = _note_above(logs.calls, times)
            columns = {name: pa.array([note.get(name) for _, note in times], pa.float64()) for name in TIMES}
            calls = replace(logs.calls, **{name: column.take(above) for name, column in columns.items()})
            logs = dataclasses.replace(logs, calls=calls)
        if places := notes["at"]:
            calls, losses = (_with_original_places(table, places) for table in (logs.calls, logs.losses))
            logs = dataclasses.replace(logs, calls=calls, losses=losses)
        if notes["job"]:
            logs = dataclasses.replace(logs, stored=_stored(logs, notes, source.name))
    return Fragment(format=FORMAT, calls=logs)


def _split_off_notes(source: Source, rest: IO[bytes]) -> _Notes:
    """The notes of each kind, with their line numbers. `rest` gets the log with an empty line for each."""
    notes: _Notes = {kind: [] for kind in _NOTE_TYPES}
    with source.open() as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES), b""), 1):
            if (found := _NOTE.match(line)) and (kind := found[1].decode()) in _NOTE_TYPES:
                with decoding(f"{source.name}:{number}"):
                    content = json.loads(line[found.end() :])
                    notes[kind].append((number, msgspec.convert(content, _NOTE_TYPES[kind])))
                line = b"\n"
            rest.write(line)
    return notes


def _losses_and_warnings(logs: ParsedLogs, notes: _Notes, file: str) -> tuple[pa.Table, pa.Table]:
    processes = {(row["host"], row["pid"]): n for n, row in enumerate(logs.processes.to_pylist())}
    handles = {(row["process"], row["pointer"]): n for n, row in enumerate(logs.handles.to_pylist())}
    call_lines = array(logs.calls, "line")
    losses, warnings = [], []
    for line, note in notes["lost"]:
        process = processes.get((note.host, note.pid))
        row = {"process": process, "handle": handles.get((process, note.comm)), "records": note.records}
        losses.append(row | {"before": int(np.searchsorted(call_lines, line)), "file": file, "line": line})
    for line, note in notes["warning"]:
        place = {"process": processes.get((note.host, note.pid)), "file": file, "line": line}
        warnings.append(job_tables.OLD_WARNING | place | {"text": note.text})
    return pa.Table.from_pylist(losses, LOSSES), pa.Table.from_pylist(warnings, PROCESS_EVENTS)


def _note_above(table: pa.Table, notes: list[tuple[int, Any]]) -> np.ndarray:
    """For each row, the last of the notes above its line, or else the first note."""
    return np.maximum(np.searchsorted([line for line, _ in notes], array(table, "line")) - 1, 0)


def _with_original_places(table: pa.Table, notes: list[tuple[int, Location]]) -> pa.Table:
    """Give each row the file and line of its `# at` note."""
    above = _note_above(table, notes)
    files = pa.array([place.file for _, place in notes], pa.string())
    lines = pa.array([place.line for _, place in notes], pa.int64())
    return replace(table, file=files.take(above), line=lines.take(above))


def _stored(logs: ParsedLogs, notes: _Notes, file: str) -> dict[str, Any]:
    rows = {name: [row for _, row in notes[name]] for name in job_tables.SCHEMAS}
    size = pc.max(logs.handles["nranks"]).as_py()
    if len(logs.calls) and size != len(rows["ranks"]):
        raise ValueError(f"its lines show {size} ranks, and it has {len(rows['ranks'])} `# ranks` notes")
    _, job = notes["job"][0]
    no_calls_in = None if len(logs.calls) else file
    return job_tables.from_rows(rows, size_known=job.size_known, no_calls_in=no_calls_in)


FORMAT: Format[ParsedLogs] = Format(
    name="converted log", recognises=recognises, parse=parse, combine=only_fragment, select=only_source
)
