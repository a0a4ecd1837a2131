"""Find the rank and host of each subject from what the other lines of its attempt say.

    2: gpu-node-027:750:1001 [0] NCCL WARN ...          label 2 is gpu-node-027, which has pid 750
    2: [rank4]:[E1225 16:19:48 ProcessGroupNCCL.cpp     so rank 4 is on gpu-node-027
    2:   rank : 4 (local_rank: 0) ... (pid: 750)        so the first line is rank 4's

Each step below follows one such link, and only where it leads to a single answer.
"""

import re
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import TypeVar

from rayreplay.columns.grouped import group_by
from rayreplay.identify.hosts import HostNames, block_sizes, hosts_by_layout, is_address
from rayreplay.identify.subjects import LAUNCHERS, Subject, as_rank

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value", bound=Hashable)


def sole_values(pairs: Iterable[tuple[_Key | None, _Value | None]]) -> dict[_Key, _Value]:
    """The keys that occur with exactly one value. Pairs with a None are left out."""
    values: dict[_Key, _Value] = {}
    varying = set()
    for key, value in pairs:
        if key is not None and value is not None and values.setdefault(key, value) != value:
            varying.add(key)
    return {key: value for key, value in values.items() if key not in varying} if varying else values


class Directory:
    """Who is who in one attempt. It fills in the `host` and `rank` of the subjects that it is given."""

    def __init__(self, subjects: list[Subject], numbered: set[int]) -> None:
        """`numbered` has the processes with communicators, which get their ranks from `numbering`."""
        self._numbered = numbered
        self.subjects = subjects
        self.names = HostNames(subject.host for subject in subjects if subject.host and subject.speaks)
        self.assumed_hosts: dict[int, str] = {}
        """By rank, the hosts that follow only from the layout."""
        self._local = [subject for subject in subjects if subject.on_its_host]
        self._has_launchers = any(subject.source in LAUNCHERS for subject in subjects)
        self._has_ras = any(subject.source == "ras" for subject in subjects)
        self._has_tasks = any(subject.tasks or subject.label for subject in subjects)
        self._name_hosts()
        self._forget_shared_launcher_pids()

    def host_of_rank(self) -> dict[int, str]:
        return sole_values((subject.rank, subject.host) for subject in self.subjects)

    def resolve(self, size: int | None) -> None:
        """Follow links until they give nothing new. `size` is the job's number of ranks, if known."""
        unknown = None
        while unknown != (unknown := sum((one.host is None) + (one.rank is None) for one in self.subjects)):
            if not (unknown or self._has_ras):
                return
            self._follow_pids()
            self._follow_launchers()
            if self._has_ras:
                self._follow_ras(size)
            if self._has_tasks:
                self._follow_tasks()
            self._follow_files()
            self._fill("host", self.subjects, lambda subject: subject.rank)

    def assume_layout(self, size: int | None, least_size: int, named_by_others: set[str]) -> None:
        """Place the remaining ranks, if the others show that each host has a block of consecutive ranks."""
        host_of = self.host_of_rank()
        local_ranks = sole_values((subject.rank, subject.local_rank) for subject in self.subjects)
        sizes = block_sizes(host_of, local_ranks, size)
        launched = self._launched_ranks()
        least_size = max([least_size, *(rank + 1 for rank in launched)])
        unseen = -least_size % sizes[0] if len(sizes) == 1 else 0
        # A launcher is silent only about workers that exit with status 0. Likelier than several of those,
        # the last host has fewer ranks than the others.
        end = size or least_size + (0 if unseen > 1 and least_size - 1 in launched else unseen)
        beside_workers = {rank: host for rank, host in launched.items() if rank not in host_of}
        self.assumed_hosts = beside_workers | hosts_by_layout(host_of, sizes, end)
        # If one host's worth of ranks is left, and one host has no rank, they belong together.
        left = [rank for rank in range(end) if rank not in host_of and rank not in self.assumed_hosts]
        hosts = {subject.host for subject in self._local if subject.host} | named_by_others
        spare = hosts.difference(host_of.values())
        one_each = len(set(host_of.values())) == len(host_of) > 1
        per_host = sizes[0] if len(sizes) == 1 else int(one_each)
        if len(spare) == 1 and len(left) == per_host > 0 and (size or left[-1] < max(host_of)):
            self.assumed_hosts |= dict.fromkeys(left, spare.pop())
        for subject in self.subjects:
            if subject.host is None and subject.rank is not None:
                subject.host = self.assumed_hosts.get(subject.rank)
        self.resolve(size)
        host_of |= self.assumed_hosts
        if len(sizes) == 1 or len(host_of) == size:  # then all the ranks of each host are known
            self._pair_last_processes(host_of, end)
            self.resolve(size)

    def _launched_ranks(self) -> dict[int, str]:
        """If rank 5 is local rank 1 of a torchrun that reports four workers, its host has ranks 4 to 7."""
        reported = (one for one in self._local if one.source == "torchrun" and one.host and one.pid)
        placed: list[tuple[int, str | None]] = []
        for host, own in group_by(reported, lambda one: one.host).items():
            ranked = [(one.rank, one.local_rank) for one in own if one.rank is not None]
            firsts = {rank - local_rank for rank, local_rank in ranked if local_rank is not None}
            if len(firsts) == 1 and (first := firsts.pop()) >= 0:
                end = max(first + len({one.pid for one in own}), *(rank + 1 for rank, _ in ranked))
                placed += [(rank, host) for rank in range(first, end)]
        return sole_values(placed)

    def _fill(self, name: str, subjects: list[Subject], key: Callable[[Subject], Hashable | None]) -> None:
        """Give subjects the `host` or `rank` on which all others with the same key agree."""
        values = list(map(attrgetter(name), subjects))
        if 0 < values.count(None) < len(values):
            keys = list(map(key, subjects))
            known = sole_values(zip(keys, values, strict=True))
            for own, value, subject in zip(keys, values, subjects, strict=True):
                if value is None:
                    setattr(subject, name, known.get(own))

    def _name_hosts(self) -> None:
        """Give each host the name that NCCL prints for it, wherever the input shows that name."""
        printers = [subject for subject in self.subjects if subject.speaks and subject.host]
        by_pid = sole_values((subject.pid, subject.host) for subject in printers)
        by_label = sole_values((one.label and (one.file, one.label), one.host) for one in printers)
        for subject in printers:
            if subject.address and subject.host:
                self.names.add_alias(subject.address, self.names.resolve(subject.host))
        # torchrun may know its host by another name. A report's address is the host that has that pid.
        for subject in self.subjects:
            name = subject.host or subject.address
            if name and not subject.speaks and self.names.resolve(name) not in self.names.known:
                labelled = by_label.get((subject.file, subject.label or "")) if subject.on_its_host else None
                same_pid = by_pid.get(subject.pid or -1) if is_address(name) or name == "localhost" else None
                if host := labelled or same_pid:
                    self.names.add_alias(name, self.names.resolve(host))
        for subject in self.subjects:
            kind, _, labelled = (subject.label or "").partition(":")
            if kind in ("host", "pod", "ray") and subject.on_its_host:
                labelled = by_label.get((subject.file, subject.label or ""), labelled)
                subject.host = subject.host or labelled or None
            if name := subject.host or subject.address:
                subject.host = self.names.resolve(name)

    def _forget_shared_launcher_pids(self) -> None:
        """In containers, every host's torchrun may have the same pid, which then stands for no one host.

        That shows in more summaries than pids, or in a pid that says `failed` of more than one worker.
        """
        reports = (one for one in self._local if one.source == "torchrun")
        for own in group_by(reports, lambda one: (one.file, one.label)).values():
            launchers = {one.launcher_pid for one in own} - {None}
            failed = {(one.launcher_pid, one.pid) for one in own if one.local_rank is not None}
            failed_in = [launcher for launcher, _ in failed if launcher]
            hosts = {one.host for one in own} - {None}
            if len(hosts) > len(launchers) or len(set(failed_in)) < len(failed_in):
                for subject in own:
                    subject.launcher_pid = None

    def _follow_pids(self) -> None:
        labelled = [subject for subject in self.subjects if subject.on_its_host or subject.oom_kill]
        self._fill("host", labelled, lambda one: one.label and (one.file, one.label))
        self._fill("host", self.subjects, lambda one: one.pid and (one.file, one.label, one.pid))
        self._fill("host", self.subjects, lambda one: one.pid)
        self._fill("rank", self.subjects, lambda one: one.pid and (one.host, one.pid))
        # The kernel sees other pids than a container does, but it names the GPU. Ranks may share one.
        on_gpus = [(one, (one.host, _bus(one.bus_id))) for one in self.subjects if one.bus_id]
        users = sole_values((gpu, one) for one, gpu in on_gpus if one.source != "kernel")
        for subject, gpu in on_gpus:
            if subject.source == "kernel" and subject.rank is None and gpu in users:
                subject.rank = users[gpu].rank

    def _follow_launchers(self) -> None:
        """One torchrun's workers are on one host, and their ranks follow its local ranks."""
        self._fill(
            "host", self._local, lambda one: one.launcher_pid and (one.file, one.label, one.launcher_pid)
        )
        workers = [(one, one.local_rank) for one in self._local if one.host and one.local_rank is not None]
        first = sole_values((one.host, one.rank - local) for one, local in workers if one.rank is not None)
        for subject, local_rank in workers:
            if subject.rank is None and subject.host in first:
                subject.rank = first[subject.host] + local_rank

    def _follow_ras(self, size: int | None) -> None:
        """Ranks in a communicator of all ranks are global, unless a process is known to have another."""
        members = [(subject, subject.ras_member) for subject in self.subjects if subject.ras_member]
        world = [(subject, member[2]) for subject, member in members if member[1] == size]
        if any(subject.rank not in (None, rank) for subject, rank in world):
            return
        # A text report names a dead process in one place and the missing rank in another.
        unnamed = [subject for subject, _ in world if subject.pid is None]
        members_pids = {(subject.host, subject.pid) for subject, _ in members}
        reported = (one for one in self.subjects if one.source == "ras" and one.pid)
        lost = {(one.host, one.pid) for one in reported} - members_pids
        if len(lost) == len({rank for subject, rank in world if subject.pid is None}) == 1:
            for subject in unnamed:
                subject.host, subject.pid = next(iter(lost))
        named = sole_values((one.rank, one.host) for one in self.subjects if one.source != "ras")
        for subject, rank in world:
            subject.rank = rank
            if subject.host and is_address(subject.host) and rank in named:
                self.names.add_alias(subject.host, named[rank])
        for subject in self.subjects:
            if subject.host and is_address(subject.host):
                subject.host = self.names.resolve(subject.host)

    def _follow_tasks(self) -> None:
        """A task of Slurm or MPI is a rank, unless it is a launcher that starts a host's ranks."""
        task_of: dict[Subject, int] = {}
        for subject in self.subjects:
            kind, _, number = (subject.label or "").partition(":")
            if len(subject.tasks) == 1:
                task_of[subject] = subject.tasks[0]
            elif kind in ("task", "mpi") and subject.on_its_host and (task := as_rank(number)) is not None:
                task_of[subject] = task
        placed = [(task, one.host) for one in self.subjects for task in one.tasks]
        placed += [(task, one.host) for one, task in task_of.items()]
        host_of_task = sole_values(placed)
        for subject, task in task_of.items():
            subject.host = subject.host or host_of_task.get(task)
        if self._has_launchers or any(one.rank not in (None, task) for one, task in task_of.items()):
            return
        pids = group_by({(task, one.pid) for one, task in task_of.items() if one.pid}, lambda pair: pair[0])
        host_of = self.host_of_rank()
        if any(len(own) > 1 for own in pids.values()) or any(
            host_of.get(task, host) != host for task, host in host_of_task.items()
        ):
            return
        # Task 0 has rank 0 either way, so it shows nothing.
        agreeing = any(task and subject.rank == task for subject, task in task_of.items())
        agreeing |= any(task and task in host_of for task in host_of_task)
        if agreeing or len(set(host_of_task.values())) < len(host_of_task):
            for subject, task in task_of.items():
                subject.rank = task

    def _follow_files(self) -> None:
        """Where each host or each rank has a file of its own, a file stands for its host or rank."""
        unplaced = any(one.host is None or one.rank is None for one in self._local)
        useful = unplaced and any(one.rank is not None for one in self._local)
        files = group_by(self._local if useful else (), lambda subject: subject.file or "")
        ranks = {file: {one.rank for one in own} - {None} for file, own in files.items()}
        hosts = {file: {one.host for one in own} - {None} for file, own in files.items()}
        with_ranks = [file for file in files if ranks[file]]
        # A job's stdout and stderr are two files as well, but they have the same ranks.
        if len({min(map(str, ranks[file])) for file in with_ranks}) > 1 and all(
            len(own) <= 1 for own in hosts.values()
        ):
            host_of_file = sole_values((one.file, one.host) for one in self._local if one.file in ranks)
            by_name = _by_file_name(host_of_file, files)
            separate = len(sole_values((rank, file) for file in files for rank in ranks[file]))
            if separate == sum(map(len, ranks.values())):
                by_name |= host_of_file
            for subject in self._local:
                subject.host = subject.host or by_name.get(subject.file or "")
            for own in files.values() if max(map(len, ranks.values())) == 1 else ():
                if len({one.pid for one in own} - {None}) <= 1 and all(one.speaks for one in own):
                    self._fill("rank", own, lambda subject: subject.file)
        known = {subject.host for subject in self._local if subject.host}
        for subject in self.subjects:
            if subject.source == "kernel" and subject.host is None:
                parts = re.split(r"[/.]|^dmesg[-_]|(?<=/)dmesg[-_]|[-_]dmesg", subject.file or "")
                named = known.intersection(parts)
                subject.host = named.pop() if len(named) == 1 else None

    def _pair_last_processes(self, host_of: dict[int, str], size: int) -> None:
        """If a host has one rank without a pid and one process without a rank, they are the same."""
        with_pid = {subject.rank for subject in self.subjects if subject.pid}
        free = sole_values((host_of.get(rank), rank) for rank in range(size) if rank not in with_pid)
        unnumbered = [one for one in self._local if one.rank is None and one.pid and one.source != "python"]
        pids = sole_values((subject.host, subject.pid) for subject in unnumbered)
        for subject in unnumbered:
            if subject.host in pids and subject.process not in self._numbered:
                subject.rank = free.get(subject.host)


def _by_file_name(host_of_file: dict[str, str], files: Iterable[str]) -> dict[str, str]:
    """If `logs/node1.out` is node1's and no file breaks that pattern, `logs/node2.out` is node2's."""
    patterns = {file.rpartition(host)[::2] for file, host in host_of_file.items() if host in file}
    if not all(host in file for file, host in host_of_file.items()):
        return {}
    return {
        file: file[len(before) : len(file) - len(after)]
        for before, after in sorted(patterns)[:2]  # one for stdout and one for stderr
        for file in files
        if re.fullmatch(rf"{re.escape(before)}[\w-]*\d[\w-]*{re.escape(after)}", file)
    }


def _bus(bus_id: str) -> str:
    """The kernel's `0000:1b:00` and `0000:1b:00.0` are NCCL's `1b000`."""
    if ":" in bus_id and "." not in bus_id:
        bus_id += ".0"
    return re.sub(r"[:.]", "", bus_id).lower().lstrip("0")
