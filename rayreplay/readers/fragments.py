"""What a reader has to provide (`Format`), what it makes of one file (`Fragment`), and the one `merge`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import text_in
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.events import EVENTS, PROCESS_EVENTS
from rayreplay.model.logs import ParsedLogs, detail_of_times
from rayreplay.readers.sources import Source, in_batches, with_breaks
from rayreplay.readers.workers import Workers

_Calls = TypeVar("_Calls")
_BATCH_BYTES, _BATCH_FILES = 4 << 20, 64
_BYTES_PER_S = 8e6
"""Roughly how fast one core parses a format that takes Python objects for each call."""


@dataclass(frozen=True, kw_only=True)
class Fragment(Generic[_Calls]):
    """What one source says by itself. It can be pickled, so that sources can be parsed in other processes."""

    format: "Format[_Calls]"
    calls: _Calls
    """The calls in the reader's own form, such as a decoded dump. Only `format.combine` looks inside."""
    abridged: _Calls | None = None
    """The same without most iterations of a long loop, if the reader has found one."""
    events: pa.Table = field(default_factory=cache(EVENTS.empty_table))
    broken: Mapping[str, str] = field(default_factory=dict)
    """By file name, why decompression stopped early. Only the process that parsed the file has seen that."""


def events_only(fragments: Sequence[Fragment[Any]]) -> ParsedLogs:
    """The fragments' events, tied to no process. A format without calls uses this as its `combine`."""
    events = pa.concat_tables(fragment.events for fragment in fragments)
    process = PROCESS_EVENTS.field("process")
    return ParsedLogs(events=events.append_column(process, pa.nulls(len(events), process.type)))


@dataclass(frozen=True, kw_only=True)
class Format(Generic[_Calls]):
    """One input format. Its functions are defined at the top level of a module, so that it can be pickled."""

    name: str
    recognises: Callable[[bytes], bool]
    """Whether a file that starts with these bytes is in this format."""
    parse: Callable[[Source], Fragment[_Calls]]
    """Reads one source and looks at no other. Finding no calls in it is not an error."""
    combine: Callable[[Sequence[Fragment[_Calls]]], ParsedLogs]
    """Does what takes several sources, such as lining up the ranks' dumps. It keeps their events."""
    parse_run: Callable[[Sequence[Source], Workers], Fragment[_Calls]] | None = None
    """Reads consecutive sources into one fragment, for a format that divides the work in its own way."""
    holds_calls: Callable[[Source], bool] | None = None
    """For a format whose files also turn up in a job's folder with other content, such as Parquet."""
    select: Callable[[Sequence[Source]], Sequence[Source]] = list
    """Picks the files to parse from those that were recognised: the dumps, say, but not a checkpoint."""


def parse(format: Format[_Calls], sources: Sequence[Source], workers: Workers) -> list[Fragment[_Calls]]:
    """The sources' fragments, each with the faults of its archives."""
    if format.parse_run:
        return [format.parse_run(sources, workers)]
    batches = workers.map(
        partial(_parse_each, format),
        in_batches(sources, _BATCH_BYTES, _BATCH_FILES),
        stage=f"Reading {format.name} files",
        work_s=sum(source.likely_size for source in sources) / _BYTES_PER_S,
        local=any(source.local for source in sources),
    )
    return [fragment for batch in batches for fragment in batch]


def _parse_each(format: Format[_Calls], sources: list[Source]) -> list[Fragment[_Calls]]:
    try:
        fragments = [format.parse(source) for source in sources]
    except InputError as error:
        raise with_breaks(error, sources) from None
    pairs = zip(fragments, sources, strict=True)
    return [replace(own, broken={one.name: one.broken}) if one.broken else own for own, one in pairs]


def merge(fragments: Sequence[Fragment[Any]], *, for_times: bool = False) -> ParsedLogs:
    """Fragments of any formats, given in the order of the input, as one `ParsedLogs`."""
    by_format = group_by(fragments, lambda fragment: fragment.format)
    combined = {format.name: format.combine(own) for format, own in by_format.items()}
    logs, *others = _calls_once(combined, for_times)
    if not others:
        return logs
    for other in others:
        logs = _append(logs, other)
    # Each format's events are together now. Put them back in the order of the files.
    files = pa.concat_tables(fragment.events for fragment in fragments)["file"].unique()
    return replace(logs, events=logs.events.take(pc.sort_indices(pc.index_in(logs.events["file"], files))))


def merge_abridged(fragments: Sequence[Fragment[Any]]) -> ParsedLogs | None:
    """Like `merge`, if the input is one fragment that can be abridged."""
    if fragments[1:] or fragments[0].abridged is None:
        return None
    logs = merge([replace(fragments[0], calls=fragments[0].abridged)])
    # The other findings are about calls, of which the iterations that were left out may have more.
    return logs if all(finding.rule == "ambiguous-split" for finding in logs.findings) else None


def _calls_once(by_format: dict[str, ParsedLogs], for_times: bool) -> list[ParsedLogs]:
    """Where two formats of one sort have the job's calls, keep those of the one with more processes.

    Dumps and profiles are one sort: they state ranks. Logs and RCCL's recordings are the other: they name
    processes. Between the two sorts `identify` chooses, because that depends on the attempt.
    With `for_times`, the one with the better times is kept.
    """

    def worth(name: str) -> tuple[int, ...]:
        calls, handles = by_format[name].calls, by_format[name].handles
        unfinished = bool(text_in(calls, "state", "enqueued", "started").any())
        processes, detail = len(handles["process"].unique()) if len(calls) else 0, detail_of_times(calls)
        return for_times and detail > 0, processes, for_times * detail, unfinished, len(calls), detail

    kept = dict(by_format)
    with_handles = (name for name, logs in by_format.items() if len(logs.handles))
    for names in group_by(with_handles, lambda name: by_format[name].handles["rank"].null_count > 0).values():
        best, *others = sorted(names, key=worth, reverse=True) if names[1:] else names
        for name in others:
            message = f"The calls were taken from the {best} files, and not again from the {name} files."
            note = Finding(rule="source-of-calls", kind="assumed", severity="note", message=message)
            logs = by_format[name]
            notes = (note,) if len(logs.calls) else ()
            kept[name] = ParsedLogs(processes=logs.processes, events=logs.events, findings=notes)
    return list(kept.values())


def _append(first: ParsedLogs, second: ParsedLogs) -> ParsedLogs:
    """The rows of `second` after those of `first`. Columns that hold row numbers move with the rows."""
    offsets = {
        "process": len(first.processes),
        "handle": len(first.handles),
        "parent": len(first.handles),
        "before": len(first.calls),
        "group": (pc.max(first.calls["group"]).as_py() or 0) + 1,
    }

    def join(top: pa.Table, bottom: pa.Table) -> pa.Table:
        columns = [
            pc.add(column, pa.scalar(offsets[name], column.type)) if name in offsets else column
            for name, column in zip(bottom.column_names, bottom.columns, strict=True)
        ]
        moved = pa.table(columns, schema=bottom.schema)
        return pa.concat_tables([top, moved]).unify_dictionaries().combine_chunks()

    return ParsedLogs(
        calls=join(first.calls, second.calls),
        processes=join(first.processes, second.processes),
        handles=join(first.handles, second.handles),
        losses=join(first.losses, second.losses),
        events=join(first.events, second.events),
        findings=first.findings + second.findings,
        guessed=first.guessed or second.guessed,
        why_no_calls=first.why_no_calls or second.why_no_calls,
    )
