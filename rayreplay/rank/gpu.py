"""The gpu backend: CuPy for memory, streams, events and kernels, and NCCL or RCCL for the calls."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from rayreplay.collectives import DataType, Func, Op
from rayreplay.errors import ReplayError
from rayreplay.model.options import Memory
from rayreplay.model.task import Task
from rayreplay.rank import data
from rayreplay.rank.backend import MAIN, TICKETS, Checker, Issue, OwnClock
from rayreplay.rank.contract import LINE_UP_COMM, Membership
from rayreplay.rank.device import Allocation, Device, Launch, fp8_encoding
from rayreplay.rank.gpu_clock import CLOCK_KERNELS, GpuClock
from rayreplay.rank.nccl import Library, LibraryCall

SOURCE = data.KERNEL_SOURCE + "".join(
    resources.files("rayreplay.rank").joinpath(name).read_text() for name in ("gate.cu", "clock.cu")
)

_KERNELS = ("fill_regions", "check_regions", "gate", "publish", "fill_and_gate", "check_and_publish")
_MOST_FUSED_BLOCKS = 256  # about 1 MiB of buffers: see the end of gate.cu
_LOAD_BYTES = 512 << 20  # a power of two, and twice MI300X's largest cache
_RELEASED, _ARRIVED, _GAVE_UP = range(3)  # the gate's flags
_SPIN_S = 200e-6
_YIELD_S = 5e-3
_ABORT_S = 10.0
_NOT_READY = 600  # in CUDA and HIP alike


class GpuBackend:
    """See `Backend`."""

    def __init__(self, device: int, library: str | None) -> None:
        self._device = Device(device)
        self._library = Library(library, rocm=self._device.rocm)
        self.fp8 = fp8_encoding(self._device.architecture)
        cupy = self._cupy = self._device.cupy
        self._runtime = self._device.runtime
        self._streams: defaultdict[int, Any] = defaultdict(lambda: cupy.cuda.Stream(non_blocking=True))
        self._events: defaultdict[int, int] = defaultdict(self._device.timing_event)
        self._link = cupy.cuda.Event(disable_timing=True)
        # Never recorded: an event that was last recorded in a capture, as `_link` may be, cannot be queried.
        self._unused = cupy.cuda.Event(disable_timing=True)
        self._streams[MAIN].use()  # CuPy launches, copies and allocates on the current stream
        self._capturing = False

        self._kernels = self._compile()
        self._gate = self._launcher("gate", (1,), 1, arity=2)
        self._publish = self._launcher("publish", (1,), 1, arity=3)
        self._flags_array = self._device.shared_words(3)
        self._flags, self._flags_address = self._flags_array.data, self._flags_array.ctypes.data
        self._token = 0
        self.check_results = self._device.shared_words(TICKETS, 1 + data.CHECK_RESULT_WORDS)
        self._check_result = cupy.asarray(np.zeros(data.CHECK_RESULT_WORDS, np.uint64))
        self._finished_blocks = cupy.asarray(np.zeros(1, np.uint64))
        self._scratch = cupy.asarray(np.zeros(1, np.int32))
        self._pool = Allocation(0, 0, "coarse")
        self._load: Allocation | None = None

        self._comms: dict[int, int] = {}
        self._comms_lock = threading.Lock()
        self._premulsums: dict[tuple[int, DataType, bool], tuple[int, Any]] = {}
        self._line_up: LibraryCall | None = None
        self._aborted = False

        # A kernel's first launch loads it, which can wait for every kernel that is running, a gate too.
        self.hold()
        self.release()
        self._publish(self._check_result.data.ptr, self.check_results.ctypes.data, 0)

    def describe(self) -> dict[str, Any]:
        own = self._pool.size_bytes if self._pool.memory in ("coarse", "fine") else 0
        return {
            "gpu": self._device.name,
            "architecture": self._device.architecture,
            "library": self._library.path,
            "versions": {self._library.name.lower(): self._library.version, **self._device.versions()},
            "free_bytes": self._device.free_bytes() + own,
        }

    def unique_id(self) -> bytes:
        return self._library.unique_id()

    def connect(self, membership: Membership) -> None:
        comm = self._library.connect(membership.nranks, membership.unique_id, membership.comm_rank)
        with self._comms_lock:
            self._comms[membership.comm] = comm
        if membership.comm == LINE_UP_COMM:
            place = (LINE_UP_COMM, membership.comm_rank, membership.nranks)
            task = Task(Func.AllReduce, 1, DataType.int32, Op.sum, 0, *place, tag=0, send=0, recv=0)
            self._line_up = self._library.bind(task, comm, Op.sum)

    def reserve(self, size_bytes: int, memory: Memory) -> None:
        if size_bytes > self._pool.size_bytes or memory != self._pool.memory:
            self._free_pool()
            self._pool = self._device.allocate(size_bytes, memory)

    def bind(self, group: Sequence[Task]) -> Issue:
        calls = [self._library.bind(task, self._comms[task.comm], self._op(task)) for task in group]
        call = self._library.group(calls) if len(calls) > 1 or group[0].grouped else calls[0]
        pool, streams = self._pool.address, self._streams
        return lambda base, stream: call(pool + base, streams[stream].ptr)

    def checker(self, regions: data.Regions) -> Checker:
        return _GpuChecker(self, regions)

    def own_clock(self, *, load: bool) -> OwnClock:
        if load and not self._load:
            self._load = self._device.allocate(_LOAD_BYTES, "coarse")
        buffer = self._load if load else None
        return GpuClock(self._device, self._kernels, lambda stream: self._streams[stream].ptr, buffer)

    def hold(self) -> None:
        self._token += 1
        self._gate(self._flags_address, self._token)

    def wait_held(self, timeout_s: float) -> bool:
        flags, token = self._flags, self._token
        return flags[_ARRIVED] == token or self._poll(
            lambda: flags[_ARRIVED] == token, timeout_s, self._unused.ptr
        )

    def release(self) -> None:
        self._flags[_RELEASED] = self._token

    def gave_up(self) -> bool:
        return self._flags[_GAVE_UP] == self._token

    def line_up(self) -> None:
        if self._line_up:
            self._line_up(self._scratch.data.ptr, self._streams[MAIN].ptr)

    def follow(self, stream: int, leader: int) -> None:
        self._link.record(self._streams[leader])
        self._streams[stream].wait_event(self._link)

    def follow_event(self, stream: int, event: int) -> None:
        self._runtime.streamWaitEvent(self._streams[stream].ptr, self._events[event])

    def reached(self, event: int) -> bool:
        return self._runtime.eventQuery(self._events[event]) == 0

    def mark(self, event: int, stream: int) -> None:
        if self._capturing:
            self._device.record_in_graph(self._events[event], self._streams[stream].ptr)
        else:
            self._runtime.eventRecord(self._events[event], self._streams[stream].ptr)

    def wait(self, event: int, timeout_s: float) -> bool:
        query, pointer = self._runtime.eventQuery, self._events[event]
        return query(pointer) == 0 or self._poll(lambda: query(pointer) == 0, timeout_s, pointer)

    def elapsed_us(self, start: int, end: int) -> float:
        return self._runtime.eventElapsedTime(self._events[start], self._events[end]) * 1e3

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        main = self._streams[MAIN]
        main.begin_capture(self._runtime.streamCaptureModeRelaxed)
        self._capturing = True
        try:
            enqueue()
        except BaseException:
            # The library cannot abort a communicator that an open capture refers to.
            with contextlib.suppress(self._runtime.CUDARuntimeError):
                main.end_capture()
            raise
        finally:
            self._capturing = False
        graph = main.end_capture()
        return lambda: graph.launch(main)

    def abort(self) -> None:
        def abort_one(comm: int) -> None:
            self._device.select()
            self._library.abort(comm)

        self._aborted = True
        self.release()
        # All at once: aborting one communicator waits for the device, which another one may be holding.
        threads = [
            threading.Thread(target=abort_one, args=(comm,), daemon=True) for comm in self._take_comms()
        ]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _ABORT_S
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        for comm in self._take_comms():
            self._library.destroy(comm)
        if not self._aborted:  # freeing waits for the device, which may never answer again
            self._free_pool()
            load, self._load = self._load, None
            if load:
                self._device.free(load)

    def _compile(self) -> dict[str, Any]:
        try:
            module = self._cupy.RawModule(code=SOURCE)
            return {name: module.get_function(name).kernel for name in (*_KERNELS, *CLOCK_KERNELS)}
        except (self._cupy.cuda.compiler.CompileException, OSError, RuntimeError) as error:
            raise ReplayError(f"cannot compile the kernels ({error}): see `rayreplay doctor`") from None

    def _launcher(self, name: str, grid: tuple[int, ...] | None, block: int, *, arity: int) -> Launch:
        if grid is None:
            return lambda *arguments: None
        return self._device.launcher(self._kernels[name], grid, block, self._streams[MAIN].ptr, arity)

    def _op(self, task: Task) -> int:
        if task.op != Op.premulsum:
            return int(task.op)
        key = (task.comm, task.datatype, task.scalar_on_device)
        if key not in self._premulsums:
            scalar = np.frombuffer(data.premul_scalar(task.datatype, task.comm_rank, self.fp8), np.uint8)
            held: Any = self._cupy.asarray(scalar) if task.scalar_on_device else scalar
            address = held.data.ptr if task.scalar_on_device else scalar.ctypes.data
            op = self._library.premulsum(
                self._comms[task.comm], address, task.datatype, on_device=task.scalar_on_device
            )
            self._premulsums[key] = (op, held)
        return self._premulsums[key][0]

    def _poll(self, reached: Callable[[], bool], timeout_s: float, event: int) -> bool:
        """Spin, then yield, then sleep: ranks and the library's own threads may outnumber the cores.

        When the time is up, the communicators and `event` are asked for an error that explains it.
        """
        start = time.perf_counter()
        while not reached():
            waited = time.perf_counter() - start
            if waited > timeout_s:
                self._raise_async_errors(event)
                return False
            if waited > _YIELD_S:
                time.sleep(waited / 100)
            elif waited > _SPIN_S:
                os.sched_yield()
        return True

    def _raise_async_errors(self, event: int) -> None:
        with self._comms_lock:
            for comm in self._comms.values():
                self._library.raise_async_error(comm)
        status = self._runtime.eventQuery(event)
        if status not in (0, _NOT_READY):
            raise ReplayError(f"the GPU reported {self._runtime.CUDARuntimeError(status)}")

    def _take_comms(self) -> list[int]:
        with self._comms_lock:
            comms, self._comms = self._comms, {}
        return list(comms.values())

    def _free_pool(self) -> None:
        pool, self._pool = self._pool, Allocation(0, 0, "coarse")
        if pool.address:
            self._device.free(pool)


class _GpuChecker:
    def __init__(self, backend: GpuBackend, regions: data.Regions) -> None:
        self._fill = backend._launcher("fill_regions", regions.fill_grid, data.BLOCK, arity=3)
        self._check = backend._launcher("check_regions", regions.check_grid, data.BLOCK, arity=4)
        self._fill_and_gate = _fused(backend, "fill_and_gate", regions.fill_grid, arity=6)
        self._check_and_publish = _fused(backend, "check_and_publish", regions.check_grid, arity=7)
        self._backend = backend
        self._finished = backend._finished_blocks.data.ptr
        self._tables = backend._cupy.asarray(np.concatenate([regions.fill_table, regions.check_table]))
        self._fill_table = self._tables.data.ptr
        self._check_table = self._fill_table + regions.fill_table.nbytes
        self._pool = backend._pool.address
        self._check_result = backend._check_result.data.ptr
        self._rows, self._row_bytes = backend.check_results.ctypes.data, backend.check_results.strides[0]

    def fill(self, base: int, salt: int) -> None:
        self._fill(self._pool + base, self._fill_table, salt)

    def fill_and_hold(self, base: int, salt: int) -> None:
        backend = self._backend
        if self._fill_and_gate:
            backend._token += 1
            pool, table = self._pool + base, self._fill_table
            self._fill_and_gate(backend._flags_address, backend._token, pool, table, salt, self._finished)
        else:
            self.fill(base, salt)
            backend.hold()

    def check(self, base: int, salt: int, ticket: int) -> None:
        pool, table, result = self._pool + base, self._check_table, self._check_result
        row = self._rows + ticket % TICKETS * self._row_bytes
        if self._check_and_publish:
            self._check_and_publish(result, row, ticket, pool, table, salt, self._finished)
        else:
            self._check(pool, table, salt, result)
            self._backend._publish(result, row, ticket)


def _fused(backend: GpuBackend, name: str, grid: tuple[int] | None, *, arity: int) -> Launch | None:
    """A launch of two kernels in one, if the buffers are small enough for that to pay."""
    if grid is None or grid[0] > _MOST_FUSED_BLOCKS:
        return None
    return backend._launcher(name, grid, data.BLOCK, arity=arity)
