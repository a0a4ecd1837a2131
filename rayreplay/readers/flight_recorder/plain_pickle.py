"""Loads a pickle of plain data, and nothing else."""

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

    The C one allocates whatever size a file states. Tuples become lists, as in JSON: a list cannot be
    a key, so nothing nested is ever hashed, however deep or widely shared it is.
    """

    dispatch: ClassVar[dict[int, _Step]] = {code: _step(code) for code in range(256)}


def load_plain(data: bytes) -> Any:
    """Dicts, lists, strings, numbers, booleans and None. Lists may be shared, or hold themselves."""
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except Malformed:
        raise
    except Exception as error:  # The unpickler documents no complete list of what bad data raises.
        raise Malformed("the pickle is cut short or damaged") from error
