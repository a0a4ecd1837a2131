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
from rayreplay.columns.tables import array, make_table, replace
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.findings import name_ranks
from rayreplay.identify.tables import number_on_rank
from rayreplay.model.job import COMMUNICATORS, RANKS, Job
from rayreplay.model.plan import Plan
from rayreplay.transform import editing
from rayreplay.transform.mesh import Mapping, map_ranks
from rayreplay.transform.messages import Form, Messages, Routes, new_root
from rayreplay.units import plural


class _Copy(NamedTuple):
    """A new communicator."""

    model: int
    ranks: np.ndarray
    seats: np.ndarray
    """For each member, the seat that it imitates."""


def resize(plan: Plan, ranks: int) -> Plan:
    """A plan for this many ranks, with the same kinds of communicator. Its calls are numbered anew."""
    if not 1 <= ranks <= limits.MAX_RANKS:
        raise InputError(f"--ranks must be between 1 and {limits.MAX_RANKS:,}, not {ranks:,}")
    if ranks == len(plan.ranks):
        return plan
    sound = editing.select(plan, array(plan.group_calls, "call")[array(plan.group_calls, "skipped") < 0])
    if not len(sound.tasks):
        raise InputError("--ranks has nothing to work from: no group call of the trace can be replayed")
    resizer = _Resizer(sound, ranks)
    resized = build_plan(resizer.job())
    skipped = len(plan.group_calls) - len(sound.group_calls)
    resized = dataclasses.replace(resized, findings=(*plan.findings, *resized.findings), left_out=skipped)
    left_out = f" Left out: {plural(skipped, 'group call')} that cannot be replayed." if skipped else ""
    return editing.noted(
        resized,
        "resized",
        f"The trace's {plural(len(plan.ranks), 'rank')} became {ranks:,}, with "
        f"{plural(len(resized.group_calls), 'group call')} numbered anew. Counts are as logged, so a buffer "
        f"that holds a block per rank changes with its communicator.{left_out}",
        *resizer.changes(),
        severity="warning",
    )


class _Resizer:
    def __init__(self, plan: Plan, ranks: int) -> None:
        self._plan = plan
        self._messages = messages = Messages(plan)
        self._rank, self._comm, self._seat, self._func, self._root = (
            array(plan.tasks, name) for name in ("rank", "comm", "comm_rank", "func", "root")
        )
        self._members = [
            listed.values.fill_null(-1).to_numpy() for listed in plan.communicators["ranks"].combine_chunks()
        ]
        busy = np.bincount(self._comm, minlength=len(self._members)).tolist()
        used = {comm: (own[own >= 0], busy[comm]) for comm, own in enumerate(self._members) if busy[comm]}
        chained = (messages.form == Form.chain) | ((messages.form == Form.ring) & (messages.nranks == 2))
        links = self._rank[np.array([messages.send_row[chained], messages.recv_row[chained]])]
        anchor = self._rank[array(plan.ranks, "logged")[self._rank].argmax()]
        self._mapping = map_ranks(len(plan.ranks), ranks, list(used.values()), links, int(anchor))
        self._imitators = dict(by_key(self._mapping.model, np.arange(ranks)))
        editing.check_size(
            int(np.bincount(self._rank, minlength=len(plan.ranks))[self._mapping.model].sum()), "resizing"
        )
        self._copies = [copy for comm in used for copy in self._copies_of(comm, self._mapping)]
        rows = np.flatnonzero(~P2P[self._func] & marked(self._mapping.model, len(plan.ranks))[self._rank])
        self._span = int(self._seat.max()) + 1
        self._collectives = dict(
            by_key(self._comm[rows].astype(np.int64) * self._span + self._seat[rows], rows)
        )
        self._block = np.unique(self._mapping.blocks, axis=1, return_inverse=True)[1].ravel()
        self._cut = 0
        self._used: list[_Copy] = []

    def _copies_of(self, comm: int, mapping: Mapping) -> Iterator[_Copy]:
        """A communicator grows with the axes that it spans, and is repeated along the others."""
        members = self._members[comm]
        kept = [seat for seat, rank in enumerate(members.tolist()) if rank in self._imitators]
        if not kept:
            return
        ranks = np.concatenate([self._imitators[members[seat]] for seat in kept])
        seats = np.repeat(kept, [len(self._imitators[members[seat]]) for seat in kept])
        order = np.argsort(ranks) if (np.diff(members) > 0).all() else np.arange(len(ranks))
        apart = mapping.blocks[:, ranks[order]] * ~mapping.spanned(members[members >= 0])[:, None]
        for _, held in by_key(np.unique(apart, axis=1, return_inverse=True)[1].ravel(), order):
            yield _Copy(comm, ranks[held], seats[held])

    def _pieces(self, copy: _Copy) -> Iterator[np.ndarray]:
        """The communicator's tasks, as rows of: model task, seat, function, root, order if it was rewired."""
        nranks = len(self._members[copy.model])
        own = [self._collectives.get(copy.model * self._span + seat) for seat in copy.seats.tolist()]
        if held := [rows for rows in own if rows is not None]:
            rows, seat = np.concatenate(held), np.repeat(np.arange(len(held)), [len(rows) for rows in held])
            root = np.where(self._root[rows] >= 0, new_root(self._root[rows], copy.seats, nranks), -1)
            yield np.array([rows, seat, self._func[rows], root, np.full(len(rows), -1)])
        messages = self._messages
        sent = messages.on(copy.model)
        intact = np.array_equal(copy.seats, np.arange(nranks))
        # A ring needs two members: what is left of one is not a message to oneself.
        as_logged = intact | (messages.form[sent] == Form.chain)
        as_logged |= (messages.form[sent] == Form.ring) & (len(copy.ranks) == 1)
        chains = self._chains(copy, sent[as_logged])
        for routes in (chains, *messages.rewire(sent[~as_logged], copy.seats)):
            model, sender, receiver = routes
            order = np.full(len(model), -1) if routes is chains else model
            yield np.array(
                [messages.send_row[model], sender, np.full(len(model), Func.Send), receiver, order]
            )
            yield np.array(
                [messages.recv_row[model], receiver, np.full(len(model), Func.Recv), sender, order]
            )

    def _chains(self, copy: _Copy, held: np.ndarray) -> Routes:
        """Each message again in every block that has imitators of both its ends."""
        routes = []
        for _, members in by_key(self._block[copy.ranks], np.arange(len(copy.ranks))):
            imitator = np.full(len(self._members[copy.model]), -1)
            imitator[copy.seats[members]] = members
            sender, receiver = imitator[self._messages.sender[held]], imitator[self._messages.receiver[held]]
            self._cut += int(np.count_nonzero((sender >= 0) != (receiver >= 0)))
            routes.append(np.array([held, sender, receiver])[:, (sender >= 0) & (receiver >= 0)])
        return Routes(*np.concatenate(routes, axis=1))

    def job(self) -> Job:
        parts = []
        for copy in self._copies:
            part = np.concatenate(list(self._pieces(copy)), axis=1)
            if part.size:
                parts.append(np.vstack([part, copy.ranks[part[1]], np.full(part.shape[1], len(self._used))]))
                self._used.append(copy)
        if not parts:
            raise InputError("--ranks leaves no call to replay: every Send has lost its receiver")
        table = np.concatenate(parts, axis=1)
        source, _, func, root, rewired, rank, _ = table
        call = array(self._plan.tasks, "call")[source]
        # A rewired call is one group on each rank, its messages in order of peer.
        merged = marked(call[rewired >= 0], call.max() + 1)[call]
        place = np.where(rewired >= 0, len(self._rank) + pair(root, func == Func.Recv), source)
        order = np.lexsort((rewired, place, call, rank))
        source, seat, func, root, _, rank, comm = table[:, order]
        group = runs(
            changes(rank, call[order], np.where(merged[order], 0, array(self._plan.tasks, "group")[source]))
        )

        sizes = np.array([len(copy.ranks) for copy in self._used])
        tasks = self._plan.tasks.take(source)
        tasks = replace(
            tasks,
            rank=rank,
            comm=comm,
            comm_rank=seat,
            nranks=sizes[comm],
            func=func,
            root=root,
            group=group,
            stream=number_on_rank(tasks["stream"], rank),
            **self._uneven(tasks, comm, sizes),
            **dict.fromkeys(("operation", "call", "recorded_us", "algorithm", "protocol")),
        )
        names = self._plan.communicators["name"].take([copy.model for copy in self._used])
        members = editing.lists(np.concatenate([copy.ranks for copy in self._used]), sizes)
        size = len(self._mapping.model)
        return Job(
            tasks=tasks,
            communicators=make_table(
                COMMUNICATORS,
                {"comm": np.arange(len(sizes)), "nranks": sizes, "ranks": members, "name": names},
            ),
            ranks=make_table(RANKS, {"rank": np.arange(size), "logged": np.ones(size, bool)}),
        )

    def _uneven(self, tasks: pa.Table, comm: np.ndarray, sizes: np.ndarray) -> dict[str, object]:
        """An AllToAllv moves between two members what it moved between their models."""
        lengths = np.where(array(tasks, "func") == Func.AllToAllv, sizes[comm], 0)
        editing.check_size(int(lengths.sum()) // 8, "resizing")
        row, peer = spread(lengths)
        model = np.concatenate([copy.seats for copy in self._used])[
            (np.cumsum(sizes) - sizes)[comm[row]] + peer
        ]
        listed = (editing.entries(tasks, f"{way}_counts") for way in editing.WAYS)
        sent, received = (counts[(np.cumsum(held) - held)[row] + model] for counts, held in listed)
        count = np.where(lengths > 0, editing.uneven_count(sent, received, lengths), array(tasks, "count"))
        return {"count": count, **editing.packed(sent, received, lengths)}

    def changes(self) -> Iterator[str]:
        mapping = self._mapping
        before, after = (" x ".join(map(str, shape)) for shape in (mapping.old_shape, mapping.new_shape))
        if len(mapping.old_shape) > 1:
            yield f"The mesh of {before} ranks (adjacent ranks first) became {after}."
        yield f"The new ranks imitate the trace's {name_ranks(mapping.model.tolist())}."
        sizes = Counter((len(self._members[copy.model]), len(copy.ranks)) for copy in self._used)
        for (old, new), copies in sorted(sizes.items(), reverse=True):
            alone = ", where a call is only a copy" if new == 1 < old else ""
            yield f"{plural(copies, 'communicator')} of {plural(new, 'rank')} (in the trace: {old:,}){alone}."
        if self._cut:
            yield f"Left out: {plural(self._cut, 'message')} to or from ranks that are gone."
