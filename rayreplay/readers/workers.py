"""Where the parts of an input are parsed: in threads, in processes on this machine, or on a cluster.

An input is cut into the same parts wherever they are parsed, and their results are used in order. So the
answer does not depend on the workers.
"""

import gc
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from subprocess import PIPE, Popen
from typing import Any, TypeVar

from rayreplay.errors import RayReplayError, ReplayError

_Part = TypeVar("_Part")
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

ShowProgress = Callable[[str, int, int | None], None]
"""Takes the name of a stage, how many of its parts are done, and their total if that is known."""

PROCESS_WORK_S = 0.5
"""A process takes about this long to start, so none is started for less work than that."""
_LEAST_WORK = 6
"""Processes are started only for so many times `PROCESS_WORK_S` in all. Below that they gain nothing."""
PART_TIMEOUT_S = 3600.0
"""The longest wait for one part. The slowest is a whole compressed file."""
TRIES = 4
"""How often a part is tried, if its process or node is lost each time."""
_MOST_THREADS = 4  # more would only wait for the interpreter's lock
_SERVE = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from rayreplay.columns.no_pandas import leave_pandas_unloaded; leave_pandas_unloaded(); "
    "from rayreplay.columns.allocator import reuse_freed_memory; reuse_freed_memory(); "
    "from rayreplay.readers.workers import serve; serve()"
)


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def outcome_of(function: Callable[[_Part], _Result], part: _Part) -> _Result | Exception:
    """The result, or the error in its place, so that an error crosses to another process as it is."""
    try:
        return function(part)
    except (RayReplayError, MemoryError) as error:
        return error


class Workers:
    """Uses this machine's cores. As a context manager, it ends the processes that it has started."""

    def __init__(self, show: ShowProgress = lambda *_: None) -> None:
        self.show = show
        self._cleanup = ExitStack()
        self._idle: SimpleQueue[_WorkerProcess] = SimpleQueue()
        self._processes = 0

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def map(
        self,
        function: Callable[[_Part], _Result],
        parts: Sequence[_Part],
        *,
        stage: str,
        work_s: float,
        threads: bool = False,
        local: bool = False,
    ) -> Iterator[_Result]:
        """The function's result for each part, in order. Only a few results are in memory at once.

        `work_s` is about how long all parts would take on one core. `threads` says that the function mostly
        runs in Arrow or NumPy, which release the interpreter's lock. `local` says that only this machine can
        read the parts.
        """
        self.show(stage, 0, len(parts))
        worth = int(work_s / PROCESS_WORK_S)
        # Threads start at once, and so they do as well as processes on twice as much work.
        if worth < _LEAST_WORK * (2 if threads else 1):
            worth = 0
        outcomes = self._outcomes(function, parts, min(worth, len(parts)), threads=threads, local=local)
        for done, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Exception):
                raise outcome
            self.show(stage, done, len(parts))
            yield outcome

    def _outcomes(
        self, function: Callable[[Any], Any], parts: Sequence[Any], worth: int, *, threads: bool, local: bool
    ) -> Iterator[Any]:
        """`worth` is the number of processes that the work is worth starting."""
        wanted = min(worth, cores())
        while wanted > 1 and wanted > self._processes:
            self._idle.put(process := _WorkerProcess())
            self._cleanup.callback(process.close)
            self._processes += 1
        if self._processes and len(parts) > 1:
            width, run = self._processes, partial(self._in_a_process, function)
        else:
            width = min(cores(), _MOST_THREADS, len(parts)) if threads else 1
            run = partial(outcome_of, function)
        if width <= 1:
            yield from map(run, parts)
            return
        pool = futures.ThreadPoolExecutor(width)
        try:
            yield from in_order(partial(pool.submit, run), futures.Future.result, parts, ahead=2 * width)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _in_a_process(self, function: Callable[[Any], Any], part: Any) -> Any:
        process = self._idle.get()  # there is one for each thread
        try:
            return process.run(function, part)
        finally:
            self._idle.put(process)


def in_order(
    submit: Callable[[_Part], _Task],
    fetch: Callable[[_Task, float], Any],
    parts: Sequence[_Part],
    *,
    ahead: int,
) -> Iterator[Any]:
    """The parts' results, with at most `ahead` more submitted than have been used."""
    running: deque[_Task] = deque()
    for number in range(len(parts)):
        while len(running) <= ahead and number + len(running) < len(parts):
            running.append(submit(parts[number + len(running)]))
        try:
            yield fetch(running.popleft(), PART_TIMEOUT_S)
        except (TimeoutError, futures.TimeoutError):  # they differ in Python 3.10
            raise ReplayError(f"a part of the input was not read within {PART_TIMEOUT_S:,.0f} s") from None


class _WorkerProcess:
    """A Python that runs `serve`, started on first use and again if it dies.

    `multiprocessing` does not fit a library. It either forks, which is unsafe once Arrow or Ray have
    threads, or it runs the caller's script a second time.
    """

    def __init__(self) -> None:
        self._process: Popen[bytes] | None = None
        self._closed = False

    def run(self, function: Callable[[Any], Any], part: Any) -> Any:
        for _ in range(TRIES):
            if self._closed:
                break
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                # In a session of its own, it does not get the terminal's Ctrl-C.
                process = self._process = self._process or Popen(
                    [sys.executable, "-c", _SERVE, *sys.path], stdin=PIPE, stdout=PIPE, start_new_session=True
                )
                assert process.stdin and process.stdout
                pickle.dump((function, part), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                return pickle.load(process.stdout)
            self._stop()
        return ReplayError(
            f"a process that was reading the input died {TRIES} times. The usual cause is a lack of memory"
        )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def close(self) -> None:
        self._closed = True
        self._stop()


def serve() -> None:
    """Runs each function that arrives on standard input, until the parent closes that or dies."""
    gc.freeze()  # so that the search for cycles leaves the modules alone
    gc.set_threshold(100_000)  # parsing makes many objects and few cycles
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(outcome_of(*pickle.load(sys.stdin.buffer)), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
