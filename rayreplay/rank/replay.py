"""What all modes share: one rank's pass through one schedule."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from rayreplay.columns.tables import array
from rayreplay.rank.backend import MAIN, Backend
from rayreplay.rank.collector import RowCollector
from rayreplay.rank.contract import Barrier, Position, Settings, Stopped
from rayreplay.rank.program import programs
from rayreplay.rank.schedule import RankSchedule

GATED_LAUNCHES = 256
"""More than this could fill the driver's queue, and block the host behind its own gate."""
POLL_S = 0.05
_GRAPHS_KEPT = 256


class RankState:
    """What other threads see of a rank, and how they stop it."""

    def __init__(self) -> None:
        self.position = Position("idle")
        self.stop = threading.Event()


@dataclass
class RankReplay:
    schedule: RankSchedule
    settings: Settings
    backend: Backend
    barrier: Barrier
    collector: RowCollector
    state: RankState

    def __post_init__(self) -> None:
        schedule, settings = self.schedule, self.settings
        self.pool_bytes = schedule.pool_bytes(settings)
        self.program = programs(schedule.tasks, self.backend)
        self.calls: list[int] = array(schedule.calls, "call").tolist()
        self.shapes: list[int] = array(schedule.calls, "shape").tolist()
        self.logged = array(schedule.calls, "logged")
        self.operations = schedule.calls["operations"].combine_chunks()
        # A call that was not warmed up may block the host while it connects, so no gate can hold it.
        self.warm: list[bool] = (~array(schedule.calls, "faulty") & (settings.warmup > 0)).tolist()
        self._graphs: dict[int | None, Callable[[], None]] = {}

    def rounds(self) -> list[tuple[int, int]]:
        """Each repetition that is left, with the first call to run in it."""
        first, call = self.settings.start
        return [(repeat, call if repeat == first else 0) for repeat in range(first, self.settings.repeat)]

    def meet(self) -> float:
        """Pass the barrier, and return how many microseconds that took."""
        before = time.perf_counter()
        self.barrier.wait()
        return (time.perf_counter() - before) * 1e6

    def graph(self, shape: int | None, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A launch of `enqueue` as a graph, good until the next is asked for.

        All ranks must capture together, so what is kept depends on `shape` alone. The launch does not own
        its graph: a traceback would keep it alive past `close`.
        """
        key = shape if shape is not None and shape < _GRAPHS_KEPT else None
        self._graphs.pop(None, None)
        if key not in self._graphs:
            self._graphs[key] = self.backend.capture(enqueue)
        return lambda: self._graphs[key]()

    def wait(self, event: int) -> None:
        """Wait for the device. The supervisor owns the deadline, and ends the wait by stopping the rank."""
        while not self.backend.wait(event, POLL_S):
            self.raise_if_stopped()
        self.raise_if_stopped()  # an aborted call reaches its event too

    def wait_held(self) -> None:
        while not self.backend.wait_held(POLL_S):
            self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.state.stop.is_set():
            raise Stopped

    def finish(self) -> None:
        """Wait for the last checks."""
        self.backend.mark(0, MAIN)
        self.wait(0)

    def close(self) -> None:
        """Drop the graphs: the library cannot abort or destroy a communicator that one of them uses."""
        self._graphs.clear()
