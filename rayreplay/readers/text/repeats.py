"""Lines that a log shipper sent twice.

    AllReduce: opCount 7 sendbuff 0x10 ...
    AllReduce: opCount 8 sendbuff 0x20 ...
    AllReduce: opCount 7 sendbuff 0x10 ...      a copy, because `opCount` never goes back
    AllReduce: opCount 8 sendbuff 0x20 ...      a copy, because it is in the same repeated stretch

Equal lines alone prove nothing: where `opCount` is stuck, a loop prints the same line again and again.
There a repeated stretch is a copy only if it has an Init line, or if the members' calls add up without it.
"""

from dataclasses import replace

import numpy as np

from rayreplay.collectives import P2P, Func
from rayreplay.columns.arrays import (
    changes,
    common_length,
    distinct,
    first_rows,
    largest,
    marked,
    previous_rows,
    runs,
    sort_order,
)
from rayreplay.columns.relations import encode, group_rows, number
from rayreplay.readers.text.messages import MessageKind
from rayreplay.readers.text.records import CallRecords, ResolvedCalls
from rayreplay.readers.text.scan import Scan

_ODD = np.uint64(0x9E3779B97F4A7C15)


def without_repeated_setup(scan: Scan) -> Scan:
    """The records without the stretches that repeat a line about creating or destroying a communicator.

    This comes first, because a second Init line would be taken for a new communicator. It is one if the
    stretch also destroys it, and it is a restart if the stretch is all that its process has printed.
    """
    calls, others = scan.calls, scan.messages
    lifecycle = np.flatnonzero((others.kind == MessageKind.LIFECYCLE) & (others.process > 0))
    # Comparing what the lines say is quicker than comparing their texts, and usually finds no two alike.
    inits, text = scan.texts.init_lines, others.text[lifecycle]
    said = _number_by_hash(others.process[lifecycle], inits.pointer[text], inits.phase[text])
    if said.max(initial=-1) + 1 == len(said):
        return scan
    text = encode(scan.texts.strings)[0][others.text]
    again = lifecycle[previous_rows(number(others.process[lifecycle], text[lifecycle])) >= 0]
    if not len(again):
        return scan
    whole = np.flatnonzero(others.kind != MessageKind.WARNING)  # only some warnings are kept
    said = number(others.process[whole], text[whole])
    order = np.argsort(np.append(others.position[whole], calls.position), kind="stable")
    line = np.append(said, len(said) + _line_numbers(calls))[order]
    row = np.append(whole, np.full(len(calls), -1))[order]
    process = np.append(others.process[whole], calls.process)[order]
    first_row = first_rows(process, process.max() + 1)
    creates = np.isin(row, [index for index in again.tolist() if "- Init" in scan.texts[others.text[index]]])
    proven, copies = np.isin(row, again), np.zeros(len(line), bool)
    for stretch, distance in _stretches_around(line, proven):
        recreates = creates[stretch].any() and (proven[stretch] & ~creates[stretch]).any()
        restarts = first_row[process[stretch]].min() == stretch.start - distance
        copies[stretch] = 1 < stretch.stop - stretch.start == distance and not (recreates or restarts)
    dropped = marked(order[copies], len(line))
    kept = ~marked(whole[dropped[: len(whole)]], len(others))
    return replace(scan, calls=calls.take(~dropped[len(whole) :]), messages=others.take(kept))


def find_repeated_lines(calls: ResolvedCalls) -> np.ndarray:
    """Which calls are copies of earlier lines."""
    copies = np.zeros(len(calls), bool)
    impossible, moves = _check_counters(calls)
    totals = _Totals(calls)
    if not (impossible.any() or totals.surplus.any()):
        return copies
    line = _line_numbers(calls, calls.handle)
    if impossible.any() and np.array_equal(line[0::2], line[1::2]):  # every line was written twice
        return np.arange(len(calls)) % 2 == 1
    for stretch, _ in _stretches_around(line, impossible):
        copies[stretch] = True
    if copies.any():
        return copies
    last_row = largest(np.arange(len(calls)), calls.process, calls.process.max() + 1)
    found = []
    for stretch in _stretches_twice_in_a_row(line):
        process = calls.process[stretch]
        if np.ptp(process) or moves[stretch].any():
            found += [stretch] * totals.add_up_without(stretch, all_kinds=False)
        # One process may really make a call twice. The job then hangs, so that other calls do not add up.
        elif last_row[process[0]] >= stretch.stop and not P2P[calls.func[stretch]].any():
            found += [stretch] * totals.add_up_without(stretch, all_kinds=True)
    if len(found) == 1:
        copies[found[0]] = True
    return copies


def _line_numbers(calls: CallRecords, *more: np.ndarray) -> np.ndarray:
    """A number that is equal for equal lines."""
    who = calls.process, calls.tid, calls.pointer, calls.comm_rank, calls.stream, calls.op_count, calls.task
    what = calls.name, calls.sendbuff, calls.recvbuff, calls.count, calls.datatype, calls.op, calls.root
    return _number_by_hash(*who, *what, *more)


def _number_by_hash(*columns: np.ndarray) -> np.ndarray:
    """Like `number`, in no special order. Where nearly all rows differ, it needs far less memory."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if len(column) and column.min() != column.max():
            mixed += column.astype(np.uint64, copy=False)
            mixed *= _ODD
            mixed ^= mixed >> np.uint64(32)
    if len(distinct(mixed)) == len(mixed):
        return np.arange(len(mixed))
    return np.unique(mixed, return_inverse=True)[1]


def _check_counters(calls: ResolvedCalls) -> tuple[np.ndarray, np.ndarray]:
    """By call: a counter cannot have had this value here; and its `opCount` moves at all.

    `opCount` cannot go back, except to 0, where a new communicator without an Init line may have the address
    of an old one. Nor can it stand for one collective in a row if it moves for the others. RCCL's `task`
    grows after each message, until the next group starts at 0.
    """
    p2p = P2P[calls.func]
    handle = number(calls.process, calls.pointer, calls.handle, calls.comm_rank)
    order = sort_order(2 * handle + p2p)  # some versions count messages apart
    op_count, opens = calls.op_count[order], changes(handle[order], p2p[order])
    step = np.diff(op_count, prepend=0)
    opens |= (step < 0) & (op_count == 0) & (calls.handle[order] < 0)
    counter = runs(opens)
    works = (~p2p & (calls.count > 0) & (calls.nranks > 1))[order]
    stands = ~opens & (step == 0) & works & np.roll(works, 1)
    moves = marked(counter[~opens & (step > 0)], len(order))[counter]
    alone = stands & ~np.roll(stands, 1) & ~np.roll(stands, -1)
    impossible = marked(order[(~opens & (step < 0)) | (alone & moves & (op_count > 0))], len(order))
    if (calls.task > 0).any():
        before = previous_rows(handle)
        same_launch = (before >= 0) & p2p[before] & (calls.op_count == calls.op_count[before])
        impossible |= same_launch & (calls.task > 0) & (calls.task <= calls.task[before])
    return impossible, marked(order[moves], len(order))


class _Totals:
    """A whole log has each kind of collective a multiple of `nranks` times, and as many Sends as Recvs."""

    def __init__(self, calls: ResolvedCalls) -> None:
        p2p = P2P[calls.func]
        self._kind, first = group_rows(
            np.where(p2p, -1, calls.name), calls.count, calls.datatype, calls.nranks
        )
        self._receives = calls.func == Func.Recv
        self._members = np.where(p2p[first], 2 * len(calls) + 1, np.maximum(calls.nranks[first], 1))
        self.surplus = np.zeros(len(first), np.int64)
        kinds, surplus = self._surplus_of(slice(None))
        self.surplus[kinds] = surplus

    def _surplus_of(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        kind = self._kind[rows]
        calls = np.bincount(kind)
        kinds = np.flatnonzero(calls)
        receipts = np.bincount(kind[self._receives[rows]], minlength=len(calls))
        return kinds, (calls - 2 * receipts)[kinds] % self._members[kinds]

    def add_up_without(self, rows: slice, *, all_kinds: bool) -> bool:
        """Whether these calls are the surplus of their kinds, or of `all_kinds`."""
        if not self.surplus[self._kind[rows]].any():
            return False
        kinds, surplus = self._surplus_of(rows)
        others = np.count_nonzero(self.surplus) > np.count_nonzero(surplus)
        return np.array_equal(surplus, self.surplus[kinds]) and not (all_kinds and others)


def _stretches_twice_in_a_row(line: np.ndarray) -> list[slice]:
    """The second of each two equal stretches in a row, if their lines come nowhere else."""
    original = previous_rows(line)
    distance = np.where((original >= 0) & (np.bincount(line)[line] == 2), np.arange(len(line)) - original, 0)
    starts = np.flatnonzero(changes(distance))
    starts = starts[np.diff(starts, append=len(line)) == distance[starts]]
    return [slice(start, start + distance[start]) for start in starts.tolist()]


def _stretches_around(line: np.ndarray, proven: np.ndarray) -> list[tuple[slice, int]]:
    """For the rows of a mask that repeat an earlier line: the stretch that repeats, and at what distance."""
    original, found, end = previous_rows(line), [], 0
    for row in np.flatnonzero(proven & (original >= 0)).tolist():
        if row >= end:
            source, distance = int(original[row]), row - int(original[row])
            # A stretch does not overlap its original.
            end = row + common_length(line[row : row + distance], line[source:])
            first = row - common_length(line[end - distance : row][::-1], line[:source][::-1])
            found.append((slice(first, end), distance))
    return found
