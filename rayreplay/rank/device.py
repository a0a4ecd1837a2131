"""One GPU through CuPy, with the few calls that CuPy lacks. All that differs by vendor is here."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

import numpy as np
import psutil

from rayreplay.errors import InputError, ReplayError
from rayreplay.model.options import Memory
from rayreplay.rank.data import Fp8
from rayreplay.units import format_size

_PORTABLE_AND_MAPPED = 0x1 | 0x2
_HIP_COHERENT = 0x40000000  # without it, a running kernel need not see what the host writes
_HIP_FINE_GRAINED = 0x1
_ATTACH_GLOBAL = 0x1
_RECORD_EXTERNAL = 0x1
_HIP_NO_SYSTEM_FENCE = 0x20000000  # hipEventDisableSystemFence
_HIP_WALL_CLOCK_RATE = 10017  # hipDeviceAttributeWallClockRate, in kHz


Launch = Callable[..., None]


class Allocation(NamedTuple):
    address: int
    size_bytes: int
    memory: Memory


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            reason = "it is not installed"
            remedy = "install rayreplay's extra `rocm`, `cuda12` or `cuda13` on every GPU node"
        else:
            reason = str(error.__cause__ or error)  # CuPy wraps the loader's words in a page of advice
            remedy = "start Ray with the lib folder of ROCm 7, or of CUDA, on LD_LIBRARY_PATH"
        raise ReplayError(
            f"cannot import CuPy ({reason}): {remedy}, or rehearse with --backend cpu"
        ) from None
    return cupy


def fp8_encoding(architecture: str) -> Fp8:
    """What the library means by its fp8 types. RCCL uses FNUZ on MI300, and in software on older GPUs."""
    return "ocp" if architecture.startswith(("sm_", "gfx950", "gfx12")) else "fnuz"


class Device:
    """Selects the GPU for the calling thread."""

    def __init__(self, ordinal: int) -> None:
        self.cupy = import_cupy()
        self.runtime = self.cupy.cuda.runtime
        self.rocm = bool(self.runtime.is_hip)
        self.ordinal = ordinal
        try:
            self.select()
            properties = self.runtime.getDeviceProperties(ordinal)
        except self.runtime.CUDARuntimeError as error:
            raise ReplayError(f"cannot use GPU {ordinal} ({error}): see `rayreplay doctor`") from None
        self.name: str = properties["name"].decode()
        self.processors: int = properties["multiProcessorCount"]
        self.architecture: str = (
            properties["gcnArchName"].decode().split(":")[0]
            if self.rocm
            else f"sm_{properties['major']}{properties['minor']}"
        )

    def select(self) -> None:
        self.runtime.setDevice(self.ordinal)

    def versions(self) -> dict[str, str]:
        code = self.runtime.runtimeGetVersion()
        if self.rocm:
            platform = {"hip": f"{code // 10_000_000}.{code // 100_000 % 100}"}
        else:
            platform = {"cuda": f"{code // 1000}.{code % 1000 // 10}"}
        return {"cupy": self.cupy.__version__, **platform, "driver": str(self.runtime.driverGetVersion())}

    def free_bytes(self) -> int:
        return self.runtime.memGetInfo()[0]

    def ticks_per_us(self) -> float:
        """The rate of the timer in clock.cu. NVIDIA's counts nanoseconds, and AMD's depends on the GPU."""
        if not self.rocm:
            return 1000.0
        rate_khz = c_int()
        query = self._vendor_function("hipDeviceGetAttribute", POINTER(c_int), c_int, c_int)
        if query(ctypes.byref(rate_khz), _HIP_WALL_CLOCK_RATE, self.ordinal) or rate_khz.value <= 0:
            raise ReplayError("HIP does not give the rate of this GPU's wall clock, which --mode paced needs")
        return rate_khz.value / 1000

    def allocate(self, size_bytes: int, memory: Memory) -> Allocation:
        if memory == "fine" and not self.rocm:
            raise InputError("--memory fine is AMD's fine-grained memory, which NVIDIA GPUs lack")
        # Asking for more managed memory than is free would succeed, and then thrash or hang the GPU.
        free = psutil.virtual_memory().available if memory == "host" else self.free_bytes()
        try:
            if size_bytes <= free:
                return Allocation(self._allocate(size_bytes, memory), size_bytes, memory)
            reason = f"{format_size(free)} is free"
        except self.runtime.CUDARuntimeError as error:
            reason = str(error)
        raise ReplayError(
            f"buffers of {format_size(size_bytes)} do not fit in {memory} memory ({reason}): "
            "cap them with --max-bytes"
        )

    def free(self, allocation: Allocation) -> None:
        (self.runtime.freeHost if allocation.memory == "host" else self.runtime.free)(allocation.address)

    def shared_words(self, *shape: int) -> np.ndarray:
        """Zeroed uint64 that the host and running kernels both see. They last as long as the process."""
        words = int(np.prod(shape))
        address = self.runtime.hostAlloc(8 * words, _PORTABLE_AND_MAPPED | _HIP_COHERENT * self.rocm)
        shared = np.frombuffer(memoryview((ctypes.c_uint64 * words).from_address(address)), np.uint64)
        shared[...] = 0
        return shared.reshape(shape)

    def timing_event(self) -> int:
        """A new event, which lasts as long as the process.

        By default HIP writes back and invalidates the caches at each event, and that would be timed as part
        of the call. No fence is needed here: the kernels fence what they write for the host themselves.
        """
        return self.runtime.eventCreateWithFlags(_HIP_NO_SYSTEM_FENCE * self.rocm)

    def launcher(self, kernel: Any, grid: tuple[int, ...], block: int, stream: int, arity: int) -> Launch:
        """A launch of a CuPy kernel with 64-bit arguments, at half the cost of CuPy's general one."""
        name = "hipModuleLaunchKernel" if self.rocm else "cuLaunchKernel"
        function = getattr(_vendor_library(self.rocm), name)
        words: Any = (ctypes.c_uint64 * arity)()
        pointers = (c_void_p * arity)(*(ctypes.addressof(words) + 8 * index for index in range(arity)))
        sizes = [int(size) for size in (*(*grid, 1, 1)[:3], block, 1, 1)]
        fixed = (c_void_p(kernel.ptr), *sizes, 0, c_void_p(stream), pointers, None)

        def launch(*arguments: int) -> None:
            words[:] = arguments
            if status := function(*fixed):
                raise ReplayError(f"{name} failed with error {status}")

        return launch

    def record_in_graph(self, event: int, stream: int) -> None:
        """Record an event during a capture so that each launch of the graph times it."""
        name = "hipEventRecordWithFlags" if self.rocm else "cuEventRecordWithFlags"
        if status := self._vendor_function(name, c_void_p, c_void_p, c_uint)(event, stream, _RECORD_EXTERNAL):
            raise ReplayError(f"{name} failed with error {status}: leave out --graph")

    def _allocate(self, size_bytes: int, memory: Memory) -> int:
        if memory == "coarse":
            return self.runtime.malloc(size_bytes)
        if memory == "host":
            return self.runtime.hostAlloc(size_bytes, _PORTABLE_AND_MAPPED)
        if memory == "managed":
            return self.runtime.mallocManaged(size_bytes, _ATTACH_GLOBAL)
        address = c_void_p()
        allocate = self._vendor_function("hipExtMallocWithFlags", POINTER(c_void_p), c_size_t, c_uint)
        if status := allocate(ctypes.byref(address), size_bytes, _HIP_FINE_GRAINED):
            raise self.runtime.CUDARuntimeError(status)
        return address.value or 0

    def _vendor_function(self, name: str, *types: Any) -> Callable[..., int]:
        function = _vendor_library(self.rocm)[name]
        function.argtypes = types
        return function


@functools.cache
def _vendor_library(rocm: bool) -> ctypes.CDLL:
    """The library that CuPy has loaded already."""
    return ctypes.CDLL("libamdhip64.so.7" if rocm else "libcuda.so.1")
