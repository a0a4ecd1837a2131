"""Sorts a job's errors into possible causes, what victims say, and what does not count.

An error does not count if the job got past it, or if a stop from outside explains it.
"""

from functools import cached_property

from rayreplay.diagnose.survival import Survival
from rayreplay.diagnose.symptoms import LOCAL_KINDS, POINTER_KINDS, WAITING_KINDS, is_symptom, signal_of
from rayreplay.diagnose.timeline import Event, Moment, Timeline
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.job import Job

_OTHER_KINDS = (
    Kind.STORE_LOST,
    Kind.DESYNC,
    Kind.DUMP_SIGNAL,
    Kind.WATCHDOG_STUCK,
    Kind.RENDEZVOUS_ERROR,
    Kind.WORKER_EXIT,
    Kind.NODE_FAILURE,
    Kind.RAS_ERROR,
)
_START_KINDS = (Kind.VERSION, Kind.INIT_START, Kind.INIT_COMPLETE, Kind.LAUNCH, Kind.RENDEZVOUS)
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_LOCAL_RESULTS = ("unhandled", "invalid", "internal")
"""How the names start of NCCL's results that a rank can have by itself, as `unhandled cuda error` does."""
_SCHEDULERS = ("slurm", "scheduler", "kubernetes", "ray")

_STOP_SPREADS_LINES = 200
_STOP_SPREADS_US = 5e6
"""Workers may die of a scheduler's signal, and their peers complain, this long before a stop is printed."""
_KERNEL_SLACK_US = 600e6
"""`dmesg` holds weeks of lines. Those further than this from the failure are about something else."""


class Failure:
    """Attributes are lists of events, in the order of the input, unless they say otherwise."""

    def __init__(self, timeline: Timeline, job: Job) -> None:
        self._timeline, self._nranks = timeline, len(job.ranks)
        stops = timeline.of(Kind.STOP)
        self._stop = Moment(timeline, stops)
        reported = timeline.of(*LOCAL_KINDS, *WAITING_KINDS, *POINTER_KINDS, *_OTHER_KINDS)
        self.was_survived = Survival(timeline, job).was_survived
        """Tells of an event whether the job got past it."""
        self.survived = list(filter(self.was_survived, reported))
        """Errors that were caught, or after which the job is seen to go on."""
        survived = set(self.survived)
        errors = [event for event in reported if event not in survived and not self._is_due_to_stop(event)]
        self.errors = self._without_unrelated_kernel_lines(errors)
        """Everything that shows that the job failed."""
        if not any(map(_shows_failure, self.errors)):
            self.errors = []
        self.errors += [stop for stop in stops if stop.fields.get("reason") == "node_failure"]
        self.first_error = timeline.earliest(event for event in self.errors if event.source != "kernel")
        """The moment of failure, or None."""
        self.stop = self._stop_from_outside(stops)
        """The event that shows that the job was told to end, or None. It may have failed before."""
        self.timeout = Moment(timeline, self._timeouts())
        """The first timeout. From then on ranks abort, so whatever they say of each other is aftermath."""
        self.first_of_rank: dict[int, Event] = {}
        """Each rank's first error, of any kind."""
        for event in self.errors:
            known = self.first_of_rank.get(event.rank) if event.rank is not None else None
            if event.rank is not None and (known is None or timeline.before(event, known)):
                self.first_of_rank[event.rank] = event

    def of(self, *kinds: Kind) -> list[Event]:
        """The errors of these kinds."""
        return [event for event in self.errors if event.kind in kinds]

    @cached_property
    def victims(self) -> dict[int, Event]:
        """By rank: the first line in which it says that it waited in a call, or that a peer failed it."""
        found: dict[int, Event] = {}
        for event in self.errors:
            if event.rank is not None and is_symptom(event):
                found.setdefault(event.rank, event)
        return found

    @cached_property
    def local_errors(self) -> list[Event]:
        """Errors that a process or host had by itself, before it was anybody's victim."""
        in_call: dict[int | None, Event] = {}
        for event in self.of(*WAITING_KINDS, Kind.PEER_UNREACHABLE):
            if event.rank is not None:
                in_call.setdefault(event.rank, event)
        found = []
        for event in self.of(*LOCAL_KINDS):
            earlier = in_call.get(event.rank)
            if is_symptom(event) or self.was_signalled(event):
                continue
            by_watchdog = signal_of(event) == "SIGABRT" and "loader" not in event.fields
            if event.kind == Kind.CRASH and (by_watchdog or signal_of(event) in _STOP_SIGNALS):
                continue
            had_waited = earlier and self._timeline.before(earlier, event) and not _explains(event, earlier)
            if _is_reported_late(event) or not (had_waited or self.timeout.precedes(event)):
                found.append(event)
        return found

    @cached_property
    def own_exits(self) -> list[Event]:
        """Bad exits of workers that no launcher had signalled and that are not known to be victims."""
        return [
            event
            for event in self.of(Kind.WORKER_EXIT)
            if event.rank not in self.victims and not self.was_signalled(event)
        ]

    @cached_property
    def beginning_lost(self) -> bool:
        """Whether the input starts after the first error, as the last lines of a long log do.

        The sign is a line that only ever follows an error, such as an exit by the watchdog's SIGABRT,
        without that error.
        """
        first = self.first_error
        start = self._timeline.first_row(*_START_KINDS)
        if first is None or (start is not None and start < first.row):
            return False
        if first.kind in (Kind.DUMP_SIGNAL, Kind.WORKER_EXIT) or first.line == 1:
            return True
        if self._starts_in_aftermath():
            return True
        signalled = self._timeline.of(Kind.WORKER_SIGNALLED)
        if signalled and signalled[0].row < first.row:
            return True
        return any(map(_only_follows_an_error, [first, *self.first_of_rank.values()]))

    def _starts_in_aftermath(self) -> bool:
        """Whether a rank's first line is an error that is no event, as PyTorch logs many after a timeout."""
        known = {(event.file, event.line) for event in [*self.errors, *self.survived]}
        return any(
            edge.fields.get("edge") == "first"
            and "error" in edge.fields
            and (edge.file, edge.line) not in known
            for edge in self._timeline.of(Kind.OUTPUT)
        )

    def was_signalled(self, event: Event) -> bool:
        """Whether a launcher had already told this event's process to end."""
        by_rank = self._signals.get(event.rank) if event.rank is not None else None
        signal = by_rank or self._signals.get((event.file, event.label, event.pid))
        # A summary has the time of the exit, but is always printed after the signal.
        return signal is not None and signal.row < event.row

    @cached_property
    def _signals(self) -> dict[object, Event]:
        found: dict[object, Event] = {}
        for event in self._timeline.of(Kind.WORKER_SIGNALLED):
            if event.rank is not None:
                found.setdefault(event.rank, event)
            elif event.pid is not None:
                found.setdefault((event.file, event.label, event.pid), event)
        return found

    def _timeouts(self) -> list[Event]:
        """A dump signal shows a timeout too, unless an error of another kind set it off."""
        timeouts = self.of(Kind.TIMEOUT, Kind.STORE_WAIT, Kind.WATCHDOG_STUCK, Kind.DESYNC)
        first = self.first_error
        return [first, *timeouts] if first and first.kind == Kind.DUMP_SIGNAL else timeouts

    def _stop_from_outside(self, stops: list[Event]) -> Event | None:
        """A scheduler's line says why, so it is preferred to a launcher's, which only got a signal."""
        exits = [event for event in self._timeline.of(Kind.WORKER_EXIT) if signal_of(event) in _STOP_SIGNALS]
        told = [stop for stop in stops if stop.fields.get("reason") not in ("task_failure", "node_failure")]
        return min(told or exits, key=lambda stop: stop.fields.get("reason") == "signal", default=None)

    def _is_due_to_stop(self, event: Event) -> bool:
        if _is_reported_late(event):
            return False
        if event.kind in (Kind.WORKER_EXIT, Kind.CRASH) and signal_of(event) in _STOP_SIGNALS:
            # One worker that is terminated while its host's others run on was killed, not stopped.
            alone = event.fields.get("summary") == "root_cause" and len(self._hosts_terminated) == 1
            return self._stop.first is not None or not alone
        if (stop := self._stop.first) is None:
            return False
        if stop.fields.get("reason") in ("task_failure", "node_failure"):
            # The scheduler kills the other tasks, but what they print may still show the cause.
            return (
                event.kind == Kind.WORKER_EXIT and event.source == stop.source and self._stop.precedes(event)
            )
        if self._stop.precedes(event):
            return True
        if event.kind == Kind.EXCEPTION and "loader" in event.fields and not self._failed_before_stop:
            # The scheduler's signal reaches a DataLoader's workers too.
            return event.file == stop.file and (stop.line or 0) - (event.line or 0) < _STOP_SPREADS_LINES
        if event.kind not in (*POINTER_KINDS, Kind.COMM_ERROR, Kind.PROGRESS, Kind.STORE_LOST):
            return event.file != stop.file and event.kind == Kind.EXCEPTION and is_symptom(event)
        if self._failed_before_stop:
            return False
        if event.time_us is not None and stop.time_us is not None:
            return stop.time_us - event.time_us < _STOP_SPREADS_US
        return event.file != stop.file or event.kind != Kind.COMM_ERROR

    @cached_property
    def _failed_before_stop(self) -> bool:
        sure = self._timeline.of(Kind.TIMEOUT, Kind.STORE_WAIT, Kind.WORKER_EXIT)
        return any(signal_of(each) not in _STOP_SIGNALS and not self._stop.precedes(each) for each in sure)

    @cached_property
    def _hosts_terminated(self) -> set[str | None]:
        exits = [event for event in self._timeline.of(Kind.WORKER_EXIT) if signal_of(event) in _STOP_SIGNALS]
        return {event.host for event in exits if event.fields.get("summary") == "root_cause"}

    def _without_unrelated_kernel_lines(self, errors: list[Event]) -> list[Event]:
        own = [event for event in errors if event.source != "kernel" and _shows_failure(event)]
        if not own:
            has_job_output = self._nranks > 0 or self._stop.first is not None
            return [event for event in errors if event.source != "kernel" or not has_job_output]
        if not (times := [event.time_us for event in own if event.time_us is not None]):
            return errors
        waited_us = 1000 * max(event.number("timeout_ms") or 0 for event in own)
        start, end = min(times) - waited_us - _KERNEL_SLACK_US, max(times) + _KERNEL_SLACK_US
        return [
            event
            for event in errors
            if event.source != "kernel" or event.time_us is None or start <= event.time_us <= end
        ]


def _shows_failure(event: Event) -> bool:
    """Healthy jobs lose the store and their connections within a host when they exit."""
    if event.kind == Kind.PEER_CLOSED:
        return event.host is None or event.peer != event.host
    return event.kind not in (Kind.STORE_LOST, Kind.RENDEZVOUS_ERROR) or event.fields.get("fatal") != "no"


def _explains(event: Event, error: Event) -> bool:
    """Whether the event is the `Last error:` of a call that failed on this rank, and not for a peer."""
    is_local = error.kind == Kind.COMM_ERROR and error.fields.get("error", "").startswith(_LOCAL_RESULTS)
    return is_local and "quoted" in event.fields


def _is_reported_late(event: Event) -> bool:
    """Schedulers report a kill for memory when the job ends, and the kernel has a log of its own."""
    by_scheduler = event.source in _SCHEDULERS and event.kind == Kind.OUT_OF_MEMORY
    return by_scheduler or event.source == "kernel" or event.kind == Kind.NODE_FAILURE


def _only_follows_an_error(event: Event) -> bool:
    if event.kind == Kind.WORKER_EXIT:
        return signal_of(event) == "SIGABRT"
    repeats = "yes" in (event.fields.get("repeat"), event.fields.get("quoted"))
    return repeats or event.kind == Kind.PROGRESS or event.fields.get("origin") == "self"
