"""Each handle's calls, reduced to the few numbers that inference compares.

A call's signature is a hash of what must agree on all ranks, such as its function, count and datatype.
Each is computed on first use, with whole-column operations: a log with Init lines needs none of it.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, P2P, Func, in_place_shift
from rayreplay.columns.arrays import hash_runs, pair, scramble, sort_order
from rayreplay.columns.relations import distinct_rows, tuples
from rayreplay.columns.tables import array
from rayreplay.identify.handles import CommHandle
from rayreplay.match.rows import signatures


@dataclass(frozen=True, slots=True)
class PeerQueue:
    """All of a handle's Sends to one peer, or all its Recvs from that peer."""

    digest: int
    """A hash of their signatures in order. In a healthy job the peer's opposite queue has the same."""
    first_signature: int
    first_row: int


PeerQueues = dict[tuple[int, bool], PeerQueue]
"""By peer and direction: `(3, True)` holds the Sends to comm_rank 3, and `(3, False)` the Recvs from it."""


class Sequences:
    """The input's calls, by handle."""

    def __init__(self, calls: pa.Table, handles: list[CommHandle]) -> None:
        self._calls = calls
        self._handles = handles
        self._handle, self._func, self._root = (array(calls, name) for name in ("handle", "func", "root"))

    @cached_property
    def _signature(self) -> np.ndarray:
        return scramble(signatures(self._calls))

    @cached_property
    def _by_handle(self) -> tuple[np.ndarray, list[int]]:
        return sort_order(self._handle), np.cumsum([0, *(handle.calls for handle in self._handles)]).tolist()

    def rows(self, handle: CommHandle) -> np.ndarray:
        """The rows of the handle's calls."""
        order, starts = self._by_handle
        return order[starts[handle.row] : starts[handle.row + 1]]

    def signatures(self, handle: CommHandle) -> set[int]:
        """The signatures of all its calls."""
        return set(self._signature[self.rows(handle)].tolist())

    def first_value(self, handle: CommHandle, column: str) -> int | None:
        """A column's value at the handle's first call."""
        return self._calls[column][int(self.rows(handle)[0])].as_py() if handle.calls else None

    @cached_property
    def _collectives(self) -> dict[int, tuple[int, int]]:
        order = self._by_handle[0]
        order = order[~P2P[self._func[order]]]
        keys, hashes = self._handle[order], self._signature[order]
        starts, _, digests = hash_runs(keys, hashes)
        return {row: (digest, first) for row, digest, first in tuples(keys[starts], digests, hashes[starts])}

    def digest(self, handle: CommHandle) -> int:
        """Equal for handles with the same collectives in the same order; 0 for none."""
        return self._collectives.get(handle.row, (0, 0))[0]

    def first_collective(self, handle: CommHandle) -> int:
        """The signature of the handle's first collective; 0 for none."""
        return self._collectives.get(handle.row, (0, 0))[1]

    @cached_property
    def _queues(self) -> dict[int, PeerQueues]:
        rows = np.flatnonzero(P2P[self._func] & (self._root >= 0))
        keys = pair(pair(self._handle[rows], self._root[rows]), self._func[rows] == Func.Send)
        order = sort_order(keys)
        starts, _, digests = hash_runs(keys[order], self._signature[rows[order]])
        first = rows[order[starts]]
        queues: dict[int, PeerQueues] = defaultdict(dict)
        columns = (column[first] for column in (self._handle, self._root, self._func, self._signature))
        for row, peer, func, signature, digest, first_row in tuples(*columns, digests, first):
            queues[row][peer, func == Func.Send] = PeerQueue(digest, signature, first_row)
        return queues

    def queues(self, handle: CommHandle) -> PeerQueues:
        """The handle's Sends and Recvs."""
        return self._queues.get(handle.row, {})

    @cached_property
    def _in_place_comm_ranks(self) -> dict[int, int]:
        block = in_place_shift(self._func, array(self._calls, "count"), array(self._calls, "datatype"), 1)
        send, recv = array(self._calls, "sendbuff", 0), array(self._calls, "recvbuff", 0)
        rows = np.flatnonzero((block != 0) & (send != 0) & (recv != 0))
        comm_rank, rest = np.divmod((send[rows] - recv[rows]).view(np.int64), block[rows])
        handle = self._handle[rows]
        nranks = np.array([own.nranks for own in self._handles])
        inside = (rest == 0) & (comm_rank >= 0) & (comm_rank < nranks[handle])
        best = np.full(len(nranks), -1)
        np.maximum.at(best, handle[inside], comm_rank[inside])
        return {row: found for row, found in enumerate(best.tolist()) if found >= 0}

    def in_place_comm_rank(self, handle: CommHandle) -> int | None:
        """The comm_rank that the handle's in-place calls show.

        An in-place AllGather has `sendbuff = recvbuff + comm_rank * block`. With blocks of 0x100 bytes,
        `sendbuff 0x1300 recvbuff 0x1000` is comm_rank 3.
        """
        return self._in_place_comm_ranks.get(handle.row)

    @cached_property
    def _other_roots(self) -> dict[int, set[int]]:
        roots: dict[int, set[int]] = defaultdict(set)
        for buffer, fact in (("sendbuff", "root_sends"), ("recvbuff", "root_receives")):
            rooted = np.array([getattr(FACTS[func], fact) for func in Func])[self._func] & (self._root >= 0)
            rows = np.flatnonzero(rooted & (array(self._calls, buffer, 1) == 0))
            rows = rows[array(self._calls, "count")[rows] > 0]
            for row, root in distinct_rows(self._handle[rows], self._root[rows]):
                roots[row].add(root)
        return roots

    def other_roots(self, handle: CommHandle) -> set[int]:
        """Comm_ranks that are not the handle's, because it named them as root without the root's buffer.

        `Broadcast: ... sendbuff (nil) ... root 2` was not logged by comm_rank 2.
        """
        return self._other_roots.get(handle.row, set())
