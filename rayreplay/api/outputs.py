"""Keeps a command from writing over one of its own inputs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rayreplay.errors import InputError
from rayreplay.readers.sources import expand


def check_not_an_input(output: Path, inputs: Sequence[str]) -> None:
    if output.exists() and any(output.samefile(name) for name in _local_files(inputs)):
        raise InputError(f"{output} is one of the inputs: name another file")


def _local_files(inputs: Sequence[str]) -> Iterator[str]:
    for name in inputs:
        name = "/dev/stdin" if name == "-" else name.removeprefix("file://")
        # Expanding a pipe would use it up, and what is not a local name cannot be the output.
        if os.path.isfile(name) or os.path.isdir(name) or not (os.path.lexists(name) or "://" in name):
            yield from filter(os.path.isfile, (source.name for source in expand([name])))
