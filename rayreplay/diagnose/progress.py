"""How far each rank had got on each communicator when the job failed, from every source that shows it."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow.compute as pc

from rayreplay.diagnose.failure import Failure
from rayreplay.diagnose.timeline import Event, Timeline
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.job import Job

DEFAULT_GROUP = "process group 0"
UNNAMED_GROUP = "an unnamed process group"
"""PyTorch 2.2 does not say in which group a call timed out, so these rows may be of several."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RankProgress:
    """One rank on one communicator. Sources count calls differently, so only rows of one source compare."""

    rank: int
    communicator: str
    """As a sentence names it, such as `process group 5`."""
    source: str
    """`watchdog`, `ras`, `setup` or `calls`."""
    enqueued: int | None = None
    completed: int | None = None
    event: Event | None = None
    """The line that shows it. From a watchdog, the timeout if there is one."""

    @property
    def unfinished(self) -> bool:
        """The rank is in set-up, or has a call in flight."""
        if self.source == "setup" or (self.event is not None and self.event.kind == Kind.TIMEOUT):
            return True
        return self.enqueued is not None and self.completed is not None and self.enqueued > self.completed


def progress_table(job: Job, timeline: Timeline, failure: Failure) -> list[RankProgress]:
    return [*_from_watchdogs(failure), *_from_setups(job, timeline), *_from_ras(timeline), *_from_calls(job)]


def group_of(event: Event) -> str:
    if event.fields.get("group_id") == "0" or event.fields.get("group_name") == "default_pg":
        return DEFAULT_GROUP
    return f"process group {event.fields['group']}" if "group" in event.fields else UNNAMED_GROUP


def ras_snapshots(timeline: Timeline) -> list[list[Event]]:
    """The counts in each RAS report."""
    snapshots: list[list[Event]] = []
    for event in timeline.of(Kind.RAS_REPORT, Kind.RAS_PROGRESS):
        if event.kind == Kind.RAS_REPORT or not snapshots:
            snapshots.append([])
        if event.kind == Kind.RAS_PROGRESS:
            snapshots[-1].append(event)
    return snapshots


def launched(event: Event) -> int:
    """The sum of RAS's counts, such as `AllGather=3,AllReduce=5`."""
    counts = (part.partition("=")[2] for part in event.fields.get("counts", "").split(","))
    return sum(int(count) for count in counts if count.isdecimal())


def _from_watchdogs(failure: Failure) -> list[RankProgress]:
    """Each rank's first report on each group. A timeout names no group, but the counters after it do."""
    rows: dict[tuple[int, str], RankProgress] = {}
    unpaired: dict[tuple[int, int | None, str | None], Event] = {}
    by_group_rank: dict[tuple[int, int | None, str | None], Event] = {}
    for event in failure.of(Kind.TIMEOUT, Kind.PROGRESS, Kind.DUMP_SIGNAL):
        if event.rank is None or (event.kind == Kind.DUMP_SIGNAL and "enqueued" not in event.fields):
            continue
        seq, group_rank = event.number("seq"), event.fields.get("group_rank")
        if event.kind == Kind.TIMEOUT:
            unpaired.setdefault((event.rank, seq, event.fields.get("repeat")), event)
            by_group_rank[event.rank, seq, group_rank] = event
            continue
        is_signal = event.kind == Kind.DUMP_SIGNAL
        group = DEFAULT_GROUP if is_signal else group_of(event)
        timeout = None if is_signal else unpaired.pop((event.rank, seq, None), None)
        if timeout and timeout.fields.get("group_rank") != group_rank:
            # Two groups may time out at one number, and the counters of the first may be lost.
            timeout = by_group_rank.get((event.rank, seq, group_rank), timeout)
        known = rows.get((event.rank, group))
        if known is None or (timeout and known.event and known.event.kind != Kind.TIMEOUT):
            rows[event.rank, group] = RankProgress(
                rank=event.rank,
                communicator=group,
                source="watchdog",
                enqueued=event.number("enqueued"),
                completed=event.number("completed"),
                event=timeout or event,
            )
    timed_out = {row.rank for row in rows.values() if row.event and row.event.kind == Kind.TIMEOUT}
    # Where no counters follow, an exception that repeats the timeout may name the group.
    alone = {rank: event for (rank, _, _), event in reversed(unpaired.items()) if rank not in timed_out}
    named = {(rank, seq): event for (rank, seq, repeat), event in unpaired.items() if repeat}
    for rank, event in reversed(alone.items()):
        group = group_of(named.get((rank, event.number("seq")), event))
        rows[rank, group] = RankProgress(rank=rank, communicator=group, source="watchdog", event=event)
    return list(rows.values())


def _from_setups(job: Job, timeline: Timeline) -> Iterator[RankProgress]:
    """Ranks whose last set-up has not ended. If some member completed it, all had arrived."""
    if not len(job.setups):
        return
    last = {event.rank: event for event in timeline.of(Kind.INIT_START, Kind.INIT_COMPLETE)}
    calls = job.tasks.group_by(["rank", "file"]).aggregate([("line", "max")]).to_pylist()
    last_call = {(row["rank"], row["file"]): row["line_max"] or 0 for row in calls}
    for number, setup in enumerate(job.setups.to_pylist()):
        for rank in [] if setup["completed"] else setup["started"]:
            event = last.get(rank)
            if (
                event
                and event.kind == Kind.INIT_START
                and last_call.get((rank, event.file), 0) < (event.line or 1)
            ):
                yield RankProgress(rank=rank, communicator=setup_name(number), source="setup", event=event)


def setup_name(row: int) -> str:
    """The name of a row of `Job.setups`."""
    return f"new communicator {row + 1}"


def _from_ras(timeline: Timeline) -> Iterator[RankProgress]:
    """The last report. RAS counts launches only. A row's rank is -1 where the report does not show it."""
    for snapshot in ras_snapshots(timeline)[-1:]:
        for event in snapshot:
            yield RankProgress(
                rank=-1 if event.rank is None else event.rank,
                communicator=f"communicator {event.fields.get('comm_id')}",
                source="ras",
                enqueued=launched(event),
                event=event,
            )


def _from_calls(job: Job) -> Iterator[RankProgress]:
    """Calls whose state is known, as in dumps. Only ranks with a call in flight get a row."""
    if job.tasks["state"].null_count == len(job.tasks):
        return
    done = pc.equal(job.tasks["state"].cast("string"), "completed")
    table = job.tasks.select(["rank", "comm"]).append_column("done", done)
    counts = table.group_by(["rank", "comm"]).aggregate([("done", "count"), ("done", "sum")])
    for row in counts.filter(pc.field("done_count") > pc.field("done_sum")).to_pylist():
        yield RankProgress(
            rank=row["rank"],
            communicator=f"communicator {row['comm']}",
            source="calls",
            enqueued=row["done_count"],
            completed=row["done_sum"],
        )
