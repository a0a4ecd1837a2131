"""The ctypes binding, against a C stand-in that exports RCCL's spellings."""

import ctypes
import functools

import pytest

from rayreplay.collectives import DataType, Func, Op
from rayreplay.errors import ReplayError
from rayreplay.model.task import Task, Uneven
from rayreplay.rank.device import fp8_encoding
from rayreplay.rank.nccl import Library
from tests import stand_ins
from tests.stand_ins import notes

pytestmark = stand_ins.needs_cc

# All beyond 32 bits, which ctypes would cut without the right argument types.
POOL, COMM, STREAM, COUNT = 0xA00000000, 0xC0000000C, 0x500000005, 2**32 + 1
BUFFERS, END = f"send=a00000100 recv=a00000200 count={COUNT} type=9", "c0000000c 500000005"
UNEVEN = Uneven((1, COUNT), (3, 4), (5, 6), (20, 8))


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(*macros):
        path = tmp_path_factory.mktemp("rccl") / "librccl.so.1"
        stand_in = stand_ins.build("rccl_stand_in.c", path, *macros)
        return Library(str(path), rocm=True), stand_in

    return build


def task(func, **changes):
    base = Task(func, COUNT, DataType.bfloat16, Op.min, 1, 0, 1, 2, tag=0, send=0x100, recv=0x200)
    return base._replace(**changes)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (task(Func.AllReduce), f"ncclAllReduce {BUFFERS} op=3"),
        (task(Func.ReduceScatter), f"ncclReduceScatter {BUFFERS} op=3"),
        (task(Func.Reduce), f"ncclReduce {BUFFERS} op=3 root=1"),
        (task(Func.Broadcast), f"ncclBroadcast {BUFFERS} root=1"),
        (task(Func.AllGather), f"ncclAllGather {BUFFERS}"),
        (task(Func.Gather), f"ncclGather {BUFFERS} root=1"),
        (task(Func.Gather, root=0, recv=-1), f"ncclGather send=a00000100 recv=0 count={COUNT} type=9 root=0"),
        (task(Func.Scatter), f"ncclScatter {BUFFERS} root=1"),
        (task(Func.AllToAll), f"ncclAllToAll {BUFFERS}"),
        (
            task(Func.AllToAllv, uneven=UNEVEN),
            f"ncclAllToAllv send=a00000100 1@3 {COUNT}@4 recv=a00000200 5@20 6@8 type=9",
        ),
        (task(Func.Send, recv=-1), f"ncclSend buffer=a00000100 count={COUNT} type=9 peer=1"),
        (task(Func.Recv, send=-1), f"ncclRecv buffer=a00000200 count={COUNT} type=9 peer=1"),
    ],
)
def test_each_argument_arrives(build, given, expected):
    library, stand_in = build("CAPITAL_T")
    library.bind(given, COMM, int(given.op))(POOL, STREAM)
    assert notes(stand_in) == [f"{expected} {END}"]


def test_the_spelling_that_is_not_deprecated_wins(build):
    library, stand_in = build("CAPITAL_T", "SMALL_T")
    calls = [
        library.bind(given, COMM, 0) for given in (task(Func.AllToAll), task(Func.AllToAllv, uneven=UNEVEN))
    ]
    library.group(calls)(POOL, STREAM)
    names = [line.split()[0] for line in notes(stand_in)]
    assert names == ["ncclGroupStart", "ncclAlltoAll", "ncclAlltoAllv", "ncclGroupEnd"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (task(Func.AllToAll, count=8), ["Send 100 8 0", "Recv 200 8 0", "Send 110 8 1", "Recv 210 8 1"]),
        (task(Func.Gather, count=8), ["Recv 200 8 0", "Send 100 8 1", "Recv 210 8 1"]),
        (task(Func.Gather, count=8, root=0, recv=-1), ["Send 100 8 0"]),
        (task(Func.Scatter, count=8), ["Send 100 8 0", "Send 110 8 1", "Recv 200 8 1"]),
        (task(Func.Scatter, count=8, root=0, send=-1), ["Recv 200 8 0"]),
        (
            task(Func.AllToAllv, uneven=UNEVEN),
            ["Send 106 1 0", "Recv 228 5 0", f"Send 108 {COUNT} 1", "Recv 210 6 1"],
        ),
    ],
)
def test_a_library_without_the_call_gets_sends_and_receives(build, given, expected):
    library, stand_in = build()
    library.bind(given, COMM, 0)(POOL, STREAM)
    template = "nccl{} buffer=a00000{} count={} type=9 peer={} " + END
    lines = [template.format(*line.split()) for line in expected]
    assert notes(stand_in) == ["ncclGroupStart", *lines, "ncclGroupEnd"]


def test_a_communicators_life(build):
    library, stand_in = build("CAPITAL_T")
    assert library.version == "2.26.6"
    assert library.path == stand_in._name
    assert library.connect(8, library.unique_id(), 5) == COMM
    assert library.premulsum(COMM, POOL, DataType.float16, on_device=True) == 1228271995
    library.premulsum(COMM, POOL, DataType.float16, on_device=False)
    library.abort(COMM)
    library.destroy(COMM)
    assert notes(stand_in) == [
        "ncclCommInitRank nranks=8 intact=1 rank=5",
        "ncclRedOpCreatePreMulSum scalar=a00000000 type=6 residence=0 c0000000c",
        "ncclRedOpCreatePreMulSum scalar=a00000000 type=6 residence=1 c0000000c",
        "ncclCommAbort c0000000c",
        "ncclCommDestroy c0000000c",
    ]


def test_an_old_warning_is_not_given_as_the_reason(build):
    library, stand_in = build("OLD_WARNING")
    status, call = ctypes.c_int.in_dll(stand_in, "next_status"), library.bind(task(Func.AllReduce), COMM, 0)
    status.value = 1  # a failure of HIP, for which RCCL keeps no text
    with pytest.raises(ReplayError, match=r"invalid usage$"):
        call(POOL, STREAM)
    status.value = 0
    library.connect(1, bytes(128), 0)  # the stand-in's warning is there already
    status.value = 5
    with pytest.raises(ReplayError, match=r"invalid usage$"):
        call(POOL, STREAM)


def test_errors_come_in_the_librarys_words(build):
    library, stand_in = build("FAILING")
    ctypes.c_int.in_dll(stand_in, "next_status").value = 5
    with pytest.raises(ReplayError, match=r"RCCL failed in ncclAllReduce .*invalid usage: socket closed"):
        library.bind(task(Func.AllReduce), COMM, 0)(POOL, STREAM)
    status = ctypes.c_int.in_dll(stand_in, "async_status")
    status.value = 7  # in progress
    library.raise_async_error(COMM)
    status.value = 6
    with pytest.raises(ReplayError, match="remote process exited: socket closed by peer"):
        library.raise_async_error(COMM)


def test_a_wrong_library_says_what_to_do(tmp_path):
    with pytest.raises(ReplayError, match=r"cannot load --library .*absent\.so"):
        Library(str(tmp_path / "absent.so"), rocm=True)
    with pytest.raises(ReplayError, match="not NCCL or RCCL"):
        Library("libm.so.6", rocm=False)


def test_fp8_follows_the_gpu():
    encodings = [fp8_encoding(name) for name in ("gfx942", "gfx90a", "gfx950", "gfx1201", "sm_90")]
    assert encodings == ["fnuz", "fnuz", "ocp", "ocp", "ocp"]
