"""Calls as they are held while the text is read: each distinct call once, and a short row for each line.

A job's steps repeat, so that a process makes few distinct calls. From one step to the next only `opCount`
and the buffers change. A line then takes about 30 bytes, in place of the 114 of a row of `CallRecords`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from rayreplay.columns.relations import Columns, group_rows
from rayreplay.readers.text.records import CallRecords

_FEWEST_MERGED = 1 << 18


@dataclass(frozen=True, kw_only=True)
class CallLines(Columns):
    """The columns of `CallRecords` that change from line to line, each in the smallest type that fits."""

    call: np.ndarray
    """A row of the distinct calls, which has the other columns."""
    position: np.ndarray
    line: np.ndarray
    op_count: np.ndarray
    sendbuff: np.ndarray
    recvbuff: np.ndarray


class PackedChunk(NamedTuple):
    """One chunk's calls. Their positions and lines count from the chunk's first."""

    rows: CallLines
    first_position: int = 0
    first_line: int = 0


_VARYING = [field.name for field in fields(CallLines) if field.name != "call"]


def number_calls(calls: CallRecords) -> tuple[np.ndarray, np.ndarray]:
    """A number that is equal for calls that differ only in `CallLines`, and each number's first row."""
    return group_rows(*(column for name, column in vars(calls).items() if name not in _VARYING))


def pack(calls: CallRecords) -> tuple[CallRecords, list[PackedChunk]]:
    """The distinct calls, and all the lines as one chunk."""
    call, first = number_calls(calls)
    narrow = {name: _narrow(getattr(calls, name)) for name in _VARYING}
    return calls.take(first), [PackedChunk(CallLines(call=call, **narrow))]


def _narrow(column: np.ndarray) -> np.ndarray:
    if column.min(initial=0) < 0:
        return column
    return column.astype(np.min_scalar_type(column.max(initial=0)), copy=False)


def unpack(distinct: CallRecords, chunks: Sequence[PackedChunk]) -> CallRecords:
    """A row for each line of the chunks."""

    def joined(name: str) -> np.ndarray:
        dtype = getattr(distinct, name).dtype
        column = np.concatenate(
            [getattr(chunk.rows, name) for chunk in chunks], dtype=dtype, casting="unsafe"
        )
        if name in ("position", "line"):
            starts = [chunk.first_position if name == "position" else chunk.first_line for chunk in chunks]
            column += np.repeat(starts, [len(chunk.rows) for chunk in chunks])
        return column

    call = np.concatenate([chunk.rows.call for chunk in chunks], dtype=np.intp)

    def repeated(column: np.ndarray) -> np.ndarray:
        constant = len(column) and column.min() == column.max()  # it then takes no memory
        return np.broadcast_to(column[0], len(call)) if constant else column[call]

    columns = vars(distinct).items()
    return CallRecords(**{name: joined(name) if name in _VARYING else repeated(own) for name, own in columns})


class PackedCallsBuilder:
    """Joins packed calls. Those that come again in later chunks are merged from time to time."""

    def __init__(self) -> None:
        self._distinct: list[CallRecords] = []
        self._chunks: list[PackedChunk] = []
        self._rows = self._merged_chunks = 0
        self._merge_at = _FEWEST_MERGED

    def append(
        self, distinct: CallRecords, chunks: Iterable[PackedChunk], positions: int, lines: int
    ) -> None:
        """`positions` and `lines` are how many come before these chunks."""
        for rows, first_position, first_line in chunks:
            moved = replace(rows, call=rows.call + np.int32(self._rows))
            self._chunks.append(PackedChunk(moved, first_position + positions, first_line + lines))
        self._distinct.append(distinct)
        self._rows += len(distinct)
        if self._rows > self._merge_at:
            self._merge()

    def _merge(self) -> None:
        calls = CallRecords.concatenate(self._distinct)
        number, first = number_calls(calls)  # calls that were merged before keep their numbers
        for chunk in self._chunks[self._merged_chunks :]:
            chunk.rows.call[:] = number[chunk.rows.call]
        self._distinct, self._rows, self._merged_chunks = [calls.take(first)], len(first), len(self._chunks)
        self._merge_at = 4 * len(first) + _FEWEST_MERGED

    def finish(self) -> tuple[CallRecords, list[PackedChunk]]:
        return CallRecords.concatenate(self._distinct), self._chunks
