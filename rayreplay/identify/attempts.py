"""Give each event to one attempt of the job, and find the attempts that only events show.

`runs` separates the processes that have communicators. A job without NCCL_DEBUG=INFO shows none, and neither
does an attempt that died early. So each file is cut into pieces where the job started again (`restarts`),
and the pieces of all files are then joined into attempts.
"""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import array, text_in
from rayreplay.identify.handles import LoggedRank
from rayreplay.identify.restarts import OutputLine, Piece, cut_at_restarts
from rayreplay.identify.subjects import field_column
from rayreplay.model.logs import ParsedLogs

_SUMMARY_LINES = 100
_ATTEMPT_IN_NAME = re.compile(r"(?:\battempt_|\bslurm[-_])\d+")
"""torchrun's `--log-dir` has a folder for each attempt, and Slurm writes a file for each job."""


@dataclass(eq=False)
class Attempt:
    """One run of the job: its processes that have communicators, and its events."""

    logged_ranks: list[LoggedRank] = field(default_factory=list)
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """Its rows of `ParsedLogs.events`."""
    pids: set[int] = field(default_factory=set)
    pid_of_rank: dict[int, int] = field(default_factory=dict)
    names_of_rank: dict[int, list[str]] = field(default_factory=dict)
    """What the name of each rank's file says about the attempt, such as `attempt_1`."""
    first_us: float = np.inf
    last_us: float = -np.inf

    def add(self, piece: Piece) -> None:
        self.pids |= piece.pids
        self.pid_of_rank |= piece.pid_of_rank
        if names := _ATTEMPT_IN_NAME.findall(piece.file):
            self.names_of_rank |= dict.fromkeys(piece.ranks, names)
        self.first_us = min([self.first_us, *piece.times_us])
        self.last_us = max([self.last_us, *piece.times_us])

    def rules_out(self, piece: Piece) -> bool:
        """Whether a rank is another process in the piece, or is in the file of another attempt."""
        names = _ATTEMPT_IN_NAME.findall(piece.file)
        if names and any(self.names_of_rank.get(rank, names) != names for rank in piece.ranks):
            return True
        return any(self.pid_of_rank.get(rank, pid) != pid for rank, pid in piece.pid_of_rank.items())

    def distance_us(self, piece: Piece) -> float:
        """How long before or after this attempt the piece ends. Infinite if either has no time."""
        if not piece.times_us:
            return np.inf
        end = max(piece.times_us)
        return max(self.first_us - end, end - self.last_us, 0)


def find_attempts(logs: ParsedLogs, runs: list[list[LoggedRank]], last_work: np.ndarray) -> list[Attempt]:
    """The attempts, oldest first. `last_work` has the line of each process's last call or line of set-up."""
    attempts = [Attempt(logged_ranks) for logged_ranks in runs]
    run_of = np.full(len(logs.processes) + 1, -1)  # the extra one is for events without a process
    for run, logged_ranks in enumerate(runs):
        run_of[[logged.process for logged in logged_ranks]] = run
    events = logs.events
    number = run_of[array(events, "process")]
    lines = _lines(events, np.flatnonzero(number < 0))
    if lines:  # otherwise every event has its run already
        lines[:0] = _process_starts(logs.processes, run_of, last_work)
    for run, attempt in enumerate(attempts):
        times = array(events, "time_us", np.nan)[number == run]
        attempt.first_us = np.fmin.reduce(times, initial=np.inf)
        attempt.last_us = np.fmax.reduce(times, initial=-np.inf)

    # The kernel's log may cover any number of attempts and marks none, so each of its lines goes by itself.
    by_file = group_by((line for line in lines if line.source != "kernel"), lambda line: line.file)
    files = [cut_at_restarts(file or "", own) for file, own in by_file.items()]
    files += [cut_at_restarts("", [line]) for line in lines if line.source == "kernel"]
    of_run = list(attempts)
    placed = {piece: of_run[piece.run] for pieces in files for piece in pieces if piece.run is not None}
    for piece, attempt in placed.items():
        attempt.add(piece)
    for pieces in sorted(files, key=lambda pieces: -len(pieces)):
        _place(pieces, attempts, placed)

    index = {attempt: position for position, attempt in enumerate(attempts)}
    number = np.array([*(index[attempt] for attempt in of_run), -1])[number]
    for piece, attempt in placed.items():
        number[[line.row for line in piece.lines if line.row is not None]] = index[attempt]
    for position, attempt in enumerate(attempts):
        attempt.rows = np.flatnonzero(number == position)
    if not attempts or _restarted_silently(events.take(attempts[-1].rows)):
        attempts.append(Attempt())
    return attempts


def _restarted_silently(events: pa.Table) -> bool:
    """Whether torchrun started the workers again after this attempt, and they printed only ordinary lines.

    A torchrun that gives up prints its summary right after `failed (exitcode: -9)`. So it has restarted if
    there is no summary, although the output goes on for a second, or for longer than a summary would be.
    If it had all the ranks, nobody else prints, and a few lines that start no traceback are enough.
    """
    ends = text_in(events, "kind", "worker_exit", "worker_signalled", "stop", "node_failure")
    reports = [row | {"fields": dict(row["fields"] or ())} for row in events.filter(ends).to_pylist()]
    if any(
        row["source"] != "torchrun" or row["kind"] == "stop" or "summary" in row["fields"] for row in reports
    ):
        return False
    failed_us = [row["time_us"] or np.inf for row in reports if row["kind"] == "worker_exit"]
    workers = {(row["label"], row["fields"].get("launcher_pid"), row["pid"]) for row in reports}
    has_all_ranks = len(failed_us) == 1 and array(events, "rank").max(initial=-1) < len(workers) > 1
    return bool(failed_us) and any(
        int(row["fields"]["lines_after"]) > _SUMMARY_LINES
        or (row["time_us"] or 0) > max(failed_us) + 1e6
        or (has_all_ranks and "traceback_after" in row["fields"])
        for row in reports
        if "lines_after" in row["fields"]
    )


def _place(pieces: list[Piece], attempts: list[Attempt], placed: dict[Piece, Attempt]) -> None:
    """Give one file's pieces to attempts, in their order. A piece that fits none is a new attempt."""
    start = 0
    for position, piece in enumerate(pieces):
        if piece not in placed:
            later = next((placed[other] for other in pieces[position:] if other in placed), None)
            end = max(start, attempts.index(later)) if later else len(attempts)
            fitting = [attempt for attempt in attempts[start:end] if not attempt.rules_out(piece)]
            # Leave an attempt for each further piece of the file.
            needed = 0 if later else len(pieces) - position - 1
            fitting = fitting[: max(1, len(fitting) - needed)]
            if not fitting:
                fitting = [Attempt()]
                ended = max(piece.times_us, default=np.inf)
                after = (index for index in range(start, end) if ended < attempts[index].first_us < np.inf)
                attempts.insert(next(after, end), fitting[0])
            placed[piece] = max(
                reversed(fitting), key=lambda one: (len(piece.pids & one.pids), -one.distance_us(piece))
            )
            placed[piece].add(piece)
        start = attempts.index(placed[piece]) + 1


def _process_starts(processes: pa.Table, run_of: np.ndarray, last_work: np.ndarray) -> list[OutputLine]:
    """The first line of each process that belongs to a run."""
    rows = zip(processes.to_pylist(), run_of.tolist(), last_work.tolist(), strict=False)
    return [
        OutputLine(
            row["file"], row["first_line"], row["host"], row["pid"], label=row["label"], run=run, until=until
        )
        for row, run, until in rows
        if run >= 0
    ]


def _lines(events: pa.Table, rows: np.ndarray) -> list[OutputLine]:
    events = events.take(rows)
    names = ("file", "line", "host", "pid", "rank", "label", "kind", "source", "time_us")
    columns = [events[name].to_pylist() for name in names]
    columns += [field_column(events, name).to_pylist() for name in ("launcher_pid", "summary", "reason")]
    return [OutputLine(*values) for values in zip(*columns, rows.tolist(), strict=True)]


def attempt_of_dumps(attempts: list[Attempt], events: pa.Table) -> Attempt:
    """The attempt that left the dumps or profiles: the last that timed out, else the last with calls.

    Each attempt overwrites the files of the one before, but only if it gets far enough to write any.
    """
    waited = text_in(events, "kind", "timeout", "dump_signal", "progress")
    return max(
        reversed(attempts),
        key=lambda one: (waited[one.rows].any(), any(logged.calls for logged in one.logged_ranks)),
    )
