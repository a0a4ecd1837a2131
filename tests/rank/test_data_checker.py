"""The checker accepts what a correct library returns, and catches each way of getting it wrong."""

import numpy as np
import pytest

from rayreplay.collectives import DataType, Func, Op
from rayreplay.model.task import Uneven
from rayreplay.rank.data import Regions, numpy_dtype, salt
from rayreplay.rank.data.patterns import AVERAGE_ULPS
from tests.simulation import (
    BACKGROUND,
    COPIES,
    ENCODING_IDS,
    ENCODINGS,
    NEVER_IN_PLACE,
    ORDERS,
    REDUCTIONS,
    Simulation,
    tasks_of,
)

COUNT = 4096
EARLIER, SALT = salt(0, 5), salt(1, 5)
PLACEMENTS = [
    (func, in_place)
    for func in REDUCTIONS + COPIES
    for in_place in ([False] if func in NEVER_IN_PLACE else [False, True])
]
every_placement = pytest.mark.parametrize(
    ("func", "in_place"),
    PLACEMENTS,
    ids=[func.name + "-in_place" * in_place for func, in_place in PLACEMENTS],
)


def bits_of(array):
    return array.view(f"u{array.itemsize}")


def is_inexact(call):
    return call.op == Op.avg and call.dtype.kind not in "iu" and call.nranks.bit_count() > 1


def assert_every_fault_is_caught(call, rng):
    call.fill(EARLIER)
    stale = call.deliveries()
    call.fill(SALT)
    right = call.deliveries(order=ORDERS[rng.integers(len(ORDERS))])
    # A block from another rank: in place, a rank's own is there before the call.
    rank, at, data = next(
        (rank, at, data)
        for rank, at, data in right
        if call.received(rank, at, len(data)).tobytes() != data.tobytes()
    )
    block = call.received(rank, at, len(data))
    unwritten = block.copy()
    dropped = None
    if call.func in REDUCTIONS:
        lost = call.deliveries(ranks=np.delete(np.arange(call.nranks), rng.integers(call.nranks)))
        dropped = next(data for target, _, data in lost if target == rank)

    call.deliver(right)
    assert call.wrong_ranks(SALT) == []
    assert not any(regions.weak for regions in call.regions)

    index = int(rng.integers(len(data)))
    bit = int(rng.integers(2 if is_inexact(call) else 0, 8 * data.itemsize))
    bits_of(block)[index : index + 1] ^= bits_of(block).dtype.type(1 << bit)
    wrong = call.wrong(rank, SALT)
    assert (wrong.task, wrong.index, wrong.elements) == (len(call.tasks[rank]) - 1, at + index, 1)
    assert wrong.expected.startswith(f"{data[index]!s} (")
    assert wrong.actual.startswith(f"{block[index]!s} (")

    block[:] = np.concatenate([data[64:128], data[:64], data[128:]])
    wrong = call.wrong(rank, SALT)
    assert at <= wrong.index < at + 64
    assert 64 < wrong.elements <= 128

    last_round = next(data for *place, data in stale if place == [rank, at])
    for faulty in (unwritten, last_round, unwritten if dropped is None else dropped):
        block[:] = faulty
        assert call.wrong(rank, SALT)


@every_placement
@pytest.mark.parametrize("nranks", [3, 8])
@pytest.mark.parametrize(("datatype", "fp8"), ENCODINGS, ids=ENCODING_IDS)
def test_a_flipped_bit_a_lost_rank_swapped_blocks_and_stale_output_are_caught(
    func, in_place, nranks, datatype, fp8
):
    rng = np.random.default_rng([func, in_place, nranks, datatype])
    for op in Op if func in REDUCTIONS else [Op.sum]:
        call = Simulation(func, datatype, op, nranks, COUNT, fp8=fp8, in_place=in_place)
        assert_every_fault_is_caught(call, rng)


@every_placement
@pytest.mark.parametrize("nranks", [1, 2, 5])
@pytest.mark.parametrize("count", [0, 1, 37])
def test_odd_sizes_and_offsets_pass_and_nothing_else_is_written(func, in_place, nranks, count):
    for datatype in (DataType.int8, DataType.float16, DataType.float32, DataType.uint64):
        call = Simulation(func, datatype, Op.premulsum, nranks, count, in_place=in_place, skew=3)
        call.run(SALT)
        assert call.wrong_ranks(SALT) == []
        for pool in call.pools:
            assert (pool[: 3 * call.dtype.itemsize] == BACKGROUND).all()
            assert (pool[-32:] == BACKGROUND).all()
        if count == 0:
            regions = call.regions[0]
            assert (regions.fill_grid, regions.check_grid) == (None, None)
            assert (regions.checked, regions.weak) == (0, False)


@pytest.mark.parametrize("func", REDUCTIONS + COPIES, ids=lambda func: func.name)
def test_every_element_is_wrong_until_the_call_writes_it(func):
    call = Simulation(func, DataType.fp8_e5m2, Op.avg, 3, 1000)
    call.fill(SALT)
    deliveries = call.deliveries()
    for rank in call.receivers:
        written = sum(len(data) for target, _, data in deliveries if target == rank)
        assert call.wrong(rank, SALT).elements == written
        assert call.regions[rank].checked == written or func == Func.AllToAllv


@pytest.mark.parametrize("func", [Func.AllGather, Func.Gather, Func.AllToAll], ids=lambda func: func.name)
def test_the_blocks_of_two_ranks_cannot_change_places(func):
    call = Simulation(func, DataType.uint8, Op.sum, 4, 64)
    call.run(SALT)
    blocks = call.received(3, 0, 128)
    blocks[:] = np.roll(blocks, 64)
    assert call.wrong_ranks(SALT) == [3]


@pytest.mark.parametrize(
    "func", [Func.ReduceScatter, Func.Scatter, Func.AllToAll, Func.Send], ids=lambda func: func.name
)
def test_a_block_meant_for_another_rank_is_caught(func):
    call = Simulation(func, DataType.float32, Op.sum, 4, 64)
    call.run(SALT)
    call.received(0, 0, 64)[:] = call.received(1, 0, 64)
    assert call.wrong_ranks(SALT) == [0]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reduce_must_leave_other_ranks_alone(in_place):
    call = Simulation(Func.Reduce, DataType.float32, Op.sum, 3, 100, in_place=in_place)
    call.run(SALT)
    call.received(1, 40, 10)[:] = call.received(2, 40, 10)
    assert call.wrong_ranks(SALT) == [1]
    assert (call.wrong(1, SALT).index, call.wrong(1, SALT).elements) == (40, 10)


def test_an_alltoallv_must_leave_its_gaps_alone():
    call = Simulation(Func.AllToAllv, DataType.int32, Op.sum, 3, 10)
    call.run(SALT)
    uneven = call.tasks[0][0].uneven
    end = uneven.recv_displs[0] + uneven.recv_counts[0]
    assert call.regions[0].checked == end > sum(uneven.recv_counts)
    for index in range(end):
        call.received(0, index, 1)[:] += 1
        assert call.wrong(0, SALT).index == index
        call.received(0, index, 1)[:] -= 1


def test_overlapping_alltoallv_blocks_are_refused():
    (task,), _ = tasks_of(Func.AllToAllv, DataType.int32, Op.sum, 0, 2, 4)
    with pytest.raises(ValueError, match="ranks 0 and 1 overlap"):
        Regions([task._replace(uneven=Uneven((4, 4), (0, 3), (4, 4), (0, 4)))], "ocp")


@pytest.mark.parametrize("datatype", list(DataType)[DataType.float16 :], ids=lambda datatype: datatype.name)
@pytest.mark.parametrize(("nranks", "bound"), [(6, AVERAGE_ULPS), (8, 0)])
def test_the_bound_on_a_floating_point_average(datatype, nranks, bound):
    call = Simulation(Func.AllReduce, datatype, Op.avg, nranks, 100)
    call.run(SALT)
    result = bits_of(call.received(0, 0, 100))
    result[:50] += bound
    result[50:] -= bound
    assert call.wrong(0, SALT) is None
    result[49] += 1
    result[50] -= 1
    assert (call.wrong(0, SALT).index, call.wrong(0, SALT).elements) == (49, 2)


def test_the_first_wrong_element_of_a_group_is_explained_without_the_pool():
    sends, end = tasks_of(Func.Send, DataType.uint8, Op.sum, 0, 1, 24)
    (empty,), end = tasks_of(Func.AllReduce, DataType.int8, Op.sum, 0, 1, 0, at=end)
    (large,), end = tasks_of(Func.AllReduce, DataType.float64, Op.sum, 0, 1, 50_000, at=end, tag=2)
    regions, pool = Regions([*sends, empty, large], "ocp"), np.zeros(end, np.uint8)
    regions.fill(pool, SALT)
    pool[24:48] = pool[:24]
    sent, received = pool[large.send :].view(np.float64).reshape(2, -1)
    received[:] = sent
    received[[20_000, 45_000]] = -1 / 3
    expected, check_result = sent[20_000], regions.check(pool, SALT)
    pool[:] = 0
    wrong = regions.explain(check_result, SALT)
    assert wrong == (
        3,
        20_000,
        f"{expected} (0x{expected.view(np.uint64):016x})",
        "-0.3333333333333333 (0xbfd5555555555555)",
        2,
    )


def test_data_differs_by_round_call_tag_and_communicator():
    (task,), size = tasks_of(Func.Broadcast, DataType.uint8, Op.sum, 0, 1, 64, in_place=True)
    seen, pool = set(), np.zeros(size, np.uint8)
    for repeat, call, tag, comm in np.ndindex(4, 3, 3, 3):
        Regions([task._replace(tag=tag, comm=comm)], "ocp").fill(pool, salt(repeat - 1, call))
        seen.update(pool.view(np.uint64).tolist())
    assert len(seen) == 4 * 3 * 3 * 3 * 8


def test_the_fp8_encodings_have_the_bits_that_the_gpus_use():
    ones = [
        np.ones(1, numpy_dtype(datatype, fp8)).tobytes()
        for fp8 in ("ocp", "fnuz")
        for datatype in (DataType.fp8_e4m3, DataType.fp8_e5m2)
    ]
    assert ones == [b"\x38", b"\x3c", b"\x40", b"\x40"]
