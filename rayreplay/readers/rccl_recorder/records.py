"""The records of one process, in the form that the binary and the text files are both read into."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

CallType = IntEnum(
    "CallType",
    "Broadcast Reduce AllGather ReduceScatter AllReduce AllReduceWithBias Send Recv AllToAll AllToAllv "
    "Gather Scatter Bcast GroupStart GroupEnd GroupSimulatedEnd GetUniqueId CommInitDev CommInitRank "
    "CommInitAll CommInitRankConfig CommSplit CommFinalize CommDestroy CommAbort CommRegister "
    "CommDeregister MemAlloc MemFree RedOpCreatePreMulSum RedOpDestroy OtherCall",
    start=0,
)
"""RCCL's `rcclCall_t`, numbered as in the newer layout. Everything up to `Bcast` communicates."""

RECORD = np.dtype(
    [(name, "<i8") for name in "line type tid device captured datatype op root nranks task rank".split()]  # noqa: SIM905
    + [(name, "<u8") for name in "graph op_count sendbuff recvbuff count comm stream comm_id".split()]  # noqa: SIM905
    + [("time", "<f8")]  # milliseconds since the Unix epoch
)
"""In a CommSplit, `comm_id` is the parent's pointer, `nranks` the colour and `rank` the key."""


@dataclass(frozen=True, kw_only=True)
class RecorderFile:
    file: str
    pid: int | None
    rows: np.ndarray
    splits: dict[int, np.ndarray]
    """By line: an AllToAllv's send counts, send offsets, receive counts and receive offsets."""


def communicates(rows: np.ndarray) -> np.ndarray:
    return rows["type"] <= CallType.Bcast


def launched(rows: np.ndarray) -> np.ndarray:
    """Which records a graph's launch wrote. They repeat the captured ones, without the splits."""
    return communicates(rows) & (rows["captured"] == 0) & (rows["graph"] != 0)
