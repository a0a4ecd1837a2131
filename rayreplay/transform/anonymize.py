"""Take the names of a user's machines, files and code out of a trace."""

import dataclasses
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import array, replace
from rayreplay.findings import Finding, Location
from rayreplay.model.job import Job

_LIBRARY = re.compile(r"[NR]CCL( \d+(\.\d+)*)?")
_TUNING = re.compile(r"TREE|RING|COLLNET_DIRECT|COLLNET_CHAIN|NVLS|NVLS_TREE|PAT|LL|LL128|SIMPLE")
_PRIVATE = re.compile(r"(?<=pid )\d+|0x[0-9a-fA-F]+|\b\d+(?:\.\d+){3}\b|(?!Send/Recv)(?<!\S)\S*[/\\]\S+")


def anonymize(job: Job, names: Iterable[str]) -> Job:
    """The trace with `host1` and `file1` for hosts and files, and without pids or quoted text.

    Stacks, communicator names, the library's warnings and the evidence under a finding can hold anything,
    and no pattern finds every name in them, so they go whole. A finding's message is our own sentence:
    it stays, without the hosts, the files and the other `names` that the input is known to contain.
    """
    places = [place for finding in job.findings for place in finding.locations]
    hosts = _aliases("host", [*job.ranks["host"].to_pylist(), *(place.host for place in places)])
    files = job.tasks["file"].unique().to_pylist() + job.losses["file"].to_pylist()
    files = _aliases("file", [*files, *(place.file for place in places)])
    others = [*names, *job.communicators["name"].to_pylist()]
    aliases = {name: "(removed)" for name in others if name and not name.isdigit()} | hosts | files
    libraries = [_LIBRARY.match(name or "") for name in job.ranks["library"].to_pylist()]
    tasks = job.tasks
    tuning = {
        column: _renamed(
            tasks, column, {n: n for n in tasks[column].unique().to_pylist() if _TUNING.fullmatch(n or "")}
        )
        for column in ("algorithm", "protocol")
    }
    return dataclasses.replace(
        job,
        tasks=replace(
            tasks,
            host=_renamed(tasks, "host", hosts),
            file=_renamed(tasks, "file", files),
            pid=None,
            stack=None,
            time_us=pc.subtract(tasks["time_us"], pc.min(tasks["time_us"])),  # hides when the job ran
            **tuning,
        ),
        communicators=replace(job.communicators, name=None),
        ranks=replace(
            job.ranks,
            host=[hosts.get(host) for host in job.ranks["host"].to_pylist()],
            pid=None,
            library=[found and found[0] for found in libraries],
        ),
        losses=replace(job.losses, file=[files.get(file) for file in job.losses["file"].to_pylist()]),
        events=job.events.schema.empty_table(),
        findings=tuple(_scrubbed(job.findings, aliases, hosts, files)),
    )


def _aliases(stem: str, names: Iterable[str | None]) -> dict[str | None, str]:
    distinct = dict.fromkeys(name for name in names if name)
    return {name: f"{stem}{number}" for number, name in enumerate(distinct, 1)}


def _renamed(table: pa.Table, column: str, aliases: dict[str | None, str]) -> pa.Array:
    """The column with aliases for its values. It gets a new dictionary: Parquet would store the old names."""
    new = {alias: code for code, alias in enumerate(aliases.values())}
    old = table[column].combine_chunks().dictionary.to_pylist()
    codes = np.array([new[aliases[name]] if name in aliases else -1 for name in old] + [-1], np.int32)
    codes = codes[array(table, column)]
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), pa.array(list(new), pa.string()))


def _scrubbed(
    findings: Iterable[Finding],
    aliases: dict[str | None, str],
    hosts: dict[str | None, str],
    files: dict[str | None, str],
) -> Iterable[Finding]:
    known = "|".join(re.escape(name) for name in sorted(filter(None, aliases), key=len, reverse=True))
    for finding in findings:
        message = finding.message
        if known:
            # A number after a name is a pid or a line.
            message = re.sub(rf"(?<!\w)({known})(?!\w)(?::\d+)*", lambda found: aliases[found[1]], message)
        locations = tuple(
            Location(rank=place.rank, host=hosts.get(place.host), file=files.get(place.file), line=place.line)
            for place in finding.locations
        )
        yield dataclasses.replace(
            finding, message=_PRIVATE.sub("(removed)", message), locations=locations, details=()
        )
