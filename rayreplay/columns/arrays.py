"""Sorting and grouping whole NumPy columns, so that no stage needs a Python object per call.

A "run" in this file is a stretch of neighbouring rows, as in run-length encoding: the keys [7, 7, 9, 7]
have three. It has nothing to do with a run of the job.
"""

from collections.abc import Callable, Iterator

import numpy as np


def sort_order(keys: np.ndarray) -> np.ndarray:
    """The stable order of integer keys that are not negative."""
    largest = int(keys.max(initial=0))
    if largest < 2**16:  # NumPy sorts these in linear time
        return np.argsort(keys.astype(np.uint16), kind="stable")
    bits = len(keys).bit_length()
    # Put each row's index in the low bits of its key and sort those: several times faster than `argsort`.
    if largest.bit_length() + bits < 64 and not _nearly_sorted(keys):
        return np.sort(keys.astype(np.int64) << bits | np.arange(len(keys))) & (2**bits - 1)
    return np.argsort(keys, kind="stable")


def _nearly_sorted(keys: np.ndarray) -> bool:
    """Whether the keys are a few ascending runs, such as one per rank, which a stable sort only merges."""
    return int(np.count_nonzero(keys[1:] < keys[:-1])) < 16


def changes(*columns: np.ndarray) -> np.ndarray:
    """True on the first row, and wherever a column differs from the row before."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def distinct(values: np.ndarray) -> np.ndarray:
    """The values, sorted and once each. `np.unique` hashes, which is slower for integers."""
    ordered = np.sort(values, kind="stable" if _nearly_sorted(values) else "quicksort")
    return ordered[changes(ordered)]


def runs(starts: np.ndarray) -> np.ndarray:
    """Each row's run, numbered from 0, given which rows start one: [T, F, T, T] gives [0, 0, 1, 2]."""
    return np.cumsum(starts) - 1


def runs_within(starts: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """Like `runs`, but numbered from 0 again at each of `restarts`, such as each rank's first row."""
    run = runs(starts)
    return run - run[restarts][runs(restarts)]


def spread(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each row's run, and its position within it.

    [2, 0, 3] gives [0, 0, 2, 2, 2] and [0, 1, 0, 1, 2].
    """
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


def starts_within(sizes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each row, the sum of the sizes before it in its run. The runs have these lengths.

    The sizes [4, 2, 5, 1] in runs of [2, 2] give [0, 4, 0, 5].
    """
    before = np.cumsum(sizes) - sizes
    lengths = lengths[lengths > 0]
    return before - np.repeat(before[np.cumsum(lengths) - lengths], lengths)


def marked(indices: np.ndarray, size: int) -> np.ndarray:
    """A mask that is true at these indices."""
    mask = np.zeros(size, bool)
    mask[indices] = True
    return mask


def coverage(starts: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    """For each index below `size`, how many of the ranges from `starts` up to `ends` hold it."""
    return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(ends, minlength=size + 1))[:-1]


def first_rows(keys: np.ndarray, size: int) -> np.ndarray:
    """The first row of each key below `size`, or the number of rows for a key that has none."""
    first = np.full(size, len(keys))
    np.minimum.at(first, keys, np.arange(len(keys)))
    return first


def largest(values: np.ndarray, keys: np.ndarray, size: int) -> np.ndarray:
    """The largest value under each key below `size`, and at least 0."""
    found = np.zeros(size, np.int64)
    np.maximum.at(found, keys, values)
    return found


def previous_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the last earlier row with the same key, or -1."""
    order = sort_order(keys)
    previous = np.empty(len(keys), np.int64)
    previous[order] = np.where(changes(keys[order]), -1, np.roll(order, 1))
    return previous


def occurrence(keys: np.ndarray) -> np.ndarray:
    """For each row, how many earlier rows have the same key: [7, 9, 7, 7] gives [0, 0, 1, 2]."""
    order = sort_order(keys)
    found = np.empty(len(keys), np.int64)
    found[order] = runs_within(np.ones(len(keys), bool), changes(keys[order]))
    return found


def pair(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """One key that sorts by two columns that are not negative."""
    return major.astype(np.int64) * (int(minor.max(initial=0)) + 1) + minor


def scramble(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each value."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return mixed ^ (mixed >> np.uint64(32))


def hash_runs(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each run of equal keys: its first row, its length, and a hash of its 64-bit values in order."""
    starts = np.flatnonzero(changes(keys))
    lengths = np.diff(starts, append=len(keys))
    hashes = scramble(values + spread(lengths)[1].astype(np.uint64))
    return starts, lengths, np.add.reduceat(hashes, starts) if len(starts) else hashes


def by_key(keys: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key in ascending order, with its values in the order given."""
    order = sort_order(keys)
    starts = np.flatnonzero(changes(keys[order]))
    return zip(keys[order][starts].tolist(), np.split(values[order], starts[1:]), strict=False)


def first_true(size: int, test: Callable[[slice], np.ndarray]) -> int:
    """The first index at which `test` holds, or `size`. The time taken follows that index, not `size`."""
    start, width = 0, 32
    while start < size:
        if (found := test(slice(start, min(start + width, size)))).any():
            return start + int(found.argmax())
        start, width = start + width, 4 * width
    return size


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """For how many values two arrays start alike."""
    return first_true(min(len(one), len(other)), lambda part: one[part] != other[part])
