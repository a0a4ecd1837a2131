"""Statistics over groups of rows, a whole column at a time."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """The first row of each run of rows that are equal in all the keys."""
    changes = np.zeros(len(keys[0]), bool)
    changes[:1] = True
    for key in keys:
        changes[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changes)


def label_rows(table: pa.Table, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """A label from 0 for each row, equal where the key columns are, and each label's first row."""
    columns = [array(table, key) for key in keys]
    order = np.lexsort(columns[::-1])
    starts = run_starts(*(column[order] for column in columns))
    labels = np.empty(len(table), np.int64)
    labels[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(table)))
    return labels, order[starts]


class GroupedValues:
    """Values sorted within their groups. Every label from 0 to the largest must occur."""

    def __init__(self, labels: np.ndarray, values: np.ndarray) -> None:
        self.order = np.lexsort((values, labels))
        self.labels = labels[self.order]
        self.values = values[self.order]
        self.sizes = np.bincount(labels)
        self.starts = np.cumsum(self.sizes) - self.sizes

    def nth(self, place: np.ndarray | int) -> np.ndarray:
        """Each group's value at this place, counted from its smallest."""
        return self.values[self.starts + place]

    def median(self) -> np.ndarray:
        return (self.nth((self.sizes - 1) // 2) + self.nth(self.sizes // 2)) / 2

    def percentile(self, percent: int) -> np.ndarray:
        """By nearest rank, as in nccl-tests: always a value that was measured."""
        return self.nth((self.sizes * percent + 99) // 100 - 1)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Each group's total of values that are in the order of `self.values`."""
        return np.bincount(self.labels, values, minlength=len(self.sizes))

    def spread(self) -> np.ndarray:
        """The population standard deviation over the mean."""
        mean = self.sum(self.values) / self.sizes
        deviation = np.sqrt(self.sum((self.values - mean[self.labels]) ** 2) / self.sizes)
        return deviation / np.where(mean > 0, mean, 1)
