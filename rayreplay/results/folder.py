"""A folder of versioned files, local or at a URI, each of which appears whole or not at all."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from rayreplay.errors import InputError
from rayreplay.filesystem import FilePath

FORMAT_VERSION = 1
_METADATA = b"rayreplay.results"
_PROBE = "rayreplay.tmp"


def path_text(location: object) -> str:
    """A user's path or URI. An empty one, as an unset variable gives, must not mean the current folder."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text:
        raise InputError(f"expected a path or a URI, not {repr(text) if text == '' else type(text).__name__}")
    return text


class Folder:
    """A result folder. Its methods raise `InputError`, with the name of the file, on any failure."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = path_text(location)
        with self._trying("open"):
            if "://" in self.location:
                self._root = FilePath.from_uri(self.location)
            else:
                self._root = FilePath(os.path.abspath(os.path.expanduser(self.location)))
        self._files = self._root.filesystem or pyarrow.fs.LocalFileSystem()
        self._local = isinstance(self._files, pyarrow.fs.LocalFileSystem)

    def describe(self, name: str) -> str:
        """One of its files as the user would write it."""
        return f"{self.location.rstrip('/')}/{name}" if name else self.location

    def _path(self, name: str) -> str:
        return (self._root / name).path

    @contextmanager
    def _trying(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
            raise InputError(f"cannot {verb} {self.describe(name)}: {error}") from error

    def names(self, under: str = "") -> list[str]:
        """What it, or one of its subfolders, holds. Nothing if there is no such folder."""
        with self._trying("list", under):
            if (self._root / under).is_file():
                raise NotADirectoryError("it is a file, and results are a folder")
            return (self._root / under).names()

    def create(self, under: str = "") -> None:
        with self._trying("create", under):
            self._files.create_dir(self._path(under))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder, lock it against other replays, and check that a file can be written to it.

        Folders that this created are removed at the end if they are still empty.
        Only a local folder can be locked. The lock ends with its process, however that ends.
        """
        with ExitStack() as stack:
            if self._local:
                path = Path(self._root.path)
                with self._trying("create"):
                    for made in [folder for folder in (path, *path.parents) if not folder.exists()][::-1]:
                        made.mkdir(exist_ok=True)
                        stack.callback(_remove_if_empty, made)
                    stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"another replay is writing to {self.location}: let it end, or name a new folder"
                    ) from None
                except OSError:
                    pass  # some network file systems have no locks
            else:
                self.create()
            self.write_in_place(_PROBE, b"")
            with suppress(OSError):  # an object store may allow writing but not deleting
                self._files.delete_file(self._path(_PROBE))
            yield

    def remove(self, under: str) -> None:
        """Delete a subfolder and what it holds, if it is there."""
        if under in self.names():
            with self._trying("remove", under):
                self._files.delete_dir(self._path(under))

    def write_in_place(self, name: str, data: bytes | pa.Buffer) -> None:
        """Write without a rename, which would replace a link or a device that the user named."""
        with self._trying("write", name), self._files.open_output_stream(self._path(name)) as stream:
            stream.write(data)

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        """Write a file atomically. A local disk needs a rename for that; an object store does not."""
        staged = f"{name}.tmp" if self._local else name
        self.write_in_place(staged, data)
        if staged != name:
            with self._trying("write", name):
                self._files.move(self._path(staged), self._path(name))

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, default=str)
        self.write(name, f"{text}\n".encode())

    def read_json(self, name: str) -> dict[str, Any]:
        with self._trying("read", name), self._files.open_input_stream(self._path(name)) as stream:
            return self._versioned(name, json.loads(stream.read()))

    def write_table(self, name: str, table: pa.Table, **metadata: Any) -> None:
        stored = {_METADATA: json.dumps({"format_version": FORMAT_VERSION, **metadata})}
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata(stored), sink, write_page_checksum=True)
        self.write(name, sink.getvalue())

    def read_table(self, name: str, schema: pa.Schema) -> tuple[pa.Table, dict[str, Any]]:
        """The table in this schema, and the metadata that `write_table` stored with it."""
        with self._trying("read", name), self._files.open_input_file(self._path(name)) as file:
            table = pq.ParquetFile(file, page_checksum_verification=True).read()
            metadata = self._versioned(name, json.loads((table.schema.metadata or {}).get(_METADATA, "{}")))
            if absent := [column for column in schema.names if column not in table.column_names]:
                raise ValueError(f"it lacks the columns {', '.join(absent)}")
            return table.select(schema.names).cast(schema), metadata

    def _versioned(self, name: str, content: Any) -> dict[str, Any]:
        """The content without its `format_version`, which must be one that this release reads."""
        version = content.pop("format_version", None) if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise InputError(f"{self.describe(name)} was not written by rayreplay: it has no format version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.describe(name)} has format version {version}, and this rayreplay reads up to "
                f"{FORMAT_VERSION}: upgrade rayreplay"
            )
        return content


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
