"""The files in a tar or zip archive, as sources.

A compressed tar can only be read from start to end, but a source is opened several times and in any order. So
an archive is read once, and each file is kept in memory, compressed by itself. Nothing is written to disk.
"""

import io
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

import pyarrow as pa

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.readers.sources import (
    DAMAGE,
    HEAD_BYTES,
    KeptFile,
    Source,
    allowed_bytes,
    as_in_a_folder,
    too_large,
)

SUFFIX = re.compile(r"\.(?:zip|tgz|txz|tbz2?|tzst|tar(?:\.\w+)?)\Z", re.IGNORECASE)
"""Tells an archive of logs from other files in these formats, such as PyTorch's checkpoints."""

_ADVICE = "Unpack it, and name the folder"
_BLOCK_BYTES = 1 << 20
_ZIP_START = b"PK\x03\x04"
_DAMAGED_HEADER = (
    *DAMAGE,
    struct.error,
    ValueError,
    NotImplementedError,
    OverflowError,
    RecursionError,
    IndexError,
)

_Entries = Iterator[tuple[str, IO[bytes] | None]]
"""Each entry's name, with its content if it is a regular file."""


def is_archive(head: bytes) -> bool:
    return head.startswith(_ZIP_START) or head[257:263] in (b"ustar\x00", b"ustar ")


def unpack(archive: Source, wanted: Callable[[bytes], bool]) -> list[Source]:
    """The archive's files, in the order of a folder's. At a damaged place it sets `broken` and stops.

    `wanted` says from the start of a file whether it may be read. Of any other, only that start is kept.
    """
    found: dict[str, Source] = {}  # by name, since the last of several versions of a file counts
    entries = _zip_entries if archive.head().startswith(_ZIP_START) else _tar_entries
    room = _Room(archive)
    with archive.open() as stream:
        try:
            for number, (path, content) in enumerate(entries(archive, stream), 1):
                if number > limits.MAX_ARCHIVE_FILES:
                    raise InputError(
                        f"{archive.name} holds more than the limit of {limits.MAX_ARCHIVE_FILES:,} files"
                    )
                parts = [part for part in path.split("/") if part not in ("", ".", "..")]
                if content and parts and not any(part.startswith(".") for part in parts):
                    name = "/".join([archive.name, *parts])
                    found[name] = source = Source(name, KeptFile(), named=False)
                    _keep(source, content, wanted, room)
        except _DAMAGED_HEADER as error:
            archive.broken = archive.broken or str(error) or "it is cut short"
    return as_in_a_folder(found.values())


class _Room:
    """Holds all files of an archive together to the limits of one compressed file."""

    def __init__(self, archive: Source) -> None:
        self._archive, self._read, self._kept = archive, 0, 0

    def use(self, read: int = 0, kept: int = 0) -> None:
        self._read, self._kept = self._read + read, self._kept + kept
        if self._read > (limit := allowed_bytes(self._archive.size, limits.SMALL_ARCHIVE_BYTES)):
            raise too_large(f"{self._archive.name}, unpacked,", limit, _ADVICE)
        if self._kept > limits.MAX_KEPT_BYTES:
            what = f"{self._archive.name}, compressed in memory,"
            raise too_large(what, limits.MAX_KEPT_BYTES, _ADVICE)


def _keep(source: Source, content: Any, wanted: Callable[[bytes], bool], room: _Room) -> None:
    """Give the source its bytes. They are decompressed first, so that the archive's limits cover them."""
    frames: list[bytes] = []
    with source.decompressed(content) as stream:
        block = stream.read(HEAD_BYTES)
        whole = wanted(block) or bool(SUFFIX.search(source.name))
        while block:
            frames.append(pa.compress(block, "zstd", asbytes=True))
            room.use(len(block), len(frames[-1]))
            block = stream.read(_BLOCK_BYTES) if whole else b""
    source.keep(b"".join(frames))


def _zip_entries(archive: Source, stream: BinaryIO) -> _Entries:
    if not archive.seekable:  # A zip archive is read from its end.
        stream = io.BytesIO(content := stream.read(limits.MAX_KEPT_BYTES + 1))
        if len(content) > limits.MAX_KEPT_BYTES:
            raise too_large(archive.name, limits.MAX_KEPT_BYTES, _ADVICE)
    with zipfile.ZipFile(stream) as opened:
        for entry in opened.infolist():
            # Python decompresses the other methods in steps of unlimited size.
            if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(
                    f"{archive.name} is encrypted, or compressed by another method than deflate: unpack it, "
                    "and name the folder"
                )
            # Some tools on Windows write backslashes.
            yield entry.filename.replace("\\", "/"), None if entry.is_dir() else opened.open(entry)


def _tar_entries(archive: Source, stream: BinaryIO) -> _Entries:
    forward: Any = _Forward(stream)
    with tarfile.TarFile(fileobj=forward) as opened:
        while entry := opened.next():
            yield entry.name, opened.extractfile(entry) if entry.isfile() else None
    # `tarfile` also stops, and says nothing, at a header that is damaged or missing.
    if forward.last != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("a file's header is damaged or missing")
    stream.read(_BLOCK_BYTES)  # past the padding, to the checksum of a compressed archive


class _Forward:
    """Lets `tarfile` seek ahead in a stream that can only be read."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._position = stream, 0
        self.last = b""
        """What the last read gave."""

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * _BLOCK_BYTES:  # `tarfile` reads a header in one piece, whatever its size
            raise tarfile.ReadError("a file's header is too large")
        self.last = self._stream.read(size)
        self._position += len(self.last)
        return self.last

    def seek(self, position: int, whence: int = io.SEEK_SET) -> None:
        if position < self._position:
            raise tarfile.ReadError("a file's header points backwards")
        while self._position < position and self.read(min(position - self._position, _BLOCK_BYTES)):
            pass
