"""A job with only some of a plan's ranks and group calls.

    before                                              without rank 1
    rank 0:  AllReduce  Send to 1  Send to 2            rank 0:  AllReduce  Send to 1
    rank 1:  AllReduce  Recv from 0
    rank 2:  AllReduce  Recv from 0                     rank 1:  AllReduce  Recv from 0

A group call goes on all ranks at once, and a message goes with either of its ends. So calls that matched
still match. Unlike `resize`, this also keeps the faults that the remaining ranks have in the remaining calls.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from rayreplay.collectives import P2P, Func
from rayreplay.columns.arrays import marked, spread, starts_within
from rayreplay.columns.grouped import number_within
from rayreplay.columns.tables import array, list_values, make_table, replace, take_rows
from rayreplay.model.job import COMMUNICATORS, Job
from rayreplay.model.plan import Plan
from rayreplay.transform import editing


def subset(plan: Plan, ranks: Collection[int], calls: Collection[int]) -> Job:
    """Ranks and communicators keep their order and are numbered from 0. The job may have no tasks."""
    kept = marked(np.array(list(ranks), int), len(plan.ranks))
    new_rank = np.cumsum(kept) - 1
    # A rank whose calls were filled in counts as logged from here on.
    logged = array(plan.ranks, "logged") | marked(array(plan.tasks, "rank"), len(kept))
    members = _Members(plan, kept, kept & ~logged)

    rows = np.flatnonzero(kept[array(plan.tasks, "rank")] & np.isin(array(plan.tasks, "call"), list(calls)))
    comm, root = array(plan.tasks, "comm")[rows], array(plan.tasks, "root")[rows]
    new_root = members.new_comm_rank(comm, np.maximum(root, 0))
    stays = ~P2P[array(plan.tasks, "func")[rows]] | (new_root >= 0)
    tasks, comm = take_rows(plan.tasks, rows[stays]), comm[stays]
    used, new_comm = np.unique(comm, return_inverse=True)
    rank = new_rank[array(tasks, "rank")]
    tasks = replace(
        tasks,
        rank=rank,
        comm=new_comm,
        comm_rank=members.new_comm_rank(comm, array(tasks, "comm_rank")),
        nranks=members.sizes[comm],
        # The first member takes the place of a root that is gone.
        root=np.where(root < 0, -1, np.maximum(new_root, 0))[stays],
        stream=number_within(tasks["stream"], rank),
        **_count_lists(tasks, members),
        **dict.fromkeys(("operation", "call", "op_count", "algorithm", "protocol", "recorded_us")),
    )
    communicators = {
        "comm": np.arange(len(used)),
        "nranks": members.sizes[used],
        "ranks": [[new_rank[old] if old >= 0 else None for old in members.of(each)] for each in used],
        "name": plan.communicators["name"].take(used),
    }
    return Job(
        tasks=tasks,
        communicators=make_table(COMMUNICATORS, communicators),
        ranks=replace(plan.ranks.filter(kept), rank=np.arange(kept.sum()), logged=logged[kept]),
    )


class _Members:
    """Which members each communicator keeps. The arrays have all communicators' members end to end."""

    def __init__(self, plan: Plan, kept: np.ndarray, absent: np.ndarray) -> None:
        listed = plan.communicators["ranks"].combine_chunks()
        self._rank, lengths = listed.flatten().fill_null(-1).to_numpy(), listed.value_lengths().to_numpy()
        self._starts = np.cumsum(lengths) - lengths
        comm, _ = spread(lengths)
        # A member that the input does not name is one of the absent ranks. Keep as many as there can be.
        unnamed = self._rank < 0
        room = absent.sum() - np.bincount(comm[absent[self._rank] & ~unnamed], minlength=len(lengths))
        self._stays = np.where(unnamed, starts_within(unnamed * 1, lengths) < room[comm], kept[self._rank])
        self._new = np.where(self._stays, starts_within(self._stays * 1, lengths), -1)
        self._lengths = lengths
        self.sizes = np.bincount(comm[self._stays], minlength=len(lengths))

    def new_comm_rank(self, comm: np.ndarray, comm_rank: np.ndarray) -> np.ndarray:
        """-1 for a member that is gone."""
        return self._new[self._starts[comm] + comm_rank]

    def of(self, comm: int) -> np.ndarray:
        """The members that stay, by their old global ranks."""
        own = slice(self._starts[comm], self._starts[comm] + self._lengths[comm])
        return self._rank[own][self._stays[own]]


def _count_lists(tasks: pa.Table, members: _Members) -> dict[str, object]:
    """Each AllToAllv's `count` and lists, without the blocks of members that are gone."""
    native = array(tasks, "func") == Func.AllToAllv
    if not native.any():
        return {}
    (sent, lengths), (received, _) = (list_values(tasks, f"{way}_counts") for way in editing.DIRECTIONS)
    row, peer = spread(lengths)
    stays = members.new_comm_rank(array(tasks, "comm")[row], peer) >= 0
    lists = sent[stays], received[stays], np.bincount(row[stays], minlength=len(tasks))
    count = np.where(native, editing.all_to_all_v_count(*lists), array(tasks, "count"))
    return {"count": count, **editing.packed_lists(*lists)}
