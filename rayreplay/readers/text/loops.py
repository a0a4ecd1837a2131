"""Abridges a long log: where every process repeats the same calls, most iterations are only counted.

    logged    set-up  A  A  A  A  A  A  A  A  A  A  A  A  ...  A  A  A  A  last step      1,000 times A
    kept      set-up  A  A  A  A  A  A  A  A  A  last step
    weight            1  1  1  1 992 1  1  1  1

The kept iterations are the first five and the last four. Each process is looked at by itself, since nothing
is known yet about communicators. `match.loops` checks later that the processes' loops fit together.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rayreplay.columns.arrays import coverage, first_true, sort_order
from rayreplay.columns.relations import number, tuples
from rayreplay.readers.text.lines import LogFiles
from rayreplay.readers.text.messages import MessageKind
from rayreplay.readers.text.packing import number_calls, unpack
from rayreplay.readers.text.records import Places
from rayreplay.readers.text.scan import Scan

FEWEST_CALLS = 100_000
"""Fewer calls than this take too little time and memory to be worth abridging."""
_MARGIN = 4
"""Iterations that stay on either side of the weighted one. Ranks may be that far out of step."""
_KEPT = 2 * _MARGIN + 1


class _Loop(NamedTuple):
    """Indices count the calls of all processes, one process after the other."""

    process: int
    start: int
    end: int
    period: int

    @property
    def iterations(self) -> int:
        return (self.end - self.start) // self.period


def abridge(scan: Scan) -> Scan | None:
    """A packed scan as an unpacked one without most iterations. None if that would not halve the calls."""
    sizes = [len(chunk.rows) for chunk in scan.packed]
    # Times differ from one iteration to the next, and the search for stragglers needs them all.
    if sum(sizes) < max(FEWEST_CALLS, 8 * _KEPT * len(scan.printed_names)) or len(scan.timestamps):
        return None
    row, call, op_count, starts = _by_process(scan)
    found = (_find_loop(process, call, op_count, *span) for process, span in enumerate(starts))
    if not (loops := _with_equal_iterations([loop for loop in found if loop])):
        return None
    left_out = min(loop.iterations for loop in loops) - _KEPT
    process, start, end, period = np.array(loops).T
    weighted = start + _MARGIN * period
    cut, resumed = weighted + period, weighted + (1 + left_out) * period
    if 2 * (resumed - cut).sum() < len(row):
        return None

    # `opCount` goes on after the cut as if the iterations had not been there.
    counter = number(scan.calls.process, scan.calls.pointer)
    one_iteration = _ranges(weighted, cut)
    counted = counter[call[one_iteration]]
    gain = op_count[one_iteration + np.repeat(period, period)].astype(np.int64) - op_count[one_iteration]
    gains = np.zeros(len(counter), np.int64)
    gains[counted] = gain
    if (gains[counted] != gain).any() or (gain < 0).any():
        return None

    kept = _ranges(np.append(0, resumed), np.append(cut, len(row)))

    def between(firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return coverage(np.searchsorted(kept, firsts), np.searchsorted(kept, ends), len(kept)) > 0

    weight = np.where(between(start, end), 1 + left_out * between(weighted, cut), -1)
    lowered = gains[counter[call[kept]]] * left_out * between(resumed, np.array(starts)[process, 1])
    in_input = np.argsort(row[kept])
    rows = row[kept[in_input]]
    bounds = np.cumsum([0, *sizes])
    pieces = zip(scan.packed, bounds, np.split(rows, np.searchsorted(rows, bounds[1:-1])), strict=False)
    chunks = [chunk._replace(rows=chunk.rows.take(own - first)) for chunk, first, own in pieces]
    calls = unpack(scan.calls, chunks)
    firsts, lasts = (calls.take(np.searchsorted(rows, row[edge])) for edge in (start, resumed + period))
    files = LogFiles(scan.files)  # where a process goes on in another file, it may have been restarted
    if (files.index(firsts.line) != files.index(lasts.line)).any() or _has_messages(scan, firsts, lasts):
        return None
    calls = replace(calls, op_count=calls.op_count - lowered[in_input])
    return replace(scan, calls=calls, packed=[], weights=weight[in_input])


def _by_process(scan: Scan) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[tuple[int, int]]]:
    """For the calls in order of process: their rows in the input, their distinct calls, and their `opCount`.

    Also where each process's calls start and end.
    """
    process, (same, first) = scan.calls.process, number_calls(scan.calls)
    counts = np.zeros(len(scan.printed_names), np.int64)
    for rows, *_ in scan.packed:
        counts += np.bincount(process[rows.call], minlength=len(counts))
    ends = np.cumsum(counts)
    row = np.empty(ends[-1], np.min_scalar_type(ends[-1]))
    call = np.empty(len(row), np.int32)
    narrow = all(chunk.rows.op_count.itemsize <= 4 for chunk in scan.packed)
    op_count = np.empty(len(row), np.uint32 if narrow else np.int64)
    # Sorting chunk by chunk needs no other arrays of full length.
    free, done = ends - counts, 0
    for rows, *_ in scan.packed:
        owner = process[rows.call]
        order = sort_order(owner)
        owners, lengths = np.unique(owner[order], return_counts=True)
        places = _ranges(free[owners], free[owners] + lengths)
        row[places], call[places] = done + order, first[same[rows.call[order]]]
        op_count[places] = rows.op_count[order]
        free[owners] += lengths
        done += len(rows)
    return row, call, op_count, tuples(ends - counts, ends)


def _find_loop(process: int, call: np.ndarray, op_count: np.ndarray, start: int, end: int) -> _Loop | None:
    """The loop that covers the second quarter of a process's calls, if there is one."""
    call, quarter = call[start:end], (end - start) // 4
    if quarter < _KEPT:
        return None
    text, size = call[quarter:].tobytes(), call.itemsize
    period, misaligned = divmod(text.find(text[: quarter * size], size), size)
    if period <= 0 or misaligned or period * 2 * _KEPT > len(call):
        return None
    # Three calls that are a period apart must be alike, and `opCount` must rise equally between them.
    counts = op_count[start:end].astype(np.int64)
    gain, differs = counts[period:] - counts[:-period], call[period:] != call[:-period]
    breaks = differs[period:] | differs[:-period] | (gain[period:] != gain[:-period])
    before, after = breaks[:quarter][::-1], breaks[quarter:]
    first = quarter - first_true(len(before), before.__getitem__)
    last = quarter + first_true(len(after), after.__getitem__) + 2 * period
    loop = _Loop(process, start + first, start + last, period)
    return loop if loop.iterations >= 2 * _KEPT else None


def _with_equal_iterations(loops: list[_Loop]) -> list[_Loop]:
    """One rank's step may be `A B A B` while another's is `A B C`. The first then gets a longer period."""
    fewest = min((loop.iterations for loop in loops), default=1)
    longer = [loop._replace(period=loop.period * round(loop.iterations / fewest)) for loop in loops]
    return longer if all(loop.iterations > _KEPT for loop in longer) else []


def _ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """[0, 7] and [2, 9] give [0, 1, 7, 8]."""
    lengths = ends - starts
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def _has_messages(scan: Scan, firsts: Places, lasts: Places) -> bool:
    """Whether some process says anything between its two places that bears on its calls."""
    messages = scan.messages.take(~np.isin(scan.messages.kind, [MessageKind.WARNING, MessageKind.TUNING]))
    start, end = np.zeros((2, len(scan.printed_names)), np.int64)
    start[firsts.process], end[lasts.process] = firsts.position, lasts.position
    own = messages.process
    return bool(((start[own] < messages.position) & (messages.position < end[own])).any())
