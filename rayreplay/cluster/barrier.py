"""The barrier: a node's ranks meet in shared memory, and nodes meet through one Ray call each."""

import mmap
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from typing_extensions import Self

from rayreplay.rank.contract import Post, Stopped, Transport

_SLOT_WORDS = 16  # 128 bytes, so that no two ranks write to one cache line
_SPINS = range(200)  # some 5 µs
_YIELD_S = 0.02
_SHORTEST_NAP_S, _LONGEST_NAP_S = 5e-5, 2e-3


class NodeBarrier:
    """Each rank counts its arrivals in a slot of its own, and reads the others' until they catch up.

    A slot has one writer and its value only grows, so nothing needs a lock or an atomic operation.
    """

    def __init__(self, name: str, index: int, parties: int, stop: threading.Event, *, spin: bool) -> None:
        """Map the memory called `name`. Returns when all parties have, and leaves no file behind."""
        self._stop = stop
        self._count = 0
        self._own = index * _SLOT_WORDS
        self._others = [other * _SLOT_WORDS for other in range(parties) if other != index]
        # A rank that spins on a core which another one needs only prolongs its own wait.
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
                time.sleep(min(max(waited_s / 16, _SHORTEST_NAP_S), _LONGEST_NAP_S))


class Seat(NamedTuple):
    """A rank's place at the barrier. Ranks of one party meet in memory, and its first goes on to Ray."""

    name: str
    """Unique to these ranks."""
    party: int
    parties: int
    place: int
    party_size: int
    tight: bool

    @classmethod
    def deal(cls, layout: Sequence[Sequence[int]], name: str, *, through_ray: bool) -> dict[int, Self]:
        """Each rank's seat."""
        parties = [(rank,) for node in layout for rank in node] if through_ray else layout
        tight = len(layout) == 1 and not through_ray
        return {
            rank: cls(name, party, len(parties), place, len(ranks), tight)
            for party, ranks in enumerate(parties)
            for place, rank in enumerate(ranks)
        }


class ClusterBarrier:
    """One rank's `Barrier`."""

    def __init__(self, seat: Seat, transport: Transport, stop: threading.Event, *, spin: bool) -> None:
        self.tight = seat.tight
        self.arrivals = 0
        """The watchdog compares these to see who has not come."""
        self._seat = seat
        self._transport = transport
        self._stop = stop
        self._node = NodeBarrier(f"{seat.name}-{seat.party}", seat.place, seat.party_size, stop, spin=spin)

    def wait(self) -> None:
        if self._stop.is_set():
            raise Stopped
        self.arrivals += 1
        self._node.wait()
        if not self.tight:
            seat = self._seat
            if seat.place == 0:
                self._transport.exchange(
                    [Post(("barrier", self.arrivals), None, seat.parties, seat.party, None)]
                )
            self._node.wait()
