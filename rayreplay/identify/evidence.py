"""An attempt's events with their ranks and hosts, and what they show of the job's ranks, hosts and groups."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns import tables
from rayreplay.columns.tables import array, text_in
from rayreplay.findings import Finding, name_ranks
from rayreplay.identify.directory import Directory, sole_values
from rayreplay.identify.handles import Communicator, LoggedRank
from rayreplay.identify.hosts import is_address
from rayreplay.identify.launchers import place_by_other_attempts
from rayreplay.identify.numbering import Numbering
from rayreplay.identify.setups import find_setups
from rayreplay.identify.subjects import Subject, as_rank, as_ranks, distinct, field_column, read_subjects
from rayreplay.model.events import EVENTS, EventKind
from rayreplay.model.job import HOSTS, PROCESS_GROUPS, RANK_OUTPUTS, RANKS, Job
from rayreplay.model.logs import ParsedLogs


class EventEvidence:
    """The events of one attempt. First they help to number its ranks, and then the numbers place them."""

    def __init__(self, logs: ParsedLogs, rows: np.ndarray, logged_ranks: list[LoggedRank]) -> None:
        events = logs.events.take(rows) if len(rows) < len(logs.events) else logs.events
        own = logs.processes.take(events["process"])
        self._logs = logs
        self._events = tables.replace(events, **{n: pc.coalesce(events[n], own[n]) for n in ("host", "pid")})
        self._subject_of, self._subjects = read_subjects(self._events)
        if len(rows) < len(logs.events):
            place_by_other_attempts(self._subjects, logs.events)
        self._of_logged = {logged: _as_subject(logged) for logged in logged_ranks}
        self.stated_size = self._stated_size()
        """The number of ranks, if a line gives it."""
        subjects = [*self._subjects, *self._of_logged.values(), *self._rendezvous_ranks()]
        # A process that drives several GPUs has several ranks, so a rank on one of its lines numbers none.
        alone = sole_values((logged.process, logged) for logged in logged_ranks)
        self._directory = Directory(subjects, {logged.process for logged in logged_ranks})
        self._directory.resolve(self.stated_size)
        self.stated_ranks = {
            logged: subject.rank
            for logged, subject in self._of_logged.items()
            if subject.rank is not None and logged.process in alone
        }
        """The global ranks that events give to processes with communicators."""
        self._has_stated_ranks = any(subject.rank is not None for subject in subjects)
        ranks = [subject.rank for subject in subjects if subject.rank is not None]
        self.least_size = max([self.stated_size or 0, *(rank + 1 for rank in ranks)])

    def ranks_by_host(self) -> dict[str | None, list[int]]:
        """The global ranks that events show on each host."""
        found: dict[str | None, list[int]] = defaultdict(list)
        for rank, host in sorted(self._directory.host_of_rank().items()):
            found[host].append(rank)
        return found

    def _values(self, name: str, *kinds: EventKind) -> list[str]:
        column = field_column(self._events, name)
        if kinds:
            column = column.filter(text_in(self._events, "kind", *(kind.value for kind in kinds)))
        return list(column.drop_null().unique().to_pylist())

    def _stated_size(self) -> int | None:
        """torchrun's `world_size`, or the largest communicator of a RAS report if it has every process."""
        sizes = [as_rank(text) or 0 for text in self._values("world_size")]
        largest = max((one.ras_member[1] for one in self._subjects if one.ras_member), default=0)
        processes = [as_rank(text) or 0 for text in self._values("processes", EventKind.RAS_REPORT)]
        return max(sizes, default=0) or (largest if largest >= max(processes, default=0) else 0) or None

    def _rendezvous_ranks(self) -> list[Subject]:
        """torchrun lists its host's ranks when the agents have met."""
        rows = np.flatnonzero(text_in(self._events, "kind", EventKind.RENDEZVOUS.value))
        listed = field_column(self._events.take(rows), "ranks").to_pylist()
        return [
            replace(self._subjects[subject], rank=rank, local_rank=local_rank, pid=None)
            for subject, text in zip(self._subject_of[rows], listed, strict=True)
            for local_rank, rank in enumerate(as_ranks(text))
        ]

    def complete(self, job: Job, numbering: Numbering, communicators: list[Communicator]) -> Job:
        """The job with this attempt's events, and with the hosts and pids that they show.

        `numbering` and `communicators` are those of the logs, although the job's calls may be from dumps.
        """
        # Numbers that were only assumed must not be mixed with those that PyTorch states.
        # Without calls they are of no use either, if no communicator spans the job.
        useless = not (len(job.tasks) or numbering.size_known)
        doubtful = numbering.assumed if self._has_stated_ranks or useless else set()
        for logged, subject in self._of_logged.items():
            subject.rank = None if logged in doubtful else numbering.rank_of[logged]
        known = job.size_known or bool(self.stated_size) or numbering.size_known
        size = max(len(job.ranks), numbering.size)
        directory = self._directory
        directory.resolve(size if known else None)
        if self._has_stated_ranks or not numbering.assumed:
            directory.assume_layout(size if known else None, size, self._hosts_named_by_others())
        size = max(size, max(directory.assumed_hosts, default=-1) + 1)
        outputs = self._output_ends(lambda subject: subject.rank if subject.speaks else None)
        assumed = {numbering.rank_of[logged] for logged in numbering.assumed}
        ranks = self._ranks(job, size, set(outputs), assumed, assumed if doubtful else set())
        return replace(
            job,
            ranks=ranks,
            findings=tuple(_with_absent_ranks(job.findings, ranks, set(outputs))),
            size_known=known,
            events=self._placed_events(),
            hosts=self._hosts(),
            outputs=pa.Table.from_pylist(
                [{"rank": r, **end} for r, end in sorted(outputs.items())], RANK_OUTPUTS
            ),
            process_groups=self._process_groups(size, known),
            setups=find_setups(self._logs.handles, numbering, communicators),
        )

    def _hosts_named_by_others(self) -> set[str]:
        """Hosts that a scheduler lost, and peers, if peers go by the names that hosts give themselves."""
        names = self._directory.names
        rows = text_in(self._events, "kind", EventKind.NODE_FAILURE.value)
        lost = {self._subjects[subject].host for subject in self._subject_of[rows]}
        peers = {names.resolve(peer) for peer in self._values("peer")}
        named = (peers if peers & names.known else set()) | lost
        return {host for host in named if host and not is_address(host)}

    def _ranks(
        self, job: Job, size: int, speakers: set[Any], assumed: set[int], doubtful: set[int]
    ) -> pa.Table:
        directory = self._directory
        host_of = directory.assumed_hosts | directory.host_of_rank()
        pid_of = sole_values((one.rank, one.pid) for one in directory.subjects if one.source != "kernel")
        logged_as = {one.rank: logged for logged, one in self._of_logged.items()}
        libraries = self._logs.processes["library"].to_pylist()
        rows = job.ranks.to_pylist() + [{"rank": rank} for rank in range(len(job.ranks), size)]
        for rank, row in enumerate(rows):
            guessed = rank in directory.assumed_hosts and not row.get("host")
            row["host_assumed"] = guessed or (rank in doubtful and rank not in host_of)
            row["host"] = (
                (host_of.get(rank) if rank in doubtful else None) or row.get("host") or host_of.get(rank)
            )
            row["rank_assumed"] = rank in assumed
            row["pid"] = row.get("pid") or pid_of.get(rank)
            row["logged"] = bool(row.get("logged")) or (not len(job.tasks) and rank in speakers)
            if logged := logged_as.get(rank):
                row["device"], row["library"] = logged.device, row.get("library") or libraries[logged.process]
        return pa.Table.from_pylist(rows, RANKS)

    def _placed_events(self) -> pa.Table:
        events, subjects = self._events.drop_columns(["process"]), self._subjects
        ranks = pa.array([subject.rank for subject in subjects], pa.int32()).take(self._subject_of)
        hosts = pa.array([subject.host for subject in subjects], pa.string()).take(self._subject_of)
        fields, peers = events["fields"].combine_chunks(), field_column(events, "peer").combine_chunks()
        pointing = peers.is_valid().to_numpy(zero_copy_only=False)
        if pointing.any():
            resolve = self._directory.names.resolve
            pairs = zip(fields.filter(pointing).to_pylist(), peers.drop_null().to_pylist(), strict=True)
            added = [[*(dict(own) | {"peer_host": resolve(peer)}).items()] for own, peer in pairs]
            order = np.where(pointing, len(fields) + np.cumsum(pointing) - 1, np.arange(len(fields)))
            fields = pa.concat_arrays([fields, pa.array(added, fields.type)]).take(order)
        return tables.replace(events, rank=ranks, host=hosts, fields=fields).cast(EVENTS)

    def _output_ends(self, owner_of: Callable[[Subject], Hashable]) -> dict[Any, dict[str, Any]]:
        """The last line and the latest time for each rank or host that `owner_of` gives for a subject."""
        count, processes = len(self._subjects), self._logs.processes
        lines, times = np.full(count, -1), np.full(count, -np.inf)
        np.maximum.at(lines, self._subject_of, array(self._events, "line"))
        np.maximum.at(times, self._subject_of, array(self._events, "time_us", -np.inf))
        last_lines = array(processes, "last_line").tolist()
        ends = [*zip(self._subjects, lines.tolist(), times.tolist(), strict=True)]
        ends += [(one, last_lines[logged.process], -np.inf) for logged, one in self._of_logged.items()]
        # With several files, the one that has the latest time is taken, and then the longest.
        in_file: dict[Hashable, dict[str | None, tuple[float, int]]] = defaultdict(dict)
        for subject, line, time_us in ends:
            if (owner := owner_of(subject)) is not None:
                old_us, old_line = in_file[owner].get(subject.file, (-np.inf, -1))
                in_file[owner][subject.file] = max(old_us, time_us), max(old_line, line)
        found = {}
        for owner, files in in_file.items():
            file, (time_us, line) = max(files.items(), key=lambda item: item[1])
            found[owner] = {
                "file": file,
                "last_line": line if line >= 0 else None,
                "last_time_us": time_us if time_us > -np.inf else None,
            }
        return found

    def _hosts(self) -> pa.Table:
        directory = self._directory
        ends = self._output_ends(lambda subject: subject.host if subject.on_its_host else None)
        hosts = {subject.host for subject in directory.subjects if subject.host}
        aliases = directory.names.aliases()
        rows = [
            {"host": host, "aliases": aliases.get(host, []), **ends.get(host, {})}
            for host in sorted(hosts.union(directory.assumed_hosts.values()))
        ]
        return pa.Table.from_pylist(rows, HOSTS)

    def _process_groups(self, size: int, size_known: bool) -> pa.Table:
        columns = [field_column(self._events, name) for name in ("group", "group_name", "group_rank")]
        _, named = distinct([pa.chunked_array([self._subject_of]), *columns])
        members: dict[str, list[tuple[int | None, int | None]]] = defaultdict(list)
        whole: dict[str, range] = {}
        for subject, group, description, group_rank in named:
            if group and description == "default_pg":
                whole[group] = range(size)
            elif group:
                members[group].append((as_rank(group_rank), self._subjects[subject].rank))
        sizes = {}
        for subject in self._subjects:
            if subject.ras_member:
                comm, sizes[comm], comm_rank = subject.ras_member
                members[comm].append((comm_rank, subject.rank))
        rows = [{"name": name, "ranks": [*ranks], "complete": size_known} for name, ranks in whole.items()]
        for name in sorted(members.keys() - whole.keys()):
            known = sole_values(members[name])
            length = sizes.get(name, max(known, default=-1) + 1)
            ranks = list(range(size)) if name in sizes and length == size else map(known.get, range(length))
            rows.append({"name": name, "ranks": list(ranks), "complete": name in sizes})
        return pa.Table.from_pylist(rows, PROCESS_GROUPS)


def _with_absent_ranks(findings: tuple[Finding, ...], ranks: pa.Table, speakers: set[Any]) -> list[Finding]:
    """A rank whose calls are not in the input may have printed other lines, and is then not absent."""
    without_calls = set(np.flatnonzero(~array(ranks, "logged")).tolist())
    kept = []
    for finding in findings:
        if finding.rule != "absent-ranks" or (without_calls and speakers.isdisjoint(without_calls)):
            kept.append(finding)
        elif without_calls:
            message = (
                f"The input has the calls of {len(ranks) - len(without_calls):,} of {len(ranks):,} ranks: "
                f"it lacks those of {name_ranks(without_calls)}. Add their logs or dumps if you have them."
            )
            kept.append(replace(finding, message=message))
    return kept


def _as_subject(logged: LoggedRank) -> Subject:
    first = logged.handles[0]
    return Subject(
        file=first.file,
        source="nccl",
        label=None,
        process=logged.process,
        host=logged.host,
        pid=logged.pid,
        rank=None,
        local_rank=None,
        launcher_pid=None,
        address=None,
        tasks=[],
        bus_id=next((handle.bus_id for handle in logged.handles if handle.bus_id), None),
        ras_member=None,
        oom_kill=False,
    )
