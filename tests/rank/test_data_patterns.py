"""The inputs of a reduction never round, and `weak` is honest about lost ranks."""

import ml_dtypes
import numpy as np
import pytest

from rayreplay.collectives import DataType, Func, Op
from rayreplay.rank.data import Regions, salt
from tests.simulation import ENCODING_IDS, ENCODINGS, ORDERS, Simulation, reduce_rows, tasks_of

SALT = salt(3, 9)
every_encoding = pytest.mark.parametrize(("datatype", "fp8"), ENCODINGS, ids=ENCODING_IDS)


def all_reduce(datatype, op, nranks, count, fp8="ocp"):
    call = Simulation(Func.AllReduce, datatype, op, nranks, count, fp8=fp8, in_place=True)
    call.fill(SALT)
    return call, call.inputs()


def accepts(call, result):
    call.received(0, 0, call.count)[:] = result
    return call.wrong(0, SALT) is None


def is_weak(datatype, op, nranks, count, fp8="ocp"):
    return Regions(tasks_of(Func.AllReduce, datatype, op, 0, nranks, count)[0], fp8).weak


def assert_ordinary(values):
    """No value that flush-to-zero, saturation or the rules for NaN and -0 could change."""
    if values.dtype.kind not in "iu":
        sizes = np.abs(values[values.view(f"u{values.itemsize}") != 0].astype(np.float64))
        info = ml_dtypes.finfo(values.dtype)
        assert ((sizes >= float(info.smallest_normal)) & (sizes <= float(info.max))).all()


def assert_exact(datatype, op, nranks, count, fp8):
    call, rows = all_reduce(datatype, op, nranks, count, fp8)
    results = [reduce_rows(rows, op, call.scalars, order=order) for order in ORDERS]
    assert len({result.tobytes() for result in results}) == 1
    assert accepts(call, results[0]), (op, nranks)
    assert_ordinary(rows)
    assert_ordinary(results[0])
    if op == Op.avg and rows.dtype.kind not in "iu":
        # A library may as well sum first and divide afterwards.
        total = reduce_rows(rows, Op.sum, None)
        assert accepts(call, (total.astype(np.float64) / nranks).astype(rows.dtype))


@every_encoding
def test_no_order_of_reduction_rounds(datatype, fp8):
    for op in Op:
        for nranks in (1, 2, 3, 5, 6, 8, 21, 64, 65, 86):
            assert_exact(datatype, op, nranks, 200, fp8)


@every_encoding
def test_the_patterns_stay_exact_at_4096_ranks(datatype, fp8):
    # Only averages and floating-point sums depend on the size. The narrowest types stand for the rest.
    narrowest = datatype in (DataType.int8, DataType.fp8_e5m2) and fp8 == "ocp"
    for op in Op if narrowest else [Op.avg] if "int" in datatype.name else [Op.sum, Op.avg]:
        assert_exact(datatype, op, 4096, 32, fp8)


@every_encoding
@pytest.mark.parametrize("nranks", [3, 8, 44])
def test_the_smallest_call_that_is_not_weak_exposes_every_rank(datatype, fp8, nranks):
    for op in Op:
        count = next(count for count in range(1, 1000) if not is_weak(datatype, op, nranks, count, fp8))
        call, rows = all_reduce(datatype, op, nranks, count, fp8)
        ranks = np.arange(nranks)
        for rank in ranks:
            assert not accepts(call, reduce_rows(rows, op, call.scalars, ranks=np.delete(ranks, rank)))
            if op not in (Op.max, Op.min):
                assert not accepts(call, reduce_rows(rows, op, call.scalars, ranks=np.append(ranks, rank)))


@pytest.mark.parametrize(
    ("datatype", "count"), [(DataType.bfloat16, 197), (DataType.fp8_e4m3, 6553)], ids=["bfloat16", "fp8"]
)
def test_every_one_of_4096_ranks_counts_in_a_narrow_sum(datatype, count):
    call, rows = all_reduce(datatype, Op.sum, 4096, count + 8)
    assert not call.regions[0].weak
    assert rows.view(np.uint8).any(axis=1).all()


@every_encoding
def test_one_rank_in_place_of_another_and_a_wrong_scalar_or_operator_show(datatype, fp8):
    for op in Op:
        call, rows = all_reduce(datatype, op, 4, 256, fp8)
        for lost, doubled in [(0, 1), (1, 3), (3, 0), (2, 1)]:
            ranks = [doubled if rank == lost else rank for rank in range(4)]
            assert not accepts(call, reduce_rows(rows, op, call.scalars, ranks=ranks))
        with np.errstate(over="ignore"):
            assert [other for other in Op if accepts(call, reduce_rows(rows, other, call.scalars))] == [op]
    assert not accepts(call, reduce_rows(rows, Op.premulsum, np.roll(call.scalars, 1)))
    assert not accepts(call, reduce_rows(rows, Op.premulsum, call.scalars[[0, 0, 0, 0]]))


@pytest.mark.parametrize("op", [Op.max, Op.min, Op.avg], ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("datatype", "other"), [("int8", "uint8"), ("uint32", "int32"), ("float32", "int32")]
)
def test_arithmetic_in_the_wrong_type_shows(op, datatype, other):
    call, rows = all_reduce(DataType[datatype], op, 3, 256)
    assert not accepts(call, reduce_rows(rows.view(other), op, None).view(datatype))


@every_encoding
def test_results_have_no_period(datatype, fp8):
    for op in Op:
        call, rows = all_reduce(datatype, op, 3, 1 << 15, fp8)
        blocks = reduce_rows(rows, op, call.scalars).reshape(-1, 16)
        assert len({block.tobytes() for block in blocks}) == len(blocks)


@pytest.mark.parametrize(
    ("datatype", "op", "nranks", "count", "weak"),
    [
        (DataType.int8, Op.avg, 4096, 1 << 30, True),
        (DataType.uint8, Op.avg, 128, 1 << 30, True),
        (DataType.fp8_e4m3, Op.avg, 65, 1 << 30, True),
        (DataType.fp8_e4m3, Op.avg, 64, 4096, False),
        (DataType.int8, Op.avg, 8, 2, True),
        (DataType.fp8_e5m2, Op.sum, 4096, 4096, True),
        (DataType.fp8_e5m2, Op.sum, 4096, 1 << 15, False),
        (DataType.bfloat16, Op.sum, 4096, 4, True),
        (DataType.bfloat16, Op.sum, 8, 1, False),
        (DataType.float32, Op.sum, 4096, 1, False),
        (DataType.int8, Op.sum, 4096, 1, False),
        (DataType.float16, Op.prod, 4096, 1, False),
        (DataType.float32, Op.max, 8, 1, True),
        (DataType.float32, Op.max, 1, 1, False),
        (DataType.float32, Op.min, 8, 0, False),
    ],
)
def test_a_call_that_cannot_expose_a_lost_rank_is_weak(datatype, op, nranks, count, weak):
    assert is_weak(datatype, op, nranks, count) == weak
