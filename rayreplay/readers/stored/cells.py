"""The columns of a table that a user made, brought to the types of `TASKS`.

pandas turns integers with nulls into floats and Polars has its own string and list types, so a column
is judged by its values and not by its type.
"""

import difflib
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import CODE, ENUMS, TEXT, names
from rayreplay.errors import InputError
from rayreplay.model.job import TASKS

ESSENTIAL = ("rank", "func", "count", "datatype")
# Only some inputs have these. A user's own column may have such a name, or one like it (`time_ms`).
_RARE = ("time_us", "state", "grouped", "start_us", "overlapped_us", "completed_us")
_STATES = {"enqueued", "started", "completed", None}
_CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def check_names(present: list[str], origin: str) -> None:
    """Refuse columns that cannot be those of tasks."""
    absent = [name for name in TASKS.names if name not in (*present, *_RARE)]
    for name in present:
        if present.count(name) > 1:
            raise InputError(f"{origin} has two columns named {name!r}")
        # Columns of the user's own are ignored, so a misspelt one would silently have no effect.
        meant = difflib.get_close_matches(name.lower(), absent, 1, 0.85)
        if meant and name not in TASKS.names:
            raise InputError(f"{origin} has a column {name!r}: rename it to {meant[0]!r}")
    if lacking := [name for name in ESSENTIAL if name in absent]:
        raise InputError(f"{origin} has no column {lacking[0]!r}: tasks need at least {', '.join(ESSENTIAL)}")


class UserTable:
    """A table of tasks in `TASKS`' types, every column nullable, that can say where it is wrong."""

    def __init__(self, table: pa.Table, origin: str) -> None:
        self._origin = origin
        check_names(table.column_names, origin)
        if not len(table):
            raise InputError(f"{origin} has no rows")
        table = table.drop_columns([name for name in _RARE if self._is_users_own(table, name)])
        self.table = pa.table({field.name: self._convert(table, field) for field in TASKS})
        for name in ("rank", "func", "datatype"):
            self.require(name)

    def refuse(self, name: str, bad: np.ndarray, cause: str | Callable[[int], str]) -> None:
        """Raise for the first row that `bad` marks, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            raise self._error(row, name, cause if isinstance(cause, str) else cause(row))

    def require(self, name: str, where: np.ndarray | bool = True, cause: str = "a value is needed") -> None:
        """Refuse a null in the rows that `where` marks."""
        self.refuse(name, ~self.given(name) & where, cause)

    def given(self, name: str) -> np.ndarray:
        """Which rows have a value."""
        return self.table[name].is_valid().to_numpy()

    def _is_users_own(self, table: pa.Table, name: str) -> bool:
        """Whether one of the rare columns holds something else, such as a state of "warm-up"."""
        try:
            column = self._convert(table, TASKS.field(name))
        except (InputError, pa.ArrowException):
            return True
        return name == "state" and not set(column.dictionary.to_pylist()) <= _STATES

    def _error(self, row: int, name: str, cause: str) -> InputError:
        return InputError(f"{self._origin}, row {row}, column {name!r}: {cause}")

    def _convert(self, table: pa.Table, field: pa.Field) -> pa.Array:
        if field.name not in table.column_names or table[field.name].null_count == len(table):
            nulls = np.full(len(table), -1)
            return names(nulls, ENUMS[field.name]) if field.type == CODE else pa.nulls(len(table), field.type)
        column = table[field.name].combine_chunks()
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        if field.type == CODE:
            return self._codes(_encoded(column), field.name, ENUMS[field.name])
        if field.type == TEXT:
            return self._cast(_encoded(column), field)
        if pa.types.is_dictionary(column.type):
            column = _encoded(column).dictionary_decode()
        column = self._cast(column, field)
        if pa.types.is_integer(field.type):
            values = column.fill_null(0).to_numpy()
            self.refuse(field.name, values < 0, lambda row: f"{values[row]} is negative")
        return column

    def _cast(self, column: pa.Array, field: pa.Field) -> pa.Array:
        try:
            return column.cast(field.type)
        except _CAST_ERRORS:
            pass
        # Arrow does not say which row it failed on, so halve the range that holds the first bad one.
        good, bad = 0, len(column)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                column.take(np.arange(good, middle)).cast(field.type)
                good = middle
            except _CAST_ERRORS:
                bad = middle
        raise self._error(good, field.name, f"{column[good].as_py()!r:.60} does not fit {field.type}")

    def _codes(self, column: pa.DictionaryArray, name: str, enum: type[IntEnum]) -> pa.Array:
        known = {member.name.lower(): member.value for member in enum}
        if name != "func":  # types and operators have the library's own numbers
            known |= {str(member.value): member.value for member in enum}
        values = column.dictionary.to_pylist()
        lookup = np.array([-1 if value is None else known.get(value.lower(), -2) for value in values] + [-1])
        codes = lookup[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
        choices = ", ".join(member.name for member in enum)
        self.refuse(name, codes == -2, lambda row: f"{column[row].as_py()!r:.60} is none of {choices}")
        return names(codes, enum)


def _encoded(column: pa.Array) -> pa.DictionaryArray:
    """Any column as a dictionary of plain strings."""
    if pa.types.is_nested(column.type):
        column = pa.array([None if value is None else str(value) for value in column.to_pylist()])
    if not pa.types.is_dictionary(column.type):
        column = column.dictionary_encode()
    return pa.DictionaryArray.from_arrays(column.indices, column.dictionary.cast(pa.string()))
