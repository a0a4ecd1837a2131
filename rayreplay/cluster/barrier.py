"""The barrier: a node's ranks meet in shared memory, and nodes meet through one Ray call each."""

import mmap
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from rayreplay.cluster.layout import NodeLayout
from rayreplay.rank.contract import Post, Stopped, Transport

_SLOT_WORDS = 16  # 128 bytes, so that no two ranks write to one cache line
_SPINS = range(200)  # about 5 µs
_YIELD_S = 0.02
_MIN_SLEEP_S, _MAX_SLEEP_S = 5e-5, 2e-3


class NodeBarrier:
    """Each rank counts its arrivals in a slot of its own, and reads the others' until they catch up.

    A slot has one writer and its value only grows, so nothing needs a lock or an atomic operation.
    """

    def __init__(self, name: str, index: int, parties: int, stop: threading.Event, *, spin: bool) -> None:
        """Map the shared memory called `name`, wait until all parties have done so, and delete its file."""
        self._stop = stop
        self._count = 0
        self._own = index * _SLOT_WORDS
        self._others = [other * _SLOT_WORDS for other in range(parties) if other != index]
        # With fewer cores than ranks, a spinning rank would keep the ranks that it waits for from running.
        self._spin = spin and parties <= len(os.sched_getaffinity(0))
        size_bytes = parties * _SLOT_WORDS * 8
        path = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir(), name)
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
                file.truncate(size_bytes)
                self._slots = memoryview(mmap.mmap(file.fileno(), size_bytes)).cast("q")
            self.wait()
        finally:
            path.unlink(missing_ok=True)

    def wait(self) -> None:
        slots = self._slots
        self._count = slots[self._own] = count = self._count + 1
        for other in self._others:
            if slots[other] < count:
                self._wait_for(other, count)

    def _wait_for(self, other: int, count: int) -> None:
        slots = self._slots
        if self._spin:
            for _ in _SPINS:
                if slots[other] >= count:
                    return
        began = time.perf_counter()
        while slots[other] < count:
            waited_s = time.perf_counter() - began
            if self._spin and waited_s < _YIELD_S:
                os.sched_yield()
            elif self._stop.is_set():
                raise Stopped
            else:
                time.sleep(min(max(waited_s / 16, _MIN_SLEEP_S), _MAX_SLEEP_S))


class BarrierMember(NamedTuple):
    """A rank's part in the barrier.

    The ranks of a group meet in shared memory, and its first rank then meets the other groups through Ray.
    A group is the ranks of one node, or a single rank with `--barrier ray`.
    """

    name: str
    """Equal for the ranks of one `ActorGroup`, and different for any other."""
    group: int
    groups: int
    local_rank: int
    group_size: int
    tight: bool
    """Ray is not involved: see `Barrier.tight`."""


def barrier_members(layout: NodeLayout, name: str, *, through_ray: bool) -> dict[int, BarrierMember]:
    """By rank."""
    groups = [(rank,) for node in layout for rank in node] if through_ray else layout
    tight = len(layout) == 1 and not through_ray
    return {
        rank: BarrierMember(name, group, len(groups), local_rank, len(ranks), tight)
        for group, ranks in enumerate(groups)
        for local_rank, rank in enumerate(ranks)
    }


class ClusterBarrier:
    """One rank's `Barrier`."""

    def __init__(
        self, member: BarrierMember, transport: Transport, stop: threading.Event, *, spin: bool
    ) -> None:
        self.tight = member.tight
        self.arrivals = 0
        """How often the rank has come to the barrier. The watchdog compares these to see who is missing."""
        self._member = member
        self._transport = transport
        self._stop = stop
        name = f"{member.name}-{member.group}"
        self._node = NodeBarrier(name, member.local_rank, member.group_size, stop, spin=spin)

    def wait(self) -> None:
        if self._stop.is_set():
            raise Stopped
        self.arrivals += 1
        self._node.wait()
        if not self.tight:
            if self._member.local_rank == 0:
                post = Post(("barrier", self.arrivals), None, self._member.groups, self._member.group, None)
                self._transport.exchange([post])
            self._node.wait()
