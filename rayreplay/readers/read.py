"""Inputs to a `ParsedLogs`, whatever their format."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers import flight_recorder, kineto, text
from rayreplay.readers import rccl_recorder as recorder
from rayreplay.readers.sources import Source, expand
from rayreplay.readers.stored import log_reader, parquet


class Format(Protocol):
    """A module that reads one format."""

    NAME: str

    def recognises(self, head: bytes) -> bool: ...

    def read(self, sources: Sequence[Source]) -> ParsedLogs: ...


# The first that recognises a file gets it. Text comes last, since any format may quote a log line.
FORMATS: list[Format] = [
    parquet,
    kineto,
    recorder,  # Before the pickles: its files begin with a pid, which can look like the start of one.
    flight_recorder,
    log_reader,
    text,
]


# These formats' files also turn up beside a trace, with other content.
_HOLDS_CALLS: dict[Format, Callable[[Source], bool]] = {
    parquet: parquet.holds_calls,
    flight_recorder: flight_recorder.holds_calls,
    text: text.holds_calls,
}


def read(inputs: Sequence[str | os.PathLike[str]]) -> ParsedLogs:
    """Read files, folders, globs, URIs or `-`, all in one format, which is recognised from the content."""
    sources = expand(inputs)
    reader, chosen = _choose(sources)
    try:
        recording = reader.read(chosen)
    except InputError as error:
        causes = "".join(f" ({_describe_break(source)})" for source in chosen if source.broken)
        raise InputError(f"{error}{causes}") from None
    cut = [
        Finding(
            kind="damaged",
            severity="warning",
            message=f"{_describe_break(source)}. "
            + ("What came before the fault was read." if source in chosen else "Nothing in it was used."),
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
    found: dict[Format, list[Source]] = defaultdict(list)
    other_text: list[Source] = []
    refusals = []
    for source in sources:
        head = source.head()
        if fault := _archive_fault(source, head):
            refusal = fault
        elif reader := next((reader for reader in FORMATS if reader.recognises(head)), None):
            found[reader].append(source)
            continue
        elif text.is_binary(head):
            refusal = f"{source.name} is a binary file in no format that rayreplay reads"
        else:
            (found[text] if source.named or text.holds_records(source) else other_text).append(source)
            continue
        if source.named and head:
            raise InputError(refusal)
        refusals.append(refusal)
    if found:
        return _sole_format(found)
    if other_text:
        return text, other_text  # which says how to capture a log
    others = f", and none of the other {len(refusals) - 1} files can be read" if refusals[1:] else ""
    raise InputError(refusals[0] + others)


def _sole_format(found: dict[Format, list[Source]]) -> tuple[Format, list[Source]]:
    """Passes over a format that a folder brought in, if none of its files has a call."""
    if len(found) > 1:
        found = {
            reader: files
            for reader, files in found.items()
            if reader not in _HOLDS_CALLS or any(file.named or _HOLDS_CALLS[reader](file) for file in files)
        } or found
    if len(found) > 1:
        listed = " and ".join(f"{reader.NAME} ({files[0].name})" for reader, files in found.items())
        raise InputError(f"the input mixes formats: {listed}. Name the files of one format")
    return found.popitem()


def _archive_fault(source: Source, head: bytes) -> str | None:
    """Why a file has nothing to read as it stands."""
    if not head:
        return _describe_break(source) if source.broken else f"{source.name} is empty"
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\x00", b"ustar "):
        return f"{source.name} is a tar or zip archive: unpack it, and name the folder"
    return None
