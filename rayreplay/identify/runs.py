"""Tell the runs in one input apart, such as the attempts of a job that was restarted into the same log.

Processes that share a communicator, or whose lines are interleaved, certainly ran together. Each such set
then joins the first run that it can have been part of. That one process's lines follow another's proves
nothing, since `cat rank*.log` of a single run looks the same.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import compress

import numpy as np

from rayreplay.columns.arrays import largest
from rayreplay.columns.graph import components
from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import array, text_in
from rayreplay.identify.handles import LoggedRank
from rayreplay.model.logs import ParsedLogs

Span = tuple[str, int, int]
"""A file, and the first and last line of a process in it."""


@dataclass(frozen=True)
class Run:
    """Where one run is in the input."""

    spans: dict[str, tuple[int, int]]
    """Its first and last line in each file."""
    other_spans: list[Span]
    own_processes: set[int]
    other_processes: set[int]

    def excludes(self, process: int | None, file: str | None, line: int | None) -> bool:
        """Whether a line belongs to another run.

        Its process decides, if that has a rank. Otherwise its place does: with run 1 on lines 1-90 and
        run 2 on lines 101-200, line 50 is not run 2's, and line 95 is kept in both.
        """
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


class _RunPart:
    """Ranks that ran together: a whole run, or a part of one."""

    def __init__(self, logged_ranks: list[LoggedRank], interleaved: bool) -> None:
        handles = [handle for logged in logged_ranks for handle in logged.handles]
        self.logged_ranks = logged_ranks
        self.gpus = {(logged.host, logged.handles[0].bus_id or logged.device) for logged in logged_ranks}
        self.hosts = {logged.host for logged in logged_ranks}
        self.comm_sizes = {handle.nranks for handle in handles}
        self.has_comm_ids = any(handle.identity for handle in handles)
        self.interleaved = interleaved

    def add(self, other: "_RunPart") -> None:
        self.logged_ranks += other.logged_ranks
        self.gpus |= other.gpus
        self.hosts |= other.hosts
        self.comm_sizes |= other.comm_sizes
        self.has_comm_ids |= other.has_comm_ids
        self.interleaved |= other.interleaved

    @property
    def full(self) -> bool:
        """It has enough ranks for each of its communicators."""
        return len(self.logged_ranks) >= max(self.comm_sizes)

    @property
    def whole_job(self) -> bool:
        """It could be a job by itself, such as four ranks whose communicators all have `nranks=4`."""
        self_contained = self.has_comm_ids or self.comm_sizes - {1} == {len(self.logged_ranks)}
        return self.full and self_contained and len(self.logged_ranks) > 1

    def rules_out(self, later: "_RunPart") -> bool:
        """Whether the two cannot be parts of one run: they use the same GPU, or each is a whole job."""
        same_gpu = not self.gpus.isdisjoint(later.gpus)
        interleaved = self.interleaved and later.interleaved
        if self.whole_job and later.whole_job and interleaved:
            return True
        if self.has_comm_ids and later.has_comm_ids:
            # An attempt that died in set-up lacks ranks, but has a communicator as large as the whole job.
            another_job = later.whole_job or max(later.comm_sizes) >= len(self.logged_ranks)
            return same_gpu or (self.whole_job and another_job and self.hosts.isdisjoint(later.hosts))
        # Without Init lines a GPU is known only by its `[0]` prefix. If CUDA_VISIBLE_DEVICES shows each
        # process one GPU, they all print `[0]`, so a repeated number needs more evidence.
        if len(self.gpus) > len(self.hosts):  # the device numbers do differ
            return same_gpu and (self.full or interleaved)
        return same_gpu and self.full and later.full


def process_spans(logs: ParsedLogs) -> dict[int, Span]:
    columns = (logs.processes[name].to_pylist() for name in ("file", "first_line", "last_line"))
    return {process: span for process, span in enumerate(zip(*columns, strict=True)) if None not in span}


def last_work(logs: ParsedLogs) -> np.ndarray:
    """The line of each process's last call or line of set-up. Its warnings may come much later."""
    of_handle = largest(array(logs.calls, "line"), array(logs.calls, "handle"), len(logs.handles))
    of_handle = np.maximum(of_handle, array(logs.handles, "line"))
    setting_up = text_in(logs.events, "kind", "init_complete", "comm_layout", "connection")
    setting_up = setting_up & (array(logs.events, "process") >= 0)
    lines = np.concatenate([of_handle, array(logs.events, "line")[setting_up]])
    owners = np.concatenate([array(logs.handles, "process"), array(logs.events, "process")[setting_up]])
    return largest(lines, owners, len(logs.processes))


def separate_runs(
    logged_ranks: list[LoggedRank], spans: dict[int, Span], worked_until: np.ndarray
) -> list[list[LoggedRank]]:
    """The ranks of each run, in their given order.

    A process that only made a communicator for itself, as a check of the GPU does, is no run.
    """
    working = {
        process: (file, first, min(last, int(worked_until[process]) or last))
        for process, (file, first, last) in spans.items()
    }
    position = {logged: index for index, logged in enumerate(logged_ranks)}
    runs = [sorted(run, key=position.__getitem__) for run in _separate(logged_ranks, working)]
    handles = [[handle for logged in run for handle in logged.handles] for run in runs]
    real = [any(handle.calls or handle.nranks > 1 for handle in own) for own in handles]
    return list(compress(runs, real)) or runs


def describe_run(logged_ranks: list[LoggedRank], everyone: list[LoggedRank], spans: dict[int, Span]) -> Run:
    own = {logged.process for logged in logged_ranks}
    others = {logged.process for logged in everyone} - own
    other_spans = [spans[process] for process in others if process in spans]
    return Run(_lines_by_file(logged_ranks, spans), other_spans, own, others)


def _separate(logged_ranks: list[LoggedRank], spans: dict[int, Span]) -> list[list[LoggedRank]]:
    logged_ranks = sorted(logged_ranks, key=lambda logged: logged.process)
    if all(logged.rank is not None for logged in logged_ranks):
        # The second process that says it is rank 3 belongs to the second run.
        by_rank = group_by(logged_ranks, lambda logged: logged.rank).values()
        run_of = {logged: nth for same in by_rank for nth, logged in enumerate(same)}
        # The last rank of a process decides for all its ranks.
        run_of_process = {logged.process: run_of[logged] for logged in logged_ranks}
        return list(group_by(logged_ranks, lambda logged: run_of_process[logged.process]).values())
    runs: list[_RunPart] = []
    for part in _parts(logged_ranks, spans):
        fitting = next((run for run in runs if not run.rules_out(part)), None)
        if fitting is None:
            runs.append(part)
        else:
            fitting.add(part)
    return [run.logged_ranks for run in runs]


def _parts(logged_ranks: list[LoggedRank], spans: dict[int, Span]) -> list[_RunPart]:
    """The sets of processes that are linked by a shared commId or by overlapping ranges of lines."""
    first_user: dict[str, int] = {}
    links = [
        (logged.process, first_user.setdefault(handle.identity, logged.process))
        for logged in logged_ranks
        for handle in logged.handles
        if handle.identity is not None
    ]
    ranks_in = Counter(logged.process for logged in logged_ranks)
    interleaved = {process for process, ranks in ranks_in.items() if ranks > 1}
    open_file, open_until, opener = None, 0, 0
    for (file, first, last), process in sorted((spans[p], p) for p in ranks_in if p in spans):
        if file == open_file and first < open_until:
            links.append((process, opener))
            interleaved.add(process)
            open_until = max(open_until, last)
        else:
            open_file, open_until, opener = file, last, process
    part_of = components(max(ranks_in) + 1, *np.array(links, np.int64).reshape(-1, 2).T).tolist()
    return [
        _RunPart(members, any(logged.process in interleaved for logged in members))
        for members in group_by(logged_ranks, lambda logged: part_of[logged.process]).values()
    ]


def _lines_by_file(logged_ranks: list[LoggedRank], spans: dict[int, Span]) -> dict[str, tuple[int, int]]:
    """The first and last line that these ranks have in each file."""
    by_file = group_by((spans[r.process] for r in logged_ranks if r.process in spans), lambda span: span[0])
    return {file: (min(s[1] for s in own), max(s[2] for s in own)) for file, own in by_file.items()}
