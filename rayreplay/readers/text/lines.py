"""Text files as one stream of whole lines, in chunks of bounded size."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.readers.sources import Source
from rayreplay.units import format_size

CHUNK_BYTES = 4 << 20
HOLE = "\x00"
"""Stands for a run of NUL bytes, which a process leaves when it truncates a file that another writes."""
CUT = "\x04"
"""Put at the end of a file's last line if no line break ended it."""

_HOLES = re.compile("\x00+")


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
    broken: bool
    """It is an archive that could not be decompressed to its end."""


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


def chunks(sources: Sequence[Source]) -> Iterator[Chunk]:
    """The files end to end. The last chunk may be empty."""
    pending: list[bytes] = []
    chunk = Chunk(b"", [], [], first_line=0, first_file=0)
    size = total_lines = 0
    for index, source in enumerate(sources):
        start, unfinished = total_lines, False
        for block in _blocks(source):
            total_lines += count_lines(block)
            unfinished = block.endswith(f"{CUT}\n".encode())
            pending.append(block)
            size += len(block)
            if size >= CHUNK_BYTES // 2:
                yield chunk._replace(text=b"".join(pending))
                pending, size, chunk = [], 0, Chunk(b"", [], [], first_line=total_lines, first_file=index)
        chunk.finished.append(LogFile(source.name, total_lines - start, unfinished, bool(source.broken)))
        chunk.file_ends.append(total_lines - chunk.first_line)
    yield chunk._replace(text=b"".join(pending))


def mentions(source: Source, *signs: str) -> bool:
    """Whether any of some short texts is anywhere in a file."""
    window = ""
    for block in _decode(source):
        window = window[-max(map(len, signs)) :] + block
        if any(sign in window for sign in signs):
            return True
    return False


def _decode(source: Source) -> Iterator[str]:
    with io.TextIOWrapper(source.open(), encoding(source.head()), errors="replace", newline="") as stream:
        try:
            while block := stream.read(CHUNK_BYTES):
                yield block
        except OSError as error:
            raise InputError(f"cannot read {source.name}: {error.strerror or error}") from None


def _blocks(source: Source) -> Iterator[bytes]:
    unfinished, length = "", 0
    for block in _decode(source):
        # Where a whole block has no line feed, carriage returns are what ends its lines.
        if "\n" not in block and len(block) > limits.MAX_RECORD_BYTES:
            block = block[:-1].replace("\r", "\n") + block[-1]
        end = block.rfind("\n") + 1
        length += block.find("\n") if end else len(block)
        if length > limits.MAX_LINE_BYTES:
            raise InputError(
                f"{source.name} has a line longer than the limit of "
                f"{format_size(limits.MAX_LINE_BYTES)}: it does not look like a debug log"
            )
        if end:
            yield _shorten_holes(unfinished + block[:end]).encode()
            unfinished, length = "", len(block) - end
        unfinished = _shorten_holes(unfinished + block[end:])
    if unfinished:
        yield f"{unfinished}{CUT}\n".encode()


def _shorten_holes(text: str) -> str:
    return _HOLES.sub(HOLE, text) if HOLE in text else text
