"""Loads a pickle that holds only plain data. Any other pickle is refused, since loading it could run code."""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, ClassVar

from rayreplay.readers.pytorch.fields import Malformed

_PLAIN = """
    PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT
    SHORT_BINUNICODE BINUNICODE EMPTY_LIST APPEND APPENDS EMPTY_DICT SETITEM SETITEMS
    BINPUT LONG_BINPUT MEMOIZE BINGET LONG_BINGET
"""
_TUPLES = "EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3"

_Step = Callable[[Any], None]


def _step(code: int) -> _Step:
    """What to do at one opcode."""
    name = next((op.name for op in pickletools.opcodes if ord(op.code) == code), None)
    usual: Any = pickle._Unpickler.dispatch.get(code)

    def as_list(unpickler: Any) -> None:
        usual(unpickler)
        unpickler.stack[-1] = list(unpickler.stack[-1])

    def refuse(unpickler: Any) -> None:
        if name is None:
            raise pickle.UnpicklingError
        raise Malformed(
            f"the pickle holds a class, a function or something else that is not plain data ({name}). "
            "It was refused, and nothing in it was run"
        )

    return usual if name in _PLAIN.split() else as_list if name in _TUPLES.split() else refuse


class _PlainUnpickler(pickle._Unpickler):
    """The standard library's Python unpickler, with only the opcodes for plain data.

    The C unpickler is faster, but allocates whatever size a file claims. Tuples become lists, as in JSON.
    A list cannot be a dict's key, so no deeply nested value is hashed, which could overflow the stack.
    """

    dispatch: ClassVar[dict[int, _Step]] = {code: _step(code) for code in range(256)}


def load_plain(data: bytes) -> Any:
    """Dicts, lists, strings, numbers, booleans and None."""
    try:
        value = _PlainUnpickler(io.BytesIO(data)).load()
    except Malformed:
        raise
    except Exception as error:  # The unpickler documents no complete list of what bad data raises.
        raise Malformed("the pickle is cut short or damaged") from error
    _limit_sharing(value, 16 * len(data))
    return value


def _limit_sharing(value: Any, most_items: int) -> None:
    """A small pickle can refer to one long list many times, and the reader would copy it each time."""
    level: list[Any] = [[value]]
    for _ in range(5):  # the deepest that is read: the dump, its entries, an entry, its shapes, a shape
        contents = (each.values() if type(each) is dict else each for each in level if type(each) is not str)
        level = [item for items in contents for item in items if type(item) in (dict, list, str)]
        most_items -= sum(map(len, level))
        if most_items < 0:
            raise Malformed("it refers to the same data far more often than a real dump does")
