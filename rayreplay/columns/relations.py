"""Tables held as dataclasses of NumPy columns, and grouping and joining on several columns at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from rayreplay.columns.arrays import first_rows


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The base of a dataclass whose fields are NumPy arrays of one length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, which: np.ndarray) -> Self:
        """The rows that a mask or an array of indices picks. Nothing is copied if a mask picks all."""
        if which.dtype == bool:
            return self if which.all() else self.take(np.flatnonzero(which))
        return type(self)(**{name: column[which] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The parts end to end."""
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})


_Table = TypeVar("_Table", bound=Columns)
_Key = TypeVar("_Key")


class ColumnsBuilder(Generic[_Table]):
    """Concatenates parts as they arrive. Keeping them all to join them at the end would double the memory."""

    def __init__(self, kind: type[_Table]) -> None:
        self._kind = kind
        self._columns: dict[str, tuple[np.dtype, bytearray]] = {}

    def append(self, part: _Table) -> None:
        for name, column in vars(part).items():
            dtype, data = self._columns.setdefault(name, (column.dtype, bytearray()))
            data.extend(np.ascontiguousarray(column, dtype).data)

    def finish(self) -> _Table:
        columns = {name: np.frombuffer(data, dtype) for name, (dtype, data) in self._columns.items()}
        return self._kind(**columns)


def encode(values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each value's number, and the distinct values: `b a b` gives `0 1 0` and `b a`."""
    encoded = values.dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary


def number_keys(keys: Iterable[_Key], known: dict[_Key, int]) -> np.ndarray:
    """Each key's number in `known`, to which new keys are added. An extra last entry maps -1 to -1."""
    return np.array([*(known.setdefault(key, len(known)) for key in keys), -1], np.int32)


def number(*columns: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of integer columns from 0, by first appearance."""
    if not len(columns[0]):
        return np.zeros(0, np.int32)
    # Hashing is the slow part. So the columns become the digits of one key, for as long as that fits.
    key, span = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        low = column.min()
        if (width := int(column.max()) - int(low) + 1) == 1:
            continue
        if width >= 2**32:
            column, values = encode(pa.array(column))
            low, width = 0, len(values)
        if span * width >= 2**63:
            codes, values = encode(pa.array(key))
            key, span = codes.astype(np.int64), len(values)
        key *= width
        key += column.astype(np.int64, copy=False)
        key -= np.array(low).astype(np.int64)
        span *= width
    return encode(pa.array(key))[0]


def group_rows(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The result of `number`, and the first row that has each number."""
    numbers = number(*columns)
    return numbers, first_rows(numbers, numbers.max(initial=-1) + 1)


def distinct_rows(*columns: np.ndarray) -> list[tuple[Any, ...]]:
    """The distinct rows of integer columns as tuples, by first appearance."""
    _, first = group_rows(*columns)
    return tuples(*(column[first] for column in columns))


def tuples(*columns: np.ndarray) -> list[tuple[Any, ...]]:
    """The rows as tuples of Python values, for a loop over few of them."""
    return list(zip(*(column.tolist() for column in columns), strict=True))


def latest(
    keys: Sequence[np.ndarray], at: np.ndarray, entry_keys: Sequence[np.ndarray], entry_at: np.ndarray
) -> np.ndarray:
    """An as-of join: for each row, the last entry with equal keys and `entry_at <= at`, or else -1.

    With calls as the rows and Init lines as the entries, it finds the Init line that precedes each call.
    """
    entries = len(entry_at)
    if not entries or not len(at):
        return np.full(len(at), -1)
    pairs = zip(entry_keys, keys, strict=True)
    both = (np.concatenate([theirs.astype(ours.dtype), ours]) for theirs, ours in pairs)
    numbers = number(*both).astype(np.int64)
    span = max(at.max(), entry_at.max()) + 1
    places = numbers[:entries] * span + entry_at
    order = np.argsort(places, kind="stable")
    before = np.searchsorted(places[order], numbers[entries:] * span + at, side="right") - 1
    found = order[before]
    return np.where((before >= 0) & (numbers[found] == numbers[entries:]), found, -1)
