"""Runs replays: starts the ranks, keeps them between replays, and replaces them when one is lost."""

import contextlib
import dataclasses
import itertools
import platform
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import pyarrow as pa
import ray

from rayreplay.cluster import environment
from rayreplay.cluster.actor_group import ActorGroup
from rayreplay.cluster.crash import Crash
from rayreplay.cluster.finished import FinishedCalls
from rayreplay.cluster.layout import NodeLayout, describe, wanted_layout
from rayreplay.cluster.losses import ActorLosses
from rayreplay.cluster.memory import check_buffers_fit
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.reservation import Reservation
from rayreplay.cluster.watchdog import WatchdogTimeout, hang_findings
from rayreplay.cluster.worker import ActorLost
from rayreplay.columns.tables import array
from rayreplay.errors import ReplayError
from rayreplay.findings import Finding
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.model.run_info import RankPlacement, RankSetup, Restart, RunInfo
from rayreplay.rank.contract import Settings
from rayreplay.rank.schedule import Schedule
from rayreplay.results.schema import RANK_ROWS
from rayreplay.units import first_few, plural, printable


@dataclass
class ReplayState:
    """One replay: what to run, where its rows go, and how far it has come. It outlives lost ranks."""

    plan: Plan
    settings: Settings
    on_rows: Callable[[pa.Table], None] = lambda rows: None
    """Takes the rows of finished group calls. All rows of a call come together, and only once."""
    on_restart: Callable[[], None] = lambda: None
    """Called when ranks have been lost, and again when new ones are about to continue the replay."""
    restarts: list[Restart] = field(default_factory=list)
    setup_s: float = 0.0
    execution_s: float = 0.0

    def __post_init__(self) -> None:
        self.schedule = Schedule(self.plan, include_faulty=self.settings.include_faulty)
        self.finished = FinishedCalls(
            array(self.schedule.calls, "call"), self.schedule.participants, self.settings.repeat
        )

    def resume(self, earlier: RunInfo, finished: pa.Table) -> None:
        """Continue an earlier run, whose finished calls are given as a table of `repeat` and `call`."""
        self.restarts = list(earlier.restarts)
        self.setup_s, self.execution_s = earlier.setup_s, earlier.execution_s
        self.finished.mark(finished)
        self.note_restart("resumed")

    def note_restart(self, reason: str) -> None:
        if self.finished.left:
            repeat, call = self.finished.rewind()
            self.restarts.append(Restart(repeat=repeat, call=call, reason=reason))


class Engine(contextlib.AbstractContextManager["Engine"]):
    """Keeps one `ActorGroup` running, from the first `prepare` or `run` until `close`.

    By default it reserves the nodes that each plan needs, and gives them back when it closes. Given a
    `reservation`, it starts its ranks there, on all the nodes or on the listed `nodes`, and leaves them held:

        with Reservation(options, progress) as reservation:
            reservation.acquire(layout)
            for library in ("/old/libnccl.so", "/new/libnccl.so"):
                with Engine(options.updated({"library": library}), progress, reservation) as engine:
                    rows = engine.measure(plan, settings)

    `nodes` are positions in `reservation.nodes`. With `gpus=[4, 5]` each of them takes at most two ranks,
    on those GPUs. Engines on different `nodes` can run at the same time, each in its own thread.
    """

    def __init__(
        self,
        options: Options,
        progress: Progress,
        reservation: Reservation | None = None,
        nodes: Sequence[int] | None = None,
        gpus: Sequence[int] = (),
    ) -> None:
        self.options = options
        self.progress = progress
        self.reservation = reservation or Reservation(options, progress)
        self.variables = environment.forwarded(options.env, share_gpu=options.share_gpu)
        self.crashes: list[Crash] = []
        """They stay here until the caller, having reported them, clears the list."""
        self.lost_nodes: dict[str, str] = {}
        """The host of each node that was lost while it had ranks, by Ray's id."""
        self._interrupted = threading.Event()
        self._owns_reservation = reservation is None
        self._nodes, self._gpus = nodes, gpus
        self._losses = ActorLosses()
        self._wanted: NodeLayout = ()
        self._ranks: ActorGroup | None = None
        self._setup: RankSetup | None = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def prepare(self, replay: ReplayState, *, check_memory: bool = True) -> None:
        """Start the ranks and create the communicators, unless they are there. `run` does this too."""
        self._with_restarts(replay, lambda: self._prepare(replay, check_memory=check_memory))

    def run(self, replay: ReplayState) -> list[Finding]:
        """Run a replay. Returns no findings if it finishes, and the `stuck` findings if it hangs.

        A rank that crashes is replaced, so the replay may well finish: look at `crashes` too.
        """
        restarts = len(replay.restarts)

        def attempt() -> None:
            ranks = self._prepare(replay, check_memory=True)
            if len(replay.restarts) > restarts:
                replay.on_restart()
            self._execute(ranks, replay)

        try:
            self._with_restarts(replay, attempt)
        except WatchdogTimeout as timeout:
            return hang_findings(replay.plan, timeout)
        return []

    def measure(self, plan: Plan, settings: Settings) -> pa.Table:
        """Run a plan and return its `RANK_ROWS`. A hang raises `ReplayError`."""
        rows = [RANK_ROWS.empty_table()]
        for finding in self.run(ReplayState(plan, settings, on_rows=rows.append)):
            raise ReplayError("\n".join([finding.message, *finding.details]))
        return pa.concat_tables(rows)

    def describe(self) -> RankSetup:
        """What the latest ranks ran on. No rank has started if every call of the replay was skipped."""
        return self._setup or RankSetup(
            backend="gpu" if self.reservation.backend == "gpu" else "cpu", shared_gpu=self.options.share_gpu
        )

    def library_log(self, rank: int) -> str:
        """What the library has logged on a rank since the last call. Empty if no ranks are running."""
        return self._ranks.library_log(rank) if self._ranks else ""

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the thread that runs the replay. Ctrl-C reaches only the main one."""
        self._interrupted.set()

    def close(self) -> None:
        try:
            self._stop_ranks(orderly=True)
        finally:
            if self._owns_reservation:
                self.reservation.close()

    def _with_restarts(self, replay: ReplayState, attempt: Callable[[], object]) -> None:
        """Whenever an actor is lost, make the attempt again with new ranks."""
        most = self.options.max_restarts
        for restart in itertools.count(1):
            try:
                if replay.finished.left:
                    attempt()
                return
            except ActorLost as lost:
                reason, evidence = self._note_losses(replay.plan, lost)
                if restart > most:
                    gave_up = f"Gave up after {plural(most, 'restart')} (--max-restarts)."
                    raise ReplayError("\n".join([reason, *evidence, gave_up])) from None
                self.progress.say("\n".join([f"Restart {restart} of at most {most}: {reason}", *evidence]))
                replay.note_restart(reason)
                replay.on_restart()

    def _note_losses(self, plan: Plan, lost: ActorLost) -> tuple[str, list[str]]:
        """Record a crash, or prepare to find other nodes. Returns what happened, and lines of evidence."""
        losses, self._losses = self._losses, ActorLosses()
        if losses.crashed:
            crash = Crash.of(plan, losses.crashed)
            self.crashes.append(crash)
            return printable(crash.finding.message), [f"  {line}" for line in crash.finding.details]
        self.lost_nodes |= losses.lost_nodes
        self.crashes[:] = [crash for crash in self.crashes if not crash.was_shutdown(losses.lost_nodes)]
        if self._owns_reservation:
            # Ray may list a placement group as complete for a while after one of its nodes has died.
            self.reservation.release()
        hosts = sorted(set(losses.lost_nodes.values()))
        return str(lost) + (f" (node lost: {first_few(hosts, 4)})" if hosts else ""), []

    def _prepare(self, replay: ReplayState, *, check_memory: bool) -> ActorGroup:
        began = time.perf_counter()
        options, schedule, settings = self.options, replay.schedule, replay.settings
        wanted = wanted_layout(replay.plan.ranks, per_node=options.gpus_per_node, share_gpu=options.share_gpu)
        if wanted != self._wanted or not self.reservation.connected:
            self._stop_ranks(orderly=True)
        ranks = self._ranks or self._start_ranks(wanted)
        if check_memory and (self.reservation.backend == "cpu" or settings.memory != "host"):
            free_bytes = [facts["free_bytes"] for facts in ranks.facts]
            check_buffers_fit(schedule.memory_bytes(settings), free_bytes, ranks.locations)
        with self._stopping_on_error():
            ranks.connect(schedule.communicators)
        self._note_transports(ranks.transports)
        replay.setup_s += time.perf_counter() - began
        return ranks

    def _start_ranks(self, wanted: NodeLayout) -> ActorGroup:
        if self._owns_reservation:
            self.reservation.acquire(wanted)
        self._wanted = wanted
        placement = self.reservation.place(wanted, self._nodes, self._gpus)
        ranks = self._ranks = ActorGroup(placement, self.options, self.progress, self._interrupted)
        with self._stopping_on_error():
            ranks.start(self.variables)

        layout = placement.layout
        hosts = [ranks.locations[node[0]].host for node in layout]
        count = plural(len(ranks.locations), f"{self.reservation.backend} rank")
        changed = "" if layout == wanted else f" (the cluster lacks room for {describe(wanted)})"
        self.progress.say(f"Placed {count} on {describe(layout, hosts)}{changed}")
        self._setup = dataclasses.replace(
            self.describe(),
            environment=ranks.facts[0]["environment"],
            versions=_driver_versions() | ranks.facts[0]["versions"],
            placement=tuple(
                RankPlacement(
                    rank=rank,
                    node=location.node,
                    host=location.host,
                    device=location.device,
                    gpu=facts["gpu"],
                    library=facts["library"],
                )
                for rank, (location, facts) in enumerate(zip(ranks.locations, ranks.facts, strict=True))
            ),
        )
        return ranks

    def _note_transports(self, transports: Mapping[int, str | None]) -> None:
        before = self.describe()
        if all(place.transport == transports.get(place.rank) for place in before.placement):
            return
        placement = [dataclasses.replace(one, transport=transports.get(one.rank)) for one in before.placement]
        self._setup = dataclasses.replace(before, placement=tuple(placement))
        if self._setup.socket_warning and not before.socket_warning:
            self.progress.say(f"Warning: {self._setup.socket_warning}")

    def _execute(self, ranks: ActorGroup, replay: ReplayState) -> None:
        finished = replay.finished
        settings = dataclasses.replace(replay.settings, start=finished.rewind())
        with self._stopping_on_error(), self.progress.bar(finished.total) as update:

            def on_rows(rows: list[pa.Table]) -> None:
                if rows and len(complete := finished.add(rows)):
                    replay.on_rows(complete)
                update(finished.done)

            began = time.perf_counter()
            try:
                ranks.run(replay.schedule, settings, on_rows)
            finally:
                replay.execution_s += time.perf_counter() - began
        if finished.left:
            raise ReplayError(f"the ranks ended after {finished.done:,} of {finished.total:,} group calls")

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Ranks that were interrupted disagree about which call comes next, so they are never used again."""
        try:
            yield
        except BaseException as error:
            try:
                if isinstance(error, ActorLost) and self._ranks:
                    self._losses = self._ranks.losses()
            finally:
                self._stop_ranks(orderly=False)
            raise

    def _stop_ranks(self, *, orderly: bool) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks and self.reservation.connected:
            ranks.stop(orderly=orderly)


def _driver_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "ray": ray.__version__, "pyarrow": pa.__version__}
    with contextlib.suppress(metadata.PackageNotFoundError):  # when run from a source tree
        versions = {"rayreplay": metadata.version("rayreplay"), **versions}
    return versions
