"""PyTorch's names for functions and data types."""

from functools import lru_cache

from rayreplay.collectives import DataType, Func
from rayreplay.readers.remarks import Remark

UNKNOWN_CALL = Remark(
    "unsupported-pytorch-call",
    "Left out {calls} of a function or data type that cannot be replayed.",
    "unsupported",
    "warning",
)

BOOKKEEPING = {"wait", "init", "reconfigure", "split", "new_window", "broadcastUniqueNCCLID", "coalesced"}
"""These are recorded like collectives, but they move no data of their own."""

# Keyed by the name without underscores, in lower case. The first prefix that fits wins.
_FUNCS = {
    "allreduce": Func.AllReduce,
    "barrier": Func.AllReduce,
    "allgather": Func.AllGather,
    "reducescatter": Func.ReduceScatter,
    "reduce": Func.Reduce,
    "broadcast": Func.Broadcast,
    "alltoall": Func.AllToAll,
    "gather": Func.Gather,
    "scatter": Func.Scatter,
    "send": Func.Send,
    "recv": Func.Recv,
}

# By PyTorch's name: the type that NCCL is given, and how many of those make one element. For example,
# PyTorch sends one ComplexFloat as two float32.
DATATYPES = {
    "Char": (DataType.int8, 1),
    "Byte": (DataType.uint8, 1),
    "Bool": (DataType.uint8, 1),
    "Int": (DataType.int32, 1),
    "UInt32": (DataType.uint32, 1),
    "Long": (DataType.int64, 1),
    "UInt64": (DataType.uint64, 1),
    "Half": (DataType.float16, 1),
    "Float": (DataType.float32, 1),
    "Double": (DataType.float64, 1),
    "BFloat16": (DataType.bfloat16, 1),
    "Float8_e4m3fn": (DataType.fp8_e4m3, 1),
    "Float8_e4m3fnuz": (DataType.fp8_e4m3, 1),
    "Float8_e5m2": (DataType.fp8_e5m2, 1),
    "Float8_e5m2fnuz": (DataType.fp8_e5m2, 1),
    "Float8_e8m0fnu": (DataType.uint8, 1),
    "Float4_e2m1fn_x2": (DataType.uint8, 1),
    "ComplexHalf": (DataType.float16, 2),
    "ComplexFloat": (DataType.float32, 2),
    "ComplexDouble": (DataType.float64, 2),
}


@lru_cache(maxsize=1024)
def function(name: str) -> Func | None:
    """The function behind any of PyTorch's many spellings, such as `_all_gather_base`."""
    plain = name.replace("_", "").lower()
    if "sparse" in plain:
        return None
    return next((func for prefix, func in _FUNCS.items() if plain.startswith(prefix)), None)


def works_in_place(func: Func, name: str) -> bool:
    """PyTorch calls these three with one tensor, so in place. For the rest it records no addresses."""
    return func in (Func.AllReduce, Func.Broadcast, Func.Reduce) and not name.endswith("_oop")
