"""Direct TCP connections between nodes, and the barrier over them. Nothing here uses Ray.

The barrier has `ceil(log2(nodes))` rounds. In each, a node sends one byte to a peer and waits for one byte.
Of 8 nodes, node 0 hears from node 1, then from node 2 (which has heard from 3), then from node 4 (which has
heard from 5, 6 and 7).
"""

import asyncio
import contextlib
import hmac
import os
import select
import socket
import threading
import time
from collections.abc import Mapping, Sequence

from rayreplay.rank.contract import Stopped

Address = tuple[str, int]

_CONNECT_TIMEOUT_S = 10.0
_PROOF_BYTES = 32
_MOST_UNPROVEN = 64  # connections that may wait at once to show their proof
_SPIN_S, _YIELD_S = 200e-6, 0.02
_CHECK_STOP_MS = 100
_LATENCY_BATCHES, _BATCH_EXCHANGES = 8, 8
_TCP_ESTABLISHED = 1
_SILENT_AFTER = 2  # unanswered retransmissions, or keep-alive probes a second apart


def rounds(node: int, nodes: int) -> list[tuple[int, int]]:
    """For each round, the node to send to and the node to hear from."""
    distances = [1 << power for power in range((nodes - 1).bit_length())]
    if nodes.bit_count() == 1:
        # Pairs are quicker than a ring, because each byte also carries TCP's acknowledgement of the last.
        return [(node ^ distance, node ^ distance) for distance in distances]
    return [((node + distance) % nodes, (node - distance) % nodes) for distance in distances]


def peers(node: int, nodes: int) -> set[int]:
    return {peer for pair in rounds(node, nodes) for peer in pair}


def listen(host: str) -> socket.socket:
    """A socket on a free port of this one address."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def connect_peers(
    node: int, listener: socket.socket, addresses: Sequence[Address], secret: bytes
) -> dict[int, socket.socket]:
    """A connection to each of the node's peers, leaving out those that could not be made in time."""
    return asyncio.run(_Handshakes(node, listener, addresses, secret).run())


class _Handshakes:
    """Of two peers, the one with the higher number calls. Each then proves that it knows the secret.

    A proof is an HMAC of the two nodes' numbers, so the secret itself is never sent over these connections.
    """

    def __init__(
        self, node: int, listener: socket.socket, addresses: Sequence[Address], secret: bytes
    ) -> None:
        self._node = node
        self._listener = listener
        self._addresses = addresses
        self._secret = secret
        self._peers = peers(node, len(addresses))
        self._connections: dict[int, socket.socket] = {}
        self._complete = asyncio.Event()

    async def run(self) -> dict[int, socket.socket]:
        self._listener.setblocking(False)
        work = [self._accept(), *(self._call(peer) for peer in self._peers if peer < self._node)]
        tasks = [asyncio.create_task(each) for each in work]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._complete.wait(), _CONNECT_TIMEOUT_S)
        for task in tasks:
            task.cancel()
        return self._connections

    async def _call(self, peer: int) -> None:
        loop = asyncio.get_running_loop()
        family = socket.AF_INET6 if ":" in self._addresses[peer][0] else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family) as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, self._addresses[peer])
            await loop.sock_sendall(connection, self._proof(self._node, peer))
            if hmac.compare_digest(await _read_proof(connection), self._proof(peer, self._node)):
                self._keep(peer, connection)

    async def _accept(self) -> None:
        unproven: list[asyncio.Task[None]] = []
        while True:
            with contextlib.suppress(ConnectionError):
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                unproven = [task for task in unproven if not task.done()]
                unproven.append(asyncio.create_task(self._answer(connection)))
                if len(unproven) > _MOST_UNPROVEN:
                    unproven.pop(0).cancel()
                await asyncio.sleep(0)  # let the new task read its proof before more callers are accepted

    async def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            proof = await _read_proof(connection)
            for peer in self._peers - set(self._connections):
                if peer > self._node and hmac.compare_digest(proof, self._proof(peer, self._node)):
                    await asyncio.get_running_loop().sock_sendall(connection, self._proof(self._node, peer))
                    self._keep(peer, connection)

    def _proof(self, sender: int, receiver: int) -> bytes:
        return hmac.digest(self._secret, f"{sender} to {receiver}".encode(), "sha256")

    def _keep(self, peer: int, connection: socket.socket) -> None:
        self._connections[peer] = connection.dup()  # the handshake closes its own, however it ends
        if len(self._connections) == len(self._peers):
            self._complete.set()


async def _read_proof(connection: socket.socket) -> bytes:
    proof = b""
    while len(proof) < _PROOF_BYTES:
        if not (part := await asyncio.get_running_loop().sock_recv(connection, _PROOF_BYTES - len(proof))):
            break
        proof += part
    return proof


class _Round:
    """One round of the barrier."""

    def __init__(
        self, outgoing: socket.socket, incoming: socket.socket, stop: threading.Event, spin: bool
    ) -> None:
        self._outgoing = outgoing
        self._incoming = incoming
        self._stop = stop
        self._spin = spin
        self._readable = select.poll()
        self._readable.register(incoming, select.POLLIN)
        self._latency_s = 0.0

    def measure_latency(self) -> None:
        """Back to back, an exchange takes as long as one byte's trip. All nodes call this together."""
        batches_s = []
        for _ in range(_LATENCY_BATCHES):
            began = time.perf_counter()
            for _ in range(_BATCH_EXCHANGES):
                self.exchange()
            batches_s.append(time.perf_counter() - began)
        if self._spin:  # a node that sleeps while it waits wakes too late for this to help
            self._latency_s = min(batches_s) / _BATCH_EXCHANGES

    def exchange(self) -> None:
        began = time.perf_counter()
        try:
            self._outgoing.send(b"\0")
            self._await_byte(began)
            closed = not self._incoming.recv(1)
        except OSError:
            closed = True
        if closed:
            # Only the driver can tell whether the peer crashed or its node was lost. It then stops this rank.
            self._stop.wait()
            raise Stopped
        # The node that comes last finds its peer's byte waiting, while its own has yet to travel. It stays
        # for as long as that takes, so that both leave together.
        while time.perf_counter() - began < self._latency_s:
            pass

    def _await_byte(self, began: float) -> None:
        readable = self._readable.poll
        while self._spin and (waited_s := time.perf_counter() - began) < _YIELD_S:
            if readable(0):
                return
            if waited_s > _SPIN_S:
                os.sched_yield()
        while not readable(_CHECK_STOP_MS):
            if self._stop.is_set():
                raise Stopped


class LinkBarrier:
    """One node's part in the barrier between nodes. All nodes create theirs together."""

    def __init__(
        self,
        node: int,
        nodes: int,
        connections: Mapping[int, socket.socket],
        stop: threading.Event,
        *,
        spin: bool,
    ) -> None:
        self._connections = connections
        for connection in connections.values():
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The kernel probes an idle connection every second, which `silent_peers` relies on.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 127)  # the most that Linux allows
        self._rounds = [
            _Round(connections[receiver], connections[sender], stop, spin)
            for receiver, sender in rounds(node, nodes)
        ]
        for each in self._rounds:
            each.measure_latency()

    def wait(self) -> None:
        for each in self._rounds:
            each.exchange()

    def silent_peers(self) -> list[int]:
        """The peers whose host no longer answers. Any thread may ask.

        It is the peer's kernel that answers, so a rank that is merely late or frozen is not among them.
        """
        silent = []
        for peer, connection in sorted(self._connections.items()):
            state, _, retransmissions, probes = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
            if state != _TCP_ESTABLISHED or max(retransmissions, probes) >= _SILENT_AFTER:
                silent.append(peer)
        return silent
