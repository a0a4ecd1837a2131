"""All the files of a text log as one stream of whole lines, in chunks of bounded size."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rayreplay import limits
from rayreplay.columns.relations import to_arrow
from rayreplay.errors import InputError
from rayreplay.findings import Location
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


class Lines:
    """Reads the sources end to end, and afterwards says which file a line came from.

    Chunks span files, so that a thousand small files cost no more than one large one.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.starts = np.zeros(len(sources) + 1, np.int64)
        """The number of each file's first line, and then the number of lines."""
        self.unfinished = [False] * len(sources)
        """Whether each file lacks a line break at its end."""

    def chunks(self) -> Iterator[bytes]:
        """UTF-8 text that ends with a line break. The last chunk may be empty."""
        pending: list[bytes] = []
        size = 0
        for index, source in enumerate(self.sources):
            self.starts[index + 1] = self.starts[index]
            for block in _blocks(source):
                self.starts[index + 1] += count_lines(block)
                self.unfinished[index] = block.endswith(f"{CUT}\n".encode())
                pending.append(block)
                size += len(block)
                if size >= CHUNK_BYTES // 2:
                    yield b"".join(pending)
                    pending, size = [], 0
        yield b"".join(pending)

    def file(self, line: np.ndarray) -> np.ndarray:
        """The index of the source that holds each line."""
        return np.searchsorted(self.starts, line, side="right") - 1

    def locate(self, line: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The `file` and `line` columns of a table."""
        file = self.file(line)
        # A file name need not be valid UTF-8, but an Arrow string must be.
        names = pa.array([source.name.encode(errors="replace").decode() for source in self.sources])
        within = line - self.starts[file] + 1
        return pa.DictionaryArray.from_arrays(to_arrow(file.astype(np.int32)), names), within

    def location(self, line: int, host: str | None = None, pid: int | None = None) -> Location:
        """One line, for a finding."""
        file, within = self.locate(np.array([line]))
        return Location(host=host, pid=pid, file=file[0].as_py(), line=int(within[0]))


def mentions(source: Source, *signs: str) -> bool:
    """Whether any of some short texts is anywhere in a file."""
    with _open_text(source) as stream:
        window = ""
        while block := _read(stream, source):
            window = window[-max(map(len, signs)) :] + block
            if any(sign in window for sign in signs):
                return True
    return False


def _open_text(source: Source) -> io.TextIOWrapper:
    return io.TextIOWrapper(source.open(), encoding(source.head()), errors="replace", newline="")


def _blocks(source: Source) -> Iterator[bytes]:
    with _open_text(source) as stream:
        unfinished, length = "", 0
        while block := _read(stream, source):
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
                yield _squeeze(unfinished + block[:end]).encode()
                unfinished, length = "", len(block) - end
            unfinished = _squeeze(unfinished + block[end:])
        if unfinished:
            yield f"{unfinished}{CUT}\n".encode()


def _squeeze(text: str) -> str:
    return _HOLES.sub(HOLE, text) if HOLE in text else text


def _read(stream: io.TextIOWrapper, source: Source) -> str:
    try:
        return stream.read(CHUNK_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {source.name}: {error.strerror or error}") from None
