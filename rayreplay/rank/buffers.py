"""Where each task's buffers lie in its rank's pool."""

import itertools

import numpy as np
import pyarrow as pa

from rayreplay import collectives
from rayreplay.collectives import ITEM_BYTES, Func
from rayreplay.columns.tables import array, replace

ALIGNMENT = 512


def place(tasks: pa.Table, starts: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Give every task buffers of its own, starting again from 0 at each row in `starts`.

    Returns the columns `send`, `recv` and `in_place` of `Task`, and the bytes that each run of rows takes.
    """
    func, count, datatype = (array(tasks, name) for name in ("func", "count", "datatype"))
    comm_rank, nranks = array(tasks, "comm_rank"), array(tasks, "nranks")
    off_root = collectives.ROOTED[func] & (array(tasks, "root") != comm_rank)
    in_place = array(tasks, "in_place") & collectives.ALLOWS_IN_PLACE[func]
    in_place &= ~(off_root & ((func == Func.Gather) | (func == Func.Scatter)))

    # A Reduce keeps its receive buffer off the root, to show that nothing is written there.
    sends = (func != Func.Recv) & ~(off_root & collectives.ROOT_SENDS[func] & ~in_place)
    receives = (func != Func.Send) & ~(off_root & (func == Func.Gather))
    send_count = count * np.where(collectives.WIDE_SEND[func], nranks, 1)
    recv_count = count * np.where(collectives.WIDE_RECV[func], nranks, 1)
    uneven = np.flatnonzero(func == Func.AllToAllv)
    send_count[uneven] = _extents(tasks.take(uneven), "send")
    recv_count[uneven] = _extents(tasks.take(uneven), "recv")
    send_bytes = _align(sends * send_count * ITEM_BYTES[datatype])
    recv_bytes = _align(receives * recv_count * ITEM_BYTES[datatype])

    sizes = np.where(in_place, np.maximum(send_bytes, recv_bytes), send_bytes + recv_bytes)
    base = np.cumsum(sizes) - sizes
    base -= np.repeat(base[starts], np.diff(starts, append=len(tasks)))
    shift = collectives.in_place_shift(func, count, datatype, comm_rank) * in_place
    columns = {
        "send": np.where(sends, base + np.maximum(shift, 0), -1),
        "recv": np.where(receives, base + np.where(in_place, np.maximum(-shift, 0), send_bytes), -1),
        "in_place": in_place,
    }
    return columns, np.add.reduceat(sizes, starts)


def separate_blocks(tasks: pa.Table) -> pa.Table:
    """Pack the blocks of an AllToAllv side by side where they overlap, since each carries its own data."""
    rows = np.flatnonzero(array(tasks, "func") == Func.AllToAllv)
    for side in ("send", "recv") if len(rows) else ():
        displs = tasks[f"{side}_displs"].to_pylist()
        for row, counts in zip(rows, tasks[f"{side}_counts"].take(rows).to_pylist(), strict=True):
            blocks = sorted((displ, count) for displ, count in zip(displs[row], counts, strict=True) if count)
            if any(sum(block) > following[0] for block, following in itertools.pairwise(blocks)):
                displs[row] = [0, *itertools.accumulate(counts[:-1])]
        tasks = replace(tasks, **{f"{side}_displs": displs})
    return tasks


def _extents(tasks: pa.Table, side: str) -> list[int]:
    rows = zip(tasks[f"{side}_counts"].to_pylist(), tasks[f"{side}_displs"].to_pylist(), strict=True)
    return [max(count + displ for count, displ in zip(*row, strict=True)) for row in rows]


def _align(size_bytes: np.ndarray) -> np.ndarray:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT
