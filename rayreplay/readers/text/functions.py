"""The names under which the libraries log calls."""

from collections.abc import Iterable

import numpy as np

from rayreplay.collectives import Func

_PLAIN = {func.name: func for func in Func if func != Func.AllToAllv}

FUNCTIONS: dict[str, Func] = {
    **_PLAIN,
    **{f"mscclFunc{name}": func for name, func in _PLAIN.items() if func not in (Func.Send, Func.Recv)},
    "mscclpp_ncclAllReduce": Func.AllReduce,
    "mscclpp_ncclAllGather": Func.AllGather,
    "Bcast": Func.Broadcast,
    **{name + kind: Func.AllToAll for name in ("AllToAll", "AlltoAll") for kind in ("", "Pivot", "Gda")},
    **{
        f"Hierarchical{func.name}-{stage}": func
        for func in (Func.AllGather, Func.ReduceScatter)
        for stage in ("Inter", "Intra")
    },
}

UNREPLAYABLE: dict[str, str] = {
    **dict.fromkeys(
        ["AllToAllv", "AlltoAllv", "AllToAllvGda", "AlltoAllvGda", "mscclFuncAllToAllv"],
        "the log lacks the count for each peer",
    ),
    **dict.fromkeys(
        ["mscclFuncSend", "mscclFuncRecv"], "the log lacks the peer (capture with RCCL_MSCCL_ENABLE=0)"
    ),
    **dict.fromkeys(["PutSignal", "Signal", "WaitSignal"], "the log lacks the window of a one-sided call"),
}
"""Why a call that the libraries log cannot be replayed."""


def function_codes(names: Iterable[str]) -> np.ndarray:
    """The `Func` for each name, or -1."""
    return np.array([FUNCTIONS.get(name, -1) for name in names], np.int8)
