"""Between Arrow columns and the NumPy arrays that the rest of the code computes with."""

import mmap
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.collectives import DataType, Func, Op

CODE = pa.dictionary(pa.int8(), pa.string())
"""A name from a fixed list. The dictionary is the whole enum, so an index is the enum's value."""
TEXT = pa.dictionary(pa.int32(), pa.string())
"""Text that repeats from row to row."""

_MANY_ROWS = 1 << 16

ENUMS: dict[str, type[IntEnum]] = {"func": Func, "datatype": DataType, "op": Op}


def array(table: pa.Table, name: str, null: Any = -1) -> np.ndarray:
    """A column as a read-only NumPy array, with `null` for nulls and codes for names."""
    chunks = table[name]
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()  # which always copies
    if pa.types.is_dictionary(column.type):
        column = column.indices
    if column.null_count:
        column = column.fill_null(null is True if pa.types.is_boolean(column.type) else null)
    return column.to_numpy(zero_copy_only=False)


def names(codes: np.ndarray, enum: type[IntEnum]) -> pa.DictionaryArray:
    """Codes as a `CODE` column. A negative code becomes null."""
    indices = pa.array(codes.astype(np.int8), mask=codes < 0)
    return pa.DictionaryArray.from_arrays(indices, pa.array([member.name for member in enum]))


def text_in(table: pa.Table, name: str, *texts: str) -> np.ndarray:
    """Where a column of text has one of these values."""
    return pc.is_in(table[name].cast(pa.string()), pa.array(texts, pa.string())).to_numpy()


def to_list(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """`to_pylist` for a column whose values repeat. Equal values are one object, which saves memory."""
    whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    encoded = whole.dictionary_encode()
    values = np.array([*encoded.dictionary.to_pylist(), None], object)
    return list(values[encoded.indices.fill_null(-1).to_numpy()].tolist())


def list_values(table: pa.Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A column of lists as its values end to end, and each row's length. A null has length 0."""
    column = table[name].combine_chunks()
    return column.flatten().to_numpy(), column.value_lengths().fill_null(0).to_numpy()


def list_column(values: np.ndarray, lengths: np.ndarray) -> pa.ListArray:
    """The inverse of `list_values`: [1, 2, 3] with the lengths [2, 0, 1] gives [[1, 2], null, [3]]."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.astype(np.int64), mask=pa.array(lengths == 0))


def make_table(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.Table:
    """A table from Arrow arrays, lists or NumPy arrays. Columns that are left out are null.

    In a NumPy array of signed integers, a negative value becomes null where the field allows nulls.
    `func`, `datatype` and `op` take codes.
    """
    if unknown := set(columns) - set(schema.names):
        raise KeyError(f"columns outside the schema: {sorted(unknown)}")
    rows = len(next(iter(columns.values()), ()))
    return pa.Table.from_arrays(
        [_column(field, columns.get(field.name), rows) for field in schema], schema=schema
    )


def replace(table: pa.Table, **columns: Any) -> pa.Table:
    """The table with new values, given as to `make_table`, in some of its columns."""
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(
            table.schema.get_field_index(name), field, _column(field, values, len(table))
        )
    return table


def take_rows(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """`table.take`, without copying the columns that hold only nulls: in most traces, half of them."""
    columns = [
        column.slice(0, len(rows)) if column.null_count == len(column) >= len(rows) else column.take(rows)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _column(field: pa.Field, values: Any, rows: int) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values if values.type == field.type else values.cast(field.type)
    if field.type == CODE:
        return names(np.full(rows, -1) if values is None else np.asarray(values), ENUMS[field.name])
    if values is None:
        return _nulls(rows, field.type) if rows > _MANY_ROWS else pa.nulls(rows, field.type)
    if isinstance(values, np.ndarray) and values.dtype.kind == "i" and field.nullable:
        return pa.array(values, mask=values < 0).cast(field.type)
    return pa.array(values, field.type)


def _nulls(rows: int, kind: pa.DataType) -> pa.Array:
    """Like `pa.nulls`, but on pages that nothing writes to, so that they take no memory."""
    zeros = pa.py_buffer(mmap.mmap(-1, 8 * (rows + 1), mmap.MAP_PRIVATE))
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(
            _nulls(rows, kind.index_type), pa.array([], kind.value_type), safe=False
        )
    children = [pa.array([], kind.value_type)] if pa.types.is_list(kind) else None
    return pa.Array.from_buffers(kind, rows, [zeros] * kind.num_buffers, rows, children=children)
