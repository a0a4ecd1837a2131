"""From what the user names (files, folders, globs, `-`, URIs) to streams of decompressed bytes."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, BinaryIO

import pyarrow as pa

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.filesystem import FilePath
from rayreplay.units import format_size

HEAD_BYTES = 64 << 10
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
"""What reading a damaged archive raises."""

_USUAL_EXPANSION = 10
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "zstd"),
}
_COMPRESSED = re.compile(b"|".join(_DECOMPRESSORS))
_PICKLE_CONTAINERS = b"]})(\x85\x86\x87"
"""The opcodes that begin a list, a dict or a tuple. A few such bytes are parts of numbers or names."""
_NUMBER = re.compile(r"(\d+)")
_WILDCARD = re.compile(r"[*?[]")
_ROTATED = re.compile(
    r"[.-](?:(?<=\.)(?P<number>[0-9]{1,3})|20[0-9]{2}[0-9_-]{4,})"
    r"(?P<suffix>\.(?:log|txt|out|err))?(?:\.(?:gz|zst|xz|bz2))?\Z"
)
_RAY_JOB_ADVICE = (
    ". This is a Ray job, which sees only what `ray job submit --working-dir DIR` uploaded. The upload "
    "leaves out whatever .gitignore or .rayignore matches (often *.log): submit with "
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1, or give a URI or a path that exists on the cluster"
)


@dataclass(frozen=True)
class KeptFile:
    """A file from a tar or zip archive, which is kept in memory."""

    content: bytes = b""

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)


@dataclass(eq=False)
class Source:
    """One input file. It can be opened any number of times, and pickled for another process to read.

    A pickled copy of a pipe's source can be read only on this machine, and only while the original lives.
    """

    name: str
    _file: FilePath | KeptFile
    named: bool = True
    """False for a file found in a folder or by a glob, which may have nothing to do with the job."""
    broken: str | None = None
    """Why decompression stopped early, once it has. The stream then simply ends."""
    size: int = 0
    seekable: bool = False
    """These two are known once it has been opened: its bytes as stored, and whether it is uncompressed."""
    local: bool = False
    """Only this machine can read it."""

    @property
    def likely_size(self) -> int:
        """About how many bytes it holds once decompressed."""
        return self.size if self.seekable else self.size * _USUAL_EXPANSION

    def open(self, *, is_json: bool = False) -> BinaryIO:
        """The decompressed bytes. The stream is seekable only if the file is not compressed.

        With `is_json`, which goes for pickles too, the limit on expansion applies sooner.
        """
        try:
            raw = self._file.open()
            size = raw.seek(0, io.SEEK_END)
            raw.seek(0)
            magic = raw.read(10)
            raw.seek(0)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror or error}") from None
        if size > limits.MAX_FILE_BYTES:
            raw.close()
            raise too_large(self.name, limits.MAX_FILE_BYTES)
        self.size, self.seekable = size, not _COMPRESSED.match(magic)
        if self.seekable:
            return raw
        # A kept log has passed its archive's limits, and may have been compressed better since.
        passed = limits.MAX_FILE_BYTES if isinstance(self._file, KeptFile) else limits.SMALL_ARCHIVE_BYTES
        least = limits.SMALL_JSON_BYTES if is_json else passed
        stream = _Decompressed(self, raw, _decompressor(magic)(raw), lambda: allowed_bytes(raw.tell(), least))
        return io.BufferedReader(stream)

    def decompressed(self, raw: Any) -> BinaryIO:
        """Like `open`, for a stream that can be read only once. It must have `peek`."""
        try:
            decompressor = _decompressor(raw.peek(10)[:10])
        except DAMAGE as error:
            self.broken = str(error) or "it is cut short"
            return io.BytesIO()
        return io.BufferedReader(_Decompressed(self, raw, decompressor(raw), lambda: limits.MAX_FILE_BYTES))

    def keep(self, content: bytes) -> None:
        """From now on, this is what the file holds."""
        self._file = KeptFile(content)

    def head(self) -> bytes:
        """The first `HEAD_BYTES` of the decompressed file."""
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    def whole(self, limit: int) -> bytes:
        """A pickle or JSON that is parsed at once. It is refused as soon as it is seen to be too large."""
        blocks, size, containers = [], 0, 0
        with self.open(is_json=True) as stream:
            while block := stream.read(1 << 20):
                blocks.append(block)
                if (size := size + len(block)) > limit:
                    raise too_large(self.name, limit)
                if blocks[1:]:  # Most files end within one block, which is too small to matter.
                    starts = _PICKLE_CONTAINERS if blocks[0].startswith(b"\x80") else b"[{"
                    containers += len(block) - len(block.translate(None, starts))
                if containers > limits.MAX_CONTAINERS:
                    limit = limits.MAX_CONTAINERS
                    raise InputError(f"{self.name} holds more than the limit of {limit:,} lists and objects")
        return b"".join(blocks)


def _decompressor(magic: bytes) -> Callable[[BinaryIO], Any]:
    return next((one for pattern, one in _DECOMPRESSORS.items() if re.match(pattern, magic)), lambda raw: raw)


def allowed_bytes(compressed_bytes: int, least: int) -> int:
    """How much may come out of so many bytes."""
    return min(max(least, compressed_bytes * limits.MAX_EXPANSION), limits.MAX_FILE_BYTES)


class _Decompressed(io.RawIOBase):
    """Limits the decompressed size. At a damaged place it ends the stream and sets `Source.broken`.

    `allowed` gives the limit for now. It grows with the compressed bytes that have been read, and not with
    the file's size, so that endless repeats are refused near their start.
    """

    def __init__(self, source: Source, raw: BinaryIO, stream: Any, allowed: Callable[[], int]) -> None:
        self._source, self._raw, self._stream, self._allowed = source, raw, stream, allowed
        self._delivered = self._limit = 0
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._ended:
            return 0
        try:
            # A read that fails loses what it had decoded. Arrow always tries to fill the whole request,
            # so ask it for only 8 KiB at a time.
            is_arrow = isinstance(self._stream, pa.NativeFile)
            data = self._stream.read1(min(len(buffer), 8192) if is_arrow else len(buffer))
        except DAMAGE as error:
            self._source.broken, self._ended = str(error) or "it is cut short", True
            return 0
        self._delivered += len(data)
        if self._delivered > self._limit:
            self._limit = self._allowed()
        if self._delivered > self._limit:
            advice = f"It is also over {limits.MAX_EXPANSION} times its compressed size. Decompress it first"
            what = f"{self._source.name}, decompressed,"
            raise too_large(what, self._limit, advice if self._limit < limits.MAX_FILE_BYTES else "")
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        self._raw.close()
        super().close()


def describe_break(name: str, cause: str) -> str:
    return f"{name} is a truncated or corrupt archive: {cause}"


def with_breaks(error: InputError, sources: Iterable[Source]) -> InputError:
    """The error, followed by the faults of those archives that it does not name yet."""
    breaks = (describe_break(source.name, source.broken) for source in sources if source.broken)
    return InputError(f"{error}" + "".join(f" ({one})" for one in breaks if one not in str(error)))


def in_batches(sources: Sequence[Source], size: int, files: int) -> list[list[Source]]:
    """Consecutive sources, in lists of at most `size` bytes and `files` files. A larger file is alone."""
    batches: list[list[Source]] = []
    room = 0
    for source in sources:
        if not batches or source.likely_size > room or len(batches[-1]) == files:
            batches.append([])
            room = size
        batches[-1].append(source)
        room -= source.likely_size
    return batches


def too_large(what: str, limit: int, advice: str = "") -> InputError:
    return InputError(f"{what} is larger than the limit of {format_size(limit)}{advice and '. '}{advice}")


def expand(inputs: Sequence[str | os.PathLike[str]]) -> list[Source]:
    """The files behind the inputs, each once: in the order given, and by name within a folder or glob."""
    sources: dict[str, Source] = {}
    real_folder = cache(_real_folder)
    for name in (os.fspath(path) for path in inputs):
        if name == "-":
            if name not in sources:
                sources[name] = _standard_input()
        elif re.match(r"[A-Za-z][\w+.-]+://", name):
            sources.update((source.name, source) for source in _remote(name))
        else:
            for source in _local(name):
                sources.setdefault(_real_path(source, real_folder), source)
    if not sources:
        raise InputError("no input was given: name a log, a folder, a glob, or - for standard input")
    return _oldest_first(list(sources.values()))


def _real_folder(folder: str) -> tuple[str, set[str] | None]:
    """The folder's real path, and the names of the symbolic links in it if it can be listed."""
    try:
        with os.scandir(folder) as entries:
            return os.path.realpath(folder), {entry.name for entry in entries if entry.is_symlink()}
    except OSError:
        return folder, None


def _real_path(source: Source, real_folder: Callable[[str], tuple[str, set[str] | None]]) -> str:
    """`os.path.realpath`, without a system call for each of a folder's 100,000 files."""
    folder, _, name = source.name.rpartition("/")
    real, links = (folder, None) if source.named else real_folder(folder)
    return os.path.realpath(source.name) if links is None or name in links else f"{real}/{name}"


def _oldest_first(sources: list[Source]) -> list[Source]:
    """A rotated log's parts in the order written: `a.2`, `a.1`, `a`, or by date and then `a`.

    The number may also stand before the suffix: `a.2.log`, `a.1.log`, `a.log`.
    """
    places = {source.name: place for place, source in enumerate(sources)}

    def age(source: Source) -> tuple[int, int]:
        found = _ROTATED.search(source.name, 1)
        if found and (current := source.name[: found.start()] + (found["suffix"] or "")) in places:
            return places[current], -1 - int(found["number"] or 0)
        return places[source.name], 0

    return sorted(sources, key=age)


def _standard_input() -> Source:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("`-` reads a log from standard input, but nothing is piped in")
    return _copy_pipe("<stdin>", sys.stdin.buffer)


def _copy_pipe(name: str, pipe: BinaryIO) -> Source:
    """A pipe can be read only once, and some formats need to seek: keep it in a temporary file."""
    try:
        copy = tempfile.NamedTemporaryFile(prefix="rayreplay-")  # noqa: SIM115 (it lives as long as the source)
        source = Source(name, FilePath(copy.name), local=True)
        weakref.finalize(source, copy.close)
        while block := pipe.read(1 << 20):
            copy.write(block)
            if copy.tell() > limits.MAX_FILE_BYTES:
                raise too_large(name, limits.MAX_FILE_BYTES)
        copy.flush()
    except OSError as error:
        raise InputError(f"cannot copy {name} to a temporary file: {error.strerror}") from None
    return source


def _local(name: str) -> list[Source]:
    path = name if os.path.exists(name) else os.path.expanduser(name)
    here = FilePath("/" if os.path.isabs(path) else os.getcwd())  # a worker may have another current folder
    if os.path.isfile(path):
        return [Source(path, here / path)]
    if os.path.isdir(path):
        matches = [path]
    elif os.path.exists(path):
        try:
            with open(path, "rb") as pipe:
                return [_copy_pipe(path, pipe)]
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
    elif not (matches := glob.glob(path, recursive=True) if _WILDCARD.search(path) else []):
        # Ray's job supervisor sets this variable for the entrypoint of a submitted job.
        advice = _RAY_JOB_ADVICE if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else ""
        raise InputError(f"{name}: {'no file matches' if _WILDCARD.search(path) else 'no such file'}{advice}")
    files = [match for match in matches if os.path.isfile(match)]
    files += [os.path.join(match, file) for match in matches for file in FilePath(match).files()]
    if not files:
        raise InputError(f"{name} holds no files")
    return [Source(file, here / file, named=False) for file in sorted(files, key=_natural)]


def as_in_a_folder(sources: Iterable[Source]) -> list[Source]:
    """The files of an archive, in the order that they would have once it is unpacked."""
    return _oldest_first(sorted(sources, key=lambda source: _natural(source.name)))


def _natural(name: str) -> str:
    """A sort key that puts `part9` before `part10`."""
    pieces = _NUMBER.split(name)
    pieces[1::2] = [piece.zfill(24) for piece in pieces[1::2]]
    return "\0".join(pieces)


def _remote(uri: str) -> list[Source]:
    # In a URI only `*` is a wildcard: `?` starts the file system's options.
    address, mark, options = uri.partition("?")
    base = address[: address.rfind("/", 0, address.index("*")) + 1] if "*" in address else address
    pattern = address[len(base) :] or "*"
    try:
        root = FilePath.from_uri(base + mark + options)
        if root.is_file():
            return [Source(address, root)]
        names = [name for name in root.files() if fnmatchcase(name, pattern)]
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {address}: {error}") from None
    if not names:
        raise InputError(f"{address}: no such file")
    return [
        Source(f"{base.rstrip('/')}/{name}", root / name, named=False) for name in sorted(names, key=_natural)
    ]
