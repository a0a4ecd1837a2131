"""One pass over the text, which keeps the records that matter as columns and forgets the rest."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.columns.arrays import sort_order
from rayreplay.columns.relations import Growing, Rows, encode, matches, merge, take, to_arrow
from rayreplay.readers.text import fields, messages
from rayreplay.readers.text.lines import CUT, HOLE, Lines, count_lines
from rayreplay.readers.text.prefixes import NOBODY, Spelling, read_prefixes
from rayreplay.readers.text.segments import Segments

_THREADS = 2
_WARNINGS_KEPT = 25
_SIGNS = [sign.encode() for sign in ("CCL ", "opCount", "] stream", " nranks ", HOLE, CUT)]
"""A chunk that has none of these holds nothing but other programs' output."""
_Key = TypeVar("_Key")


@dataclass(kw_only=True)
class Scan:
    """The records of a chunk, or of the whole input."""

    calls: Rows
    """`name` indexes `names`. `twin` marks a CALL line. `ending` indexes `texts`, or is -1: see `endings`."""
    notes: Rows
    """Every other message that matters. `text` indexes `texts`."""
    spellings: list[Spelling]
    names: list[str]
    texts: list[str]
    segments: int
    lines: int


def scan(lines: Lines) -> Scan:
    """Reads every file."""
    spellings = {NOBODY: 0}
    names: dict[str, int] = {}
    texts: dict[str, int] = {}
    calls, notes = Growing(), Growing()
    position = line = 0
    for part in _scan_chunks(lines):
        spelling, text = _renumber(part.spellings, spellings), _renumber(part.texts, texts)
        for rows in (part.calls, part.notes):
            rows["position"] += position
            rows["line"] += line
            rows["spelling"] = spelling[rows["spelling"]]
        part.calls["name"] = _renumber(part.names, names)[part.calls["name"]]
        part.calls["ending"] = text[part.calls["ending"]]
        part.notes["text"] = text[part.notes["text"]]
        calls.append(part.calls)
        notes.append(part.notes)
        position += part.segments
        line += part.lines
    return Scan(
        calls=calls.rows(),
        notes=notes.rows(),
        spellings=list(spellings),
        names=list(names),
        texts=list(texts),
        segments=position,
        lines=line,
    )


def _renumber(local: list[_Key], known: dict[_Key, int]) -> np.ndarray:
    """From a chunk's numbers to those of the whole input. The extra entry keeps -1 as it is."""
    return np.array([*(known.setdefault(key, len(known)) for key in local), -1], np.int32)


def _scan_chunks(lines: Lines) -> Iterator[Scan]:
    """Arrow and NumPy release the interpreter's lock, so threads help. Few chunks are in memory at once."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[Scan]] = deque()
        for chunk in lines.chunks():
            running.append(pool.submit(_scan_chunk, chunk))
            if len(running) > _THREADS:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _scan_chunk(chunk: bytes) -> Scan:
    if any(sign in chunk for sign in _SIGNS):
        return _ChunkScanner(Segments(chunk)).finish()
    return replace(_ChunkScanner(Segments(b"")).finish(), lines=count_lines(chunk))


class _ChunkScanner:
    """Sorts a chunk's segments into regular calls, irregular calls, CALL twins, other messages and noise."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._names: dict[str, int] = {}
        self._texts: dict[str, int] = {}
        regular, regular_fields = fields.read_regular(segments, self._names)
        unread = segments.marked | ~np.roll(segments.headed, -1)  # a prefix is read with its record
        unread[regular] = False
        others, _ = segments.split(np.flatnonzero(unread), messages.OF_INTEREST)
        self._irregular, others = segments.split(others, fields.IRREGULAR)
        self._twins, others = segments.split(others, fields.TWIN)

        kept = np.sort(np.concatenate([regular, self._irregular, self._twins, others]), kind="stable")
        prefixes, self._spellings = read_prefixes(segments, kept)
        self._records = prefixes | {"position": kept, "line": segments.line[kept]}
        self._record = np.zeros(len(unread), np.int64)
        self._record[kept] = np.arange(len(kept))
        self._calls = [self._call_rows(regular, regular_fields, twin=False)]
        others = self._thin_warnings(others)
        self._notes = [self._note_rows(others, segments.take(others))]

    def finish(self) -> Scan:
        """Reads the rarer kinds of call, whose patterns are slow even to compile."""
        if len(self._twins):
            self._read_twins(self._twins)
        if len(self._irregular):
            self._read_irregular(self._irregular)
        return Scan(
            calls=merge(self._calls),
            notes=merge(self._notes),
            spellings=self._spellings,
            names=list(self._names),
            texts=list(self._texts),
            segments=len(self._segments.starts),
            lines=self._segments.lines,
        )

    def _thin_warnings(self, which: np.ndarray) -> np.ndarray:
        """A failing job can warn millions of times. Of such a flood, keep each process's first and last."""
        if len(which) <= 2 * _WARNINGS_KEPT:
            return which
        warnings, others = self._segments.split(which, messages.WARNING)
        spelling = self._records["spelling"][self._record[warnings]]
        warnings, spelling = warnings[sort_order(spelling)], np.sort(spelling)
        place = np.arange(len(spelling))
        first, end = np.searchsorted(spelling, spelling), np.searchsorted(spelling, spelling, side="right")
        kept = (place < first + _WARNINGS_KEPT) | (place >= end - _WARNINGS_KEPT)
        return np.sort(np.concatenate([warnings[kept], others]))

    def _read_twins(self, which: np.ndarray) -> None:
        damaged, _ = self._segments.split(which, f"{messages.FOLDED}|{HOLE}")
        self._notes.append(self._note_rows(damaged, self._segments.take(damaged)))
        # The CALL lines of a process that prints COLL lines say nothing new, except that it prints them.
        spelling = self._records["spelling"][self._record[which]]
        needed = ~np.isin(spelling, self._calls[0]["spelling"])
        needed[np.unique(spelling, return_index=True)[1]] = True
        found = pc.extract_regex(self._segments.take(which[needed]), fields.TWIN)
        self._calls.append(self._call_rows(which[needed], fields.read_twins(found, self._names), twin=True))

    def _read_irregular(self, which: np.ndarray) -> None:
        found = pc.extract_regex(self._segments.take(which), fields.IRREGULAR)
        calls = self._call_rows(which, fields.read_irregular(found, self._names), twin=False)
        rest = found.field("rest")
        doubted = np.flatnonzero(
            ~matches(rest, messages.CLOSES_RECORD) | ~matches(found.field("stream"), ".")
        )
        calls["ending"][doubted] = self._intern(found.field("ending").take(to_arrow(doubted)))
        self._calls.append(calls)
        # What follows a whole record can be damage in its own right.
        damaged = np.flatnonzero(matches(rest, messages.DAMAGE))
        text = pc.binary_replace_slice(rest.take(to_arrow(damaged)), 0, 0, messages.AFTER_CALL)
        self._notes.append(self._note_rows(which[damaged], text))
        overtaken, _ = self._segments.split(which, messages.OVERTAKEN)
        begun = pc.extract_regex(self._segments.take(overtaken), messages.OVERTAKEN).field("begun")
        self._notes.append(self._note_rows(overtaken, begun))

    def _call_rows(self, which: np.ndarray, columns: Rows, *, twin: bool) -> Rows:
        extra = {"twin": np.full(len(which), twin), "ending": np.full(len(which), -1, np.int32)}
        return columns | take(self._records, self._record[which]) | extra

    def _note_rows(self, which: np.ndarray, text: pa.Array) -> Rows:
        return take(self._records, self._record[which]) | {"text": self._intern(text)}

    def _intern(self, text: pa.Array) -> np.ndarray:
        codes, distinct = encode(text)
        cut = pc.utf8_slice_codeunits(distinct, 0, limits.MAX_RECORD_BYTES)
        return _renumber(cut.to_pylist(), self._texts)[codes]
