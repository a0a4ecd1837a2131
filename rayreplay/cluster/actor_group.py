"""The driver's side of the ranks: starts their actors, polls them, and notices when they hang or die."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayreplay.cluster import environment
from rayreplay.cluster.barrier import barrier_members, fallback_note
from rayreplay.cluster.crash import lost_a_peer
from rayreplay.cluster.interrupts import deferred
from rayreplay.cluster.losses import ActorLosses, dead_nodes, find_losses, ray_reason
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.rendezvous import Rendezvous
from rayreplay.cluster.reservation import Placement
from rayreplay.cluster.watchdog import SetupTimeout, WatchdogTimeout
from rayreplay.cluster.worker import ActorLocation, ActorLost, RankActor, RankConfig, RankStatus
from rayreplay.errors import InputError, ReplayError
from rayreplay.findings import name_ranks
from rayreplay.model.options import Options
from rayreplay.rank.contract import LINE_UP_COMM, Membership, Position, Settings
from rayreplay.rank.schedule import Schedule
from rayreplay.units import printable

_POLL_S = 0.25
_POLLS_PER_S = 1000  # from all ranks together
_ALIVE_TIMEOUT_S = 25.0  # Ray can take 15 s and more to declare a node dead
_STOP_TIMEOUT_S = 5.0
_CHECK_NODES_S = 10.0
_MAX_CONCURRENCY = 1_000_000  # in effect no limit: each waiting rank keeps a call to the Rendezvous open

OnRows = Callable[[list[pa.Table]], None]


class ActorGroup:
    """An actor for each rank, all with one environment and library. After an error it cannot run again."""

    def __init__(
        self, placement: Placement, options: Options, progress: Progress, interrupted: threading.Event
    ) -> None:
        self.locations: list[ActorLocation] = []
        """By rank."""
        self.facts: list[dict[str, Any]] = []
        """By rank: the result of its backend's `describe`, and its `environment`."""
        self.transports: dict[int, str | None] = {}
        """By rank, once it has a communicator: how the library reaches other nodes."""
        self._placement = placement
        self._options = options
        self._progress = progress
        self._interrupted = interrupted
        self._gpu = placement.gpus_per_rank > 0
        name = f"rayreplay-{uuid.uuid4().hex}"
        self._barrier_members = barrier_members(placement.layout, name, through_ray=options.barrier == "ray")
        self._actors: list[Any] = []
        self._rendezvous: Any = None
        self._configs: dict[int, RankConfig] = {}
        self._comm_ranks: dict[int, list[int]] = {}
        self._polls: dict[Any, int] = {}
        self._statuses: dict[int, RankStatus] = {}
        self._lost: dict[int, Exception] = {}
        self._on_rows: OnRows = lambda rows: None

    def start(self, variables: dict[str, str]) -> None:
        """Start an actor for each rank, all at once, and open their backends."""
        layout, bundles = self._placement.layout, self._placement.bundles
        if not self._gpu or self._barrier_members[0].groups > 1:
            self._rendezvous = self._launch(Rendezvous, bundles[0], max_concurrency=_MAX_CONCURRENCY)
        # Without a runtime environment Ray can hand out workers that it has already started. So ranks get
        # one for their priority only if they turn out to need it: a process cannot raise its own priority.
        early = environment.read_at_launch(variables)
        locations = self._launch_ranks(early)
        if any(location.low_priority for location in locations):
            locations = self._launch_ranks(environment.NORMAL_PRIORITY | early)
        if any(location.low_priority for location in locations):
            self._progress.say("The ranks run at low priority. Start Ray with RAY_worker_niceness=0.")
        found = iter(zip(locations, self._actors, strict=True))

        # Ray assigns a node's GPUs in no particular order. Only now do the actors get their ranks, so that
        # a node's first rank has its first GPU.
        by_rank: dict[int, tuple[ActorLocation, Any]] = {}
        for node in layout:
            here = sorted((next(found) for _ in node), key=lambda pair: pair[0].device or 0)
            for index, gpu in enumerate(self._placement.gpus[: len(node)]):
                location, actor = here[index]
                here[index] = location._replace(device=gpu), actor
            by_rank |= zip(node, here, strict=True)
        self.locations = [by_rank[rank][0] for rank in sorted(by_rank)]
        self._actors = [by_rank[rank][1] for rank in sorted(by_rank)]
        self._configs = {
            rank: RankConfig(
                rank, location.device, self._options, variables, self._rendezvous, self._barrier_members[rank]
            )
            for rank, location in enumerate(self.locations)
        }
        self._open()
        if note := fallback_note(self.facts[0]["barrier"], [location.host for location in self.locations]):
            self._progress.say(note)

    def connect(self, communicators: pa.Table) -> None:
        """Create the communicators that are not there yet."""
        wanted = dict(zip(communicators["comm"].to_pylist(), communicators["ranks"].to_pylist(), strict=True))
        if self._gpu and not self.facts[0]["barrier"].tight:
            wanted[LINE_UP_COMM] = list(range(len(self._actors)))
        if any(self._comm_ranks.get(comm, ranks) != ranks for comm, ranks in wanted.items()):
            self._open()  # this plan uses a communicator's number for other ranks, so begin with none
        new = {comm: ranks for comm, ranks in wanted.items() if comm not in self._comm_ranks}
        firsts: dict[int, list[int]] = {}
        for comm, ranks in new.items():
            firsts.setdefault(ranks[0], []).append(comm)
        made = self._set_up("unique_ids", firsts, "making the communicators' IDs")
        ids = {comm: unique_id for some in made.values() for comm, unique_id in some.items()}
        memberships: dict[int, list[Membership]] = {}
        for comm, ranks in new.items():
            for comm_rank, rank in enumerate(ranks):
                memberships.setdefault(rank, []).append(Membership(comm, len(ranks), comm_rank, ids[comm]))
        self.transports |= self._set_up("connect", memberships, "creating communicators")
        self._comm_ranks |= new

    def run(self, schedule: Schedule, settings: Settings, on_rows: OnRows) -> None:
        """Run a schedule to its end, or raise `WatchdogTimeout`, `ActorLost`, or a rank's own error."""
        self._on_rows = on_rows
        for rank, actor in enumerate(self._actors):
            actor.run.remote(schedule.for_rank(rank), settings)
        self._supervise(set(range(len(self._actors))), settings.timeout)
        self._on_rows = lambda rows: None

    def library_log(self, rank: int) -> str:
        """What the library has logged on a rank since the last call. Empty if that rank does not answer."""
        try:
            return (
                ray.get(self._actors[rank].library_log.remote(), timeout=_ALIVE_TIMEOUT_S)
                if self._gpu
                else ""
            )
        except ray.exceptions.RayError:
            return ""

    def losses(self) -> ActorLosses:
        """After `ActorLost` and before `stop`: which ranks have crashed, or which nodes are gone."""
        if not self.locations:
            return ActorLosses(lost_nodes=dead_nodes(self._placement.hosts))
        return find_losses(self._actors, self.locations, self._lost)

    def stop(self, *, orderly: bool) -> None:
        """Let the ranks destroy their communicators, or else abort them. Then kill every actor."""
        try:
            with contextlib.suppress(ray.exceptions.RayError):
                if orderly:
                    for actor in self._actors:
                        actor.close.remote()
                    last = [actor.poll.remote(_STOP_TIMEOUT_S) for actor in self._actors]
                    statuses = ray.get(last, timeout=_STOP_TIMEOUT_S)
                    self._progress.relay("".join(status.output for status in statuses))
                elif self.locations:
                    last = [actor.abort.remote() for actor in self._actors]
                    ray.wait(last, num_returns=len(last), timeout=_STOP_TIMEOUT_S)
        finally:
            for actor in [*self._actors, *([self._rendezvous] if self._rendezvous else [])]:
                ray.kill(actor)

    def _launch(self, kind: type, bundle: int, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._placement.group, bundle)
        # Ray would otherwise report each of the many polls and exchanges to its head.
        options |= {"num_cpus": 0, "scheduling_strategy": strategy, "enable_task_events": False}
        return ray.remote(kind).options(**options).remote()

    def _launch_ranks(self, variables: dict[str, str]) -> list[ActorLocation]:
        """Start the actors with these variables, in place of any earlier ones, and ask where they are."""
        while self._actors:
            ray.kill(self._actors.pop())
        actor_options: dict[str, Any] = {"num_gpus": self._placement.gpus_per_rank}
        if variables:
            actor_options["runtime_env"] = {"env_vars": variables}
        for bundle, node in zip(self._placement.bundles, self._placement.layout, strict=True):
            self._actors += [self._launch(RankActor, bundle, **actor_options) for _ in node]
        try:
            asked = [actor.location.remote() for actor in self._actors]
            self._await_start(asked)
            return ray.get(asked, timeout=0)
        except ray.exceptions.GetTimeoutError:
            raise SetupTimeout(
                f"Ray did not start the ranks within {self._options.setup_timeout:g} s (--setup-timeout)"
            ) from None
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) and isinstance(error.cause, InputError):
                raise InputError(str(error.cause)) from None
            if isinstance(error, ray.exceptions.RayActorError) and not error.actor_init_failed:
                raise ActorLost(f"an actor was lost while starting: {ray_reason(error)}") from None
            raise ReplayError(
                f"the ranks cannot start: {ray_reason(error)}\nEvery node needs the same rayreplay, Ray and "
                "Python as the driver. `rayreplay doctor` compares them."
            ) from None

    def _await_start(self, asked: list[Any]) -> None:
        """Wait until all actors have answered, one has failed, or `--setup-timeout` is over."""
        began = checked = time.monotonic()
        while asked and time.monotonic() - began < self._options.setup_timeout:
            answered, asked = ray.wait(asked, num_returns=len(asked), timeout=_POLL_S)
            ray.get(answered)
            if self._interrupted.is_set():
                raise KeyboardInterrupt
            if time.monotonic() - checked > _CHECK_NODES_S:
                checked = time.monotonic()
                if dead_nodes(self._placement.hosts):  # Ray would wait for it to come back
                    raise ActorLost("the ranks cannot start")

    def _open(self) -> None:
        self._comm_ranks = {}
        self.facts = list(self._set_up("open", self._configs, "loading the backend").values())

    def _set_up(self, method: str, arguments: Mapping[int, Any], doing: str) -> dict[int, Any]:
        """Call a method of `RankActor` on some ranks, each with its argument, and return their results."""
        for rank, argument in arguments.items():
            getattr(self._actors[rank], method).remote(argument)
        try:
            self._supervise(set(arguments), self._options.setup_timeout)
        except WatchdogTimeout as timeout:
            raise SetupTimeout(timeout.describe_set_up(doing)) from None
        return {rank: self._statuses[rank].result for rank in arguments}

    def _supervise(self, busy: set[int], timeout_s: float) -> None:
        """Poll until the busy ranks are done. The timeout starts again whenever any rank makes progress."""
        self._statuses, self._polls = {}, {}
        poll_s = max(_POLL_S, len(busy) / _POLLS_PER_S)
        last_progress = time.monotonic()
        with deferred() as interrupt:
            while busy:
                if self._poll(busy, poll_s, deadline_s=2 * poll_s):
                    last_progress = time.monotonic()
                if interrupt.pending or self._interrupted.is_set():
                    self._poll(busy, 0, deadline_s=poll_s)
                    raise KeyboardInterrupt
                if any(status.error for status in self._statuses.values()):
                    self._check_alive()
                    raise self._failure()
                busy -= {rank for rank, status in self._statuses.items() if status.done}
                preparing = any(status.position.phase == "prepare" for status in self._statuses.values())
                limit_s = max(timeout_s, self._options.setup_timeout) if preparing else timeout_s
                if busy and time.monotonic() - last_progress > limit_s:
                    if self._check_alive():
                        last_progress = time.monotonic()
                    else:
                        raise self._watchdog_timeout(busy, limit_s)

    def _poll(self, ranks: set[int], wait_s: float, *, deadline_s: float) -> bool:
        """Poll each rank, unless its last poll is still unanswered. True if any rank made progress."""
        for rank in ranks - set(self._polls.values()):
            self._polls[self._actors[rank].poll.remote(wait_s)] = rank
        answered, _ = ray.wait(list(self._polls), num_returns=len(self._polls), timeout=deadline_s)
        progressed, rows = False, []
        for poll in answered:
            rank = self._polls.pop(poll)
            try:
                status: RankStatus = ray.get(poll)
            except ray.exceptions.RayTaskError as error:
                raise ReplayError(f"{self._name_ranks([rank])}: {ray_reason(error)}") from None
            except ray.exceptions.RayError as error:
                self._lost[rank] = error
                continue
            before = self._statuses.get(rank)
            progressed |= status.rows is not None or _state(status) != (before and _state(before))
            rows += [status.rows] if status.rows is not None else []
            self._statuses[rank] = status._replace(rows=None)
            if status.output:
                self._progress.relay(status.output)
        self._on_rows(rows)
        if self._lost:
            reason = ray_reason(self._lost[min(self._lost)])
            raise ActorLost(f"{self._name_ranks(list(self._lost))} was lost: {reason}")
        return progressed

    def _check_alive(self) -> bool:
        """Raise `ActorLost` if an actor has died. True if any rank made progress.

        A dead actor makes its peers hang or fail, so this comes before a hang or an error is reported.
        """
        # A poll that is still open may have been answered before the death, so a second one follows it.
        progressed = self._poll(set(self._statuses), 0, deadline_s=_ALIVE_TIMEOUT_S)
        if not self._polls:
            progressed |= self._poll(set(self._statuses), 0, deadline_s=_ALIVE_TIMEOUT_S)
        if self._rendezvous:
            try:
                ray.get(self._rendezvous.ping.remote(), timeout=_ALIVE_TIMEOUT_S)
            except ray.exceptions.RayError as error:
                raise ActorLost(f"the actor that connects the ranks was lost: {ray_reason(error)}") from None
        return progressed

    def _watchdog_timeout(self, busy: set[int], limit_s: float) -> WatchdogTimeout:
        ranks = range(len(self._actors))
        statuses = [self._statuses.get(rank) for rank in ranks]
        return WatchdogTimeout(
            waited_s=limit_s,
            positions=[status.position if status else Position("idle") for status in statuses],
            arrivals=[status.arrivals if status else 0 for status in statuses],
            silent_peers=[status.silent_peers if status else () for status in statuses],
            busy=frozenset(busy),
            unresponsive=frozenset(self._polls.values()),
            hosts=[location.host for location in self.locations],
        )

    def _failure(self) -> Exception:
        """The ranks' errors as one. Ranks with the same message share a line."""
        errors = {rank: status.error for rank, status in sorted(self._statuses.items()) if status.error}
        for error in errors.values():
            if isinstance(error, ActorLost):
                return error
        by_text: dict[str, list[int]] = {}
        for rank, error in errors.items():
            by_text.setdefault(str(error), []).append(rank)
        lines = []
        # A rank that only says that its peer has gone comes after the rank that says why.
        for text, ranks in sorted(by_text.items(), key=lambda item: lost_a_peer(item[0]))[:4]:
            position = self._statuses[ranks[0]].position
            inside = position.phase in ("warmup", "replay") and position.call >= 0
            where = f", in group call {position.call}" if inside else ""
            lines.append(f"{self._name_ranks(ranks)}{where}: {text}")
            lines += [f"  {printable(line)}" for line in self._statuses[ranks[0]].library_errors]
        refused = all(isinstance(error, InputError) for error in errors.values())
        return (InputError if refused else ReplayError)("\n".join(lines))

    def _name_ranks(self, ranks: list[int]) -> str:
        hosts = list(dict.fromkeys(self.locations[rank].host for rank in sorted(ranks)))
        return f"{name_ranks(ranks)} on {', '.join(hosts[:3])}{' and others' if hosts[3:] else ''}"


def _state(status: RankStatus) -> tuple[Position, int, bool]:
    return status.position, status.arrivals, status.done
