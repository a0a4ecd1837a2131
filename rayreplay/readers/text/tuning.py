"""The algorithm and protocol of each call, from TUNING lines.

Rank 0 of a communicator prints them when a group is launched, in any order, and names no communicator.
So a line belongs to a call of its process since the previous launch that has its function and size.
"""

import re

import numpy as np
import pyarrow as pa

from rayreplay.collectives import ITEM_BYTES, size_bytes
from rayreplay.columns.arrays import changes, sort_order
from rayreplay.columns.relations import Rows, number, take
from rayreplay.readers.text.functions import FUNCTIONS
from rayreplay.readers.text.messages import MessageKind, Notes

_LINE = re.compile(r"INFO (?:(\w+)(?: \[([\w ]+)\])?: )?(\d+) Bytes -> (?:Algo (\w+) proto (\w+))?")
_ALGORITHMS = dict(
    zip(
        "0123456",
        ["TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"],
        strict=True,
    )
)
_PROTOCOLS = {"0": "LL", "1": "LL128", "2": "SIMPLE"}


def tuning_columns(calls: Rows, notes: Notes) -> dict[str, pa.Array]:
    """The `algorithm` and `protocol` columns, or nothing for a log without TUNING lines."""
    lines = notes.of(MessageKind.TUNING)
    texts, text = np.unique(lines["text"], return_inverse=True)
    if not len(texts):
        return {}
    parsed = [found.groups("") for index in texts if (found := _LINE.search(notes.texts[index]))]
    names, kernels, sizes, algorithms, protocols = zip(*parsed, strict=True)
    lines["func"] = np.array([FUNCTIONS.get(name, -1) for name in names])[text]
    lines["bytes"] = np.array([int(size) for size in sizes])[text]
    lines["text"] = text
    # Up to 2.23 the algorithm is a number, the size is the total over ranks, and the name may be absent.
    numbered = np.array([algorithm.isdigit() for algorithm in algorithms])[text]

    rows = np.flatnonzero((calls["rank"] <= 0) & (calls["nranks"] > 1) & ~calls["p2p"])
    tuned = take(
        {name: calls[name] for name in ("process", "position", "func", "count", "datatype", "nranks")}, rows
    )
    total = size_bytes(tuned["func"], tuned["count"], tuned["datatype"], tuned["nranks"])
    per_rank = tuned["count"] * ITEM_BYTES[tuned["datatype"]]
    chosen = np.full(len(calls["position"]), -1)
    for old, size in ((True, total), (False, per_rank)):
        if len((some := take(lines, numbered == old))["text"]):
            call, line = _pair(tuned | {"bytes": size}, some, ["bytes"] if old else ["bytes", "func"])
            chosen[rows[call]] = some["text"][line]
    algorithm = [
        _ALGORITHMS.get(name, name) or kernel for name, kernel in zip(algorithms, kernels, strict=True)
    ]
    protocol = [_PROTOCOLS.get(name, name) for name in protocols]
    index = pa.array(chosen, mask=chosen < 0)
    return {
        name: pa.array([value or None for value in values], pa.string()).dictionary_encode().take(index)
        for name, values in (("algorithm", algorithm), ("protocol", protocol))
    }


def _pair(calls: Rows, lines: Rows, keys: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Pairs the k lines of one launch that have equal keys with the last k such calls."""
    total = len(calls["position"])
    both = {name: np.concatenate([calls[name], lines[name]]) for name in ("process", "position", *keys)}
    order = np.lexsort((both["position"], both["process"]))
    is_line = order >= total
    launch = np.cumsum(changes(both["process"][order]) | (changes(is_line) & ~is_line))
    alike = number(launch, *(both[key][order] for key in keys))
    regroup = sort_order(alike)
    order, is_line, alike = order[regroup], is_line[regroup], alike[regroup]
    line = np.flatnonzero(is_line)
    call = line - np.bincount(alike[line])[alike[line]]
    paired = (call >= 0) & (alike[call] == alike[line])
    return order[call[paired]], order[line[paired]] - total
