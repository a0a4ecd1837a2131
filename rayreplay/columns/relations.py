"""Columns of records as NumPy arrays, and the few relational operations that reading needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Rows = dict[str, np.ndarray]
"""Equally long columns by name. In a signed column, -1 stands for a value that the log does not give.

Every kind of record has `position` (its order in the whole input), `line` (counted from 0 through all
files), `tid`, and `spelling` (its host and pid as printed), from which `process` is later derived.
"""


def take(rows: Rows, which: np.ndarray) -> Rows:
    """The rows that a mask or an array of indices picks."""
    if which.dtype == bool and which.all():
        return dict(rows)
    return {name: column[which] for name, column in rows.items()}


def concatenate(parts: Sequence[Rows]) -> Rows:
    """The parts end to end. They are emptied on the way, so that only one column is ever held twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


class Growing:
    """Rows that are appended to in place. Keeping the pieces to join them later would double the memory."""

    def __init__(self) -> None:
        self._columns: dict[str, tuple[np.dtype, bytearray]] = {}

    def append(self, rows: Rows) -> None:
        for name, column in rows.items():
            kind, data = self._columns.setdefault(name, (column.dtype, bytearray()))
            data.extend(np.ascontiguousarray(column, kind).data)

    def rows(self) -> Rows:
        return {name: np.frombuffer(data, kind) for name, (kind, data) in self._columns.items()}


def merge(parts: Sequence[Rows]) -> Rows:
    """The parts as one, in order of position."""
    filled = sum(len(part["position"]) > 0 for part in parts)
    rows = concatenate(parts)
    return take(rows, np.argsort(rows["position"], kind="stable")) if filled > 1 else rows


def to_arrow(values: np.ndarray) -> pa.Array:
    """Integers as an Arrow array, without a copy where they are contiguous."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(values: pa.Array) -> np.ndarray:
    """Integers or booleans without nulls as a read-only NumPy array."""
    if pa.types.is_boolean(values.type):
        return to_numpy(values.cast(pa.uint8())).view(bool)
    return np.from_dlpack(values) if len(values) else np.empty(0, str(values.type))


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Whether a regular expression is found in each string."""
    # Arrow compiles the pattern on every call, which would dominate where there is nothing to search.
    return to_numpy(pc.match_substring_regex(text, pattern)) if len(text) else np.empty(0, bool)


def encode(values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each value's number, counted by first appearance, and the distinct values."""
    encoded = values.dictionary_encode()
    return to_numpy(encoded.indices), encoded.dictionary


def number(*columns: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of integer columns from 0, by first appearance."""
    numbers, _ = encode(to_arrow(columns[0]))
    for column in columns[1:]:
        if len(column) and column.min() != column.max():
            codes, distinct = encode(to_arrow(column))
            numbers, _ = encode(to_arrow(numbers.astype(np.int64) * len(distinct) + codes))
    return numbers


def firsts(numbers: np.ndarray) -> np.ndarray:
    """For the result of `number`: the row at which each number first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def distinct(*columns: np.ndarray) -> list[tuple[Any, ...]]:
    """The distinct rows of integer columns, as tuples."""
    first = firsts(number(*columns))
    return list(zip(*(column[first].tolist() for column in columns), strict=True))


def latest(
    keys: Sequence[np.ndarray], at: np.ndarray, entry_keys: Sequence[np.ndarray], entry_at: np.ndarray
) -> np.ndarray:
    """For each row, the last entry with equal keys at or before its position; -1 where there is none."""
    entries = len(entry_at)
    if not entries or not len(at):
        return np.full(len(at), -1)
    both = (
        np.concatenate([theirs.astype(ours.dtype), ours])
        for theirs, ours in zip(entry_keys, keys, strict=True)
    )
    numbers = number(*both).astype(np.int64)
    span = max(at.max(), entry_at.max()) + 1
    places = numbers[:entries] * span + entry_at
    order = np.argsort(places, kind="stable")
    before = np.searchsorted(places[order], numbers[entries:] * span + at, side="right") - 1
    found = order[before]
    return np.where((before >= 0) & (numbers[found] == numbers[entries:]), found, -1)
