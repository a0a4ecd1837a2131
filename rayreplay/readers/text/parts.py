"""Has workers scan the parts of the text, and joins what they find.

An event can span lines, so one reader has to see all of a file's candidates in order. The worker does that
for whole files. For a file that was split, the workers send their candidates here.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.model.events import EVENTS
from rayreplay.readers.events import EventReader, event_table, without_false_labels
from rayreplay.readers.events.candidates import Candidates
from rayreplay.readers.sources import Source
from rayreplay.readers.text.lines import LogFile, LogFiles, TextPart, chunks, split_into_parts
from rayreplay.readers.text.scan import Scan, join_scans, scan_chunk
from rayreplay.readers.workers import Workers

_BYTES_PER_S = 150e6
"""Roughly how fast one core scans."""


class _ScannedPart(NamedTuple):
    scan: Scan
    events: pa.Table | None
    """Of whole files."""
    candidates: list[Candidates]
    """Of a part of a file."""


def scan_files(sources: Sequence[Source], workers: Workers) -> tuple[Scan, pa.Table]:
    """The records and the events of the files, end to end."""
    scanned = workers.map(
        _scan_part,
        split_into_parts(sources),
        stage="Reading logs",
        work_s=sum(source.likely_size for source in sources) / _BYTES_PER_S,
        threads=True,
        local=any(source.local for source in sources),
    )
    events: list[pa.Table] = []
    scan = join_scans(_read_events(scanned, events))
    return scan, without_false_labels(pa.concat_tables(events or [EVENTS.empty_table()]))


def _scan_part(part: TextPart) -> _ScannedPart:
    reader, unread = EventReader(), []

    def scans() -> Iterator[Scan]:
        for scan, candidates in map(scan_chunk, chunks(part)):
            if part.whole:
                reader.read(candidates)
            else:
                unread.append(candidates)
            yield scan

    scan = join_scans(scans())
    return _ScannedPart(scan, _events(reader, scan.files) if part.whole else None, unread)


def _read_events(parts: Iterator[_ScannedPart], tables: list[pa.Table]) -> Iterator[Scan]:
    """Passes the parts' records on, and adds their events to `tables`."""
    reader, lines = EventReader(), 0  # these two are of the split file that is being read
    for scan, events, unread in parts:
        if events is not None:
            tables.append(events)
        else:
            for candidates in unread:
                reader.read(candidates.moved(lines))
            lines += scan.lines
            if scan.files:
                scan = replace(scan, files=[scan.files[0]._replace(lines=lines)])
                tables.append(_events(reader, scan.files))
                reader, lines = EventReader(), 0
        yield scan


def _events(reader: EventReader, files: list[LogFile]) -> pa.Table:
    events = reader.finish()
    return event_table(events, *LogFiles(files).locate(np.array([event.line for event in events], np.int64)))
