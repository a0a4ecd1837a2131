"""`--ranks N`: the trace's traffic on another number of ranks.

Each new rank imitates one of the job's. All new tasks follow the order of the group calls that they come
from, and that order cannot deadlock, whatever is left out or repeated.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay import limits
from rayreplay.collectives import P2P, Func
from rayreplay.columns.arrays import by_key, changes, marked, pair, runs, spread
from rayreplay.columns.grouped import number_within
from rayreplay.columns.tables import array, list_column, list_values, make_table, replace
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.findings import name_ranks
from rayreplay.model.job import COMMUNICATORS, RANKS, Job
from rayreplay.model.plan import Plan
from rayreplay.transform import editing
from rayreplay.transform.mesh import map_ranks
from rayreplay.transform.messages import Messages, MessageShape, NewMessages, new_root
from rayreplay.units import plural


class _NewComm(NamedTuple):
    """A communicator of the resized job."""

    original: int
    """The job's communicator that it imitates."""
    ranks: np.ndarray
    imitated: np.ndarray
    """For each member, the comm_rank that it imitates."""


def resize(plan: Plan, ranks: int) -> Plan:
    """A plan for this many ranks, with the same kinds of communicator. Its calls are numbered anew."""
    if not 1 <= ranks <= limits.MAX_RANKS:
        raise InputError(f"--ranks must be between 1 and {limits.MAX_RANKS:,}, not {ranks:,}")
    if ranks == len(plan.ranks):
        return plan
    replayable = editing.select(plan, array(plan.group_calls, "call")[array(plan.group_calls, "skipped") < 0])
    if not len(replayable.tasks):
        raise InputError("--ranks has nothing to work from: no group call of the trace can be replayed")
    resizer = _Resizer(replayable, ranks)
    resized = build_plan(resizer.job())
    skipped = len(plan.group_calls) - len(replayable.group_calls)
    resized = dataclasses.replace(resized, findings=(*plan.findings, *resized.findings), left_out=skipped)
    left_out = f" Left out: {plural(skipped, 'group call')} that cannot be replayed." if skipped else ""
    return editing.with_finding(
        resized,
        "resized",
        f"The trace's {plural(len(plan.ranks), 'rank')} became {ranks:,}, with "
        f"{plural(len(resized.group_calls), 'group call')} numbered anew. Counts are as logged, so a buffer "
        f"that holds a block per rank changes with its communicator.{left_out}",
        *resizer.details(),
        severity="warning",
    )


class _Resizer:
    """Builds the resized `Job` from a plan in which every call can be replayed."""

    def __init__(self, plan: Plan, ranks: int) -> None:
        self._plan = plan
        self._messages = messages = Messages(plan)
        self._rank, self._comm, self._comm_rank, self._func, self._root = (
            array(plan.tasks, name) for name in ("rank", "comm", "comm_rank", "func", "root")
        )
        self._members = [
            listed.values.fill_null(-1).to_numpy() for listed in plan.communicators["ranks"].combine_chunks()
        ]
        busy = np.bincount(self._comm, minlength=len(self._members)).tolist()
        used = {comm: (own[own >= 0], busy[comm]) for comm, own in enumerate(self._members) if busy[comm]}
        # A ring of two is two pipeline stages that send to each other.
        pairs = (messages.shape == MessageShape.ring) & (messages.nranks == 2)
        pipelined = (messages.shape == MessageShape.direct) | pairs
        links = self._rank[np.array([messages.send_row[pipelined], messages.recv_row[pipelined]])]
        # Keep a rank whose calls were logged, rather than only ones that were filled in.
        anchor = self._rank[array(plan.ranks, "logged")[self._rank].argmax()]
        self._mapping = map_ranks(len(plan.ranks), ranks, list(used.values()), links, int(anchor))
        self._imitators = dict(by_key(self._mapping.original, np.arange(ranks)))
        tasks_by_rank = np.bincount(self._rank, minlength=len(plan.ranks))
        editing.check_size(int(tasks_by_rank[self._mapping.original].sum()), "resizing")
        self._copies = [copy for comm in used for copy in self._copies_of(comm)]
        rows = np.flatnonzero(~P2P[self._func] & marked(self._mapping.original, len(plan.ranks))[self._rank])
        self._span = int(self._comm_rank.max()) + 1
        keys = self._comm[rows].astype(np.int64) * self._span + self._comm_rank[rows]
        self._collectives = dict(by_key(keys, rows))
        self._block = np.unique(self._mapping.blocks, axis=1, return_inverse=True)[1].ravel()
        self._dropped = 0
        self._used: list[_NewComm] = []

    def _copies_of(self, comm: int) -> Iterator[_NewComm]:
        """A communicator grows with the axes that it spans, and is repeated along the others.

        If the data-parallel axis doubles, each communicator along it gets twice the members, and there are
        twice as many tensor-parallel ones.
        """
        members, mapping = self._members[comm], self._mapping
        kept = [comm_rank for comm_rank, rank in enumerate(members.tolist()) if rank in self._imitators]
        if not kept:
            return
        ranks = np.concatenate([self._imitators[members[comm_rank]] for comm_rank in kept])
        comm_ranks = np.repeat(kept, [len(self._imitators[members[comm_rank]]) for comm_rank in kept])
        order = np.argsort(ranks) if (np.diff(members) > 0).all() else np.arange(len(ranks))
        apart = mapping.blocks[:, ranks[order]] * ~mapping.spanned(members[members >= 0])[:, None]
        for _, picked in by_key(np.unique(apart, axis=1, return_inverse=True)[1].ravel(), order):
            yield _NewComm(comm, ranks[picked], comm_ranks[picked])

    def _tasks_of(self, copy: _NewComm) -> Iterator[np.ndarray]:
        """The communicator's tasks, a column each.

        The five rows are the task that it imitates, its comm_rank, its function, its root or peer, and the
        message that it imitates if that was rebuilt, else -1.
        """
        nranks = len(self._members[copy.original])
        own = [self._collectives.get(copy.original * self._span + old) for old in copy.imitated.tolist()]
        if by_member := [rows for rows in own if rows is not None]:
            rows, (comm_rank, _) = np.concatenate(by_member), spread(np.array([len(r) for r in by_member]))
            root = np.where(self._root[rows] >= 0, new_root(self._root[rows], copy.imitated, nranks), -1)
            yield np.array([rows, comm_rank, self._func[rows], root, np.full(len(rows), -1)])
        messages = self._messages
        sent = messages.on(copy.original)
        intact = np.array_equal(copy.imitated, np.arange(nranks))
        # A ring that is down to one member is dropped like a direct message, not sent to that member itself.
        as_logged = intact | (messages.shape[sent] == MessageShape.direct)
        as_logged |= (messages.shape[sent] == MessageShape.ring) & (len(copy.ranks) == 1)
        direct = self._direct(copy, sent[as_logged])
        for found in (direct, *messages.rebuild(sent[~as_logged], copy.imitated)):
            original, sender, receiver = found
            order = np.full(len(original), -1) if found is direct else original
            sends, recvs = np.full(len(original), Func.Send), np.full(len(original), Func.Recv)
            yield np.array([messages.send_row[original], sender, sends, receiver, order])
            yield np.array([messages.recv_row[original], receiver, recvs, sender, order])

    def _direct(self, copy: _NewComm, picked: np.ndarray) -> NewMessages:
        """Repeat each direct message in every block (see `mesh.RankMapping`) that imitates both its ends."""
        found = []
        for _, members in by_key(self._block[copy.ranks], np.arange(len(copy.ranks))):
            imitator = np.full(len(self._members[copy.original]), -1)
            imitator[copy.imitated[members]] = members
            sender = imitator[self._messages.sender[picked]]
            receiver = imitator[self._messages.receiver[picked]]
            self._dropped += int(np.count_nonzero((sender >= 0) != (receiver >= 0)))
            found.append(np.array([picked, sender, receiver])[:, (sender >= 0) & (receiver >= 0)])
        return NewMessages(*np.concatenate(found, axis=1))

    def job(self) -> Job:
        parts = []
        for copy in self._copies:
            part = np.concatenate(list(self._tasks_of(copy)), axis=1)
            if part.size:
                parts.append(np.vstack([part, copy.ranks[part[1]], np.full(part.shape[1], len(self._used))]))
                self._used.append(copy)
        if not parts:
            raise InputError("--ranks leaves no call to replay: every Send has lost its receiver")
        table = np.concatenate(parts, axis=1)
        source, _, func, root, rebuilt, rank, _ = table
        call = array(self._plan.tasks, "call")[source]
        # A rebuilt call is one group on each rank, its messages in order of peer.
        merged = marked(call[rebuilt >= 0], call.max() + 1)[call]
        place = np.where(rebuilt >= 0, len(self._rank) + pair(root, func == Func.Recv), source)
        order = np.lexsort((rebuilt, place, call, rank))
        source, comm_rank, func, root, _, rank, comm = table[:, order]
        old_group = np.where(merged[order], 0, array(self._plan.tasks, "group")[source])
        group = runs(changes(rank, call[order], old_group))

        sizes = np.array([len(copy.ranks) for copy in self._used])
        # A new rank keeps the pace of the rank that it imitates. Some of its messages come from other ranks.
        borrowed = self._rank[source] != self._mapping.original[rank]
        tasks = editing.without_pace(self._plan.tasks.take(source), borrowed)
        tasks = replace(
            tasks,
            rank=rank,
            comm=comm,
            comm_rank=comm_rank,
            nranks=sizes[comm],
            func=func,
            root=root,
            group=group,
            stream=number_within(tasks["stream"], rank),
            **self._count_lists(tasks, comm, sizes),
            **dict.fromkeys(("operation", "call", "algorithm", "protocol", *editing.OBSERVED)),
        )
        names = self._plan.communicators["name"].take([copy.original for copy in self._used])
        members = list_column(np.concatenate([copy.ranks for copy in self._used]), sizes)
        size = len(self._mapping.original)
        communicators = {"comm": np.arange(len(sizes)), "nranks": sizes, "ranks": members, "name": names}
        ranks = make_table(RANKS, {"rank": np.arange(size), "logged": np.ones(size, bool)})
        return Job(tasks=tasks, communicators=make_table(COMMUNICATORS, communicators), ranks=ranks)

    def _count_lists(self, tasks: pa.Table, comm: np.ndarray, sizes: np.ndarray) -> dict[str, object]:
        """An AllToAllv moves between two members what it moved between the two that they imitate."""
        lengths = np.where(array(tasks, "func") == Func.AllToAllv, sizes[comm], 0)
        # Eight entries of these lists take about the memory of one task.
        editing.check_size(int(lengths.sum()) // 8, "resizing")
        row, peer = spread(lengths)
        imitated = np.concatenate([copy.imitated for copy in self._used])
        old_peer = imitated[(np.cumsum(sizes) - sizes)[comm[row]] + peer]
        listed = (list_values(tasks, f"{direction}_counts") for direction in editing.DIRECTIONS)
        sent, received = (counts[(np.cumsum(old) - old)[row] + old_peer] for counts, old in listed)
        totals = editing.all_to_all_v_count(sent, received, lengths)
        count = np.where(lengths > 0, totals, array(tasks, "count"))
        return {"count": count, **editing.packed_lists(sent, received, lengths)}

    def details(self) -> Iterator[str]:
        mapping = self._mapping
        before, after = (" x ".join(map(str, shape)) for shape in (mapping.old_shape, mapping.new_shape))
        if len(mapping.old_shape) > 1:
            yield f"The mesh of {before} ranks (adjacent ranks first) became {after}."
        yield f"The new ranks imitate the trace's {name_ranks(mapping.original.tolist())}."
        sizes = Counter((len(self._members[copy.original]), len(copy.ranks)) for copy in self._used)
        for (old, new), copies in sorted(sizes.items(), reverse=True):
            alone = ", where a call is only a copy" if new == 1 < old else ""
            yield f"{plural(copies, 'communicator')} of {plural(new, 'rank')} (in the trace: {old:,}){alone}."
        if self._dropped:
            yield f"Left out: {plural(self._dropped, 'message')} to or from ranks that are gone."
