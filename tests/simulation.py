"""A collective on NumPy pools, written from the library's documentation and independent of the checker."""

from functools import reduce

import numpy as np

from rayreplay.collectives import ITEM_BYTES, DataType, Func, Op
from rayreplay.model.task import Task, Uneven
from rayreplay.rank.data import Regions, numpy_dtype, premul_scalar

REDUCTIONS = (Func.AllReduce, Func.Reduce, Func.ReduceScatter)
COPIES = (Func.Broadcast, Func.AllGather, Func.Gather, Func.Scatter, Func.AllToAll, Func.AllToAllv, Func.Send)
NEVER_IN_PLACE = (Func.AllToAll, Func.AllToAllv, Func.Send)
ENCODINGS = [(datatype, "ocp") for datatype in DataType] + [
    (DataType.fp8_e4m3, "fnuz"),
    (DataType.fp8_e5m2, "fnuz"),
]
ENCODING_IDS = [f"{datatype.name}-{fp8}" for datatype, fp8 in ENCODINGS]
BACKGROUND = 0xA5


def ring(combine, rows):
    return reduce(combine, rows)


def backwards(combine, rows):
    return reduce(combine, rows[::-1])


def tree(combine, rows):
    while len(rows) > 1:
        half = len(rows) // 2
        rows = np.concatenate([combine(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def shuffled(combine, rows):
    return tree(combine, np.random.default_rng(1).permutation(rows))


ORDERS = (ring, backwards, tree, shuffled)


def scalars(datatype, nranks, fp8):
    held = b"".join(premul_scalar(datatype, rank, fp8) for rank in range(nranks))
    return np.frombuffer(held, numpy_dtype(datatype, fp8))


def reduce_rows(rows, op, premul, *, order=tree, ranks=None):
    """Reduce the rows of `ranks` (default: each once), rounding or wrapping every step as NCCL does."""
    nranks, dtype = len(rows), rows.dtype
    integer = dtype.kind in "iu"
    if op == Op.premulsum:
        rows = rows * premul[:, None]
    if op == Op.avg and not integer:
        rows = rows * np.array(1 / nranks, dtype)
    combine = {Op.prod: np.multiply, Op.max: np.maximum, Op.min: np.minimum}.get(op, np.add)
    result = order(combine, rows if ranks is None else rows[ranks])
    assert result.dtype == dtype
    if op == Op.avg and integer:
        wide = result.astype(np.int64 if dtype.kind == "i" else np.uint64)
        result = ((wide - np.fmod(wide, nranks)) // nranks).astype(dtype)
    return result


def _uneven(count, rank, nranks):
    """Some blocks are empty, there are gaps, and the received blocks lie in reverse order."""

    def between(source, target):
        return (source + 2 * target + 1) % 4 * count // 2

    peers = range(nranks)
    return Uneven(
        tuple(between(rank, peer) for peer in peers),
        tuple(peer * 2 * count for peer in peers),
        tuple(between(peer, rank) for peer in peers),
        tuple((nranks - 1 - peer) * 2 * count + 3 for peer in peers),
    )


def tasks_of(func, datatype, op, rank, nranks, count, *, in_place=False, skew=0, at=0, tag=0):
    """One rank's tasks, with buffers from `skew` elements after byte `at`, and where those end.

    The root is the last rank. `Func.Send` stands for a ring of Send and Recv.
    """
    item, root = int(ITEM_BYTES[datatype]), nranks - 1
    sends = count * (nranks if func in (Func.ReduceScatter, Func.Scatter, Func.AllToAll) else 1)
    receives = count * (nranks if func in (Func.AllGather, Func.Gather, Func.AllToAll) else 1)
    uneven = _uneven(count, rank, nranks) if func == Func.AllToAllv else None
    if uneven:
        sends = receives = nranks * 2 * count + 3
    send = recv = at + skew * item
    if not in_place:
        recv += (sends + skew) * item
    elif sends < receives:
        send += rank * count * item
    elif sends > receives:
        recv += rank * count * item
    end = max(send + sends * item, recv + receives * item)
    if rank != root and func == Func.Gather:
        recv = -1
    if rank != root and (func == Func.Scatter or (func == Func.Broadcast and not in_place)):
        send = -1
    task = Task(func, count, datatype, op, root, 7, rank, nranks, tag, send, recv, in_place, uneven=uneven)
    if func != Func.Send:
        return [task], end
    before, after = (rank - 1) % nranks, (rank + 1) % nranks
    return [
        task._replace(root=after, recv=-1, tag=tag + rank),
        task._replace(func=Func.Recv, root=before, send=-1, tag=tag + before),
    ], end


class Simulation:
    """All ranks of one call. Each has a pool, and its `Regions` for the call."""

    def __init__(self, func, datatype, op, nranks, count, *, fp8="ocp", **placement):
        self.func, self.op, self.nranks, self.count = func, op, nranks, count
        self.dtype = numpy_dtype(datatype, fp8)
        self.scalars = scalars(datatype, nranks, fp8)
        placed = [tasks_of(func, datatype, op, rank, nranks, count, **placement) for rank in range(nranks)]
        self.tasks = [tasks for tasks, _ in placed]
        self.pools = [np.full(end + 32, BACKGROUND, np.uint8) for _, end in placed]
        self.regions = [Regions(tasks, fp8) for tasks in self.tasks]
        self.receivers = [nranks - 1] if func in (Func.Reduce, Func.Gather) else list(range(nranks))

    def fill(self, salt):
        for regions, pool in zip(self.regions, self.pools, strict=True):
            regions.fill(pool, salt)

    def wrong(self, rank, salt):
        check_result = self.regions[rank].check(self.pools[rank], salt)
        return self.regions[rank].explain(check_result, salt) if check_result.any() else None

    def wrong_ranks(self, salt):
        return [rank for rank in range(self.nranks) if self.wrong(rank, salt)]

    def _view(self, rank, offset, at, count):
        start = offset + at * self.dtype.itemsize
        return self.pools[rank][start : start + count * self.dtype.itemsize].view(self.dtype)

    def sent(self, rank, at, count):
        return self._view(rank, self.tasks[rank][0].send, at, count)

    def received(self, rank, at, count):
        return self._view(rank, self.tasks[rank][-1].recv, at, count)

    def inputs(self):
        count = self.count * (self.nranks if self.func == Func.ReduceScatter else 1)
        return np.stack([self.sent(rank, 0, count) for rank in range(self.nranks)])

    def deliveries(self, **how):
        """What the call would write: the target rank, the place in its receive buffer, and the data."""
        count, ranks, root = self.count, range(self.nranks), self.nranks - 1
        if self.func in REDUCTIONS:
            result = reduce_rows(self.inputs(), self.op, self.scalars, **how)
            stride = count if self.func == Func.ReduceScatter else 0
            return [(rank, 0, result[rank * stride :][:count]) for rank in self.receivers]
        if self.func == Func.AllToAllv:
            arrays = [tasks[0].uneven for tasks in self.tasks]
            moves = [
                (to, arrays[to].recv_displs[by], by, arrays[by].send_displs[to], arrays[by].send_counts[to])
                for to in ranks
                for by in ranks
            ]
        elif self.func == Func.Send:
            moves = [((by + 1) % self.nranks, 0, by, 0, count) for by in ranks]
        elif self.func in (Func.Broadcast, Func.Scatter):
            moves = [(to, 0, root, to * count * (self.func == Func.Scatter), count) for to in ranks]
        else:
            stride = count if self.func == Func.AllToAll else 0
            moves = [(to, by * count, by, to * stride, count) for to in self.receivers for by in ranks]
        return [(to, at, self.sent(by, start, size).copy()) for to, at, by, start, size in moves if size]

    def deliver(self, deliveries):
        for rank, at, data in deliveries:
            self.received(rank, at, len(data))[:] = data

    def run(self, salt, **how):
        self.fill(salt)
        self.deliver(self.deliveries(**how))
