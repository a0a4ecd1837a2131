"""The actor that is one rank. Its work runs on a thread of its own, so that it can always be polled."""

import concurrent.futures
import os
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import ray

from rayreplay.cluster import environment, internals
from rayreplay.cluster.barrier import BarrierMember, ClusterBarrier
from rayreplay.cluster.rank_files import RankFiles, RecordingRunner
from rayreplay.cluster.rendezvous import RayTransport
from rayreplay.cluster.serialization import send_tables_without_pandas
from rayreplay.columns.no_pandas import leave_pandas_unloaded
from rayreplay.errors import InputError, RayReplayError, ReplayError
from rayreplay.model.options import Options
from rayreplay.rank.contract import Membership, Position, Settings, Stopped
from rayreplay.rank.library_log import LibraryLog
from rayreplay.rank.loading import open_backend
from rayreplay.rank.runner import Runner
from rayreplay.rank.schedule import RankSchedule


class ActorLost(Exception):
    """An actor or its node is gone. New ones may still finish the replay."""


class ActorLocation(NamedTuple):
    """Where Ray has put an actor."""

    node: str
    """Ray's ID of the node."""
    host: str
    device: int | None
    files: RankFiles
    low_priority: bool
    """Ray has started the process at a lower priority than its own."""


class RankConfig(NamedTuple):
    """What an actor must be told in order to become a rank."""

    rank: int
    device: int | None
    options: Options
    variables: dict[str, str]
    """`options.env`, and what the ranks inherit from the driver."""
    rendezvous: Any
    """The handle of the `Rendezvous` actor, or None where the ranks need none."""
    barrier: BarrierMember


class RankStatus(NamedTuple):
    """An actor's answer to a poll."""

    position: Position
    arrivals: int
    """How often the rank has come to the barrier."""
    silent_peers: tuple[int, ...]
    """Ranks on other nodes whose host has stopped answering this rank's connections."""
    rows: pa.Table | None
    """The rows of the calls that have finished since the last poll."""
    output: str
    """The library's debug lines, if the user asked for them."""
    done: bool
    """The work that was last begun has ended, with `result` or `error`."""
    result: Any
    error: Exception | None
    library_errors: list[str]
    """With an error: the lines of the library's log that may explain it."""


class RankActor:
    """`open`, `unique_ids`, `connect`, `run` and `close` return at once; `poll` tells how they went."""

    def __init__(self) -> None:
        send_tables_without_pandas()
        leave_pandas_unloaded()
        # The selected device and an open ncclGroupStart belong to a thread, so all work uses the same one.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "rank")
        self._work = self._thread.submit(lambda: None)
        # Ray may let an actor exit by itself, and then forgets its process. Python would wait there for a
        # thread that is stuck in a call, and keep the GPU for ever. `atexit` runs only after that wait.
        threading._register_atexit(os._exit, 0)  # type: ignore[attr-defined]
        self._stop = threading.Event()
        self._runner: Runner | None = None
        self._barrier: ClusterBarrier  # set by the first `open`
        self._has_barrier = False
        self._log: LibraryLog | None = None
        self._files = RankFiles.create(internals.log_folder())
        self._assigned_gpus = ray.get_gpu_ids()
        self._gpu = bool(self._assigned_gpus)
        self._mask_variable = _show_all_gpus() if self._gpu else None

    def location(self) -> ActorLocation:
        device = None
        if self._gpu:
            device = environment.device_ordinal(self._assigned_gpus[0], os.environ, self._mask_variable)
        node, host = ray.get_runtime_context().get_node_id(), socket.gethostname()
        own_nice, rays_nice = (os.getpriority(os.PRIO_PROCESS, pid) for pid in (0, os.getppid()))
        return ActorLocation(node, host, device, self._files, low_priority=own_nice > rays_nice)

    def open(self, config: RankConfig) -> None:
        """Open the backend anew, with no communicators. The result describes the device and settings."""
        self._begin(lambda: self._open(config))

    def unique_ids(self, comms: list[int]) -> None:
        self._begin(lambda: {comm: self._backend.unique_id() for comm in comms})

    def connect(self, memberships: list[Membership]) -> None:
        """The result is the library's transport, if its log names one."""
        self._begin(lambda: self._connect(memberships))

    def run(self, schedule: RankSchedule, settings: Settings) -> None:
        self._begin(lambda: self._opened().run(schedule, settings, self._barrier))

    def close(self) -> None:
        self._begin(self._close_runner)

    def poll(self, wait_s: float) -> RankStatus:
        """Answer when the work ends, or after `wait_s`."""
        done = bool(concurrent.futures.wait([self._work], wait_s).done)
        error = self._work.exception() if done else None
        runner = self._runner
        rows = runner.drain() if runner else None
        return RankStatus(
            position=runner.position if runner else Position("idle"),
            arrivals=self._barrier.arrivals if self._has_barrier else 0,
            silent_peers=self._barrier.silent_peers() if self._has_barrier else (),
            rows=rows or None,
            output=self._log.lines_to_relay() if self._log else "",
            done=done,
            result=self._work.result() if done and not error else None,
            error=_for_driver(error) if error else None,
            library_errors=self._log.errors() if error and self._log else [],
        )

    def library_log(self) -> str:
        return self._log.unread_lines() if self._log else ""

    def abort(self) -> None:
        """End the waits and the calls in flight. The actor is of no further use."""
        self._stop.set()
        if self._runner:
            self._runner.abort()
        concurrent.futures.wait([self._work], 1)

    def _begin(self, work: Callable[[], Any]) -> None:
        if self._log:
            self._log.skip_old_errors()
        self._work = self._thread.submit(work)

    def _connect(self, memberships: list[Membership]) -> str | None:
        self._opened().connect(memberships)
        return self._log.transport() if self._log else None

    def _opened(self) -> Runner:
        if self._runner is None:
            raise ReplayError("the rank has not been opened")
        return self._runner

    def _close_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def _open(self, config: RankConfig) -> dict[str, Any]:
        transport = RayTransport(config.rendezvous, self._stop)
        if not self._has_barrier:
            self._barrier = ClusterBarrier(config.barrier, transport, self._stop, spin=self._gpu)
            self._has_barrier = True
            self._set_variables(config)
        self._close_runner()
        self._backend = open_backend(config.rank, config.device, config.options.library, transport)
        self._runner = RecordingRunner(config.rank, self._backend, self._files)
        return {**self._backend.describe(), "environment": self._recorded, "barrier": self._barrier.info}

    def _set_variables(self, config: RankConfig) -> None:
        environment.apply(config.variables, gpu=self._gpu)
        self._recorded = environment.library_settings(os.environ)
        if config.options.share_gpu:
            # The library refuses two ranks on one GPU, unless it believes that they are on different hosts.
            os.environ["NCCL_HOSTID"] = f"{config.barrier.name}-{config.rank}"
        if self._gpu:
            self._log = LibraryLog(self._files.library_log)


def _show_all_gpus() -> str | None:
    """Undo Ray's hiding of the node's other GPUs, which would break peer-to-peer transfers.

    Ray has a variable for this, but a process must start with it. Setting it would keep Ray from using the
    workers that it has already started. Returns the name of the variable that Ray hides GPUs with.
    """
    if (found := internals.node_mask()) is None:
        return None
    name, mask = found
    if mask is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = mask
    return name


def _for_driver(error: BaseException) -> Exception:
    """The error as one of our own, which the driver can unpickle without CuPy."""
    if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ObjectLostError):
        return ActorLost("the actor that connects the ranks, or a buffer on its way, was lost")
    if isinstance(error, RayReplayError):
        return (InputError if isinstance(error, InputError) else ReplayError)(str(error))
    if isinstance(error, Stopped):
        return ReplayError("it was stopped")
    traceback.print_exception(error)  # into the rank's stderr file on its node
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return ReplayError(f"{type(error).__name__}: {error} ({os.path.basename(frame.filename)}:{frame.lineno})")
