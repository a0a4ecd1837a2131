"""The barrier: a node's ranks meet in shared memory, and its first rank then meets the other nodes."""

import contextlib
import mmap
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rayreplay.cluster import links
from rayreplay.cluster.layout import NodeLayout
from rayreplay.cluster.rendezvous import RayTransport
from rayreplay.rank.contract import Stopped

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
        self.spin = spin and parties <= len(os.sched_getaffinity(0))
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

    def broadcast(self, value: int) -> int:
        """Wait for all parties, and return the value that the first one gave."""
        self._slots[self._own + 1] = value
        self.wait()
        first = self._slots[1]
        self.wait()
        return first

    def _wait_for(self, other: int, count: int) -> None:
        slots = self._slots
        if self.spin:
            for _ in _SPINS:
                if slots[other] >= count:
                    return
        began = time.perf_counter()
        while slots[other] < count:
            waited_s = time.perf_counter() - began
            if self.spin and waited_s < _YIELD_S:
                os.sched_yield()
            elif self._stop.is_set():
                raise Stopped
            else:
                time.sleep(min(max(waited_s / 16, _MIN_SLEEP_S), _MAX_SLEEP_S))


class BarrierMember(NamedTuple):
    """A rank's part in the barrier.

    The ranks of a group meet in shared memory, and its first rank then meets the other groups.
    A group is the ranks of one node, or a single rank with `--barrier ray`.
    """

    name: str
    """Equal for the ranks of one `ActorGroup`, and different for any other."""
    secret: bytes
    """What a node must know in order to connect to another. Unlike the name, it shows nowhere."""
    rank: int
    group: int
    groups: int
    local_rank: int
    group_size: int
    through_ray: bool


def barrier_members(layout: NodeLayout, name: str, *, through_ray: bool) -> dict[int, BarrierMember]:
    """By rank."""
    groups = [(rank,) for node in layout for rank in node] if through_ray else layout
    secret = secrets.token_bytes(32)
    return {
        rank: BarrierMember(name, secret, rank, group, len(groups), local_rank, len(ranks), through_ray)
        for group, ranks in enumerate(groups)
        for local_rank, rank in enumerate(ranks)
    }


class BarrierInfo(NamedTuple):
    """How the barrier's set-up went. All ranks give the same answer."""

    tight: bool
    """Ray has no part in a step: see `Barrier.tight`."""
    unreachable: tuple[int, int] | None
    """Two ranks whose nodes could not connect, which is why all nodes meet through Ray."""


def fallback_note(info: BarrierInfo, hosts: Sequence[str]) -> str | None:
    """What to tell the user if the nodes could not connect. `hosts` is by rank."""
    if info.unreachable is None:
        return None
    one, other = (f"{hosts[rank]} (rank {rank})" for rank in info.unreachable)
    return (
        f"note: {one} and {other} cannot connect to each other over TCP, so the nodes meet through Ray, "
        "which adds milliseconds to each step. A firewall between the nodes is the usual cause."
    )


class ClusterBarrier:
    """One rank's `Barrier`. All ranks create theirs together."""

    def __init__(
        self, member: BarrierMember, transport: RayTransport, stop: threading.Event, *, spin: bool
    ) -> None:
        self.arrivals = 0
        """How often the rank has come to the barrier. The watchdog compares these to see who is missing."""
        self._member = member
        self._transport = transport
        self._stop = stop
        name = f"{member.name}-{member.group}"
        self._node = NodeBarrier(name, member.local_rank, member.group_size, stop, spin=spin)
        self._links: links.LinkBarrier | None = None
        self._first_ranks: Sequence[int] = ()

        connects = member.local_rank == 0 and member.groups > 1 and not member.through_ray
        unreachable = self._connect() if connects else None
        one, other = map(self._node.broadcast, unreachable or (-1, -1))
        self.tight = one < 0 and not member.through_ray
        self.info = BarrierInfo(self.tight, None if one < 0 else (one, other))

    def wait(self) -> None:
        if self._stop.is_set():
            raise Stopped
        self.arrivals += 1
        self._node.wait()
        member = self._member
        if member.groups > 1:
            if self._links:
                self._links.wait()
            elif member.local_rank == 0:
                self._transport.all_gather(("barrier", self.arrivals), member.group, member.groups, None)
            self._node.wait()

    def silent_peers(self) -> tuple[int, ...]:
        """The first ranks of the nodes that have stopped answering this rank's connections."""
        return tuple(self._first_ranks[peer] for peer in self._links.silent_peers()) if self._links else ()

    def _connect(self) -> tuple[int, int] | None:
        """Connect to the other nodes. If any two cannot connect, all give up and return their ranks."""
        member, all_gather = self._member, self._transport.all_gather
        group, groups = member.group, member.groups
        with contextlib.ExitStack() as stack:
            try:
                listener = stack.enter_context(links.listen(self._transport.node_address()))
                address = listener.getsockname()[:2]
            except OSError:  # Ray may know a node by an address that is not its own, as behind NAT
                address = None
            gathered = all_gather("addresses", group, groups, (member.rank, address))
            self._first_ranks, addresses = zip(*gathered, strict=True)
            if None in addresses:
                node = addresses.index(None)
                return self._first_ranks[node], self._first_ranks[node - 1]
            connections = links.connect_peers(group, listener, addresses, member.secret)
        missing = links.peers(group, groups) - set(connections)
        failure = (member.rank, self._first_ranks[min(missing)]) if missing else None
        if failures := all_gather("missing", group, groups, failure):
            for connection in connections.values():
                connection.close()
            return failures[0]
        self._links = links.LinkBarrier(group, groups, connections, self._stop, spin=self._node.spin)
        return None
