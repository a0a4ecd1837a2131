"""The algorithm and protocol of each call, from TUNING lines.

    NCCL INFO AllReduce: 4096 Bytes -> Algo RING proto LL

Rank 0 of a communicator prints them when a group is launched, in any order, and names no communicator.
So a line belongs to a call of its process since the previous launch that has its function and size.
"""

import re

import numpy as np
import pyarrow as pa

from rayreplay.collectives import ITEM_BYTES, P2P, size_bytes
from rayreplay.columns.arrays import changes, sort_order
from rayreplay.columns.relations import number
from rayreplay.readers.text.functions import function_codes
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.records import Places, ResolvedCalls

_LINE = re.compile(r"INFO (?:(\w+)(?: \[([\w ]+)\])?: )?(\d+) Bytes -> (?:Algo (\w+) proto (\w+))?")
_NUMBERED = ["TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"]
_ALGORITHMS = {str(code): name for code, name in enumerate(_NUMBERED)}
_PROTOCOLS = {"0": "LL", "1": "LL128", "2": "SIMPLE"}


def tuning_columns(calls: ResolvedCalls, messages: MessageTable) -> dict[str, pa.Array]:
    """The `algorithm` and `protocol` columns, or nothing for a log without TUNING lines."""
    lines = messages.of(MessageKind.TUNING)
    texts, text = np.unique(lines.text, return_inverse=True)
    if not len(texts):
        return {}
    parsed = [found.groups("") for index in texts if (found := _LINE.search(messages.texts[index]))]
    names, kernels, sizes, algorithms, protocols = zip(*parsed, strict=True)
    line_func, line_bytes = function_codes(names)[text], np.array([int(size) for size in sizes])[text]
    # Up to 2.23 the algorithm is a number, the size is the total over ranks, and the name may be absent.
    is_old = np.array([algorithm.isdigit() for algorithm in algorithms])[text]

    rows = np.flatnonzero((calls.comm_rank <= 0) & (calls.nranks > 1) & ~P2P[calls.func])
    tuned = calls.take(rows)
    total = size_bytes(tuned.func, tuned.count, tuned.datatype, tuned.nranks)
    per_rank = tuned.count * ITEM_BYTES[tuned.datatype]
    chosen = np.full(len(calls), -1)
    for some, call_keys, line_keys in (
        (is_old, [total], [line_bytes]),
        (~is_old, [per_rank, tuned.func], [line_bytes, line_func]),
    ):
        if some.any():
            call, line = _pair(tuned, call_keys, lines.take(some), [key[some] for key in line_keys])
            chosen[rows[call]] = text[some][line]
    named = [_ALGORITHMS.get(name, name) for name in algorithms]
    algorithm = [name or kernel for name, kernel in zip(named, kernels, strict=True)]
    protocol = [_PROTOCOLS.get(name, name) for name in protocols]
    index = pa.array(chosen, mask=chosen < 0)
    return {
        name: pa.array([value or None for value in values], pa.string()).dictionary_encode().take(index)
        for name, values in (("algorithm", algorithm), ("protocol", protocol))
    }


def _pair(
    calls: Places, call_keys: list[np.ndarray], lines: Places, line_keys: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs the k lines of one launch that have equal keys with the last k such calls. Returns their rows."""
    total = len(calls)
    process = np.concatenate([calls.process, lines.process])
    order = np.lexsort((np.concatenate([calls.position, lines.position]), process))
    is_line = order >= total
    launch = np.cumsum(changes(process[order]) | (changes(is_line) & ~is_line))
    alike = number(launch, *(np.concatenate(pair)[order] for pair in zip(call_keys, line_keys, strict=True)))
    regroup = sort_order(alike)
    order, is_line, alike = order[regroup], is_line[regroup], alike[regroup]
    line = np.flatnonzero(is_line)
    call = line - np.bincount(alike[line])[alike[line]]
    paired = (call >= 0) & (alike[call] == alike[line])
    return order[call[paired]], order[line[paired]] - total
