"""Inputs to a `Recording`, whatever their format."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Protocol

from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location
from rayreplay.trace import flight_recorder, kineto, recorder, text
from rayreplay.trace.schema import Recording
from rayreplay.trace.sources import Source, expand
from rayreplay.trace.stored import log_reader, parquet


class Format(Protocol):
    """A module that reads one format."""

    NAME: str

    def recognises(self, head: bytes) -> bool: ...

    def read(self, sources: Sequence[Source]) -> Recording: ...


# The first that recognises a file gets it. Text comes last, since any format may quote a log line.
FORMATS: list[Format] = [
    parquet,
    kineto,
    recorder,  # Before the pickles: its files begin with a pid, which can look like the start of one.
    flight_recorder,
    log_reader,
    text,
]


def read(inputs: Sequence[str | os.PathLike[str]]) -> Recording:
    """Read files, folders, globs, URIs or `-`, all in one format, which is recognised from the content."""
    reader, sources = _choose(expand(inputs))
    try:
        recording = reader.read(sources)
    except InputError as error:
        causes = "".join(f" ({_describe_break(source)})" for source in sources if source.broken)
        raise InputError(f"{error}{causes}") from None
    cut = [
        Finding(
            kind="damaged",
            severity="warning",
            message=f"{_describe_break(source)}. What came before the fault was read.",
            locations=(Location(file=source.name),),
        )
        for source in sources
        if source.broken
    ]
    return dataclasses.replace(recording, findings=(*cut, *recording.findings))


def _describe_break(source: Source) -> str:
    return f"{source.name} is a truncated or corrupt archive: {source.broken}"


def _choose(sources: list[Source]) -> tuple[Format, list[Source]]:
    """The one format among the sources, and the files to read in it."""
    formats: dict[Source, Format] = {}
    # Text that shows no record in its head may still be a log, after pages of other output.
    plain: set[Source] = set()
    refusals = []
    for source in sources:
        head = source.head()
        if fault := _archive_fault(source, head):
            refusals.append(fault)
        elif reader := next((reader for reader in FORMATS if reader.recognises(head)), None):
            formats[source] = reader
        elif not text.is_binary(head):
            plain.add(source)
        else:
            refusals.append(f"{source.name} is a binary file in no format that rayreplay reads")
        if source.named and head and source not in formats and source not in plain:
            raise InputError(refusals[-1])
    examples = {reader: source for source, reader in reversed(formats.items())}
    if not examples and not plain:
        others = f", and none of the other {len(refusals) - 1} files can be read" if refusals[1:] else ""
        raise InputError(refusals[0] + others)
    if named := next((source for source in sources if source.named and source in plain), None):
        examples.setdefault(text, named)
    if len(examples) > 1:
        found = " and ".join(f"{reader.NAME} ({source.name})" for reader, source in examples.items())
        raise InputError(f"the input mixes formats: {found}. Name the files of one format")
    reader = next(iter(examples), text)
    return reader, [source for source in sources if source in formats or (reader is text and source in plain)]


def _archive_fault(source: Source, head: bytes) -> str | None:
    """Why a file has nothing to read as it stands."""
    if not head:
        return _describe_break(source) if source.broken else f"{source.name} is empty"
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\x00", b"ustar "):
        return f"{source.name} is a tar or zip archive: unpack it, and name the folder"
    return None
