"""The actor where ranks meet through Ray: for the barrier between nodes, and the cpu backend's data."""

import asyncio
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import ray

from rayreplay.rank.contract import Post, Stopped

_INLINE_BYTES = 32 << 10
_HEED_STOP_S = 0.1


class _Meeting:
    def __init__(self) -> None:
        self.payloads: dict[int, Any] = {}
        self.complete = asyncio.Event()


class Rendezvous:
    def __init__(self) -> None:
        self._meetings: dict[Hashable, _Meeting] = {}

    async def ping(self) -> None:
        """Answers for as long as the hub lives."""

    async def exchange(self, posts: list[Post]) -> list[list[Any]]:
        meetings = [self._join(post) for post in posts]
        for meeting in meetings:
            await meeting.complete.wait()
        return [[meeting.payloads[party] for party in sorted(meeting.payloads)] for meeting in meetings]

    def _join(self, post: Post) -> _Meeting:
        # Parties that disagree end up in different meetings, and wait there for ever.
        key = (post.key, post.signature)
        meeting = self._meetings.setdefault(key, _Meeting())
        meeting.payloads[post.party] = post.payload
        if len(meeting.payloads) == post.parties:
            del self._meetings[key]
            meeting.complete.set()
        return meeting


class RayTransport:
    """A rank's `Transport`. Large payloads go from rank to rank: the hub sees only their references."""

    def __init__(self, hub: Any, stop: threading.Event) -> None:
        self._hub = hub
        self._stop = stop

    def exchange(self, posts: Sequence[Post]) -> list[list[np.ndarray | None]]:
        if all(post.parties == 1 for post in posts):
            return [[post.payload] for post in posts]
        packed = [post._replace(payload=_pack(post.payload)) for post in posts]
        return [
            [self._get(payload) if isinstance(payload, ray.ObjectRef) else payload for payload in payloads]
            for payloads in self._get(self._hub.exchange.remote(packed))
        ]

    def _get(self, reference: Any) -> Any:
        while not self._stop.is_set():
            try:
                return ray.get(reference, timeout=_HEED_STOP_S)
            except ray.exceptions.GetTimeoutError:
                continue
        raise Stopped


def _pack(payload: np.ndarray | None) -> Any:
    return ray.put(payload) if payload is not None and payload.nbytes > _INLINE_BYTES else payload
