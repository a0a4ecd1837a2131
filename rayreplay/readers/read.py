"""Inputs to a `ParsedLogs`, whatever their format."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers import flight_recorder, kineto, rccl_recorder, text
from rayreplay.readers.fragments import Format, merge
from rayreplay.readers.sources import Source, expand
from rayreplay.readers.stored import log_reader, parquet

# The first that recognises a file gets it. Text comes last, since any format may quote a log line.
FORMATS: list[Format[Any]] = [
    parquet.FORMAT,
    kineto.FORMAT,
    rccl_recorder.FORMAT,  # Its files begin with a pid, which can look like the start of a pickle.
    flight_recorder.FORMAT,
    log_reader.FORMAT,
    text.FORMAT,
]


def read(inputs: Sequence[str | os.PathLike[str]]) -> ParsedLogs:
    """Read files, folders, globs, URIs or `-`. They must hold something of a distributed job."""
    sources = expand(inputs)
    format, chosen = _choose(sources)
    try:
        files = format.select(chosen)
        logs = merge([format.parse_run(files)] if format.parse_run else list(map(format.parse, files)))
        if not any(map(len, (logs.calls, logs.processes, logs.events))):
            raise InputError(logs.why_no_calls or f"no calls in {chosen[0].name}")
    except InputError as error:
        causes = "".join(f" ({_describe_break(source)})" for source in chosen if source.broken)
        raise InputError(f"{error}{causes}") from None
    cut = [
        Finding(
            rule="broken-archive",
            kind="damaged",
            severity="warning",
            message=f"{_describe_break(source)}. "
            + ("What came before the fault was read." if source in chosen else "Nothing in it was used."),
            locations=(Location(file=source.name),),
        )
        for source in sources
        if source.broken
    ]
    return dataclasses.replace(logs, findings=(*cut, *logs.findings))


def _describe_break(source: Source) -> str:
    return f"{source.name} is a truncated or corrupt archive: {source.broken}"


def _choose(sources: list[Source]) -> tuple[Format[Any], list[Source]]:
    """The one format among the sources, and the files to read in it."""
    found: dict[Format[Any], list[Source]] = defaultdict(list)
    other_text: list[Source] = []
    refusals = []
    for source in sources:
        head = source.head()
        if fault := _archive_fault(source, head):
            refusal = fault
        elif format := next((format for format in FORMATS if format.recognises(head)), None):
            found[format].append(source)
            continue
        elif text.is_binary(head):
            refusal = f"{source.name} is a binary file in no format that rayreplay reads"
        else:
            (found[text.FORMAT] if source.named or text.holds_records(source) else other_text).append(source)
            continue
        if source.named and head:
            raise InputError(refusal)
        refusals.append(refusal)
    if found:
        return _sole_format(found)
    if other_text:
        return text.FORMAT, other_text  # which says how to capture a log
    others = f", and none of the other {len(refusals) - 1} files can be read" if refusals[1:] else ""
    raise InputError(refusals[0] + others)


def _sole_format(found: dict[Format[Any], list[Source]]) -> tuple[Format[Any], list[Source]]:
    """The one format to read. One is ignored if its files were only found in a folder and hold no call."""
    if len(found) > 1:
        found = {
            format: files
            for format, files in found.items()
            if not format.holds_calls or any(file.named or format.holds_calls(file) for file in files)
        } or found
    if len(found) > 1:
        listed = " and ".join(f"{format.name} ({files[0].name})" for format, files in found.items())
        raise InputError(f"the input mixes formats: {listed}. Name the files of one format")
    return found.popitem()


def _archive_fault(source: Source, head: bytes) -> str | None:
    """Why a file cannot be read, if it is empty, broken from the start, or an archive of several files."""
    if not head:
        return _describe_break(source) if source.broken else f"{source.name} is empty"
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\x00", b"ustar "):
        return f"{source.name} is a tar or zip archive: unpack it, and name the folder"
    return None
