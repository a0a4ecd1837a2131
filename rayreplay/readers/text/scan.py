"""One pass over the text, which keeps the records that matter as columns and forgets the rest."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.columns.arrays import sort_order
from rayreplay.columns.relations import ColumnsBuilder, encode, number_keys
from rayreplay.readers.events.candidates import Candidates, find_candidates
from rayreplay.readers.text import fields, messages
from rayreplay.readers.text.init_lines import InitLines
from rayreplay.readers.text.lines import CUT, HOLE, Chunk, LogFile
from rayreplay.readers.text.messages import MessageKind, MessageTexts
from rayreplay.readers.text.packing import PackedCallsBuilder, PackedChunk, pack, unpack
from rayreplay.readers.text.prefixes import NOBODY, PrintedName, read_prefixes
from rayreplay.readers.text.records import CallArguments, CallRecords, LogRecords, MessageRecords
from rayreplay.readers.text.segments import Segments, matches, plain, split_lines
from rayreplay.readers.text.timestamps import Timestamps

_WARNINGS_KEPT = 2
_USUAL_START = 4096
_SIGNS = f"CCL |opCount|\\] stream| nranks |{HOLE}|{CUT}"
"""A chunk that has none of these holds no record of the library's."""
_Records = TypeVar("_Records", bound=LogRecords)


@dataclass(frozen=True, kw_only=True)
class Scan:
    """The records in a stretch of text: a chunk, a file or the whole input."""

    calls: CallRecords
    packed: list[PackedChunk]
    """Until this is empty, `calls` has only the distinct calls, and these are their lines."""
    weights: np.ndarray | None = None
    """If `calls` is abridged, its `weight` column."""
    messages: MessageRecords
    timestamps: Timestamps
    printed_names: list[PrintedName]
    function_names: list[str]
    texts: MessageTexts
    files: list[LogFile]
    """The files that end in this stretch."""
    positions: int
    lines: int
    """These two are the length of the stretch, which is where the next one starts."""

    def unpacked(self) -> "Scan":
        return replace(self, calls=unpack(self.calls, self.packed), packed=[]) if self.packed else self


def join_scans(parts: Iterable[Scan]) -> Scan:
    """Consecutive stretches as one, packed. Each part numbers its own lines, names and texts from 0."""
    printed_names = {NOBODY: 0}
    function_names: dict[str, int] = {}
    strings: list[pa.Array] = []
    init_lines, texts = ColumnsBuilder(InitLines), 0
    calls, others = PackedCallsBuilder(), ColumnsBuilder(MessageRecords)
    timestamps = ColumnsBuilder(Timestamps)
    files: list[LogFile] = []
    positions = lines = 0
    for part in parts:
        process = number_keys(part.printed_names, printed_names)
        text = np.append(np.arange(len(part.texts.strings)) + texts, -1).astype(np.int32)
        name = number_keys(part.function_names, function_names)
        own, own_packed = (part.calls, part.packed) if part.packed else pack(part.calls)
        own = replace(own, process=process[own.process], name=name[own.name], ending=text[own.ending])
        part_messages = replace(part.messages, text=text[part.messages.text])
        calls.append(own, own_packed, positions, lines)
        others.append(_moved(part_messages, positions, lines, process))
        timestamps.append(replace(part.timestamps, position=part.timestamps.position + positions))
        strings.append(part.texts.strings)
        init_lines.append(part.texts.init_lines)
        texts += len(part.texts.strings)
        files += part.files
        positions += part.positions
        lines += part.lines
    all_calls, packed = calls.finish()
    return Scan(
        calls=all_calls,
        packed=packed,
        messages=others.finish(),
        timestamps=timestamps.finish(),
        printed_names=list(printed_names),
        function_names=list(function_names),
        texts=MessageTexts(pa.concat_arrays(strings), init_lines.finish()),
        files=files,
        positions=positions,
        lines=lines,
    )


def _moved(rows: _Records, positions: int, lines: int, process: np.ndarray) -> _Records:
    position, line = rows.position + positions, rows.line + lines
    return replace(rows, position=position, line=line, process=process[rows.process])


def scan_chunk(chunk: Chunk) -> tuple[Scan, Candidates]:
    """The records of a chunk, and its lines that may be events."""
    text = plain(chunk.text)
    if b"NCCL " in text[:_USUAL_START] or matches(pa.array([text]), _SIGNS)[0]:
        segments = Segments(text)
        scanner, ends = _ChunkScanner(segments), segments.line_ends
    else:
        scanner, ends = (
            _ChunkScanner(Segments(b"")),
            np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")),
        )
    others = np.delete(np.arange(len(ends)), scanner.lines_of_calls)
    file = chunk.first_file + np.searchsorted(chunk.file_ends, others, side="right")
    candidates = find_candidates(split_lines(text, ends, others), chunk.first_line + others, file)
    return replace(scanner.scan(chunk.finished), lines=len(ends)), candidates


def _in_order(parts: list[_Records]) -> _Records:
    filled = [part for part in parts if len(part)] or parts
    if len(filled) == 1:
        return filled[0]
    rows = type(parts[0]).concatenate(filled)
    return rows.take(np.argsort(rows.position, kind="stable"))


class _ChunkScanner:
    """Sorts a chunk's segments into regular COLL lines, irregular ones, CALL lines, messages and noise."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._function_names: dict[str, int] = {}
        self._texts: dict[str, int] = {}
        self._kinds: dict[str, MessageKind] = {}
        regular, arguments = fields.read_regular(segments, self._function_names)
        unread = segments.starts_record | ~np.roll(segments.prefixed, -1)  # a prefix is read with its record
        unread[regular] = False
        others, _ = segments.split(np.flatnonzero(unread), messages.OF_INTEREST)
        self._irregular, others = segments.split(others, fields.IRREGULAR)
        self._call_lines, others = segments.split(others, fields.CALL_LINE)

        kept = np.sort(np.concatenate([regular, self._irregular, self._call_lines, others]), kind="stable")
        prefixes, self._printed_names, self._timestamps = read_prefixes(segments, kept)
        self._records = LogRecords(**vars(prefixes), position=kept, line=segments.line[kept])
        self._record_of_segment = np.zeros(len(unread), np.int64)
        self._record_of_segment[kept] = np.arange(len(kept))
        self._calls: list[CallRecords] = []
        self._messages: list[MessageRecords] = []
        self._add_calls(regular, arguments, ending=-1)
        calls = self._calls[0]
        self.lines_of_calls = np.append(calls.line[calls.separated], segments.line[self._call_lines])
        """The lines that hold a call and nothing else, and so no event."""
        others = self._thin_warnings(others)
        self._add_messages(others, segments.take(others))

    def scan(self, files: list[LogFile]) -> Scan:
        # Most chunks have neither of these kinds of call, whose patterns are slow even to compile.
        if len(self._call_lines):
            self._read_call_lines(self._call_lines)
        if len(self._irregular):
            self._read_irregular(self._irregular)
        return Scan(
            calls=_in_order(self._calls),
            packed=[],
            messages=_in_order(self._messages),
            timestamps=self._timestamps,
            printed_names=self._printed_names,
            function_names=list(self._function_names),
            texts=MessageTexts.read(dict.fromkeys(self._texts, MessageKind.OTHER) | self._kinds),
            files=files,
            positions=len(self._segments.starts),
            lines=self._segments.lines,
        )

    def _thin_warnings(self, which: np.ndarray) -> np.ndarray:
        """A failing job can warn millions of times. Its first and last few show that a process is there."""
        if len(which) <= 2 * _WARNINGS_KEPT:
            return which
        warnings, others = self._segments.split(which, messages.WARNING)
        process = self._records_at(warnings).process
        warnings, process = warnings[sort_order(process)], np.sort(process)
        place = np.arange(len(process))
        first, end = np.searchsorted(process, process), np.searchsorted(process, process, side="right")
        kept = (place < first + _WARNINGS_KEPT) | (place >= end - _WARNINGS_KEPT)
        return np.sort(np.concatenate([warnings[kept], others]))

    def _read_call_lines(self, which: np.ndarray) -> None:
        damaged, _ = self._segments.split(which, f"{messages.FOLDED}|{HOLE}")
        self._add_messages(damaged, self._segments.take(damaged))
        # A CALL line repeats a COLL line. If a process prints both, keep just one of its CALL lines, which
        # shows that its group calls are logged too.
        process = self._records_at(which).process
        needed = ~np.isin(process, self._calls[0].process)
        needed[np.unique(process, return_index=True)[1]] = True
        found = pc.extract_regex(self._segments.take(which[needed]), fields.CALL_LINE)
        self._add_calls(which[needed], fields.read_extracted(found, self._function_names), ending=-1)

    def _read_irregular(self, which: np.ndarray) -> None:
        found = pc.extract_regex(self._segments.take(which), fields.IRREGULAR)
        rest = found.field("rest")
        unsure = ~matches(rest, messages.CLOSES_RECORD) | ~matches(found.field("stream"), ".")
        ending = np.full(len(which), -1, np.int32)
        codes, endings = self._encode_texts(found.field("ending").filter(unsure))
        ending[unsure] = number_keys(endings, self._texts)[codes]
        self._add_calls(which, fields.read_extracted(found, self._function_names), ending=ending)
        # The text after a whole call can be a piece of a torn one, or Ray's `[repeated 3x across cluster]`.
        damaged = matches(rest, messages.DAMAGE)
        text = pc.binary_replace_slice(rest.filter(damaged), 0, 0, messages.AFTER_CALL)
        self._add_messages(which[damaged], text)
        interrupted, _ = self._segments.split(which, messages.INTERRUPTED)
        begun = pc.extract_regex(self._segments.take(interrupted), messages.INTERRUPTED).field("begun")
        self._add_messages(interrupted, begun)

    def _records_at(self, which: np.ndarray) -> LogRecords:
        return self._records.take(self._record_of_segment[which])

    def _add_calls(self, which: np.ndarray, arguments: CallArguments, ending: np.ndarray | int) -> None:
        endings = np.full(len(which), ending, np.int32)
        self._calls.append(CallRecords(**vars(self._records_at(which)), **vars(arguments), ending=endings))

    def _add_messages(self, which: np.ndarray, text: pa.Array) -> None:
        codes, texts = self._encode_texts(text)
        self._kinds |= {text: messages.classify(text) for text in texts}
        kinds = np.array([self._kinds[text] for text in texts], np.int8)
        numbers = number_keys(texts, self._texts)
        records = vars(self._records_at(which))
        self._messages.append(MessageRecords(**records, text=numbers[codes], kind=kinds[codes]))

    @staticmethod
    def _encode_texts(text: pa.Array) -> tuple[np.ndarray, list[str]]:
        codes, distinct = encode(text)
        return codes, pc.utf8_slice_codeunits(distinct, 0, limits.MAX_RECORD_BYTES).to_pylist()
