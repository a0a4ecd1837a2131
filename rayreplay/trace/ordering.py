"""Sorting rows, and finding the runs among sorted ones."""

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
