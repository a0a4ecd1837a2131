"""Tell the runs in one input apart.

Processes that share a communicator, or whose lines are interleaved, form a batch, and a batch is never
cut. Batches then join the first run that they can have been part of. Lines that merely follow one another
prove nothing, since that is also how one run's per-process files look once concatenated.
"""

from collections import Counter
from dataclasses import dataclass, field

from typing_extensions import Self

from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.identify.model import Worker
from rayreplay.identify.workers import group_by
from rayreplay.model.logs import ParsedLogs
from rayreplay.units import plural

Span = tuple[str, int, int]
"""A file, and the first and last line of a process in it."""

_LISTED = 50


@dataclass(frozen=True)
class Run:
    """The run that was chosen."""

    workers: list[Worker]
    findings: tuple[Finding, ...]
    spans: dict[str, tuple[int, int]]
    """Its first and last line in each file."""
    other_spans: list[Span]
    own_processes: set[int]
    other_processes: set[int]

    def excludes(self, process: int | None, file: str | None, line: int | None) -> bool:
        """Whether a record belongs to another run."""
        if process in self.own_processes or process in self.other_processes:
            return process in self.other_processes
        if file not in self.spans:
            return any(file == other for other, _, _ in self.other_spans)
        first, last = self.spans[file]
        if line is None or first <= line <= last:
            return False
        return any(
            file == other and (line <= end < first or last < start <= line)
            for other, start, end in self.other_spans
        )


@dataclass
class _Batch:
    """Workers that ran together."""

    workers: list[Worker] = field(default_factory=list)
    gpus: set[tuple[str | None, object]] = field(default_factory=set)
    hosts: set[str | None] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)
    identified: bool = False
    interleaved: bool = False

    @classmethod
    def of(cls, workers: list[Worker], interleaved: bool) -> Self:
        handles = [handle for worker in workers for handle in worker.handles]
        return cls(
            workers,
            {(worker.host, worker.handles[0].bus_id or worker.device) for worker in workers},
            {worker.host for worker in workers},
            {handle.nranks for handle in handles},
            any(handle.identity for handle in handles),
            interleaved,
        )

    def absorb(self, other: Self) -> None:
        self.workers += other.workers
        self.gpus |= other.gpus
        self.hosts |= other.hosts
        self.sizes |= other.sizes
        self.identified |= other.identified
        self.interleaved |= other.interleaved

    @property
    def full(self) -> bool:
        """It has enough ranks for each of its communicators."""
        return len(self.workers) >= max(self.sizes)

    @property
    def closed(self) -> bool:
        """Nothing in it points to a rank outside."""
        spanning = self.identified or self.sizes - {1} == {len(self.workers)}
        return self.full and spanning and len(self.workers) > 1

    def rules_out(self, later: Self) -> bool:
        """Whether the two cannot be parts of one run."""
        reused = not self.gpus.isdisjoint(later.gpus)
        interleaved = self.interleaved and later.interleaved
        if self.closed and later.closed and interleaved:
            return True
        if self.identified and later.identified:
            return reused or (self.closed and later.closed and self.hosts.isdisjoint(later.hosts))
        # Where each process is shown one GPU, they all call it device 0.
        devices_tell = len(self.gpus) > len(self.hosts)
        return reused and ((self.full and (devices_tell or later.full)) or (devices_tell and interleaved))


def choose_run(recording: ParsedLogs, workers: list[Worker], run: int | None) -> Run:
    """Run number `run`, from 1, or the last one."""
    columns = (recording.processes[name].to_pylist() for name in ("file", "first_line", "last_line"))
    spans = {process: span for process, span in enumerate(zip(*columns, strict=True)) if None not in span}
    runs = [found for found in _separate(workers, spans) if _calls(found)] or [workers]
    if run is not None and not 1 <= run <= len(runs):
        choice = f": choose from 1 to {len(runs)}" if len(runs) > 1 else ""
        raise InputError(f"there is no run {run}: the input holds {plural(len(runs), 'run')}{choice}")
    number = len(runs) if run is None else run
    own = {worker.process for worker in runs[number - 1]}
    others = {worker.process for worker in workers} - own
    return Run(
        [worker for worker in workers if worker.process in own],
        (_listing(runs, spans, number, chosen=run is not None),) if len(runs) > 1 else (),
        _extent(runs[number - 1], spans),
        [spans[process] for process in others if process in spans],
        own,
        others,
    )


def _separate(workers: list[Worker], spans: dict[int, Span]) -> list[list[Worker]]:
    workers = sorted(workers, key=lambda worker: worker.process)
    if all(worker.rank is not None for worker in workers):
        seen: Counter[int | None] = Counter()
        turn = {}
        for worker in workers:
            turn[worker.process] = seen[worker.rank]
            seen[worker.rank] += 1
        return list(group_by(workers, lambda worker: turn[worker.process]).values())
    runs: list[_Batch] = []
    for batch in _batches(workers, spans):
        home = next((run for run in runs if not run.rules_out(batch)), None)
        if home is None:
            runs.append(batch)
        else:
            home.absorb(batch)
    return [run.workers for run in runs]


def _batches(workers: list[Worker], spans: dict[int, Span]) -> list[_Batch]:
    leader = {worker.process: worker.process for worker in workers}

    def find(process: int) -> int:
        while leader[process] != process:
            leader[process] = leader[leader[process]]
            process = leader[process]
        return process

    holder: dict[str, int] = {}
    for worker in workers:
        for handle in worker.handles:
            if handle.identity is not None:
                leader[find(worker.process)] = find(holder.setdefault(handle.identity, worker.process))
    mixed = {process for process, held in Counter(w.process for w in workers).items() if held > 1}
    open_file, open_until, previous = None, 0, 0
    for (file, first, last), process in sorted((spans[p], p) for p in leader if p in spans):
        if file == open_file and first < open_until:
            leader[find(process)] = find(previous)
            mixed.add(process)
            open_until = max(open_until, last)
        else:
            open_file, open_until, previous = file, last, process
    return [
        _Batch.of(members, any(worker.process in mixed for worker in members))
        for members in group_by(workers, lambda worker: find(worker.process)).values()
    ]


def _calls(workers: list[Worker]) -> int:
    return sum(handle.calls for worker in workers for handle in worker.handles)


def _extent(workers: list[Worker], spans: dict[int, Span]) -> dict[str, tuple[int, int]]:
    by_file = group_by((spans[w.process] for w in workers if w.process in spans), lambda span: span[0])
    return {file: (min(s[1] for s in own), max(s[2] for s in own)) for file, own in by_file.items()}


def _listing(runs: list[list[Worker]], spans: dict[int, Span], number: int, *, chosen: bool) -> Finding:
    details = []
    for index, workers in enumerate(runs, 1):
        if index <= _LISTED or index == number:
            extent = _extent(workers, spans)
            place = "".join(f", {file} lines {a}-{b}" for file, (a, b) in list(extent.items())[:1])
            more = f" and {plural(len(extent) - 1, 'more file')}" if len(extent) > 1 else ""
            details.append(
                f"run {index}: {plural(len(workers), 'rank')}, {plural(_calls(workers), 'task')}{place}{more}"
            )
    which = f"run {number}" if chosen else f"run {number}, the last, which is the default"
    return Finding(
        rule="several-runs",
        kind="assumed",
        severity="note" if chosen else "warning",
        message=f"The input holds {len(runs):,} runs. This is {which}; --run K picks another.",
        details=tuple(details),
    )
