"""What the host and the kernels exchange: a table of regions, and a check result. kernels.cu mirrors it."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

BLOCK = 256
"""Threads per block of both kernels."""
VECTOR_BYTES = 16
"""What a thread reads or writes at once. The pool must start at a multiple of it."""

CHECK_RESULT_WORDS = 5
"""The number of wrong elements, then four keys that each hold 16 bits of the first one's value.

A key is `(LAST_POSITION - position) << 16 | bits`, so an atomic maximum keeps the first element's.
"""
LAST_POSITION = (1 << 48) - 1

# A block works through one tile of one region. Long tiles spread the cost of finding the region,
# but short ones finish sooner as long as there are too few to occupy a GPU.
_BUSY_BLOCKS = 2048
_MOST_VECTORS_PER_THREAD = 32


class Formula(IntEnum):
    """Which formula turns a word's index into its bits."""

    NOISE = 0
    FLOAT_SUM = 1
    INTEGER_SUM = 2
    EXTREME = 3
    PRODUCT = 4


class DataPattern(NamedTuple):
    """A formula's constants. The defaults describe a result: the input of an only rank."""

    keep: int = 0
    """The bits that come from noise. `base` is added to them, and `flip` inverts bits afterwards."""
    base: int = 0
    vary: int = 0
    """A float sum's random sign and scale; an extreme's float sign; a product's value out of turn."""
    flip: int = 0
    factor: int = 1
    """Multiplies each element at the end."""
    kind: int = Formula.NOISE
    rank: int = 0
    nranks: int = 1
    active: int = 1
    """How many ranks have their turn at each word."""
    step: int = 0
    """How far the turn moves on from word to word, with 2^32 for all the way round."""
    span: int = 1
    """How many contributions a float sum stands for; what turns an integer average into its total."""
    shift: int = 0
    """Which bit of a float's mantissa is worth one unit of its sum."""
    tolerance: int = 0
    """By how many units in the last place a checked element may be off."""


class Region(NamedTuple):
    """`size` bytes at `offset` in the pool, which hold a stream of data from its byte `start` on."""

    offset: int
    size: int
    start: int
    key: int
    """Names the stream. Ranks that should see the same data use the same key."""
    item_bytes: int
    poison: int
    """1 to invert every bit, so that each element is wrong until the library writes it."""
    pattern: DataPattern


_PLACEMENT = [("position", "<u8"), ("first_tile", "<u4"), ("tile_vectors", "<u4"), ("rows", "<u8")]
ROW = np.dtype(
    _PLACEMENT
    + [(name, "<u8") for name in Region._fields[:4]]
    + [(name, "<u4") for name in Region._fields[4:-1]]
    + [(name, "<u8") for name in DataPattern._fields[:5]]
    + [(name, "<u4") for name in DataPattern._fields[5:]]
)
"""A region as the kernels see it. `position` counts the elements of the rows before it."""
_REGION_AT = len(_PLACEMENT)
_PATTERN_AT = _REGION_AT + len(Region._fields) - 1


def _whole_vectors(region: Region) -> int:
    return max(region.size - -region.offset % VECTOR_BYTES, 0) // VECTOR_BYTES


def pack(regions: Sequence[Region]) -> tuple[np.ndarray, tuple[int] | None]:
    """The table of some regions, none of them empty, and the grid to launch it with."""
    vectors = [_whole_vectors(region) for region in regions]
    per_thread = min(max(sum(vectors) // (BLOCK * _BUSY_BLOCKS), 1), _MOST_VECTORS_PER_THREAD)
    tile_vectors = BLOCK * per_thread
    rows = []
    position = tiles = 0
    for region, length in zip(regions, vectors, strict=True):
        rows.append((position, tiles, tile_vectors, len(regions), *region[:-1], *region.pattern))
        position += region.size // region.item_bytes
        tiles += max(-(-length // tile_vectors), 1)
    return np.array(rows, ROW), (tiles,) if tiles else None


def unpack(table: np.ndarray) -> Iterator[tuple[int, Region]]:
    """Each row's position and region."""
    for row in table.tolist():
        yield row[0], Region._make((*row[_REGION_AT:_PATTERN_AT], DataPattern._make(row[_PATTERN_AT:])))
