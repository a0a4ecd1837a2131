"""How each data type lays out its bits, alone and side by side in a 64-bit word."""

from functools import cache
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

from rayreplay.collectives import DataType

Fp8 = Literal["ocp", "fnuz"]
"""The GPU decides what the two fp8 types mean: gfx942 uses FNUZ, the others OCP."""

WORD_BYTES = 8
ALL_BITS = (1 << 64) - 1

_ML_TYPES = {
    DataType.bfloat16: {"ocp": "bfloat16", "fnuz": "bfloat16"},
    DataType.fp8_e4m3: {"ocp": "float8_e4m3fn", "fnuz": "float8_e4m3fnuz"},
    DataType.fp8_e5m2: {"ocp": "float8_e5m2", "fnuz": "float8_e5m2fnuz"},
}


def _ml_dtypes() -> ModuleType:
    """It takes most of a second to load, which a rank is spared unless its trace has such a type."""
    import ml_dtypes

    return ml_dtypes


def numpy_dtype(datatype: DataType, fp8: Fp8) -> np.dtype:
    names = _ML_TYPES.get(datatype)
    return np.dtype(getattr(_ml_dtypes(), names[fp8]) if names else DataType(datatype).name)


def float_info(dtype: np.dtype) -> np.finfo:
    return np.finfo(dtype) if issubclass(dtype.type, np.floating) else _ml_dtypes().finfo(dtype)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "iu"


def float_bits(value: float, dtype: np.dtype) -> int:
    """The bits of the nearest number of that type."""
    return int.from_bytes(np.array(value, dtype).tobytes(), "little")


def show(bits: int, dtype: np.dtype) -> str:
    """An element's value and its bits, such as `1.5 (0x3fc00000)`."""
    value = np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)[0]
    return f"{value!s} (0x{bits:0{2 * dtype.itemsize}x})"


class Lanes(NamedTuple):
    """Masks for working on all the elements of a word at once."""

    bits: int
    ones: int
    """The lowest bit of every element. Multiplying by it copies a value into each."""
    signs: int
    """The highest bit of every element."""
    even: int
    """All bits of every second element."""


@cache
def lanes(item_bytes: int) -> Lanes:
    bits = 8 * item_bytes
    full = (1 << bits) - 1
    ones = ALL_BITS // full
    return Lanes(bits, ones, ones << (bits - 1), sum(full << at for at in range(0, 64, 2 * bits)))
