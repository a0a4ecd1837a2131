"""The cpu backend: a rehearsal in NumPy, with a thread for each stream. Its timings say nothing of GPUs."""

import concurrent.futures
import math
import os
import platform
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

from rayreplay.collectives import Func
from rayreplay.errors import InputError, ReplayError
from rayreplay.model.options import Memory
from rayreplay.model.task import Task, as_transfers
from rayreplay.rank.backend import COMPUTE, MAIN, TICKETS, Checker, Issue, OwnClock
from rayreplay.rank.contract import Membership, Stopped
from rayreplay.rank.cpu_library import CpuLibrary
from rayreplay.rank.data import CHECK_RESULT_WORDS, Regions
from rayreplay.units import format_size

_GATE_PATIENCE_S = 60.0
_LOAD_ELEMENTS = 1 << 18


class CpuBackend:
    """See `Backend`."""

    def __init__(self, library: CpuLibrary) -> None:
        self.fp8 = library.fp8
        self.check_results = np.zeros((TICKETS, 1 + CHECK_RESULT_WORDS), np.uint64)
        self.pool = np.zeros(0, np.uint8)
        self._library = library
        self._streams: defaultdict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._events: dict[int, Future] = {}
        self._held, self._released = threading.Event(), threading.Event()
        self._gate: Future | None = None
        self._error: Exception | None = None

    def describe(self) -> dict[str, Any]:
        return {
            "gpu": None,
            "library": None,
            "versions": {"python": platform.python_version(), "numpy": np.__version__},
            "free_bytes": psutil.virtual_memory().available + len(self.pool),
        }

    def unique_id(self) -> bytes:
        return os.urandom(16)

    def connect(self, membership: Membership) -> None:
        self._library.connect(membership)

    def reserve(self, size_bytes: int, memory: Memory) -> None:
        if memory not in ("coarse", "host"):
            raise InputError(f"the cpu backend has no {memory} memory: leave out --memory")
        if size_bytes > len(self.pool):
            try:
                self.pool = np.zeros(size_bytes, np.uint8)
            except MemoryError:
                raise ReplayError(
                    f"buffers of {format_size(size_bytes)} do not fit in memory: cap them with --max-bytes"
                ) from None

    def bind(self, group: Sequence[Task]) -> Issue:
        tasks = [
            part for task in group for part in (as_transfers(task) if task.func == Func.AllToAllv else [task])
        ]

        def issue(base: int, stream: int) -> None:
            posts = [self._library.enqueue(task) for task in tasks]
            self.submit(stream, lambda: self._library.run(tasks, posts, self.pool[base:]))

        return issue

    def checker(self, regions: Regions) -> Checker:
        return _CpuChecker(self, regions)

    def own_clock(self, *, load: bool) -> OwnClock:
        return _CpuClock(self, load)

    def submit(self, stream: int, work: Callable[[], Any]) -> Future:
        """Enqueue work. After a failure on any stream nothing more runs, and the waits raise it."""

        def guarded() -> Any:
            try:
                return None if self._error else work()
            except Exception as error:
                self._error = self._error or error
                return None

        return self._streams[stream].submit(guarded)

    def hold(self) -> None:
        held, released = self._held, self._released = threading.Event(), threading.Event()

        def gate() -> bool:
            held.set()
            return released.wait(_GATE_PATIENCE_S)

        self._gate = self.submit(MAIN, gate)

    def wait_held(self, timeout_s: float) -> bool:
        self._raise_failure()
        return self._held.wait(timeout_s)

    def release(self) -> None:
        self._released.set()

    def gave_up(self) -> bool:
        return self._gate is not None and self._gate.done() and not self._gate.result()

    def line_up(self) -> None:
        """Nothing: a trip through the transport would add as much skew as the barrier did."""

    def follow(self, stream: int, leader: int) -> None:
        self.submit(stream, self.submit(leader, time.perf_counter).result)

    def follow_event(self, stream: int, event: int) -> None:
        self.submit(stream, self._events[event].result)

    def reached(self, event: int) -> bool:
        done = self._events[event].done()
        self._raise_failure()
        return done

    def mark(self, event: int, stream: int) -> None:
        self._events[event] = self.submit(stream, time.perf_counter)

    def wait(self, event: int, timeout_s: float) -> bool:
        reached, _ = concurrent.futures.wait([self._events[event]], timeout_s)
        self._raise_failure()
        return bool(reached)

    def elapsed_us(self, start: int, end: int) -> float:
        return (self._events[end].result(0) - self._events[start].result(0)) * 1e6

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A CPU has no graphs, so the calls are issued anew each time."""
        return enqueue

    def abort(self) -> None:
        """Drop the queued work. Whoever owns the transport ends the exchanges in flight."""
        self._error = self._error or Stopped()
        self.release()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.shutdown(wait=False, cancel_futures=True)
        self.pool = np.zeros(0, np.uint8)

    def _raise_failure(self) -> None:
        if self._error:
            raise self._error


class _CpuClock:
    def __init__(self, backend: CpuBackend, load: bool) -> None:
        self._backend = backend
        self._values = np.zeros(_LOAD_ELEMENTS, np.float32) if load else None
        self._lock = threading.Lock()
        self._zero = -math.inf

    def set_back(self, own_us: float, stream: int) -> None:
        def set_back() -> None:
            with self._lock:
                self._zero = max(self._zero, time.perf_counter() - own_us / 1e6)

        self._backend.submit(stream, set_back)

    def spend(self, start_us: float, end_us: float) -> None:
        def spend() -> None:
            end = self._zero + end_us / 1e6
            while (left_s := end - time.perf_counter()) > 0:
                if self._values is None:
                    time.sleep(left_s)
                else:
                    np.cos(self._values, out=self._values)

        self._backend.submit(COMPUTE, spend)


class _CpuChecker:
    def __init__(self, backend: CpuBackend, regions: Regions) -> None:
        self._backend = backend
        self._regions = regions

    def fill(self, base: int, salt: int) -> None:
        self._backend.submit(MAIN, lambda: self._regions.fill(self._backend.pool[base:], salt))

    def fill_and_hold(self, base: int, salt: int) -> None:
        self.fill(base, salt)
        self._backend.hold()

    def check(self, base: int, salt: int, ticket: int) -> None:
        def check() -> None:
            row = self._backend.check_results[ticket % TICKETS]
            row[1:] = self._regions.check(self._backend.pool[base:], salt)
            row[0] = ticket

        self._backend.submit(MAIN, check)
