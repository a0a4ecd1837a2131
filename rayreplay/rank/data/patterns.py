"""For each reduction, the constants that give a rank's input and the result without a loop over ranks.

A result is written like the input of a communicator's only rank, so one formula serves for both.
No floating-point input, partial result or result is subnormal, infinite, NaN or a negative zero:
GPUs differ on those.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import DataType, Op
from rayreplay.rank.data.elements import (
    ALL_BITS,
    WORD_BYTES,
    Fp8,
    float_bits,
    float_info,
    is_float,
    lanes,
    numpy_dtype,
)
from rayreplay.rank.data.table import DataPattern, Formula

AVERAGE_ULPS = 1
"""The bound on a floating-point average over a number of ranks that is no power of two."""

_SCALAR_DOUBLINGS = 3
"""A floating-point PreMulSum scalar is 2, 4 or 8: any other factor would round."""
_MISS_BITS = 20
"""Where chance decides whether a lost rank shows, it may hide once in 2^20 calls."""


class Reduction(NamedTuple):
    input: DataPattern
    result: DataPattern
    enough: float
    """The fewest elements of the result in which the loss of any one rank shows."""


def premul_scalar(datatype: DataType, comm_rank: int, fp8: Fp8) -> bytes:
    """This rank's PreMulSum scalar, as one element. It is never 1, and differs from its neighbours'."""
    dtype = numpy_dtype(datatype, fp8)
    scalar = _scalar(dtype, comm_rank)
    return (float_bits(scalar, dtype) if is_float(dtype) else scalar).to_bytes(dtype.itemsize, "little")


def _scalar(dtype: np.dtype, rank: int) -> int:
    # An odd integer has an inverse in wrapping arithmetic.
    return 2 << (rank % _SCALAR_DOUBLINGS) if is_float(dtype) else 3 + 2 * (rank % 127)


@lru_cache(maxsize=4096)
def reduction(datatype: DataType, op: Op, rank: int, nranks: int, fp8: Fp8) -> Reduction:
    dtype = numpy_dtype(datatype, fp8)
    if op in (Op.max, Op.min):
        return _extreme(dtype, op, rank, nranks)
    if op == Op.prod:
        return _product(dtype, rank, nranks)
    if not is_float(dtype):
        return _integer_sum(dtype, op, rank, nranks)
    if op == Op.avg and nranks > 1 << -_exponents(dtype)[0]:
        # The library holds 1/nranks in the element type, where it is now subnormal or zero.
        # Only zeros have a known average.
        zeros = DataPattern(kind=Formula.FLOAT_SUM)
        return Reduction(zeros, zeros, math.inf)
    if op == Op.avg and nranks.bit_count() > 1:
        return _rounded_average(dtype, rank, nranks)
    return _float_sum(dtype, op, rank, nranks)


def _taking_turns(pattern: DataPattern, rank: int, nranks: int, active: int) -> DataPattern:
    """Give each word to `active` neighbouring ranks, and the next word to those after them."""
    step = (active << 32) // nranks % (1 << 32)
    return pattern._replace(rank=rank, nranks=nranks, active=active, step=step)


def _one_round(pattern: DataPattern, dtype: np.dtype) -> int:
    """The fewest elements in which every rank is sure to have had its turn."""
    waiting = pattern.nranks - pattern.active
    more_words = waiting and -(-(waiting << 32) // (pattern.step * pattern.nranks))
    return more_words * WORD_BYTES // dtype.itemsize + 1


def _exponents(dtype: np.dtype) -> tuple[int, int]:
    """The least and greatest powers of two that are normal numbers, in either fp8 encoding."""
    half = 1 << (float_info(dtype).nexp - 1)
    return 2 - half, half - 1


def _scales(dtype: np.dtype, low: int, high: int) -> tuple[int, int]:
    """Fit numbers from 2^low to 2^high into the type, each element at a random sign and scale.

    Returns the exponent of the smallest scale, and the bits that noise may add to an element.
    """
    least, greatest = _exponents(dtype)
    room = greatest - least - (high - low)
    doublings = min((1 << ((room + 1).bit_length() - 1)) - 1, 15)
    lane = lanes(dtype.itemsize)
    vary = lane.signs | (doublings << float_info(dtype).nmant) * lane.ones
    return least - low + (room - doublings) // 2, vary


def _float_sum(dtype: np.dtype, op: Op, rank: int, nranks: int) -> Reduction:
    """The q-th active rank contributes `middle + g(q) - g(q + 1)` units, where g is a small hash.

    That telescopes to `active * middle + g(0) - g(active)`, which fits the type's precision. All
    contributions share a sign, so every partial sum is smaller and fits too. Neither a contribution
    nor the total can stray over a power of two, so their bits are linear in g.
    """
    precision = float_info(dtype).nmant + 1
    active = min(nranks, ((1 << precision) - 1) // 3)
    noise_bits = ((1 << precision) // (3 * active + 1)).bit_length() - 1
    middle = 3 << noise_bits
    low = noise_bits + 1 - (_SCALAR_DOUBLINGS if op == Op.premulsum else 0)
    # An average leaves room for a library that sums first and divides afterwards.
    high = precision + (nranks.bit_length() - 1 if op == Op.avg else 0)
    exponent, vary = _scales(dtype, low, high)
    ones = lanes(dtype.itemsize).ones

    def around(units: int, times: float) -> DataPattern:
        return DataPattern(
            kind=Formula.FLOAT_SUM,
            base=float_bits(math.ldexp(units * times, exponent), dtype) * ones,
            keep=max((1 << noise_bits) - 1, 1) * ones,
            shift=precision - units.bit_length(),
            vary=vary,
        )

    undo = {Op.avg: nranks, Op.premulsum: 1 / _scalar(dtype, rank)}.get(op, 1)
    own = _taking_turns(around(middle, undo), rank, nranks, active)
    return Reduction(own, around(active * middle, 1)._replace(span=active), _one_round(own, dtype))


def _rounded_average(dtype: np.dtype, rank: int, nranks: int) -> Reduction:
    """Two ranks hold the same power of two, so that 1/nranks is the only number that rounds."""
    exponent, vary = _scales(dtype, -nranks.bit_length(), 1)

    def scaled(value: float) -> DataPattern:
        base = float_bits(math.ldexp(value, exponent), dtype) * lanes(dtype.itemsize).ones
        return DataPattern(kind=Formula.FLOAT_SUM, base=base, vary=vary)

    own = _taking_turns(scaled(1), rank, nranks, 2)
    return Reduction(own, scaled(2 / nranks)._replace(tolerance=AVERAGE_ULPS), _one_round(own, dtype))


def _integer_sum(dtype: np.dtype, op: Op, rank: int, nranks: int) -> Reduction:
    """Rank r contributes `h(r) - h(r + 1)`, wrapping, where h(0) is the total and h(nranks) is 0.

    h is odd and even by turns, so no contribution to a sum is zero.
    """
    bits, ones, signs, _ = lanes(dtype.itemsize)
    if op != Op.avg:
        result = DataPattern(kind=Formula.INTEGER_SUM, keep=ALL_BITS ^ ones, base=nranks % 2 * ones)
        undo = pow(_scalar(dtype, rank), -1, 1 << bits) if op == Op.premulsum else 1
        return Reduction(result._replace(rank=rank, nranks=nranks, factor=undo), result, 1)

    # The average comes first, small enough for nranks times it to be a total that does not wrap.
    free_bits = max(bits - (nranks - 1).bit_length(), 0)
    result = DataPattern(kind=Formula.INTEGER_SUM, keep=((1 << free_bits) - 1) * ones)
    if dtype.kind == "i" and free_bits:
        result = result._replace(base=signs - (ones << (free_bits - 1)), flip=signs)
    own = result._replace(rank=rank, nranks=nranks, span=nranks % (1 << bits))
    # Division rounds: up to 2 * nranks totals give one quotient. So a single element may look right
    # although a rank's input was left out.
    telling_bits = bits - math.log2(2 * nranks)
    enough = (_MISS_BITS + math.log2(nranks)) / telling_bits if telling_bits > 0 else math.inf
    return Reduction(own, result, enough if nranks > 1 else 1)


def _ordinary(kind: Formula, dtype: np.dtype) -> DataPattern:
    """Keep random bits a normal number, by making a float's exponent begin with 01."""
    if not is_float(dtype):
        return DataPattern(kind=kind, keep=ALL_BITS)
    signs = lanes(dtype.itemsize).signs
    return DataPattern(kind=kind, keep=ALL_BITS ^ (signs >> 1) ^ (signs >> 2), base=signs >> 2)


def _extreme(dtype: np.dtype, op: Op, rank: int, nranks: int) -> Reduction:
    """The rank whose turn it is holds the result, and every other rank something strictly worse."""
    signs = lanes(dtype.itemsize).signs
    result = _ordinary(Formula.EXTREME, dtype)._replace(
        flip=(ALL_BITS if op == Op.min else 0) ^ (0 if dtype.kind == "u" else signs),
        vary=signs if is_float(dtype) else 0,
    )
    own = _taking_turns(result, rank, nranks, 1)
    return Reduction(own, result, _one_round(own, dtype))


def _product(dtype: np.dtype, rank: int, nranks: int) -> Reduction:
    """The rank whose turn it is brings a random number, and every rank a factor of its own.

    That factor is -1 for floats and an odd power of 3 for integers. No input is 1, so any loss shows.
    """
    bits, ones, signs, _ = lanes(dtype.itemsize)
    random = _ordinary(Formula.PRODUCT, dtype)
    random = random._replace(keep=random.keep & ~ones, base=random.base | ones)
    if is_float(dtype):
        own = random._replace(vary=float_bits(1, dtype) * ones, flip=signs)
        result = random._replace(flip=nranks % 2 * signs)
    else:
        # 1 modulo 4, times a factor that is 3 modulo 4, cannot be 1.
        random = random._replace(keep=random.keep & ~(ones << 1))
        own = random._replace(vary=ones, factor=pow(3, 2 * rank + 1, 1 << bits))
        result = random._replace(factor=pow(3, nranks**2, 1 << bits))
    return Reduction(_taking_turns(own, rank, nranks, 1), result, 1)
