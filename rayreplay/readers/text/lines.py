"""Text files as one stream of whole lines, in chunks of bounded size."""

import codecs
import re
import sys
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.readers.sources import Source, in_batches
from rayreplay.units import format_size

CHUNK_BYTES = 4 << 20
HOLE = "\x00"
"""Stands for a run of NUL bytes, which a process leaves when it truncates a file that another writes."""
CUT = "\x04"
"""Put at the end of a file's last line if no line break ended it."""

PART_BYTES = 8 << 20
"""A worker reads about this much text at a time."""

_PART_FILES = 1024
_HOLES = re.compile(b"\x00+")
_SEARCH_BYTES = 64 << 10


def encoding(head: bytes) -> str:
    """The codec that a file's byte order mark asks for."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def count_lines(text: bytes) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


class LogFile(NamedTuple):
    """A file that has been read to its end."""

    name: str
    lines: int
    unfinished: bool
    """Its last line has no line break."""
    broken: str | None
    """If it is an archive that could not be decompressed to its end, the cause."""


class LogFiles:
    """Says which file a line came from. Lines are counted from 0 through all the files."""

    def __init__(self, files: list[LogFile]) -> None:
        self.each = files
        self.starts = np.cumsum([0, *(file.lines for file in files)])
        """The number of each file's first line, and then the number of lines."""
        # A file name need not be valid UTF-8, but an Arrow string must be.
        self._names = pa.array([file.name.encode(errors="replace").decode() for file in files])

    def index(self, line: np.ndarray | int) -> np.ndarray:
        """The index of the file that holds each line."""
        return np.asarray(np.searchsorted(self.starts, line, side="right") - 1)

    def locate(self, line: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The `file` and `line` columns of a table."""
        file = self.index(line)
        names = pa.DictionaryArray.from_arrays(file.astype(np.int32), self._names)
        return names, line - (self.starts - 1)[file]

    def lines_of(self, table: pa.Table) -> np.ndarray:
        """The inverse of `locate`."""
        file = pc.index_in(table["file"], self._names).to_numpy()
        return np.asarray(self.starts[file] + table["line"].to_numpy() - 1)


class Chunk(NamedTuple):
    """UTF-8 text that ends with a line break. It can span many small files."""

    text: bytes
    finished: list[LogFile]
    """The files that have ended since the chunk before."""
    file_ends: list[int]
    """For each of those, how many of this chunk's lines come before its end."""
    first_line: int
    first_file: int
    """These two are the numbers of lines and of finished files in all chunks before."""


class TextPart(NamedTuple):
    """What one worker reads: some whole files, or the lines of one file that start in a range of bytes."""

    sources: Sequence[Source]
    start: int = 0
    end: int | None = None

    @property
    def whole(self) -> bool:
        return not self.start and self.end is None


def split_into_parts(sources: Sequence[Source]) -> list[TextPart]:
    """Small files are put together, and a large one is split if it is neither compressed nor UTF-16."""
    parts = []
    for batch in in_batches(sources, PART_BYTES, _PART_FILES):
        first = batch[0]
        splits = first.seekable and first.size > PART_BYTES and encoding(first.head()) != "utf-16"
        starts = range(0, first.size if splits else 1, PART_BYTES)
        parts += [TextPart(batch, start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]
    return parts


def chunks(part: TextPart) -> Iterator[Chunk]:
    """The part's files end to end. There is at least one chunk, which may be empty."""
    pending: list[bytes] = []
    chunk = Chunk(b"", [], [], first_line=0, first_file=0)
    size = total_lines = 0
    for index, source in enumerate(part.sources):
        start, unfinished = total_lines, False
        for block in _whole_lines(source, _read_blocks(source, part.start, part.end)):
            if size and size + len(block) > CHUNK_BYTES * 5 // 4:
                yield chunk._replace(text=b"".join(pending))
                pending, size, chunk = [], 0, Chunk(b"", [], [], first_line=total_lines, first_file=index)
            total_lines += count_lines(block)
            unfinished = block.endswith(f"{CUT}\n".encode())
            pending.append(block)
            size += len(block)
        if part.end is None:
            chunk.finished.append(LogFile(source.name, total_lines - start, unfinished, source.broken))
            chunk.file_ends.append(total_lines - chunk.first_line)
    yield chunk._replace(text=b"".join(pending))


def mentions(source: Source, *signs: str) -> bool:
    """Whether any of some short texts is anywhere in a file."""
    window = b""
    for block in _read_blocks(source):
        window = window[-max(map(len, signs)) :] + block
        if any(sign.encode() in window for sign in signs):
            return True
    return False


def _read_blocks(source: Source, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """The lines that start in a range of bytes, as UTF-8 in blocks that may end anywhere."""
    try:
        with source.open() as stream:
            if start or end is not None:
                start = _line_start(stream, start, end) if start else 0
                if end is not None and start < end:
                    end = _line_start(stream, end, None)
                stream.seek(start)
            left = sys.maxsize if end is None else max(end - start, 0)
            first = b"" if start else stream.read(min(len(codecs.BOM_UTF8), left))
            blocks = _blocks(stream, first.removeprefix(codecs.BOM_UTF8), left - len(first))
            if encoding(first) == "utf-16":
                blocks = map(str.encode, codecs.iterdecode(blocks, "utf-16", "replace"))
            yield from blocks
    except OSError as error:
        raise InputError(f"cannot read {source.name}: {error.strerror or error}") from None


def _blocks(stream: BinaryIO, first: bytes, left: int) -> Iterator[bytes]:
    """`first`, and then at most `left` bytes of the stream."""
    while block := first + (more := stream.read(min(CHUNK_BYTES, left))):
        first, left = b"", left - len(more)
        yield block


def _line_start(stream: BinaryIO, offset: int, limit: int | None) -> int:
    """Where the first line at or after an offset starts. The search gives up at `limit` or the file's end."""
    at = stream.seek(offset - 1)
    while (limit is None or at < limit) and (block := stream.read(_SEARCH_BYTES)):
        if (found := block.find(b"\n")) >= 0:
            return at + found + 1
        at += len(block)
    return at


def _whole_lines(source: Source, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The same text in blocks that end with a line feed."""
    unfinished, length = b"", 0
    for block in blocks:
        # Where a whole block has no line feed, carriage returns are what ends its lines.
        if b"\n" not in block and len(block) > limits.MAX_RECORD_BYTES:
            block = block[:-1].replace(b"\r", b"\n") + block[-1:]
        end = block.rfind(b"\n") + 1
        length += block.find(b"\n") if end else len(block)
        if length > limits.MAX_LINE_BYTES:
            raise InputError(
                f"{source.name} has a line longer than the limit of "
                f"{format_size(limits.MAX_LINE_BYTES)}: it does not look like a debug log"
            )
        if end:
            yield _valid(_shorten_holes(unfinished + memoryview(block)[:end]))
            unfinished, length = b"", len(block) - end
        unfinished = _shorten_holes(unfinished + block[end:])
    if unfinished:
        yield _valid(unfinished) + f"{CUT}\n".encode()


def _valid(text: bytes) -> bytes:
    return text if text.isascii() else text.decode(errors="replace").encode()


def _shorten_holes(text: bytes) -> bytes:
    return _HOLES.sub(HOLE.encode(), text) if b"\x00" in text else text
