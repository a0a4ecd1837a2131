"""What the rules on events work from."""

from collections.abc import Collection, Iterable
from functools import cached_property

from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import text_in
from rayreplay.diagnose.failure import Failure
from rayreplay.diagnose.progress import DEFAULT_GROUP, UNNAMED_GROUP, RankProgress, group_of, progress_table
from rayreplay.diagnose.timeline import CLOCK_SLACK_US, Event, Timeline
from rayreplay.findings import name_ranks
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.job import Job
from rayreplay.units import first_few


class EventFacts:
    """Rules read these and change nothing."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.nranks = len(job.ranks)
        self.timeline = Timeline(job.events)
        self.failure = Failure(self.timeline, job)
        self.host_of: list[str | None] = job.ranks["host"].to_pylist()

    def of(self, *kinds: Kind) -> list[Event]:
        """All events of these kinds. `failure.of` gives only those that count as errors."""
        return self.timeline.of(*kinds)

    @cached_property
    def progress(self) -> list[RankProgress]:
        return progress_table(self.job, self.timeline, self.failure)

    @cached_property
    def waiting(self) -> set[int]:
        """Ranks that are seen to wait for others: in a call, in set-up, or until an error ended the wait."""
        in_flight = {row.rank for row in self.progress if row.unfinished}
        # `Received a dump signal due to a collective timeout from rank 3` shows that rank 3 waited.
        signallers = {event.number("origin_rank") for event in self.failure.of(Kind.DUMP_SIGNAL)}
        return in_flight.union(self.failure.victims, (rank for rank in signallers if rank is not None))

    @cached_property
    def not_waiting(self) -> list[int]:
        return [rank for rank in range(self.nranks) if rank not in self.waiting]

    @cached_property
    def ahead_in_calls(self) -> set[int]:
        """Ranks that have logged a collective which another member lacks, and so cannot have finished it."""
        tasks = self.job.tasks.select(["rank", "comm"]).filter(
            ~text_in(self.job.tasks, "func", "Send", "Recv")
        )
        counts = tasks.group_by(["comm", "rank"]).aggregate([([], "count_all")]).to_pylist()
        ahead = set()
        for members in group_by(counts, lambda row: row["comm"]).values():
            fewest = min(row["count_all"] for row in members)
            ahead |= {row["rank"] for row in members if row["count_all"] > fewest}
        return ahead

    @cached_property
    def spoke(self) -> set[int]:
        """Ranks that printed something themselves."""
        return set(self.job.outputs["rank"].to_pylist())

    @cached_property
    def heard_hosts(self) -> set[str]:
        """Hosts of which the input has some output."""
        return {row["host"] for row in self.job.hosts.to_pylist() if row["file"] is not None}

    @cached_property
    def has_subgroups(self) -> bool:
        """Whether the job is seen to use any communicator smaller than the world."""
        for event in self.of(Kind.TIMEOUT, Kind.PROGRESS, Kind.COMM_ERROR):
            renumbered = event.rank is not None and event.number("group_rank") not in (None, event.rank)
            if renumbered or group_of(event) not in (DEFAULT_GROUP, UNNAMED_GROUP):
                return True
        sizes = [event.number("nranks") for event in self.of(Kind.INIT_START, Kind.INIT_COMPLETE)]
        return any(
            size and size < self.nranks for size in sizes + self.job.communicators["nranks"].to_pylist()
        )

    def member(self, event: Event, group_rank: int) -> int | None:
        """The global rank of a member of the group that the event names, if the input shows it."""
        group = group_of(event)
        if group == DEFAULT_GROUP or (group == UNNAMED_GROUP and not self.has_subgroups):
            return group_rank if 0 <= group_rank < self.nranks else None
        members = self._members.get(event.fields.get("group", ""), [])
        return members[group_rank] if 0 <= group_rank < len(members) else None

    def members_among(self, group: str, ranks: list[int]) -> list[int]:
        """Those of the ranks that are known to be in a group, given its name as in `RankProgress`."""
        members = self._members.get(group.removeprefix("process group "), [])
        return [rank for rank in ranks if group == DEFAULT_GROUP or rank in members]

    def ranks_on(self, *hosts: str) -> list[int]:
        return [rank for host in hosts for rank in self._ranks_by_host.get(host, [])]

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        hosts = (self.host_of[rank] for rank in sorted(ranks) if rank < self.nranks)
        return list(dict.fromkeys(filter(None, hosts)))

    def may_not_exist(self, rank: int) -> bool:
        """Whether no line shows that the job has this rank, which was added to fill the last host."""
        is_last = rank == self.nranks - 1 and not self.job.size_known
        return is_last and rank not in self.spoke and not self.job.ranks["pid"][rank].is_valid

    def who(self, ranks: Collection[int], hosts: Collection[str] = (), event: Event | None = None) -> str:
        """`Rank 3 (host n2)` to start a sentence.

        Without ranks it is `A process on host n2`, or `Local rank 1 on host n2` if the event gives that.
        """
        hosts = list(dict.fromkeys([*self.hosts_of(ranks), *hosts]))
        where = f"host{'s' * (len(hosts) > 1)} {first_few(hosts, 3)}"
        if ranks:
            return name_ranks(ranks).capitalize() + (f" ({where})" if hosts else "")
        local_rank = event.number("local_rank") if event else None
        launcher, _, task = (event.label or "" if event else "").partition(":")
        process = f"A process of task {task}" if launcher in ("task", "mpi") else "A process"
        process = process if local_rank is None else f"Local rank {local_rank}"
        return f"{process} on {where}" if hosts else process

    def output_goes_on(self, rank: int) -> bool:
        """Whether the rank's host is heard from after the failure, so that its silence is not a cut log."""
        host, first = self.host_of[rank], self.failure.first_error
        if rank in self._seen_ending or (host is not None and host in self._seen_ending):
            return True
        last_us = self._last_time_us.get(host)
        if first is None or first.time_us is None or last_us is None:
            return False
        return last_us > first.time_us + 3 * CLOCK_SLACK_US

    @cached_property
    def _seen_ending(self) -> set[int | str | None]:
        """The ranks and hosts whose workers a launcher is seen to end."""
        ends = self.of(Kind.WORKER_EXIT, Kind.WORKER_SIGNALLED)
        return {event.rank for event in ends} | {event.host for event in ends}

    @cached_property
    def _last_time_us(self) -> dict[str | None, float | None]:
        return {row["host"]: row["last_time_us"] for row in self.job.hosts.to_pylist()}

    @cached_property
    def _members(self) -> dict[str, list[int | None]]:
        return {row["name"]: row["ranks"] for row in self.job.process_groups.to_pylist()}

    @cached_property
    def _ranks_by_host(self) -> dict[str | None, list[int]]:
        found: dict[str | None, list[int]] = {}
        for rank, host in enumerate(self.host_of):
            found.setdefault(host, []).append(rank)
        return found
