"""Sorting and grouping whole NumPy columns, so that no stage needs a Python object per call."""

from collections.abc import Iterator

import numpy as np


def sort_order(keys: np.ndarray) -> np.ndarray:
    """The stable order of integer keys that are not negative."""
    largest = int(keys.max(initial=0))
    if largest < 2**16:  # NumPy sorts these in linear time
        return np.argsort(keys.astype(np.uint16), kind="stable")
    bits = len(keys).bit_length()
    # Sorting values is several times faster than sorting indices.
    if largest.bit_length() + bits < 64 and not few_runs(keys):
        return np.sort(keys.astype(np.int64) << bits | np.arange(len(keys))) & (2**bits - 1)
    return np.argsort(keys, kind="stable")


def few_runs(keys: np.ndarray) -> bool:
    """NumPy's stable sort merges ascending runs. With one for each of a few ranks, it is linear."""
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
    ordered = np.sort(values, stable=few_runs(values))
    return ordered[changes(ordered)]


def runs(starts: np.ndarray) -> np.ndarray:
    """Each row's run, numbered from 0, given which rows start one."""
    return np.cumsum(starts) - 1


def runs_within(starts: np.ndarray, restarts: np.ndarray) -> np.ndarray:
    """The same, but numbered from 0 again at each of `restarts`."""
    run = runs(starts)
    return run - run[restarts][runs(restarts)]


def spread(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each row's run, and its position within it."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]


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


def pair(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    """One key that sorts by two columns that are not negative."""
    return major.astype(np.int64) * (int(minor.max(initial=0)) + 1) + minor


def scramble(values: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each value."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return mixed ^ (mixed >> np.uint64(32))


def by_key(keys: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key in ascending order, with its values in the order given."""
    order = sort_order(keys)
    starts = np.flatnonzero(changes(keys[order]))
    return zip(keys[order][starts].tolist(), np.split(values[order], starts[1:]), strict=False)
