"""Grouping rows, and statistics over the groups, a whole column at a time."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rayreplay.columns.arrays import changes, pair, runs
from rayreplay.columns.relations import encode
from rayreplay.columns.tables import array

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items under their keys, both in order of appearance. For Python objects, such as one per rank."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def label_rows(table: pa.Table, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """A label from 0 for each row, equal where the key columns are, and each label's first row."""
    columns = [array(table, key) for key in keys]
    order = np.lexsort(columns[::-1])
    starts = changes(*(column[order] for column in columns))
    labels = np.empty(len(table), np.int64)
    labels[order] = runs(starts)
    return labels, order[starts]


def number_within(column: pa.ChunkedArray, keys: np.ndarray) -> np.ndarray:
    """The column's distinct values numbered from 0 by first use, separately under each of the sorted keys.

    The streams [0x9, 0x5, 0x9, 0x5] on the ranks [0, 0, 0, 1] give [0, 1, 0, 0]. A null gives -1.
    """
    numbers = np.full(len(keys), -1)
    if column.null_count < len(column):
        valid = np.asarray(column.is_valid())
        codes, _ = encode(column.drop_null().combine_chunks())
        overall, _ = encode(pa.array(pair(keys[valid], codes)))
        starts = changes(keys[valid])
        numbers[valid] = overall - overall[starts][runs(starts)]
    return numbers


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
