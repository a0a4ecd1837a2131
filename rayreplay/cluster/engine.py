"""Replays on live ranks: starts them, keeps them between replays, and replaces them when they are lost."""

import contextlib
import dataclasses
import itertools
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from typing_extensions import Self

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import pyarrow as pa
import ray

from rayreplay.cluster import environment
from rayreplay.cluster import reservation as placement
from rayreplay.cluster import watchdog as stuck
from rayreplay.cluster.actor_group import ActorGroup
from rayreplay.cluster.connection import Connection
from rayreplay.cluster.layout import NodeLayout, describe, wanted_layout
from rayreplay.cluster.memory import check_buffers_fit
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.request import Request
from rayreplay.cluster.tally import FinishedCalls
from rayreplay.cluster.worker import Lost
from rayreplay.columns.tables import array
from rayreplay.errors import ReplayError
from rayreplay.findings import Finding
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import Settings
from rayreplay.rank.schedule import Schedule
from rayreplay.results.schema import RANK_ROWS
from rayreplay.units import plural

_MOST_PRESTARTED = 17


@dataclass(kw_only=True)
class Replay:
    """One replay: what to run, where its rows go, and what has happened to it so far."""

    plan: Plan
    schedule: Schedule
    settings: Settings
    timeout_s: float
    append: Callable[[pa.Table], None] = lambda rows: None
    """Takes the rows of finished group calls: each call's together, and once."""
    restarted: Callable[[], None] = lambda: None
    """Called when new ranks are about to go on."""
    restarts: list[dict[str, Any]] = field(default_factory=list)
    setup_s: float = 0.0
    execution_s: float = 0.0

    def __post_init__(self) -> None:
        self.tally = FinishedCalls(
            array(self.schedule.calls, "call"), self.schedule.participants, self.settings.repeat
        )

    def note_restart(self, reason: str) -> None:
        if self.tally.left:
            repeat, call = self.tally.rewind()
            self.restarts.append({"repeat": repeat, "call": call, "reason": reason})


class Engine:
    """Holds the link to Ray, the nodes and the actors, from the first `prepare` or `run` until `close`."""

    def __init__(self, request: Request, progress: Progress) -> None:
        self.request = request
        self.progress = progress
        self.backend = request.backend
        """`auto` is settled when Ray is reached."""
        self.variables = environment.forwarded(request.env, share_gpu=request.share_gpu)
        self._connection: Connection | None = None
        self._wanted: NodeLayout = ()
        self._placement: placement.Reservation | None = None
        self._crew: ActorGroup | None = None
        self._description: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def prepare(self, replay: Replay, *, allocating: bool = True) -> None:
        """Have ranks and communicators ready, keeping those that are there. `run` does this too."""
        self._persist(replay, lambda: self._prepare(replay, allocating=allocating))

    def run(self, replay: Replay) -> list[Finding]:
        """Run a replay to its end and return nothing, or until it hangs and return the `stuck` findings."""
        restarts = len(replay.restarts)

        def attempt() -> None:
            crew = self._prepare(replay, allocating=True)
            if len(replay.restarts) > restarts:
                replay.restarted()
            self._execute(crew, replay)

        try:
            self._persist(replay, attempt)
        except stuck.WatchdogTimeout as standstill:
            return stuck.findings(replay.plan, standstill)
        return []

    def measure(self, plan: Plan, settings: Settings, *, timeout_s: float) -> pa.Table:
        """Run a plan and return its `RANK_ROWS`. A hang raises `ReplayError`."""
        rows = [RANK_ROWS.empty_table()]
        replay = Replay(
            plan=plan, schedule=Schedule(plan), settings=settings, timeout_s=timeout_s, append=rows.append
        )
        for finding in self.run(replay):
            raise ReplayError("\n".join([finding.message, *finding.details]))
        return pa.concat_tables(rows)

    def describe(self) -> dict[str, Any]:
        """`backend`, `shared_gpu`, `environment`, `versions` and `placement` of the latest ranks."""
        backend = "cpu" if self.backend == "auto" else self.backend  # nothing had to run
        return {"backend": backend, "shared_gpu": self.request.share_gpu, **self._description}

    def close(self) -> None:
        try:
            self._vacate()
        finally:
            connection, self._connection = self._connection, None
            if connection:
                connection.release()

    def _persist(self, replay: Replay, attempt: Callable[[], object]) -> None:
        """Try again on new actors, and if need be new nodes, whenever some are lost."""
        most = self.request.max_restarts
        for restart in itertools.count(1):
            try:
                if replay.tally.left:
                    attempt()
                return
            except Lost as lost:
                self._vacate()  # Ray may go on listing the reservation as whole, so ask for a new one
                if restart > most:
                    raise ReplayError(
                        f"{lost}\nGave up after {plural(most, 'restart')} (--max-restarts)."
                    ) from None
                self.progress.say(f"Restart {restart} of at most {most}: {lost}")
                replay.note_restart(str(lost))

    def _prepare(self, replay: Replay, *, allocating: bool) -> ActorGroup:
        began = time.perf_counter()
        request, plan, schedule, settings = self.request, replay.plan, replay.schedule, replay.settings
        wanted = wanted_layout(plan.ranks, per_node=request.gpus_per_node, share_gpu=request.share_gpu)
        connection = self._connect(len(plan.ranks))
        if wanted != self._wanted:
            self._vacate()
        if self._placement is None:
            self._wanted = wanted
            self._placement = placement.reserve(
                wanted, request, gpu=self.backend == "gpu", alone=connection.alone, progress=self.progress
            )
        if (crew := self._crew) is None:
            crew = self._crew = ActorGroup(self._placement, request, self.progress)
            with self._guarded():
                crew.start(self.variables)
            self._announce(crew)
        if allocating and (self.backend == "cpu" or settings.memory != "host"):
            free_bytes = [facts["free_bytes"] for facts in crew.facts]
            check_buffers_fit(schedule.memory_bytes(settings), free_bytes, crew.sites)
        with self._guarded():
            crew.connect(schedule.communicators)
        replay.setup_s += time.perf_counter() - began
        return crew

    def _execute(self, crew: ActorGroup, replay: Replay) -> None:
        tally = replay.tally
        settings = dataclasses.replace(replay.settings, start=tally.rewind())
        with self._guarded(), self.progress.bar(tally.total) as update:

            def deliver(rows: list[pa.Table]) -> None:
                if rows and len(complete := tally.add(rows)):
                    replay.append(complete)
                update(tally.done)

            began = time.perf_counter()
            try:
                crew.run(replay.schedule, settings, deliver, replay.timeout_s)
            finally:
                replay.execution_s += time.perf_counter() - began
        if tally.left:
            raise ReplayError(f"the ranks ended after only {tally.done:,} of {tally.total:,} group calls")

    def _connect(self, ranks: int) -> Connection:
        if self._connection and not self._connection.alive:
            self.close()
        if self._connection is None:
            workers = min(ranks + 1, _MOST_PRESTARTED)
            self._connection = Connection.acquire(self.request.address, workers=workers)
        if self.backend == "auto":
            asked = self.request.share_gpu or self.request.library
            self.backend = (
                "gpu" if asked or not self._connection.private or placement.gpus_present() else "cpu"
            )
            if self.backend == "cpu":
                self.progress.say(
                    f"No GPU found: rehearsing on the cpu backend.{placement.missing_gpu_hint()}"
                )
        return self._connection

    def _announce(self, crew: ActorGroup) -> None:
        layout = crew.placement.layout
        hosts = [crew.sites[node[0]].host for node in layout]
        ranks = plural(len(crew.sites), f"{self.backend} rank")
        changed = "" if layout == self._wanted else f" (the cluster lacks room for {describe(self._wanted)})"
        self.progress.say(f"Placed {ranks} on {describe(layout, hosts)}{changed}")
        self._description = {
            "environment": crew.facts[0]["environment"],
            "versions": _driver_versions() | crew.facts[0]["versions"],
            "placement": [
                {"rank": rank, "node": site.node, "host": site.host, "device": site.device}
                | {"gpu": facts["gpu"], "library": facts["library"]}
                for rank, (site, facts) in enumerate(zip(crew.sites, crew.facts, strict=True))
            ],
        }

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Ranks that were stopped half-way disagree about what comes next, so they are not used again."""
        try:
            yield
        except BaseException:
            self._dismiss(orderly=False)
            raise

    def _dismiss(self, *, orderly: bool) -> None:
        crew, self._crew = self._crew, None
        if crew and self._connection and self._connection.alive:
            crew.dismiss(orderly=orderly)

    def _vacate(self) -> None:
        try:
            self._dismiss(orderly=True)
        finally:
            reserved, self._placement = self._placement, None
            if reserved and self._connection and self._connection.alive:
                reserved.release()


def _driver_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "ray": ray.__version__, "pyarrow": pa.__version__}
    with contextlib.suppress(metadata.PackageNotFoundError):  # run from a source tree
        versions = {"rayreplay": metadata.version("rayreplay"), **versions}
    return versions
