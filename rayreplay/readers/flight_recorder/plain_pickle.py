"""Loads a pickle that holds only plain data. Any other pickle is refused, since loading it could run code.

The standard library's C unpickler is fast, but it trusts a file. So it gets only a copy whose opcodes have
all been checked here.
"""

import io
import pickle
import pickletools
import re
from functools import cache
from typing import Any, NoReturn

from rayreplay.readers.pytorch.fields import Malformed

_ARGUMENT_BYTES = {
    1: "BINGET BININT1 BINPUT PROTO",
    0: "MARK NONE NEWTRUE NEWFALSE EMPTY_LIST APPEND APPENDS EMPTY_DICT SETITEM SETITEMS MEMOIZE",
    2: "BININT2",
    4: "LONG_BINGET BININT",
    8: "BINFLOAT",
}
"""The opcodes that need no check, by the size of their argument. The commonest come first."""
_LENGTH_BYTES = {pickle.BINUNICODE: 4, pickle.SHORT_BINUNICODE: 1, pickle.LONG1: 1}
"""The opcodes whose argument starts with its length."""
_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_SHORT_BYTES = 32


class _PlainUnpickler(pickle.Unpickler):
    def persistent_load(self, values: Any) -> list[Any]:
        return list(values)

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError


def load_plain(data: bytes) -> Any:
    """Dicts, lists, strings, numbers, booleans and None. Tuples become lists, as in JSON."""
    try:
        return _PlainUnpickler(io.BytesIO(_checked_copy(data))).load()
    except (Malformed, MemoryError):
        raise
    except Exception as error:  # The unpickler documents no complete list of what bad data raises.
        raise Malformed("the pickle is cut short or damaged") from error


@cache
def _usual_opcodes() -> re.Pattern[bytes]:
    """Matches a stretch of harmless opcodes with their arguments, so that Python looks only at the others."""
    choices = [
        b"[%s]%s" % (re.escape(b"".join(getattr(pickle, name) for name in names.split())), b"." * size)
        for size, names in _ARGUMENT_BYTES.items()
    ]
    choices.append(pickle.LONG_BINPUT + b"..\0\0")
    for code, size in _LENGTH_BYTES.items():
        short = (re.escape(n.to_bytes(size, "little")) + b".{%d}" % n for n in range(_SHORT_BYTES))
        choices.append(code + b"(?:%s)" % b"|".join(short))
    return re.compile(b"(?:%s){0,1000}" % b"|".join(choices), re.DOTALL)


def _checked_copy(data: bytes) -> bytearray:
    """The pickle without its frames, and with a step after each tuple that makes a list of it."""
    copy, copied, at = bytearray(), 0, 0
    while True:
        usual = _usual_opcodes().match(data, at)
        if usual and usual.end() > at:
            at = usual.end()
            continue
        code, at = data[at : at + 1], at + 1
        if code in _TUPLES:
            # A list cannot be a dict's key, so no deeply nested value is hashed, which overflows the stack.
            copy += data[copied:at] + pickle.BINPERSID
            copied = at
        elif size := _LENGTH_BYTES.get(code):
            at += size + int.from_bytes(data[at : at + size], "little")
        elif code == pickle.LONG_BINPUT and int.from_bytes(data[at : at + 4], "little") < at:
            at += 4  # The unpickler makes room for as many values as this number says.
        elif code == pickle.FRAME:
            copy += data[copied : at - 1]
            copied = at = at + 8
        elif code == pickle.STOP:
            return copy + data[copied:at]
        else:
            _refuse(code)


def _refuse(code: bytes) -> NoReturn:
    name = next((op.name for op in pickletools.opcodes if op.code.encode("latin-1") == code), None)
    if name in (None, "LONG_BINPUT") or any(name in names.split() for names in _ARGUMENT_BYTES.values()):
        raise pickle.UnpicklingError
    raise Malformed(
        f"the pickle holds a class, a function or something else that is not plain data ({name}). "
        "It was refused, and nothing in it was run"
    )
