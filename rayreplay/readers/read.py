"""Inputs to a `ParsedLogs`, whatever their format."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers import archives, execution_trace, flight_recorder, kineto, ras, rccl_recorder, text
from rayreplay.readers.copies import find_copies, fingerprint, is_newest_first
from rayreplay.readers.events import shows_a_job
from rayreplay.readers.fragments import Format, Fragment, merge, merge_abridged, parse
from rayreplay.readers.sources import Source, describe_break, expand, with_breaks
from rayreplay.readers.stored import log_reader, parquet
from rayreplay.readers.workers import Workers
from rayreplay.units import first_few, plural

# The first that recognises a file gets it. Text comes last, since any format may quote a log line.
FORMATS: list[Format[Any]] = [
    parquet.FORMAT,
    ras.FORMAT,
    execution_trace.FORMAT,
    kineto.FORMAT,
    rccl_recorder.FORMAT,  # Its files begin with a pid, which can look like the start of a pickle.
    flight_recorder.FORMAT,
    log_reader.FORMAT,
    text.FORMAT,
]
_WHOLE_JOBS = (parquet.FORMAT, log_reader.FORMAT)
_PREVIEWS_AT_ONCE = 256
_ARCHIVE_DEPTH = 2
"""Enough for a zip archive that holds a tar archive from each host."""
_FILE_S = 1e-3
"""About the work of previewing and then parsing even a small file."""

Files = dict[Format[Any], list[Source]]


class _Preview(NamedTuple):
    """What the start of a file shows."""

    format: int | None
    """An index into `FORMATS`. None for text that shows no job, and for a file that is refused."""
    refusal: str | None
    archive: bool
    empty: bool
    fingerprint: int | None
    newest_first: bool
    opened: tuple[int, bool, str | None]
    """The source's `size`, `seekable` and `broken`, which a worker has found on its own copy."""


def read(
    inputs: Sequence[str | os.PathLike[str]],
    workers: Workers | None = None,
    *,
    for_times: bool = False,
    abridge: bool = False,
) -> ParsedLogs:
    """Read files, folders, globs, URIs or `-`, in any formats. They must show a distributed job.

    With `abridge`, the result may lack most iterations of a long loop, and then has `unabridged`.
    """
    sources = expand(inputs)
    used: dict[str, Source] = {}
    copies: dict[Source, Source] = {}
    fragments: list[Fragment[Any]] = []
    try:
        with workers or Workers() as workers:
            previews = _preview_all(sources, workers)
            previews, unpacked = _with_files_of_archives(previews, workers)
            sources, used = [*unpacked, *previews], {source.name: source for source in unpacked}
            unread = [one.name for one, preview in previews.items() if _is_archive_of_logs(one, preview)]
            chosen = _choose(previews)
            used |= {source.name: source for files in chosen.values() for source in files}
            for format, files in chosen.items():
                copies |= find_copies({file: previews[file].fingerprint for file in files})
                files = list(format.select([file for file in files if file not in copies]))
                if backwards := next((file for file in files if previews[file].newest_first), None):
                    raise InputError(
                        f"{backwards.name} has its newest line first: its counters or times run backwards. "
                        "Export it oldest first, or reverse it with `tac`"
                    )
                fragments += parse(format, files, workers)
        del previews
        for name, cause in (item for fragment in fragments for item in fragment.broken.items()):
            used[name].broken = cause
        workers.show("Joining the files", 0, None)
        abridged = merge_abridged(fragments) if abridge else None
        logs = abridged or merge(fragments, for_times=for_times)
        if not (len(logs.calls) or len(logs.processes) or logs.stored or shows_a_job(logs.events)):
            hint = "For a verdict, give the job's standard error too: this input shows no distributed job."
            cause = logs.why_no_calls and f"{logs.why_no_calls}\n{hint}"
            raise InputError(cause or f"nothing in {next(iter(used))} is from a distributed job")
    except InputError as error:
        raise with_breaks(error, used.values()) from None
    broken = {source.name: source.broken for source in sources if source.broken and source not in copies}
    findings = [_broken_archive(name, cause, used=name in used) for name, cause in broken.items()]
    findings += [_copies_left_out(copies)] if copies else []
    findings += [_archives_left_out(unread)] if unread else []
    unabridged = partial(_merge_after, findings, fragments) if abridged else None
    return dataclasses.replace(logs, findings=(*findings, *logs.findings), unabridged=unabridged)


def _merge_after(findings: list[Finding], fragments: list[Fragment[Any]]) -> ParsedLogs:
    logs = merge(fragments)
    return dataclasses.replace(logs, findings=(*findings, *logs.findings))


def _broken_archive(name: str, cause: str, *, used: bool) -> Finding:
    result = "What came before the fault was read." if used else "Nothing in it was used."
    return Finding(
        rule="broken-archive",
        kind="damaged",
        severity="warning",
        message=f"{describe_break(name, cause)}. {result}",
        locations=(Location(file=name),),
    )


def _copies_left_out(copies: dict[Source, Source]) -> Finding:
    pairs = [f"{copy.name} repeats {original.name}" for copy, original in copies.items()]
    message = f"Left out {plural(len(copies), 'file')} with nothing new: {first_few(pairs, 3)}."
    return Finding(rule="copied-files", kind="assumed", severity="note", message=message)


def _archives_left_out(names: list[str]) -> Finding:
    message = (
        f"Did not read {first_few(names, 3)}, since an archive beside other files is often a copy of them. "
        "To read one, name it."
    )
    return Finding(rule="unread-archives", kind="assumed", severity="note", message=message)


def _is_archive_of_logs(source: Source, preview: _Preview) -> bool:
    return preview.archive and (source.named or bool(archives.SUFFIX.search(source.name)))


def _with_files_of_archives(
    previews: dict[Source, _Preview], workers: Workers
) -> tuple[dict[Source, _Preview], list[Source]]:
    """The previews with each archive replaced by its files, and those archives.

    An archive that was only found, in a folder or in another archive, is read if nothing else shows a job.
    """
    unpacked: list[Source] = []
    for _ in range(_ARCHIVE_DEPTH):
        shows_job = any(preview.format is not None for preview in previews.values())
        files: dict[Source, list[Source]] = {}
        for source, preview in previews.items():
            if _is_archive_of_logs(source, preview) and (source.named or not shows_job):
                workers.show("Unpacking archives", 0, None)
                files[source] = archives.unpack(source, _may_be_read)
                if source.named and not files[source]:
                    raise with_breaks(InputError(f"{source.name} holds no files"), [source])
        if not any(files.values()):
            break
        unpacked += files
        known = previews | _preview_all(list(chain.from_iterable(files.values())), workers)
        previews = {file: known[file] for source in previews for file in files.get(source, [source])}
    return previews, unpacked


def _may_be_read(head: bytes) -> bool:
    return not text.is_binary(head) or any(format.recognises(head) for format in FORMATS)


def _preview_all(sources: list[Source], workers: Workers) -> dict[Source, _Preview]:
    batches = workers.map(
        partial(_preview_each, alone=len(sources) == 1),
        [sources[start : start + _PREVIEWS_AT_ONCE] for start in range(0, len(sources), _PREVIEWS_AT_ONCE)],
        stage="Opening files",
        work_s=len(sources) * _FILE_S,
        local=any(source.local for source in sources),
    )
    previews = dict(zip(sources, chain.from_iterable(batches), strict=True))
    for source, preview in previews.items():
        source.size, source.seekable, source.broken = preview.opened
    return previews


def _preview_each(sources: list[Source], *, alone: bool) -> list[_Preview]:
    """A text file that is `alone` in the input is read in any case, so it is not searched first."""
    return [_preview(source, alone=alone) for source in sources]


def _preview(source: Source, *, alone: bool) -> _Preview:
    head = source.head()
    refusal = _archive_fault(source, head)
    format = None if refusal else next((format for format in FORMATS if format.recognises(head)), None)
    if not refusal and not format:
        if text.is_binary(head):
            refusal = f"{source.name} is a binary file in no format that rayreplay reads"
        elif source.named or alone or text.holds_records(source):
            format = text.FORMAT
    return _Preview(
        format=next((index for index, known in enumerate(FORMATS) if known is format), None),
        refusal=refusal,
        archive=archives.is_archive(head),
        empty=not head,
        fingerprint=fingerprint(head),
        newest_first=format is text.FORMAT and is_newest_first(head),
        opened=(source.size, source.seekable, source.broken),
    )


def _choose(previews: dict[Source, _Preview]) -> Files:
    """The files to read, by format."""
    by_index: dict[int, list[Source]] = defaultdict(list)
    other_text: list[Source] = []
    refusals = []
    for source, preview in previews.items():
        if not preview.refusal:
            (other_text if preview.format is None else by_index[preview.format]).append(source)
        elif source.named and not preview.empty:
            raise InputError(preview.refusal)
        else:
            refusals.append(preview.refusal)
    found = {FORMATS[index]: files for index, files in by_index.items()}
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
        return describe_break(source.name, source.broken) if source.broken else f"{source.name} is empty"
    if archives.is_archive(head):
        cause = f"is damaged ({source.broken})" if source.broken else "was not read"
        return f"{source.name} is a tar or zip archive that {cause}: unpack it, and name the folder"
    return None
