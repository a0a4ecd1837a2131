"""Reads PyTorch's names and values from untrusted data. A bad value raises `Malformed`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from rayreplay import limits
from rayreplay.collectives import DataType, Func
from rayreplay.readers.pytorch.model import ProcessGroup, compact
from rayreplay.readers.remarks import Remark

_T = TypeVar("_T")
_LONGEST_NAME = 200

Whole = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Time = Annotated[float, msgspec.Meta(gt=-(2.0**63), lt=2.0**63)]

UNKNOWN_CALL = Remark(
    "unsupported-pytorch-call",
    "Left out {calls} of a function or data type that cannot be replayed.",
    "unsupported",
    "warning",
)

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


class Malformed(Exception):
    """Says what is wrong with a value. The reader adds the file and the place."""


def function(name: str) -> Func | None:
    """The function behind any of PyTorch's many spellings, such as `_all_gather_base`."""
    plain = name.replace("_", "").lower()
    if "sparse" in plain:
        return None
    return next((func for prefix, func in _FUNCS.items() if plain.startswith(prefix)), None)


def works_in_place(func: Func, name: str) -> bool:
    """PyTorch calls these three with one tensor, so in place. For the rest it records no addresses."""
    return func in (Func.AllReduce, Func.Broadcast, Func.Reduce) and not name.endswith("_oop")


def checked(value: Any, kind: type[_T], what: str) -> _T:
    """The value as this type or struct. Numbers may be strings, as they are in PyTorch's JSON."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise Malformed(f"{what}: {error}") from None


def text(value: Any, what: str = "a name") -> str:
    """A name, cut to a reasonable length and safe to encode."""
    if not isinstance(value, str):
        raise Malformed(f"{what} is missing or is not a string")
    return value[:_LONGEST_NAME].encode(errors="replace").decode()


def integer(value: Any, what: str, low: int = 0, high: int = 2**63 - 1) -> int:
    """A whole number within bounds. PyTorch's JSON writes some as strings."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value):
        value = int(value)
    if not isinstance(value, int) or not low <= value <= high:
        raise Malformed(f"{what} is missing or is not a whole number from {low:,} to {high:,}")
    return value


def integers(value: Any, what: str, high: int) -> list[int] | None:
    """A list, or a string such as `"[0, 1, 2]"`. None if PyTorch shortened it, as in `"[0, 1, ..., 63]"`."""
    if isinstance(value, str):
        if "..." in value:
            return None
        value = value.strip("[]").replace(",", " ").split(maxsplit=limits.MAX_RANKS)
    items = checked(value, list[Whole], what)
    integer(max(items, default=0), f"an item of {what}", high=high)
    return items


def library(version: str | None) -> str | None:
    """PyTorch says NCCL for RCCL too."""
    return f"NCCL {text(version)}" if version else None


class ProcessGroups:
    """Makes one object for each group, by name and members: the children of a split share a name."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, Sequence[int]], ProcessGroup] = {}

    def get(self, name: str, description: str, members: Sequence[int]) -> ProcessGroup:
        members = compact(members)
        group = self._groups.get((name, members))
        if group is None:
            group = self._groups[name, members] = ProcessGroup(name, description, members)
            if len(set(members)) < len(members) or max(members) >= limits.MAX_RANKS:
                raise Malformed(f"{group.label} lists a rank twice, or one above {limits.MAX_RANKS - 1:,}")
        return group

    def holding(self, name: str, rank: int) -> ProcessGroup | None:
        """The group of this name that has the rank as a member."""
        named = (group for group in self._groups.values() if group.name == name)
        return next((group for group in named if rank in group.comm_ranks), None)
