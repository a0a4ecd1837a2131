"""The actor where ranks meet through Ray.

Nodes learn each other's addresses here. It also carries the cpu backend's data, and the barrier when that
goes through Ray. It runs on one of the replay's own nodes, so that no other node's links affect the replay.
"""

import asyncio
import concurrent.futures
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import ray

from rayreplay.rank.contract import Post, Stopped

_INLINE_BYTES = 32 << 10
_CHECK_STOP_S = 0.1


class _Exchange:
    def __init__(self) -> None:
        self.posted: dict[int, Any] = {}
        self.payloads: list[Any] = []
        self.complete = asyncio.Event()


class Rendezvous:
    def __init__(self) -> None:
        self._exchanges: dict[Hashable, _Exchange] = {}

    async def ping(self) -> None:
        """Lets the driver see that this actor is alive."""

    async def exchange(self, posts: list[Post]) -> list[list[Any]]:
        exchanges = [self._join(post) for post in posts]
        for exchange in exchanges:
            await exchange.complete.wait()
        return [exchange.payloads for exchange in exchanges]

    def _join(self, post: Post) -> _Exchange:
        # Ranks that disagree, say on the count, get different keys. They hang, as with the real library.
        key = (post.key, post.signature)
        exchange = self._exchanges.setdefault(key, _Exchange())
        exchange.posted[post.party] = post.payload
        if len(exchange.posted) == post.parties:
            in_order = (exchange.posted[party] for party in range(post.parties))
            exchange.payloads = [payload for payload in in_order if payload is not None]
            del self._exchanges[key]
            exchange.complete.set()
        return exchange


class RayTransport:
    """A rank's `Transport`. Large payloads go through Ray's object store, and only their references
    through the `Rendezvous`."""

    def __init__(self, rendezvous: Any, stop: threading.Event) -> None:
        self._rendezvous = rendezvous
        self._stop = stop

    def exchange(self, posts: Sequence[Post]) -> list[list[np.ndarray]]:
        if all(post.parties == 1 for post in posts):
            return [[] if post.payload is None else [post.payload] for post in posts]
        packed = [post._replace(payload=_pack(post.payload)) for post in posts]
        return [
            [self._fetch(payload) if isinstance(payload, ray.ObjectRef) else payload for payload in payloads]
            for payloads in self._get(self._rendezvous.exchange.remote(packed))
        ]

    def all_gather(self, key: Hashable, party: int, parties: int, value: Any) -> list[Any]:
        """Wait for all parties, and return their small values in order, leaving out None."""
        return self._get(self._rendezvous.exchange.remote([Post(key, None, parties, party, value)]))[0]

    def node_address(self) -> str:
        """The address by which Ray knows this node."""
        return ray.util.get_node_ip_address()

    def _get(self, reference: Any) -> Any:
        while not self._stop.is_set():
            try:
                return ray.get(reference, timeout=_CHECK_STOP_S)
            except ray.exceptions.GetTimeoutError:
                continue
        raise Stopped

    def _fetch(self, reference: Any) -> Any:
        """Get a large payload in one transfer. Each `ray.get` that times out would cancel it."""
        transfer = reference.future()
        while not concurrent.futures.wait([transfer], _CHECK_STOP_S).done:
            if self._stop.is_set():
                raise Stopped
        return transfer.result()


def _pack(payload: np.ndarray | None) -> Any:
    return ray.put(payload) if payload is not None and payload.nbytes > _INLINE_BYTES else payload
