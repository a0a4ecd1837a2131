"""A rank's own clock on a GPU. The kernels are in clock.cu."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rayreplay.rank.backend import COMPUTE
from rayreplay.rank.data import BLOCK
from rayreplay.rank.device import Allocation, Device

CLOCK_KERNELS = ("set_clock_back", "idle_until", "load_until")

_VECTOR_BYTES = 16
_BLOCKS_PER_PROCESSOR = 2
_LOAD_KERNEL_US = 250.0
"""A call that finds no room on the GPU gets it when a load kernel ends. So they are as short as a job's."""
_CALL_LAUNCH_US = 20.0
"""The load begins this much later, so that a call which has just been issued gets its processors first."""


class GpuClock:
    """See `OwnClock`. `stream` gives a stream's handle, and `load` is the buffer that the load works on."""

    def __init__(
        self,
        device: Device,
        kernels: Mapping[str, Any],
        stream: Callable[[int], int],
        load: Allocation | None,
    ) -> None:
        self._ticks_per_us = device.ticks_per_us()
        self._zero = device.cupy.asarray(np.zeros(1, np.uint64))
        self._address = self._zero.data.ptr
        self._set_back = functools.cache(
            lambda number: device.launcher(kernels["set_clock_back"], (1,), 1, stream(number), 2)
        )
        self._idle = device.launcher(kernels["idle_until"], (1,), 1, stream(COMPUTE), 2)
        grid = (_BLOCKS_PER_PROCESSOR * device.processors,)
        self._load = device.launcher(kernels["load_until"], grid, BLOCK, stream(COMPUTE), 4)
        self._buffer = (load.address, load.size_bytes // _VECTOR_BYTES) if load else None

    def set_back(self, own_us: float, stream: int) -> None:
        self._set_back(stream)(self._address, self._ticks(own_us))

    def spend(self, start_us: float, end_us: float) -> None:
        idle_us = min(start_us + _CALL_LAUNCH_US, end_us) if self._buffer else end_us
        self._idle(self._address, self._ticks(idle_us))
        if self._buffer:
            for left in reversed(range(math.ceil((end_us - idle_us) / _LOAD_KERNEL_US))):
                self._load(self._address, self._ticks(end_us - left * _LOAD_KERNEL_US), *self._buffer)

    def _ticks(self, own_us: float) -> int:
        return round(own_us * self._ticks_per_us)
