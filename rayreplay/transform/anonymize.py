"""Take the names of a user's machines, files and code out of a trace."""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import replace
from rayreplay.findings import Finding, Location
from rayreplay.model.job import Job
from rayreplay.transform.anonymize_events import Aliases, EventAnonymizer

_LIBRARY = re.compile(r"[NR]CCL( \d+(\.\d+)*)?")
# These names stay. A table that a user built may have any other text in those two columns.
_TUNING_NAMES = "TREE RING COLLNET_DIRECT COLLNET_CHAIN NVLS NVLS_TREE PAT LL LL128 SIMPLE"
_TUNING = {name: name for name in _TUNING_NAMES.split()}
_PRIVATE = re.compile(r"(?<=pid )\d+|0x[0-9a-fA-F]+|\b\d+(?:\.\d+){3}\b|(?!Send/Recv)(?<!\S)\S*[/\\]\S+")


def anonymize(job: Job, names: Iterable[str | None]) -> Job:
    """The job with aliases such as `host1` and `file1`, and without the text of its messages.

    Stacks, communicator names and the evidence under a finding can hold anything, so they go whole.
    A finding's message is our own sentence: it stays, without the hosts, the files and the other `names`
    that the input is known to contain.
    """
    anonymizer = _Anonymizer(job)
    ranks = anonymizer.table(job.ranks)  # first, so that hosts are numbered in the order of their ranks
    libraries = [_LIBRARY.match(name or "") for name in job.ranks["library"].to_pylist()]
    events = [anonymizer.events.event(row) for row in job.events.to_pylist()]
    group_names = [anonymizer.events.field("group", name) for name in job.process_groups["name"].to_pylist()]
    return dataclasses.replace(
        job,
        ranks=replace(ranks, library=[found and found[0] for found in libraries]),
        tasks=anonymizer.tasks(job.tasks),
        communicators=replace(job.communicators, name=None),
        losses=anonymizer.table(job.losses),
        events=anonymizer.table(pa.Table.from_pylist(events, job.events.schema)),
        hosts=replace(anonymizer.table(job.hosts), aliases=[[]] * len(job.hosts)),
        outputs=anonymizer.table(job.outputs),
        process_groups=replace(job.process_groups, name=group_names),
        setups=anonymizer.table(job.setups),
        findings=anonymizer.findings(job.findings, [*names, *job.communicators["name"].to_pylist()]),
        why_no_calls="",
    )


class _Anonymizer:
    def __init__(self, job: Job) -> None:
        self._hosts, self._files, self._pids = Aliases("host"), Aliases("file"), Aliases("")
        self._host_of = {
            alias: row["host"] for row in job.hosts.to_pylist() for alias in row["aliases"] or ()
        }
        self.events = EventAnonymizer(self._host, self._pids)
        # Counting from the first call or event keeps the gaps between them, and hides when the job ran.
        firsts = [pc.min(table["time_us"]).as_py() for table in (job.tasks, job.events)]
        self._start_us = min((first for first in firsts if first is not None), default=0.0)

    def table(self, table: pa.Table) -> pa.Table:
        """Any of the job's tables but its tasks, with new hosts, files, pids and times."""
        changes: dict[str, Callable[[Any], object]] = {"host": self._host, "file": self._files}
        changes |= {"pid": self._pids.number, "time_us": self._time, "last_time_us": self._time}
        present = [name for name in changes if name in table.column_names]
        return replace(table, **{name: list(map(changes[name], table[name].to_pylist())) for name in present})

    def tasks(self, tasks: pa.Table) -> pa.Table:
        moments = ("time_us", "start_us", "completed_us")
        times = {name: pc.subtract(tasks[name], self._start_us) for name in moments}
        tasks = replace(tasks, pid=None, stack=None, **times)
        changes: dict[str, Callable[[Any], str | None]] = {"host": self._host, "file": self._files}
        changes |= {"algorithm": _TUNING.get, "protocol": _TUNING.get}
        return replace(tasks, **{name: _renamed(tasks[name], change) for name, change in changes.items()})

    def findings(self, findings: Iterable[Finding], names: list[str | None]) -> tuple[Finding, ...]:
        located = [(finding, tuple(map(self._location, finding.locations))) for finding in findings]
        aliases = {name: "(removed)" for name in names if name and not name.isdigit()}
        aliases |= {str(name): str(self._host(str(name))) for name in [*self._hosts.numbers, *self._host_of]}
        aliases |= {str(name): str(self._files(str(name))) for name in self._files.numbers}
        known = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
        scrubbed = []
        for finding, locations in located:
            message = finding.message
            if known:
                # A number after a name is a pid or a line.
                message = re.sub(rf"(?<!\w)({known})(?!\w)(?::\d+)*", lambda name: aliases[name[1]], message)
            message = _PRIVATE.sub("(removed)", message)
            scrubbed.append(dataclasses.replace(finding, message=message, locations=locations, details=()))
        return tuple(scrubbed)

    def _host(self, name: str | None) -> str | None:
        """A host's addresses and other names get the same alias as the host."""
        return self._hosts(self._host_of.get(name, name))

    def _time(self, time_us: float | None) -> float | None:
        return None if time_us is None else time_us - self._start_us

    def _location(self, at: Location) -> Location:
        return Location(rank=at.rank, host=self._host(at.host), file=self._files(at.file), line=at.line)


def _renamed(column: pa.ChunkedArray, rename: Callable[[Any], str | None]) -> pa.Array:
    """Each value's alias, or null. The dictionary is made anew, since Parquet would store the old names."""
    old = column.combine_chunks()
    new = pa.array([rename(name) for name in old.dictionary.to_pylist()], pa.string())
    return new.take(old.indices).dictionary_encode()
