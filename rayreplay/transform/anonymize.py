"""Take the names of a user's machines, files and code out of a trace."""

import dataclasses
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import replace
from rayreplay.findings import Finding, Location
from rayreplay.model.job import Job

_LIBRARY = re.compile(r"[NR]CCL( \d+(\.\d+)*)?")
_Aliases = dict[str | None, str]
# These names stay. A table that a user built may have any other text in those two columns.
_TUNING_NAMES = "TREE RING COLLNET_DIRECT COLLNET_CHAIN NVLS NVLS_TREE PAT LL LL128 SIMPLE"
_TUNING: _Aliases = {name: name for name in _TUNING_NAMES.split()}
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
    tasks = replace(job.tasks, pid=None, stack=None)
    for name, new in {"host": hosts, "file": files, "algorithm": _TUNING, "protocol": _TUNING}.items():
        tasks = replace(tasks, **{name: _renamed(tasks[name], new)})
    # Counting from the first call keeps the gaps between calls, and hides when the job ran.
    tasks = replace(tasks, time_us=pc.subtract(tasks["time_us"], pc.min(tasks["time_us"])))
    ranks = replace(job.ranks, pid=None, library=[found and found[0] for found in libraries])
    return dataclasses.replace(
        job,
        tasks=tasks,
        communicators=replace(job.communicators, name=None),
        ranks=replace(ranks, host=[hosts.get(host) for host in ranks["host"].to_pylist()]),
        losses=replace(job.losses, file=[files.get(file) for file in job.losses["file"].to_pylist()]),
        events=job.events.schema.empty_table(),
        findings=tuple(_scrubbed(job.findings, aliases, hosts, files)),
    )


def _aliases(stem: str, names: Iterable[str | None]) -> _Aliases:
    distinct = dict.fromkeys(name for name in names if name)
    return {name: f"{stem}{number}" for number, name in enumerate(distinct, 1)}


def _renamed(column: pa.ChunkedArray, aliases: _Aliases) -> pa.Array:
    """Each value's alias, or null. The dictionary is made anew, since Parquet would store the old names."""
    old = column.combine_chunks()
    new = pa.array([aliases.get(name) for name in old.dictionary.to_pylist()], pa.string())
    return new.take(old.indices).dictionary_encode()


def _scrubbed(
    findings: Iterable[Finding], aliases: _Aliases, hosts: _Aliases, files: _Aliases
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
