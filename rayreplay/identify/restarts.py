"""Cut one file into pieces where the job started again.

There are two sorts of sign. One is a start: a new process prints `NCCL version`, after the workers of its
host have ended. The new piece begins there. The other is a second failure: a torchrun that has already said
`failed (exitcode: 1) local_rank: 0 (pid: 750)` reports pid 912. The restart itself was silent, so the new
piece begins after the last report about the old workers.
"""

from dataclasses import dataclass, field, replace

from rayreplay.identify.directory import sole_values
from rayreplay.model.events import EventKind

_SECOND_US = 1e6
_CLOCK_SLACK_US = 2 * _SECOND_US
"""torchrun's summary has whole seconds, and the clocks of hosts differ a little."""
_SHUTDOWN_US = 300 * _SECOND_US
"""Longer than torchrun or Slurm wait between SIGTERM and SIGKILL, which is 30 s by default."""

_REPORTS = {EventKind.WORKER_EXIT, EventKind.WORKER_SIGNALLED}
_ENDS = {*_REPORTS, EventKind.STOP, EventKind.RESTART, EventKind.FINISHED, EventKind.NODE_FAILURE}
_STARTS = {EventKind.LAUNCH, EventKind.RENDEZVOUS, EventKind.VERSION, EventKind.ADDRESS}
_SETUP = {*_STARTS, EventKind.SETTING, EventKind.PLUGIN, EventKind.TRANSPORT, EventKind.TRANSPORT_MISSING}
_COMMUNICATED = {EventKind.TIMEOUT, EventKind.PROGRESS, EventKind.PEER_CLOSED}
"""Only a job that has got past its set-up says these."""


@dataclass(eq=False, slots=True)
class OutputLine:
    """An event, or the first line of a process that has communicators."""

    file: str | None
    line: int | None
    host: str | None
    pid: int | None
    rank: int | None = None
    label: str | None = None
    kind: str | None = None
    source: str | None = None
    time_us: float | None = None
    launcher_pid: str | None = None
    summary: str | None = None
    reason: str | None = None
    row: int | None = None
    """The event's row."""
    run: int | None = None
    """The process's run."""
    until: int = 0
    """The line of the process's last call or Init line."""

    @property
    def launcher(self) -> tuple[str | None, str | None]:
        return self.label, self.launcher_pid

    @property
    def place(self) -> str | None:
        """Equal for the lines of one torchrun and its workers, where they show it."""
        return self.label or self.host

    def later_than(self, other: "OutputLine", margin_us: float = _CLOCK_SLACK_US) -> bool:
        if self.time_us is None or other.time_us is None:
            return False
        return self.time_us > other.time_us + margin_us


@dataclass(eq=False)
class Piece:
    """The lines that one attempt has in one file."""

    file: str
    lines: list[OutputLine] = field(default_factory=list)
    run: int | None = None
    pids: set[int] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    pid_of_rank: dict[int, int] = field(default_factory=dict)
    times_us: list[float] = field(default_factory=list)

    def summarise(self) -> None:
        self.pids = {line.pid for line in self.lines if line.pid is not None}
        self.ranks = {line.rank for line in self.lines if line.rank is not None}
        self.pid_of_rank = {
            line.rank: line.pid for line in self.lines if line.summary and line.pid and line.rank is not None
        }
        self.times_us = [line.time_us for line in self.lines if line.time_us is not None]


class _AttemptState:
    """What has started and ended in the current piece."""

    def __init__(self, final_pids: set[int | None]) -> None:
        self.last_end: OutputLine | None = None
        self.working_until = 0
        self.hosts: dict[int, str | None] = {}
        """Of every pid so far, with None where no line gives the host."""
        self._final_pids = final_pids
        self._communicated = self._has_ranks = self._worker_failed = False
        self._reports: dict[tuple[str | None, str | None], OutputLine] = {}
        self._ended_places: dict[str, OutputLine] = {}
        self._ended_ranks: dict[int, OutputLine] = {}
        self._stops: dict[str | None, OutputLine] = {}

    def add(self, line: OutputLine) -> None:
        self.working_until = max(self.working_until, line.until)
        self._communicated |= line.kind in _COMMUNICATED
        self._has_ranks |= line.rank is not None and line.source in ("python", "pytorch")
        if line.pid is not None:
            self.hosts[line.pid] = self.hosts.get(line.pid) or line.host
        if line.kind not in _ENDS:
            return
        self.last_end = line
        self._worker_failed |= line.kind == EventKind.WORKER_EXIT
        # When Slurm ends a step because one task failed, the other tasks may still be starting.
        if line.kind == EventKind.STOP and line.reason != "task_failure":
            self._stops.setdefault(line.source, line)
        if line.source != "torchrun":
            return
        if line.launcher_pid and line.kind != EventKind.STOP:
            self._reports[line.launcher] = line
        if line.kind == EventKind.WORKER_EXIT:
            for place in filter(None, (line.label, line.host, self.hosts.get(line.pid or -1))):
                self._ended_places[place] = line
            if line.rank is not None:
                self._ended_ranks[line.rank] = line

    def is_start(self, line: OutputLine) -> bool:
        """Whether something starts that cannot be a slow part of this attempt."""
        if line.kind not in _STARTS or self.last_end is None or line.pid in self.hosts:
            return False
        # Workers know their ranks only after all launchers have started.
        if line.source == "torchrun" and (self._has_ranks or self._last_report(line)):
            return True
        if self._communicated and self._worker_failed:
            return True
        return line.place in self._ended_places or "slurm" in self._stops or self._stopped_at_work

    @property
    def _stopped_at_work(self) -> bool:
        return "torchrun" in self._stops and bool(self._communicated or self.working_until)

    def is_second_failure(self, line: OutputLine) -> bool:
        """Whether the line is about a worker that was started after this attempt's workers had ended."""
        stop = self._stops.get("slurm" if line.source == "slurm" else "torchrun")
        if stop and line.later_than(stop, _SHUTDOWN_US):
            return True
        if line.pid in self.hosts:
            return False
        if line.kind in _REPORTS and line.pid is not None and (report := self._last_report(line)):
            # torchrun signals all its workers at once, and reports the failed one when they have gone.
            margin_us = _CLOCK_SLACK_US if line.kind == report.kind else _SHUTDOWN_US
            return report.kind != EventKind.WORKER_SIGNALLED or line.later_than(report, margin_us)
        ended = None if line.rank is None else self._ended_ranks.get(line.rank)
        if ended and line.kind in _REPORTS and line.pid is not None:
            return True
        ended = ended or self._ended_places.get(line.place or "")
        return bool(ended and line.kind not in _ENDS and line.source != "ras" and line.later_than(ended))

    def _last_report(self, line: OutputLine) -> OutputLine | None:
        """What this torchrun last said of its workers, unless it then printed its summary and gave up."""
        report = self._reports.get(line.launcher)
        return report if report and report.pid not in self._final_pids else None


def cut_at_restarts(file: str, lines: list[OutputLine]) -> list[Piece]:
    """The pieces of a file, in order. A late line of an earlier attempt goes to that attempt's piece."""
    lines = sorted(lines, key=lambda line: (line.line or 0, line.run is None))
    final_pids = {line.pid for line in lines if line.summary} - {None}
    rank_of = sole_values(((line.label, line.pid), line.rank) for line in lines if line.summary and line.pid)
    for line in lines:
        if line.kind in _REPORTS and line.rank is None and line.pid:
            line.rank = rank_of.get((line.label, line.pid))
    pieces, progress = [Piece(file)], _AttemptState(final_pids)
    earlier_pids: dict[int, tuple[str | None, Piece]] = {}
    earlier_end: OutputLine | None = None

    def earlier_piece(line: OutputLine) -> Piece | None:
        """The piece of a process that is known from before, or of a line that was printed back then."""
        if line.run is not None or line.kind in _STARTS or line.pid in progress.hosts:
            return None
        is_older = bool(earlier_end and earlier_end.later_than(line, 0))
        if line.pid not in earlier_pids:
            return pieces[-2] if is_older and line.source in ("pytorch", "torchrun") else None
        host, piece = earlier_pids[line.pid or 0]
        # A restarted container uses the same pids again, but its lines are much later.
        is_newer = earlier_end and line.later_than(earlier_end, _SHUTDOWN_US)
        return piece if not is_newer and (None in (host, line.host) or host == line.host) else None

    def add(line: OutputLine) -> None:
        if late := earlier_piece(line):
            late.lines.append(line)
        else:
            pieces[-1].lines.append(line)
            progress.add(line)

    for line in lines:
        current = pieces[-1]
        if line.run is not None:
            # A run that follows an attempt which never got as far as a communicator is a restart too.
            first_run = current.run is None
            starts = (
                progress.is_start(replace(line, kind=EventKind.VERSION))
                if first_run
                else line.run != current.run
            )
            fails = False
        else:
            late = earlier_piece(line)
            starts, fails = progress.is_start(line), not late and progress.is_second_failure(line)
        if starts or fails:
            moved = _take_new_lines(current, progress, silent_restart=not starts)
            moved_pids = {one.pid for one in moved}
            known = (item for item in progress.hosts.items() if item[0] not in moved_pids)
            earlier_pids.update((pid, (host, current)) for pid, host in known)
            earlier_end, progress = progress.last_end, _AttemptState(final_pids)
            pieces.append(Piece(file))
            for one in moved:
                add(one)
        if line.run is not None:
            pieces[-1].run = line.run
        add(line)
    for piece in pieces:
        piece.summarise()
    return [piece for piece in pieces if piece.lines]


def _take_new_lines(piece: Piece, progress: _AttemptState, *, silent_restart: bool) -> list[OutputLine]:
    """Remove the lines at the end of a piece that turn out to be the next attempt's."""
    keep = len(piece.lines)
    while keep and (line := piece.lines[keep - 1]) is not progress.last_end:
        new_process = line.kind == EventKind.OUTPUT and line.pid is not None
        is_setup = line.kind in _SETUP or new_process
        if line.run is not None or (line.line or 0) <= progress.working_until:
            break
        if not (silent_restart or is_setup):
            break
        keep -= 1
    old_pids = {line.pid for line in piece.lines[:keep]} - {None}
    rest = piece.lines[keep:]
    piece.lines[keep:] = [line for line in rest if line.pid in old_pids]
    return [line for line in rest if line.pid not in old_pids]
