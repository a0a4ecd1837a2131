"""One pass over the text, which keeps the records that matter as columns and forgets the rest."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.trace import limits
from rayreplay.trace.text import fields, messages
from rayreplay.trace.text.lines import Lines
from rayreplay.trace.text.prefixes import NOBODY, Spelling, read_prefixes
from rayreplay.trace.text.rows import Rows, concatenate, encode, matches, merge, take, to_arrow
from rayreplay.trace.text.segments import Segments

_THREADS = 2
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
    calls, notes = [], []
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
        calls=concatenate(calls),
        notes=concatenate(notes),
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
    segments = Segments(chunk)
    names: dict[str, int] = {}
    texts: dict[str, int] = {}
    regular, regular_fields = fields.read_regular(segments, names)
    is_prefix = np.roll(segments.headed, -1) & ~segments.marked
    others = ~is_prefix
    others[regular] = False
    others, _ = segments.split(np.flatnonzero(others), messages.OF_INTEREST)
    irregular, others = segments.split(others, fields.IRREGULAR)
    twins, others = segments.split(others, fields.TWIN)

    # What follows a whole call record can be damage in its own right.
    found = pc.extract_regex(segments.take(irregular), fields.IRREGULAR)
    trailed = matches(found.field("rest"), messages.DAMAGE)
    noted = np.union1d(others, segments.split(twins, messages.DAMAGE)[0])
    kept = np.sort(np.concatenate([regular, irregular, twins, others]))
    prefixes, spellings = read_prefixes(segments, kept)
    prefixes |= {"position": kept, "line": segments.line[kept]}

    def who(which: np.ndarray) -> Rows:
        return take(prefixes, np.searchsorted(kept, which))

    def intern(text: pa.Array) -> np.ndarray:
        codes, distinct = encode(text)
        cut = pc.utf8_slice_codeunits(distinct, 0, limits.MAX_RECORD_BYTES)
        return _renumber(cut.to_pylist(), texts)[codes]

    # The CALL lines of a process that prints COLL lines say nothing new, except that it prints them.
    twin_spellings = who(twins)["spelling"]
    needed = ~np.isin(twin_spellings, who(regular)["spelling"])
    needed[np.unique(twin_spellings, return_index=True)[1]] = True
    twins = twins[needed]

    closed = matches(found.field("rest"), messages.CLOSES_RECORD) & matches(found.field("stream"), ".")
    endings = np.full(len(irregular), -1, np.int32)
    endings[~closed] = intern(found.field("ending").take(to_arrow(np.flatnonzero(~closed))))
    parts = [
        regular_fields | who(regular),
        fields.read_irregular(found, names) | who(irregular),
        fields.read_twins(pc.extract_regex(segments.take(twins), fields.TWIN), names) | who(twins),
    ]
    for part, is_twin in zip(parts, (False, False, True), strict=True):
        part["twin"] = np.full(len(part["name"]), is_twin)
        part["ending"] = np.full(len(part["name"]), -1, np.int32)
    parts[1]["ending"] = endings
    trailers = found.field("rest").take(to_arrow(np.flatnonzero(trailed)))
    notes = [
        who(noted) | {"text": intern(segments.take(noted))},
        who(irregular[trailed])
        | {"text": intern(pc.binary_replace_slice(trailers, 0, 0, messages.AFTER_CALL))},
    ]
    return Scan(
        calls=merge(parts),
        notes=merge(notes),
        spellings=spellings,
        names=list(names),
        texts=list(texts),
        segments=len(segments.starts),
        lines=segments.lines,
    )
