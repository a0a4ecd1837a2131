"""A trace as one Parquet file: a row for each task, and everything else as JSON in the file's metadata."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay import limits
from rayreplay.columns.tables import array, make_table, replace
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.events import PROCESS_EVENTS, WARN_SOURCE
from rayreplay.model.job import COMMUNICATORS, RANKS, TASKS, Job
from rayreplay.model.logs import HANDLES, LOSSES, PROCESSES, ParsedLogs
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.sources import Source, too_large
from rayreplay.readers.stored import converted, job_tables
from rayreplay.readers.stored.cells import ESSENTIAL, check_names
from rayreplay.readers.stored.table import checked_tasks, from_table, to_logs

_KEY = b"rayreplay.trace"


class _Metadata(msgspec.Struct):
    """The JSON under `_KEY`. Its lists of dicts are the rows of tables, whose Arrow schemas check them."""

    communicators: list[dict[str, Any]]
    ranks: list[dict[str, Any]]
    losses: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    guessed: bool
    findings: tuple[Finding, ...]
    size_known: bool = True
    tables: str | None = None
    """The other rows of `job_tables`, compressed, since Parquet does not compress its metadata."""
    format_version: int = converted.FORMAT_VERSION


def write(job: Job, file: BinaryIO) -> None:
    import pyarrow.parquet as pq  # slow to import, and most inputs are logs

    tables = job_tables.to_rows(job)
    del tables["ranks"]  # which has a key of its own
    warnings = job.events.filter(pc.equal(job.events["source"], WARN_SOURCE))
    metadata = _Metadata(
        communicators=job.communicators.to_pylist(),
        ranks=job.ranks.to_pylist(),
        losses=job.losses.to_pylist(),
        warnings=warnings.select(["rank", "text", "file", "line", "time_us"]).to_pylist(),
        guessed=job.guessed,
        findings=job.findings,
        size_known=job.size_known,
        tables=base64.b64encode(zlib.compress(json.dumps(tables).encode())).decode(),
    )
    table = job.tasks.select(TASKS.names).drop_columns(["operation", "call"])
    if job.queued is not None:
        table = table.append_column("task", job.queued)
    table = table.replace_schema_metadata({_KEY: json.dumps(msgspec.to_builtins(metadata))})
    pq.write_table(table, file, compression="zstd", write_page_checksum=True)


def recognises(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def select(sources: Sequence[Source]) -> Sequence[Source]:
    tables = [each for each in sources if each.named or holds_calls(each)]
    return converted.only_source(tables or sources[:1])


def parse(source: Source) -> Fragment[ParsedLogs]:
    """A converted trace, or a plain table of tasks that another program saved."""
    table = _read_table(source)
    stored = (table.schema.metadata or {}).get(_KEY)
    if stored is None:
        return Fragment(format=FORMAT, calls=from_table(table, source.name))
    with converted.decoding(source.name):
        content = json.loads(stored)
        converted.check_version(content["format_version"], source.name)
        metadata = msgspec.convert(content, _Metadata)
        logs = ParsedLogs(findings=metadata.findings, guessed=metadata.guessed)
        if len(table) or metadata.tables is None:
            logs = _with_metadata(_calls(table, source.name), metadata)
        if metadata.tables is not None:
            no_calls_in = None if len(table) else source.name
            rows = _unpacked(metadata.tables, source.name) | {"ranks": metadata.ranks}
            fields = job_tables.from_rows(rows, size_known=metadata.size_known, no_calls_in=no_calls_in)
            logs = dataclasses.replace(logs, events=PROCESS_EVENTS.empty_table(), stored=fields)
        return Fragment(format=FORMAT, calls=logs)


def _calls(table: pa.Table, origin: str) -> ParsedLogs:
    logs = to_logs(checked_tasks(table, origin))
    if "task" not in table.column_names:
        return logs
    queued = table["task"].take(np.argsort(array(table, "rank"), kind="stable"))
    return dataclasses.replace(logs, calls=replace(logs.calls, task=queued))


def _unpacked(text: str, origin: str) -> dict[str, job_tables.Rows]:
    content = zlib.decompressobj().decompress(base64.b64decode(text), limits.MAX_METADATA_BYTES + 1)
    if len(content) > limits.MAX_METADATA_BYTES:
        raise too_large(f"the metadata of {origin}", limits.MAX_METADATA_BYTES)
    return msgspec.convert(json.loads(content), dict[str, job_tables.Rows])


def holds_calls(source: Source) -> bool:
    """False for a table of something else, such as training data or a replay's results."""
    with _opened(source) as file:
        return set(ESSENTIAL) <= set(file.schema_arrow.names)


def _read_table(source: Source) -> pa.Table:
    with _opened(source) as file:
        check_names(file.schema_arrow.names, source.name)
        if (rows := file.metadata.num_rows) > limits.MAX_PARQUET_ROWS:
            raise InputError(f"{source.name} has {rows:,} rows: the limit is {limits.MAX_PARQUET_ROWS:,}")
        table = file.read()
        table.validate(full=True)
    return table


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with source.open() as stream:
        # Parquet is read from its end, which a compressed stream cannot seek to.
        content = stream if stream.seekable() else pa.BufferReader(stream.read())
        try:
            yield pq.ParquetFile(
                content, page_checksum_verification=True, thrift_string_size_limit=limits.MAX_METADATA_BYTES
            )
        except MemoryError:  # Arrow's is an `ArrowException` too
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            if "bad_alloc" in str(error):  # Arrow passes some on as text
                raise MemoryError from error
            raise InputError(f"{source.name} is damaged or cut short: {error}") from error


def _with_metadata(logs: ParsedLogs, metadata: _Metadata) -> ParsedLogs:
    """Add what rows cannot show: ranks and members without calls, damage, warnings and findings."""
    ranks = pa.Table.from_pylist(metadata.ranks, RANKS)
    communicators = pa.Table.from_pylist(metadata.communicators, COMMUNICATORS)
    if len(ranks) > limits.MAX_RANKS:
        raise ValueError(f"{len(ranks):,} ranks")
    logged = ranks.filter(ranks["logged"])
    process_of = {rank: process for process, rank in enumerate(logged["rank"].to_pylist())}
    # Add a communicator of all ranks, with no calls, so that a rank in no other one is still counted.
    members = [*communicators["ranks"].to_pylist(), list(range(len(ranks)))]
    names = [*communicators["name"].to_pylist(), None]
    devices = ranks["device"].to_pylist()
    rows: list[dict[str, Any]] = []
    handle_of = {}
    for comm, listed in enumerate(members):
        present = [(comm_rank, rank) for comm_rank, rank in enumerate(listed) if rank in process_of]
        for comm_rank, rank in present:
            handle_of[rank, comm] = len(rows)
            row = {"process": process_of[rank], "rank": rank, "device": devices[rank], "comm_rank": comm_rank}
            row |= {"identity": str(comm), "nranks": len(listed), "name": names[comm]}
            rows.append(row | {"members": listed if comm_rank == present[0][0] else None})
    renumbered = []
    for handle in logs.handles.to_pylist():
        rank, comm = handle["rank"], int(handle["identity"])
        if members[comm][handle["comm_rank"]] != rank or len(members[comm]) != handle["nranks"]:
            raise ValueError(f"the rows of rank {rank} do not fit the stored members of communicator {comm}")
        renumbered.append(handle_of[rank, comm])
    for row in metadata.warnings:
        row |= job_tables.OLD_WARNING | {"process": process_of.get(row["rank"])}
    for row in metadata.losses:
        row |= {"before": 0, "process": process_of.get(row["rank"])}
        row["handle"] = handle_of.get((row["rank"], row["comm"]))
    return ParsedLogs(
        calls=replace(logs.calls, handle=np.array(renumbered)[array(logs.calls, "handle")]),
        processes=make_table(PROCESSES, {name: logged[name] for name in ("host", "pid", "library")}),
        handles=pa.Table.from_pylist(rows, HANDLES),
        losses=pa.Table.from_pylist(metadata.losses, LOSSES),
        events=pa.Table.from_pylist(metadata.warnings, PROCESS_EVENTS),
        findings=metadata.findings,
        guessed=metadata.guessed,
    )


FORMAT: Format[ParsedLogs] = Format(
    name="Parquet",
    recognises=recognises,
    parse=parse,
    combine=converted.only_fragment,
    holds_calls=holds_calls,
    select=select,
)
