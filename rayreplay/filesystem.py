"""Lists and opens files in one way, whether they are local or at a URI such as `s3://bucket/logs`.

A URI goes through `pyarrow.fs`. A local path goes through `os`, because Arrow fails on a folder in which
any name is not UTF-8, and its recursive listing follows symbolic links and enters hidden folders.
"""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO


@dataclass(frozen=True)
class FilePath:
    """A file or a folder, which need not exist. Methods raise `OSError` or `pyarrow.ArrowException`."""

    path: str
    filesystem: Any = None
    """The `pyarrow.fs.FileSystem` of a URI, or None for a local path."""

    @staticmethod
    def from_uri(uri: str) -> "FilePath":
        from pyarrow import fs  # takes 20 ms, which `check` on a local log need not wait for

        filesystem, path = fs.FileSystem.from_uri(uri)
        return FilePath(path, filesystem)

    def __truediv__(self, name: str) -> "FilePath":
        return FilePath(posixpath.join(self.path, name), self.filesystem) if name else self

    def is_file(self) -> bool:
        if self.filesystem:
            return self.filesystem.get_file_info(self.path).is_file
        return os.path.isfile(self.path)

    def open(self) -> BinaryIO:
        return self.filesystem.open_input_file(self.path) if self.filesystem else open(self.path, "rb")

    def names(self) -> list[str]:
        """The files and subfolders directly in this folder, sorted. A missing folder has none."""
        if self.filesystem:
            return sorted(info.base_name for info in self._remote_entries(recursive=False))
        return sorted(os.listdir(self.path)) if os.path.exists(self.path) else []

    def files(self) -> Iterator[str]:
        """The regular files at any depth below this folder, by relative name, such as `node1/nccl.log`.

        Files and folders whose name starts with a dot are left out. Locally, a symbolic link to a file
        counts as a file, and a link to a folder is not followed.
        """
        if self.filesystem:
            for info in self._remote_entries(recursive=True):
                name = info.path.removeprefix(self.path).lstrip("/")
                if info.is_file and "/." not in f"/{name}":
                    yield name
            return
        folders = [self.path]
        while folders:
            # Unlike `os.walk`, this needs no further system call for each file.
            with suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.name.startswith("."):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
                        yield entry.path.removeprefix(self.path).lstrip("/")

    def _remote_entries(self, *, recursive: bool) -> list[Any]:
        from pyarrow import fs

        selector = fs.FileSelector(self.path, recursive=recursive, allow_not_found=True)
        return self.filesystem.get_file_info(selector)
