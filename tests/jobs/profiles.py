"""Small jobs with the times that a profiler trace gives, in milliseconds.

profile_table([Ran(0, 10), Ran(12, 1)], [Ran(9, 1), Ran(12, 1)])  # rank 1 comes 9 ms late to the first call
"""

from typing import NamedTuple

import pyarrow as pa

from tests.jobs.clocked import START_US


class Ran(NamedTuple):
    """An AllReduce over all ranks. Each stream has a communicator of its own."""

    start_ms: float
    duration_ms: float
    overlapped_ms: float = 0.0
    """For how much of the call the GPU computed."""
    count: int = 256
    stream: int = 0


def profile_table(*ranks):
    rows = [
        {"rank": rank, "comm": call.stream, "comm_rank": rank, "nranks": len(ranks), "group": number}
        | {"func": "AllReduce", "count": call.count, "datatype": "float32", "stream": call.stream}
        | {"start_us": START_US + 0.5 + 1e3 * call.start_ms, "recorded_us": 1e3 * call.duration_ms}
        | {"overlapped_us": 1e3 * call.overlapped_ms}
        for rank, calls in enumerate(ranks)
        for number, call in enumerate(calls)
    ]
    return pa.Table.from_pylist(rows)
