"""Which errors a job got past.

A traceback need not end a process: `traceback.print_exc()` prints the same lines and goes on. Where its own
text does not tell, the lines after it do.
"""

from bisect import bisect
from collections import Counter
from functools import cached_property

from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import array, text_in
from rayreplay.diagnose.symptoms import LOCAL_KINDS, POINTER_KINDS, WAITING_KINDS, is_symptom, signal_of
from rayreplay.diagnose.timeline import Event, Timeline
from rayreplay.model.events import WARN_SOURCE
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.job import Job

_Stream = tuple[str | None, str | None]
_LINES_TO_EXIT = 40
"""A launcher reports an exit within about this many lines of the worker's last words."""


class Survival:
    def __init__(self, timeline: Timeline, job: Job) -> None:
        self._timeline, self._job, self._nranks = timeline, job, len(job.ranks)

    def was_survived(self, event: Event) -> bool:
        fatal = event.fields.get("fatal")
        if fatal == "yes" or event.kind in (Kind.WORKER_EXIT, Kind.TIMEOUT):
            return False
        if event.kind in LOCAL_KINDS and event in self._followed_by_exit:
            return False
        if event.kind in LOCAL_KINDS and fatal == "no":
            return True
        if _may_be_caught(event) and self._job_goes_on_after(event):
            return True
        if event.kind == Kind.UNFINISHED_TRACEBACK and self._has_call_after(event):
            return True
        set_up_later = self._last_setup.get(event.rank) if event.source == WARN_SOURCE else None
        if set_up_later and self._timeline.before(event, set_up_later):
            return True
        return self._ended_well

    @cached_property
    def _followed_by_exit(self) -> set[Event]:
        """The last error of each worker that exits with a status such as 1 and never waited.

        An error that was caught and logged counts only if it has that worker's rank, or is just before the
        exit. Long jobs log many such errors, from workers that go on.
        """
        timeline = self._timeline
        errors = [event for event in timeline.of(*LOCAL_KINDS) if not is_symptom(event)]
        explained = {event.rank for event in timeline.of(*WAITING_KINDS, *POINTER_KINDS)}
        explained |= {event.rank for event in errors if event.fields.get("fatal") == "yes"}
        last_of_rank = {event.rank: event for event in errors if event.rank is not None}
        unranked = group_by((event for event in errors if event.rank is None), _stream)
        rows = {stream: [event.row for event in own] for stream, own in unranked.items()}
        found = set()
        for end in timeline.of(Kind.WORKER_EXIT):
            if signal_of(end) or (end.rank is not None and end.rank in explained):
                continue
            if end.rank in last_of_rank:
                found.add(last_of_rank[end.rank])
            elif before := bisect(rows.get(_stream(end), []), end.row):
                last = unranked[_stream(end)][before - 1]
                if last.fields.get("fatal") != "no" or (end.line or 0) - (last.line or 0) <= _LINES_TO_EXIT:
                    found.add(last)
        # Several workers may have raised the same.
        alike = {(_stream(event), event.text) for event in found if event.rank is None}
        return found.union(event for event in errors if (_stream(event), event.text) in alike)

    def _job_goes_on_after(self, error: Event) -> bool:
        """Whether the job is seen to end in another way than by this error."""
        if self._has_fatal_error or self._last_ending.get(_stream(error), -1) > error.row:
            return True
        if error.source == "python" and self._calls_until.get((error.file, error.host), 0) > (
            error.line or 0
        ):
            return True
        if self._timeline.has(*WAITING_KINDS, *POINTER_KINDS, Kind.WORKER_EXIT):
            return False
        # No rank ever misses the process, and the job gets to its end or prints much more.
        lines_after = self._last_line.get(error.file, 0) - (error.line or 0)
        return self._exits_normally or max(lines_after, error.number("lines_after") or 0) > _LINES_TO_EXIT

    def _has_call_after(self, event: Event) -> bool:
        tasks = self._job.tasks
        return bool(
            (text_in(tasks, "file", event.file or "") & (array(tasks, "line") > (event.line or 0))).any()
        )

    @cached_property
    def _calls_until(self) -> dict[tuple[str | None, str | None], int]:
        """By file and host: every rank of the host logs a call on this line of the file or a later one."""
        ends = self._job.tasks.group_by(["file", "rank"]).aggregate([("line", "max")]).to_pylist()
        host_of = self._job.ranks["host"].to_pylist()
        sizes = Counter(host_of)
        return {
            (file, host): min(end["line_max"] or 0 for end in own)
            for (file, host), own in group_by(ends, lambda end: (end["file"], host_of[end["rank"]])).items()
            if host and len(own) == sizes[host]
        }

    @cached_property
    def _exits_normally(self) -> bool:
        return any("exiting" in event.fields for event in self._timeline.of(Kind.HARMLESS))

    @cached_property
    def _has_fatal_error(self) -> bool:
        errors = (event for event in self._timeline.of(*LOCAL_KINDS) if not is_symptom(event))
        return bool(self._followed_by_exit) or any(event.fields.get("fatal") == "yes" for event in errors)

    @cached_property
    def _last_ending(self) -> dict[_Stream, int]:
        endings = self._timeline.of(Kind.TIMEOUT, Kind.WORKER_EXIT, Kind.STOP)
        return {_stream(event): event.row for event in endings}

    @cached_property
    def _last_line(self) -> dict[str | None, int]:
        """By file, the last line of a rank that printed no exception there."""
        events = self._timeline.of(Kind.OUTPUT, Kind.INIT_COMPLETE)
        raised = {event.rank for event in self._timeline.of(Kind.EXCEPTION, Kind.OUT_OF_MEMORY)} | {None}
        return {event.file: event.line or 0 for event in events if event.rank not in raised}

    @cached_property
    def _last_setup(self) -> dict[int | None, Event]:
        setups = self._timeline.of(Kind.INIT_COMPLETE)
        return {event.rank: event for event in setups if event.rank is not None}

    @cached_property
    def _ended_well(self) -> bool:
        """A launcher reports success, or every rank destroys a communicator, and nothing fatal is seen."""
        timeline = self._timeline
        if timeline.has(Kind.WORKER_EXIT, Kind.TIMEOUT, Kind.NODE_FAILURE):
            return False
        if any(event.fields.get("fatal") == "yes" for event in timeline.of(*LOCAL_KINDS, *WAITING_KINDS)):
            return False
        ends = {event.rank for event in timeline.of(Kind.COMM_END) if event.fields.get("how") == "Destroy"}
        return bool(timeline.of(Kind.FINISHED)) or len(ends - {None}) >= max(self._nranks, 1)


def _may_be_caught(event: Event) -> bool:
    """An error on the GPU is not among these, because every later call of that process fails too."""
    return "type" in event.fields and event.kind in (Kind.EXCEPTION, Kind.OUT_OF_MEMORY)


def _stream(event: Event) -> _Stream:
    return event.file, event.label
