"""Inputs to a `ParsedLogs`, whatever their format."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers import flight_recorder, kineto, ras, rccl_recorder, text
from rayreplay.readers.copies import find_copies, refuse_newest_first
from rayreplay.readers.events import shows_a_job
from rayreplay.readers.fragments import Format, Fragment, merge, parse
from rayreplay.readers.sources import Source, expand
from rayreplay.readers.stored import log_reader, parquet
from rayreplay.units import first_few, plural

# The first that recognises a file gets it. Text comes last, since any format may quote a log line.
FORMATS: list[Format[Any]] = [
    parquet.FORMAT,
    ras.FORMAT,
    kineto.FORMAT,
    rccl_recorder.FORMAT,  # Its files begin with a pid, which can look like the start of a pickle.
    flight_recorder.FORMAT,
    log_reader.FORMAT,
    text.FORMAT,
]
_WHOLE_JOBS = (parquet.FORMAT, log_reader.FORMAT)

Files = dict[Format[Any], list[Source]]


def read(inputs: Sequence[str | os.PathLike[str]]) -> ParsedLogs:
    """Read files, folders, globs, URIs or `-`, in any formats. They must show a distributed job."""
    sources = expand(inputs)
    chosen = _choose(sources)
    used = {source.name: source for files in chosen.values() for source in files}
    copies: dict[Source, Source] = {}
    fragments: list[Fragment[Any]] = []
    try:
        for format, files in chosen.items():
            copies |= find_copies(files)
            files = list(format.select([file for file in files if file not in copies]))
            for file in files if format is text.FORMAT else ():
                refuse_newest_first(file)
            fragments += parse(format, files)
        logs = merge(fragments)
        if not (len(logs.calls) or len(logs.processes) or logs.stored or shows_a_job(logs.events)):
            raise InputError(logs.why_no_calls or f"nothing in {next(iter(used))} is from a distributed job")
    except InputError as error:
        causes = "".join(f" ({_describe_break(one.name, one.broken)})" for one in used.values() if one.broken)
        raise InputError(f"{error}{causes}") from None
    broken = {source.name: source.broken for source in sources if source.broken and source not in copies}
    broken |= {name: cause for fragment in fragments for name, cause in fragment.broken.items()}
    findings = [_broken_archive(name, cause, used=name in used) for name, cause in broken.items()]
    findings += [_copies_left_out(copies)] if copies else []
    return dataclasses.replace(logs, findings=(*findings, *logs.findings))


def _describe_break(name: str, cause: str) -> str:
    return f"{name} is a truncated or corrupt archive: {cause}"


def _broken_archive(name: str, cause: str, *, used: bool) -> Finding:
    result = "What came before the fault was read." if used else "Nothing in it was used."
    return Finding(
        rule="broken-archive",
        kind="damaged",
        severity="warning",
        message=f"{_describe_break(name, cause)}. {result}",
        locations=(Location(file=name),),
    )


def _copies_left_out(copies: dict[Source, Source]) -> Finding:
    pairs = [f"{copy.name} repeats {original.name}" for copy, original in copies.items()]
    message = f"Left out {plural(len(copies), 'file')} with nothing new: {first_few(pairs, 3)}."
    return Finding(rule="copied-files", kind="assumed", severity="note", message=message)


def _choose(sources: list[Source]) -> Files:
    """The files to read, by format."""
    found: Files = defaultdict(list)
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
        return _without_strays(found) if len(found) > 1 else found
    if other_text:
        return {text.FORMAT: other_text}  # which says how to capture a log
    others = f", and none of the other {len(refusals) - 1} files can be read" if refusals[1:] else ""
    raise InputError(refusals[0] + others)


def _without_strays(found: Files) -> Files:
    """Leave out formats whose files were only found in a folder and hold no call, such as checkpoints.

    The job's text output is kept for its events, unless a converted file has those already.
    """
    wanted = {
        format: files
        for format, files in found.items()
        if not format.holds_calls or any(file.named or format.holds_calls(file) for file in files)
    }
    whole = next((format for format in _WHOLE_JOBS if format in wanted), None)
    if whole and len(wanted) > 1:
        other = next(files[0] for format, files in wanted.items() if format is not whole)
        raise InputError(
            f"{wanted[whole][0].name} holds a whole job and cannot be joined with {other.name}: give it alone"
        )
    if not whole and text.FORMAT in found:
        wanted[text.FORMAT] = found[text.FORMAT]
    return wanted or dict([found.popitem()])


def _archive_fault(source: Source, head: bytes) -> str | None:
    """Why a file cannot be read, if it is empty, broken from the start, or an archive of several files."""
    if not head:
        return _describe_break(source.name, source.broken) if source.broken else f"{source.name} is empty"
    if head.startswith(b"PK\x03\x04") or head[257:263] in (b"ustar\x00", b"ustar "):
        return f"{source.name} is a tar or zip archive: unpack it, and name the folder"
    return None
