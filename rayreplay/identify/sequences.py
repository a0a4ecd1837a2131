"""Each handle's calls, boiled down to the few numbers that inference compares.

Everything is computed on first use, with whole-column operations: a log with Init lines needs none of it.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, P2P, Func, in_place_shift
from rayreplay.columns.arrays import changes, scramble, sort_order
from rayreplay.columns.tables import array
from rayreplay.identify.model import Handle
from rayreplay.match.rows import signatures


@dataclass(frozen=True, slots=True)
class Channel:
    """All that a handle sends to one peer, or receives from it."""

    digest: int
    first: int
    """The signature of its first message."""
    row: int
    """Where its first message is."""


def digest_runs(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Start, length and a hash of the values, in order, for each run of equal sorted keys."""
    starts = np.flatnonzero(changes(keys))
    lengths = np.diff(starts, append=len(keys))
    positions = np.arange(len(keys)) - np.repeat(starts, lengths)
    weighted = scramble(values + positions.astype(np.uint64))
    return starts, lengths, np.add.reduceat(weighted, starts) if len(starts) else weighted


class Sequences:
    """The calls of a recording, by handle."""

    def __init__(self, calls: pa.Table, handles: list[Handle]) -> None:
        self._calls = calls
        self._handles = handles

    @cached_property
    def handle(self) -> np.ndarray:
        return array(self._calls, "handle")

    @cached_property
    def func(self) -> np.ndarray:
        return array(self._calls, "func")

    @cached_property
    def root(self) -> np.ndarray:
        return array(self._calls, "root")

    @cached_property
    def signature(self) -> np.ndarray:
        return scramble(signatures(self._calls))

    @cached_property
    def _by_handle(self) -> tuple[np.ndarray, list[int]]:
        return sort_order(self.handle), np.cumsum([0, *(handle.calls for handle in self._handles)]).tolist()

    def rows(self, handle: Handle) -> np.ndarray:
        """The rows of the handle's calls."""
        order, starts = self._by_handle
        return order[starts[handle.row] : starts[handle.row + 1]]

    def kinds(self, handle: Handle) -> set[int]:
        """The signatures of all its calls."""
        return set(self.signature[self.rows(handle)].tolist())

    def first_value(self, handle: Handle, column: str) -> int | None:
        """A column's value at the handle's first call."""
        return self._calls[column][int(self.rows(handle)[0])].as_py() if handle.calls else None

    @cached_property
    def _collectives(self) -> dict[int, tuple[int, np.ndarray]]:
        order = self._by_handle[0]
        order = order[~P2P[self.func[order]]]
        keys, hashes = self.handle[order], self.signature[order]
        starts, lengths, digests = digest_runs(keys, hashes)
        runs = zip(keys[starts].tolist(), starts.tolist(), lengths.tolist(), digests.tolist(), strict=True)
        return {row: (digest, hashes[start : start + length]) for row, start, length, digest in runs}

    def digest(self, handle: Handle) -> int:
        """Equal for handles with the same collectives in the same order; 0 for none."""
        return self._collectives[handle.row][0] if handle.row in self._collectives else 0

    def collectives(self, handle: Handle) -> np.ndarray:
        """The signatures of the handle's collectives."""
        return self._collectives[handle.row][1] if handle.row in self._collectives else self.signature[:0]

    @cached_property
    def _channels(self) -> dict[int, dict[tuple[int, bool], Channel]]:
        rows = np.flatnonzero(P2P[self.func] & (self.root >= 0))
        peers = int(self.root.max(initial=0)) + 1
        keys = (self.handle[rows].astype(np.int64) * peers + self.root[rows]) * 2 + (
            self.func[rows] == Func.Send
        )
        order = sort_order(keys)
        keys, hashes = keys[order], self.signature[rows[order]]
        starts, _, digests = digest_runs(keys, hashes)
        channels: dict[int, dict[tuple[int, bool], Channel]] = defaultdict(dict)
        columns = (keys[starts], digests, hashes[starts], rows[order[starts]])
        for key, digest, first, start in zip(*(column.tolist() for column in columns), strict=True):
            row, peer = divmod(key // 2, peers)
            channels[row][peer, bool(key % 2)] = Channel(digest, first, start)
        return channels

    def channels(self, handle: Handle) -> dict[tuple[int, bool], Channel]:
        """The handle's Send and Recv traffic, by (peer, whether it sends)."""
        return self._channels.get(handle.row, {})

    @cached_property
    def _offsets(self) -> dict[int, int]:
        block = in_place_shift(self.func, array(self._calls, "count"), array(self._calls, "datatype"), 1)
        send, recv = array(self._calls, "sendbuff", 0), array(self._calls, "recvbuff", 0)
        rows = np.flatnonzero((block != 0) & (send != 0) & (recv != 0))
        seat, rest = np.divmod((send[rows] - recv[rows]).view(np.int64), block[rows])
        owner = self.handle[rows]
        nranks = np.array([handle.nranks for handle in self._handles])
        inside = (rest == 0) & (seat >= 0) & (seat < nranks[owner])
        best = np.full(len(nranks), -1)
        np.maximum.at(best, owner[inside], seat[inside])
        return {row: seat for row, seat in enumerate(best.tolist()) if seat >= 0}

    def in_place_seat(self, handle: Handle) -> int | None:
        """The comm_rank that the handle's in-place calls give away: their buffers overlap at its block."""
        return self._offsets.get(handle.row)

    @cached_property
    def _foreign_roots(self) -> dict[int, set[int]]:
        roots: dict[int, set[int]] = defaultdict(set)
        span = int(self.root.max(initial=0)) + 1
        for buffer, fact in (("sendbuff", "root_sends"), ("recvbuff", "root_receives")):
            rooted = np.array([getattr(FACTS[func], fact) for func in Func])[self.func] & (self.root >= 0)
            rows = np.flatnonzero(rooted & (array(self._calls, buffer, 1) == 0))
            rows = rows[array(self._calls, "count")[rows] > 0]
            for key in np.unique(self.handle[rows].astype(np.int64) * span + self.root[rows]).tolist():
                roots[key // span].add(key % span)
        return roots

    def foreign_roots(self, handle: Handle) -> set[int]:
        """Seats that are not the handle's: it named them as root and left out the root's buffer."""
        return self._foreign_roots.get(handle.row, set())
