"""kernels.cu in NumPy, bit for bit. Both build data 64 bits at a time, whatever the element type."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rayreplay.rank.data.elements import ALL_BITS, WORD_BYTES, Lanes, lanes
from rayreplay.rank.data.table import CHECK_RESULT_WORDS, LAST_POSITION, DataPattern, Formula, Region, unpack

_CHUNK_BYTES = 1 << 17
"""Small enough for a formula's temporary arrays to stay in the cache."""
_LOW_HALF = (1 << 32) - 1
_STRIDE = 0x9E3779B97F4A7C15
_MIXER = 0xD6E8FEB86659FD93


def _stir(bits: Any) -> Any:
    """A one-to-one hash. One round is enough for a word's index, which has been multiplied already."""
    bits = bits ^ (bits >> 32)
    bits *= _MIXER
    if isinstance(bits, int):
        bits &= ALL_BITS
    bits ^= bits >> 32
    return bits


def mix(number: Any) -> Any:
    """A one-to-one hash of 64 bits: of an int, or of each element of a uint64 array."""
    return _stir(_stir(number))


class _Words(NamedTuple):
    """Consecutive words of a stream, before a formula has shaped them."""

    indices: np.ndarray
    noise: np.ndarray
    seed: int

    def place(self, pattern: DataPattern) -> Any:
        """How many ranks this one comes after the first whose turn it is: one int, if that stays put."""
        turn = (self.indices if pattern.step else 0) * pattern.step + (self.seed >> 32)
        behind = pattern.rank - (((turn & _LOW_HALF) * pattern.nranks) >> 32)
        if not pattern.step:
            return behind % pattern.nranks
        return np.minimum(behind, behind + pattern.nranks)

    def variant(self, number: np.ndarray | int) -> np.ndarray:
        """More noise for the same words, different for each number."""
        odd = (number * 0x9E3779B2 + 0x85EBCA6B) & _LOW_HALF
        bits = self.noise * ((odd * odd) & _LOW_HALF)
        bits ^= bits >> 32
        return bits


def _minus(a: np.ndarray, b: np.ndarray, lane: Lanes) -> np.ndarray:
    """Subtract element by element, wrapping."""
    return ((a | lane.signs) - (b & (ALL_BITS ^ lane.signs))) ^ ((a ^ ~b) & lane.signs)


def _times(a: np.ndarray, factor: int, lane: Lanes) -> np.ndarray:
    """Multiply each element, wrapping. Taking every second one leaves room for the overflow."""
    if factor == 1:
        return a
    odd = ALL_BITS ^ lane.even
    return (((a & lane.even) * factor) & lane.even) | (((a & odd) * factor) & odd)


def _float_sum(words: _Words, p: DataPattern, lane: Lanes) -> np.ndarray:
    def contribution(words: _Words, place: Any) -> np.ndarray:
        change = (words.variant(place) & p.keep) - (words.variant(place + p.span) & p.keep)
        return p.base + (words.noise & p.vary) + (change << p.shift)

    place = words.place(p)
    if p.active == p.nranks:
        return contribution(words, place)
    value, active = np.zeros_like(words.noise), np.flatnonzero(place < p.active)
    value[active] = contribution(words._replace(noise=words.noise[active]), place[active])
    return value


def _integer_sum(words: _Words, p: DataPattern, lane: Lanes) -> np.ndarray:
    def remaining(rank: int) -> np.ndarray:
        """The sum over this rank and all later ones."""
        if rank == 0:
            return _times(((words.noise & p.keep) + p.base) ^ p.flip, p.span, lane)
        return (words.variant(rank) & (ALL_BITS ^ lane.ones)) | (p.nranks - rank) % 2 * lane.ones

    value = remaining(p.rank)
    if p.rank + 1 < p.nranks:
        value = _minus(value, remaining(p.rank + 1), lane)
    return _times(value, p.factor, lane)


def _extreme(words: _Words, p: DataPattern, lane: Lanes) -> np.ndarray:
    # Clearing bits makes an unsigned number smaller, so the rank that keeps them all has the maximum.
    # `flip` adapts that order to the operator.
    value = words.noise | lane.ones
    if p.nranks > 1:
        worse = words.noise & words.variant(p.rank) & (ALL_BITS ^ lane.ones)
        value = np.where(words.place(p) == 0, value, worse)
    value ^= p.flip
    # Negative floats count the other way.
    negative = value & p.vary
    return ((value ^ (negative - (negative >> (lane.bits - 1)))) & p.keep) + p.base


def _product(words: _Words, p: DataPattern, lane: Lanes) -> np.ndarray:
    value = np.where(words.place(p) == 0, (words.noise & p.keep) + p.base, np.uint64(p.vary))
    return _times(value, p.factor, lane) ^ p.flip


_FORMULAS: dict[int, Callable[[_Words, DataPattern, Lanes], np.ndarray]] = {
    Formula.NOISE: lambda words, p, lane: words.noise,
    Formula.FLOAT_SUM: _float_sum,
    Formula.INTEGER_SUM: _integer_sum,
    Formula.EXTREME: _extreme,
    Formula.PRODUCT: _product,
}


def contents(region: Region, salt: int, at: int, size: int) -> np.ndarray:
    """The `size` bytes that belong `at` bytes into a region."""
    first, skip = divmod(region.start + at, WORD_BYTES)
    index = np.arange(first, first - (-(skip + size) // WORD_BYTES), dtype=np.uint64)
    seed = mix(region.key ^ salt)
    words = _Words(index, _stir(index * _STRIDE + seed), seed)
    value = _FORMULAS[region.pattern.kind](words, region.pattern, lanes(region.item_bytes))
    return (~value if region.poison else value).view(np.uint8)[skip : skip + size]


def _chunks(
    pool: np.ndarray, table: np.ndarray, salt: int
) -> Iterator[tuple[int, Region, np.ndarray, np.ndarray]]:
    """Each piece of the table: its position and region, its bytes in the pool, and the right ones."""
    for position, region in unpack(table):
        for at in range(0, region.size, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, region.size - at)
            held = pool[region.offset + at : region.offset + at + size]
            yield position + at // region.item_bytes, region, held, contents(region, salt, at, size)


def fill(pool: np.ndarray, table: np.ndarray, salt: int) -> None:
    for _, _, held, right in _chunks(pool, table, salt):
        held[:] = right


def check(pool: np.ndarray, table: np.ndarray, salt: int) -> np.ndarray:
    check_result = np.zeros(CHECK_RESULT_WORDS, np.uint64)
    for position, region, held, right in _chunks(pool, table, salt):
        if np.array_equal(held, right):
            continue
        actual, expected = held.view(f"u{region.item_bytes}"), right.view(f"u{region.item_bytes}")
        wrong = np.maximum(actual, expected) - np.minimum(actual, expected) > region.pattern.tolerance
        if not check_result[0] and wrong.any():
            first = int(wrong.argmax())
            key, bits = (LAST_POSITION - position - first) << 16, int(actual[first])
            check_result[1:] = [key | (bits >> at) & 0xFFFF for at in range(0, 64, 16)]
        check_result[0] += np.uint64(np.count_nonzero(wrong))
    return check_result


def first_wrong(check_result: np.ndarray) -> tuple[int, int]:
    """The position and the bits of the first wrong element."""
    keys = check_result[1:].tolist()
    return LAST_POSITION - (keys[0] >> 16), sum((key & 0xFFFF) << 16 * at for at, key in enumerate(keys))
