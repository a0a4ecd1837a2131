"""One table of facts per collective and data type. Sizes, bandwidth and validation derive from it.

The functions take codes, or NumPy arrays of codes, alike.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np


class Func(IntEnum):
    """A library call. The member's name is the one that tables and reports show."""

    Broadcast = 0
    Reduce = 1
    AllGather = 2
    ReduceScatter = 3
    AllReduce = 4
    Gather = 5
    Scatter = 6
    AllToAll = 7
    AllToAllv = 8
    Send = 9
    Recv = 10


class DataType(IntEnum):
    """`ncclDataType_t`, with the library's numbers."""

    int8 = 0
    uint8 = 1
    int32 = 2
    uint32 = 3
    int64 = 4
    uint64 = 5
    float16 = 6
    float32 = 7
    float64 = 8
    bfloat16 = 9
    fp8_e4m3 = 10
    fp8_e5m2 = 11


class Op(IntEnum):
    """`ncclRedOp_t`. `premulsum` stands for every handle that `ncclRedOpCreatePreMulSum` returns."""

    sum = 0
    prod = 1
    max = 2
    min = 3
    avg = 4
    premulsum = 5


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What one function does with a `count` of elements on a communicator of n ranks."""

    wide_send: bool = False
    """The send buffer holds n blocks of `count` elements rather than one."""
    wide_recv: bool = False
    reduces: bool = False
    root_sends: bool = False
    """Only the root's send buffer is read."""
    root_receives: bool = False
    """Only the root's receive buffer is written."""
    p2p: bool = False
    """`root` is the peer, and only two ranks take part."""
    allows_in_place: bool = True
    bus_passes: int = 0
    """The bus factor is this times (n - 1) / n, or 1 where this is 0."""

    @property
    def rooted(self) -> bool:
        return self.root_sends or self.root_receives


FACTS: dict[Func, Facts] = {
    Func.Broadcast: Facts(root_sends=True),
    Func.Reduce: Facts(reduces=True, root_receives=True),
    Func.AllGather: Facts(wide_recv=True, bus_passes=1),
    Func.ReduceScatter: Facts(wide_send=True, reduces=True, bus_passes=1),
    Func.AllReduce: Facts(reduces=True, bus_passes=2),
    Func.Gather: Facts(wide_recv=True, root_receives=True, bus_passes=1),
    Func.Scatter: Facts(wide_send=True, root_sends=True, bus_passes=1),
    Func.AllToAll: Facts(wide_send=True, wide_recv=True, allows_in_place=False, bus_passes=1),
    # Its `count` is the larger of the totals that the rank sends and receives.
    Func.AllToAllv: Facts(allows_in_place=False, bus_passes=1),
    Func.Send: Facts(p2p=True, allows_in_place=False),
    Func.Recv: Facts(p2p=True, allows_in_place=False),
}


def _by_func(fact: str) -> np.ndarray:
    return np.array([getattr(FACTS[func], fact) for func in Func])


WIDE_SEND = _by_func("wide_send")
WIDE_RECV = _by_func("wide_recv")
REDUCES = _by_func("reduces")
ROOTED = _by_func("rooted")
ROOT_SENDS = _by_func("root_sends")
P2P = _by_func("p2p")
ALLOWS_IN_PLACE = _by_func("allows_in_place")
_BUS_PASSES = _by_func("bus_passes")

ITEM_BYTES = np.array([1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1], np.int64)
"""Bytes per element, indexed by `DataType`."""


def size_bytes(func: Any, count: Any, datatype: Any, nranks: Any) -> Any:
    """The size that nccl-tests divides by the time: the larger of the two buffers."""
    return count * ITEM_BYTES[datatype] * np.where(WIDE_SEND[func] | WIDE_RECV[func], nranks, 1)


def bus_factor(func: Any, nranks: Any) -> Any:
    """Bus bandwidth over algorithm bandwidth, as in nccl-tests."""
    passes = _BUS_PASSES[func]
    return np.where(passes == 0, 1.0, passes * (nranks - 1) / np.maximum(nranks, 1))


def in_place_shift(func: Any, count: Any, datatype: Any, comm_rank: Any) -> Any:
    """`sendbuff - recvbuff`, in bytes, of a call that is in place."""
    direction = WIDE_RECV[func].astype(np.int64) - WIDE_SEND[func]
    return direction * comm_rank * count * ITEM_BYTES[datatype]
