"""One generation of live actors, as the driver sees them. After any failure it can only be dismissed."""

import contextlib
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayreplay.cluster import environment
from rayreplay.cluster.barrier import Seat
from rayreplay.cluster.interrupts import deferred
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.rendezvous import Rendezvous
from rayreplay.cluster.request import Request
from rayreplay.cluster.reservation import Reservation
from rayreplay.cluster.watchdog import WatchdogTimeout
from rayreplay.cluster.worker import Lost, RankActor, Report, Role, Site
from rayreplay.errors import InputError, ReplayError
from rayreplay.findings import name_ranks
from rayreplay.rank.contract import LINE_UP_COMM, Membership, Position, Settings
from rayreplay.rank.schedule import Schedule

_POLL_S = 0.25
_POLLS_PER_S = 1000  # from all ranks together
_ROLL_CALL_S = 25.0  # Ray can take 15 s and more to give up on a node
_PARTING_S = 5.0
_MOST_AT_HUB = 1_000_000

Deliver = Callable[[list[pa.Table]], None]


class ActorGroup:
    def __init__(self, placement: Reservation, request: Request, progress: Progress) -> None:
        self.sites: list[Site] = []
        """By rank."""
        self.facts: list[dict[str, Any]] = []
        """By rank: what its backend says of itself, and its `environment`."""
        self.placement = placement
        self._request = request
        self._progress = progress
        self._gpu = placement.gpus_per_rank > 0
        name = f"rayreplay-{uuid.uuid4().hex}"
        self._seats = Seat.deal(placement.layout, name, through_ray=request.barrier == "ray")
        self._tight = self._seats[0].tight
        self._actors: list[Any] = []
        self._hub: Any = None
        self._roles: list[Role] = []
        self._members: dict[int, list[int]] = {}
        self._polls: dict[Any, int] = {}
        self._reports: dict[int, Report] = {}
        self._deliver: Deliver = lambda rows: None

    def start(self, variables: dict[str, str]) -> None:
        """Start an actor for each rank, all at once, and open their backends."""
        # Without a runtime environment Ray can hand out workers that it has already started.
        early = environment.read_at_launch(variables)
        options: dict[str, Any] = {"num_gpus": self.placement.gpus_per_rank}
        if early:
            options["runtime_env"] = {"env_vars": early}
        layout = self.placement.layout
        for bundle, node in enumerate(layout):
            self._actors += [self._launch(RankActor, bundle, **options) for _ in node]
        if not (self._gpu and self._tight):
            self._hub = self._launch(Rendezvous, 0, max_concurrency=_MOST_AT_HUB)
        found = iter(zip(self._locate(), self._actors, strict=True))

        # Ray gives out a node's GPUs in no particular order, so the ranks are dealt afterwards.
        dealt: dict[int, tuple[Site, Any]] = {}
        for node in layout:
            here = sorted((next(found) for _ in node), key=lambda pair: pair[0].device or 0)
            dealt |= zip(node, here, strict=True)
        self.sites = [dealt[rank][0] for rank in sorted(dealt)]
        self._actors = [dealt[rank][1] for rank in sorted(dealt)]
        self._roles = [
            Role(
                rank=rank,
                gpu=self._gpu,
                share_gpu=self._request.share_gpu,
                library=self._request.library,
                variables=variables,
                hub=self._hub,
                seat=self._seats[rank],
            )
            for rank in sorted(dealt)
        ]
        self._open()

    def connect(self, communicators: pa.Table) -> None:
        """Create the communicators that are not there yet."""
        wanted = dict(zip(communicators["comm"].to_pylist(), communicators["ranks"].to_pylist(), strict=True))
        if self._gpu and not self._tight:
            wanted[LINE_UP_COMM] = list(range(len(self._actors)))
        if any(self._members.get(comm, ranks) != ranks for comm, ranks in wanted.items()):
            self._open()  # another trace gives the same number to other members
        new = {comm: ranks for comm, ranks in wanted.items() if comm not in self._members}
        firsts: dict[int, list[int]] = {}
        for comm, ranks in new.items():
            firsts.setdefault(ranks[0], []).append(comm)
        made = self._set_up("unique_ids", firsts, "making the communicators' IDs")
        ids = {comm: unique_id for some in made.values() for comm, unique_id in some.items()}
        memberships: dict[int, list[Membership]] = {}
        for comm, ranks in new.items():
            for comm_rank, rank in enumerate(ranks):
                memberships.setdefault(rank, []).append(Membership(comm, len(ranks), comm_rank, ids[comm]))
        self._set_up("connect", memberships, "creating communicators")
        self._members |= new

    def run(self, schedule: Schedule, settings: Settings, deliver: Deliver, timeout_s: float) -> None:
        """Run a schedule to its end, or raise `WatchdogTimeout`, `Lost`, or a rank's own error."""
        self._deliver = deliver
        for rank, actor in enumerate(self._actors):
            actor.run.remote(schedule.for_rank(rank), settings)
        try:
            self._supervise(set(range(len(self._actors))), timeout_s)
        finally:
            self._deliver = lambda rows: None

    def dismiss(self, *, orderly: bool) -> None:
        """Let the ranks end their communicators, then kill every actor, whatever it is doing."""
        try:
            with contextlib.suppress(ray.exceptions.RayError):
                if orderly:
                    for actor in self._actors:
                        actor.close.remote()
                    last = [actor.poll.remote(_PARTING_S) for actor in self._actors]
                    reports = ray.get(last, timeout=_PARTING_S)
                    self._progress.relay("".join(report.output for report in reports))
                elif self.sites:
                    last = [actor.abort.remote() for actor in self._actors]
                    ray.wait(last, num_returns=len(last), timeout=_PARTING_S)
        finally:
            for actor in [*self._actors, *([self._hub] if self._hub else [])]:
                ray.kill(actor)
            self._actors, self._hub, self._roles = [], None, []

    def _launch(self, kind: type, bundle: int, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.placement.group, bundle)
        # Ray would otherwise report each of the many polls and exchanges to its head.
        options |= {"num_cpus": 0, "scheduling_strategy": strategy, "enable_task_events": False}
        return ray.remote(kind).options(**options).remote()

    def _locate(self) -> list[Site]:
        try:
            asked = [actor.site.remote() for actor in self._actors]
            return ray.get(asked, timeout=self._request.setup_timeout)
        except ray.exceptions.GetTimeoutError:
            raise ReplayError(
                f"Ray did not start the ranks within {self._request.setup_timeout:g} s (--setup-timeout)"
            ) from None
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayActorError) and not error.actor_init_failed:
                raise Lost(f"an actor was lost while starting: {_cause(error)}") from None
            raise ReplayError(
                f"the ranks cannot start: {_cause(error)}\nEvery node needs the same rayreplay, Ray and "
                "Python as the driver. `rayreplay doctor` compares them."
            ) from None

    def _open(self) -> None:
        self._members = {}
        self.facts = list(self._set_up("open", dict(enumerate(self._roles)), "loading the backend").values())

    def _set_up(self, method: str, arguments: Mapping[int, Any], doing: str) -> dict[int, Any]:
        for rank, argument in arguments.items():
            getattr(self._actors[rank], method).remote(argument)
        try:
            self._supervise(set(arguments), self._request.setup_timeout)
        except WatchdogTimeout as standstill:
            raise ReplayError(standstill.describe_set_up(doing)) from None
        return {rank: self._reports[rank].result for rank in arguments}

    def _supervise(self, busy: set[int], timeout_s: float) -> None:
        """Poll until the ranks are done. The watchdog's clock starts anew whenever any of them moves."""
        self._reports, self._polls = {}, {}
        poll_s = max(_POLL_S, len(busy) / _POLLS_PER_S)
        moved = time.monotonic()
        with deferred() as interrupt:
            while busy:
                if self._poll(busy, poll_s, deadline_s=2 * poll_s):
                    moved = time.monotonic()
                if interrupt.pending:
                    self._poll(busy, 0, deadline_s=poll_s)
                    raise KeyboardInterrupt
                if any(report.error for report in self._reports.values()):
                    self._roll_call()
                    raise self._failure()
                busy -= {rank for rank, report in self._reports.items() if report.done}
                preparing = any(report.position.phase == "prepare" for report in self._reports.values())
                limit_s = max(timeout_s, self._request.setup_timeout) if preparing else timeout_s
                if busy and time.monotonic() - moved > limit_s:
                    if self._roll_call():
                        moved = time.monotonic()
                    else:
                        raise self._standstill(busy, limit_s)

    def _poll(self, ranks: set[int], wait_s: float, *, deadline_s: float) -> bool:
        """One round of reports. A rank that is slow to answer is not asked again. True if any rank moved."""
        for rank in ranks - set(self._polls.values()):
            self._polls[self._actors[rank].poll.remote(wait_s)] = rank
        answered, _ = ray.wait(list(self._polls), num_returns=len(self._polls), timeout=deadline_s)
        moved, rows, lost = False, [], {}
        for poll in answered:
            rank = self._polls.pop(poll)
            try:
                report: Report = ray.get(poll)
            except ray.exceptions.RayTaskError as error:
                raise ReplayError(f"{self._who([rank])}: {_cause(error)}") from None
            except ray.exceptions.RayError as error:
                lost[rank] = _cause(error)
                continue
            before = self._reports.get(rank)
            moved |= report.rows is not None or _state(report) != (before and _state(before))
            rows += [report.rows] if report.rows is not None else []
            self._reports[rank] = report._replace(rows=None)
            if report.output:
                self._progress.relay(report.output)
        self._deliver(rows)
        if lost:
            raise Lost(f"{self._who(list(lost))} was lost: {lost[min(lost)]}")
        return moved

    def _roll_call(self) -> bool:
        """Before anyone is blamed, find out whether an actor has died. True if any rank moved."""
        moved = self._poll(set(self._reports), 0, deadline_s=_ROLL_CALL_S)
        if self._hub:
            try:
                ray.get(self._hub.ping.remote(), timeout=_ROLL_CALL_S)
            except ray.exceptions.RayError as error:
                raise Lost(f"the actor that connects the ranks was lost: {_cause(error)}") from None
        return moved

    def _standstill(self, busy: set[int], limit_s: float) -> WatchdogTimeout:
        ranks = range(len(self._actors))
        reports = [self._reports.get(rank) for rank in ranks]
        return WatchdogTimeout(
            waited_s=limit_s,
            positions=[report.position if report else Position("idle") for report in reports],
            arrivals=[report.arrivals if report else 0 for report in reports],
            busy=frozenset(busy),
            silent=frozenset(self._polls.values()),
            hosts=[site.host for site in self.sites],
        )

    def _failure(self) -> Exception:
        """The ranks' errors as one, with the ranks that say the same named together."""
        errors = {rank: report.error for rank, report in sorted(self._reports.items()) if report.error}
        for error in errors.values():
            if isinstance(error, Lost):
                return error
        by_text: dict[str, list[int]] = {}
        for rank, error in errors.items():
            by_text.setdefault(str(error), []).append(rank)
        lines = []
        for text, ranks in list(by_text.items())[:4]:
            position = self._reports[ranks[0]].position
            inside = position.phase in ("warmup", "replay") and position.call >= 0
            lines.append(f"{self._who(ranks)}{f', in group call {position.call}' if inside else ''}: {text}")
        refused = all(isinstance(error, InputError) for error in errors.values())
        return (InputError if refused else ReplayError)("\n".join(lines))

    def _who(self, ranks: list[int]) -> str:
        hosts = list(dict.fromkeys(self.sites[rank].host for rank in sorted(ranks)))
        return f"{name_ranks(ranks)} on {', '.join(hosts[:3])}{' and others' if hosts[3:] else ''}"


def _state(report: Report) -> tuple[Position, int, bool]:
    return report.position, report.arrivals, report.done


def _cause(error: BaseException) -> str:
    """The last line of Ray's long message, which is the one that says why."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[-1] if lines else type(error).__name__).partition(" Worker exit detail")[0][:300]
