"""A job's tasks as the NumPy columns that matching and diagnosis read. A task is named by its row."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.collectives import P2P, Func
from rayreplay.columns.arrays import changes, pair, previous_rows
from rayreplay.columns.tables import array, text_in
from rayreplay.model.job import Job

_ODD = np.uint64(0x9E3779B97F4A7C15)


class TaskColumns:
    """Each array has a value per task unless it says otherwise. A null is -1."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.size = len(job.tasks)
        self.rank, self.comm, self.comm_rank = (array(job.tasks, n) for n in ("rank", "comm", "comm_rank"))
        self.func, self.count, self.root = (array(job.tasks, n) for n in ("func", "count", "root"))
        self.nranks = array(job.tasks, "nranks")
        self.p2p = P2P[self.func]
        self.receives = self.func == Func.Recv
        self.opens_rank = changes(self.rank)
        bounds = np.searchsorted(self.rank, np.arange(len(job.ranks) + 1, dtype=self.rank.dtype))
        self.rank_starts, self.rank_ends = bounds[:-1], bounds[1:]
        """By rank: its first row, and the row after its last."""

        members = job.communicators["ranks"].combine_chunks()
        self.comm_sizes = array(job.communicators, "nranks").astype(np.int64)
        self._first_member = np.cumsum(self.comm_sizes) - self.comm_sizes
        ranks = members.flatten().fill_null(-1).to_numpy()
        logged = np.append(array(job.ranks, "logged", False), False)
        self._members = np.where(logged[ranks], ranks, -1)
        self.logged_members = np.add.reduceat(self._members >= 0, self._first_member, dtype=np.int64)
        """By communicator: how many of its members have a log."""

    def last_row(self, rank: int) -> int | None:
        """A rank's last task, if it has any."""
        return int(self.rank_ends[rank]) - 1 if self.rank_ends[rank] > self.rank_starts[rank] else None

    def last_rows(self, ranks: Iterable[int]) -> list[int]:
        """The last task of each of these ranks that has any."""
        return [row for row in map(self.last_row, ranks) if row is not None]

    def ranks_of(self, tasks: np.ndarray | list[int]) -> list[int]:
        """The ranks that made these tasks, in ascending order."""
        return np.unique(self.rank[tasks]).tolist()

    def members(self, comm: int) -> np.ndarray:
        """A communicator's global ranks by comm_rank, with -1 for those that have no log."""
        return self._members[self._first_member[comm] :][: self.comm_sizes[comm]]

    def comms_with(self, ranks: np.ndarray) -> np.ndarray:
        """By communicator: it has one of the ranks in this mask."""
        return np.logical_or.reduceat(np.append(ranks, False)[self._members], self._first_member)

    @cached_property
    def peer(self) -> np.ndarray:
        """The global rank at the other end of a Send or Recv, if it has a log."""
        member = self._first_member[self.comm] + np.where(self.p2p, self.root, 0)
        return np.where(self.p2p, self._members[member], -1)

    @cached_property
    def absent_ranks(self) -> list[int]:
        """The ranks that have no log."""
        return np.flatnonzero(~array(self.job.ranks, "logged", False)).tolist()

    @cached_property
    def has_states(self) -> bool:
        """Whether the input says how far calls got, as dumps do. If not, the next three are all false."""
        return self.job.tasks["state"].null_count < self.size

    @cached_property
    def completed(self) -> np.ndarray:
        return self._in_state("completed")

    @cached_property
    def started(self) -> np.ndarray:
        return self._in_state("started")

    @cached_property
    def in_flight(self) -> np.ndarray:
        """It is enqueued or started."""
        return self._in_state("enqueued", "started")

    def _in_state(self, *states: str) -> np.ndarray:
        return text_in(self.job.tasks, "state", *states) if self.has_states else np.zeros(self.size, bool)

    @cached_property
    def weights(self) -> np.ndarray:
        """How many logged calls it stands for: one, unless the job is abridged."""
        if self.job.weights is None:
            return np.broadcast_to(1, self.size)
        return np.asarray(self.job.weights.fill_null(1))

    @cached_property
    def op_count(self) -> np.ndarray:
        return array(self.job.tasks, "op_count")

    @cached_property
    def previous_on_comm(self) -> np.ndarray:
        """The row of the rank's last call on the same communicator."""
        return previous_rows(pair(self.rank, self.comm))

    @cached_property
    def op_count_jumps(self) -> np.ndarray:
        """It and the call before it on its communicator are collectives, and `opCount` skips a number."""
        before = self.previous_on_comm
        jumps = (before >= 0) & ~self.p2p & ~self.p2p[before] & (self.op_count > self.op_count[before] + 1)
        return jumps & (not self.has_states)

    @cached_property
    def signature(self) -> np.ndarray:
        return signatures(self.job.tasks)


def signatures(calls: pa.Table) -> np.ndarray:
    """For each call, a hash of the arguments on which its partners have to agree. A Send's is its Recv's."""
    func = array(calls, "func")
    p2p = P2P[func]
    mixed = np.where(func == Func.AllToAllv, 0, array(calls, "count")).astype(np.uint64)
    for column in (
        np.where(p2p, Func.Send, func),
        array(calls, "datatype"),
        array(calls, "op"),
        np.where(p2p, -1, array(calls, "root")),
    ):
        mixed *= _ODD
        mixed += column.astype(np.uint64)
    return mixed
