"""Call lines that a log shipper sent twice.

    AllReduce: opCount 7 sendbuff 0x10 ...
    AllReduce: opCount 8 sendbuff 0x20 ...
    AllReduce: opCount 7 sendbuff 0x10 ...      a copy, because `opCount` never goes back
    AllReduce: opCount 8 sendbuff 0x20 ...      a copy, because it is in the same repeated stretch

Equal lines alone prove nothing: where `opCount` is stuck, a loop prints the same line again and again.
"""

import numpy as np

from rayreplay.collectives import P2P
from rayreplay.columns.arrays import changes, marked, previous_rows, runs, sort_order
from rayreplay.columns.relations import number
from rayreplay.readers.text.records import ResolvedCalls


def find_repeated_lines(calls: ResolvedCalls) -> np.ndarray:
    """Which calls are copies of earlier lines."""
    copies = np.zeros(len(calls), bool)
    counter, impossible = _impossible_counts(calls)
    if not impossible.any():
        return copies
    arguments = (
        calls.name,
        calls.sendbuff,
        calls.recvbuff,
        calls.count,
        calls.datatype,
        calls.op,
        calls.root,
    )
    line = number(counter, calls.op_count, calls.tid, calls.stream, calls.task, *arguments)
    original = previous_rows(line)
    proven = np.flatnonzero(impossible & (original >= 0)).tolist()
    if proven and np.array_equal(line[0::2], line[1::2]):  # every line was written twice
        return np.arange(len(calls)) % 2 == 1
    for row in proven:
        if not copies[row]:
            copies[_repeated_stretch(line, row, row - int(original[row]))] = True
    return copies


def _impossible_counts(calls: ResolvedCalls) -> tuple[np.ndarray, np.ndarray]:
    """For each call, a number for its counter, and whether that counter cannot have had this value here.

    It cannot go back, except to 0, where a new communicator has the address of an old one. Nor can it stand
    for one collective in a row if it moves for the others.
    """
    p2p = P2P[calls.func]
    handle = number(calls.process, calls.pointer, calls.handle, calls.comm_rank, p2p)
    order = sort_order(handle)
    op_count, opens = calls.op_count[order], changes(handle[order])
    step = np.diff(op_count, prepend=0)
    opens |= (step < 0) & (op_count == 0)
    counter = runs(opens)
    works = (~p2p & (calls.count > 0) & (calls.nranks > 1))[order]
    stands = ~opens & (step == 0) & works & np.roll(works, 1)
    moves = marked(counter[~opens & (step > 0)], len(order))[counter]
    alone = stands & ~np.roll(stands, 1) & ~np.roll(stands, -1)
    numbers = np.empty(len(order), np.int64)
    numbers[order] = counter
    return numbers, marked(order[(~opens & (step < 0)) | (alone & moves)], len(order))


def _repeated_stretch(line: np.ndarray, row: int, distance: int) -> slice:
    """The rows around `row` that equal those `distance` before them. A stretch does not overlap its copy."""
    first, end = row, row + 1
    while end < len(line) and end - first < distance and line[end] == line[end - distance]:
        end += 1
    while first > distance and end - first < distance and line[first - 1] == line[first - 1 - distance]:
        first -= 1
    return slice(first, end)
