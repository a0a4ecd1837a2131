"""The tables of a replay's results."""

import pyarrow as pa

RANK_ROWS = pa.schema(
    [
        ("call", pa.int64()),
        ("repeat", pa.int32()),  # from 0; warm-up leaves no rows
        ("rank", pa.int32()),
        ("start_us", pa.float64()),  # on the rank's host clock, since the Unix epoch
        ("time_us", pa.float64()),  # from the start to the end of this rank's part of the call
        ("wait_us", pa.float64()),  # spent at the barrier before it
        ("host_bound", pa.bool_()),  # `time_us` may include time that the host took to issue the call
        ("checked", pa.int64()),  # elements compared; 0 without validation
        ("weak", pa.bool_()),  # the data could not have exposed every lost rank
        ("wrong", pa.int64()),  # elements that differ
        ("wrong_operation", pa.int64()),  # these four: the first wrong element, else null
        ("wrong_index", pa.int64()),  # in elements from the start of that task's receive buffer
        ("expected", pa.string()),
        ("actual", pa.string()),
    ]
)
"""What one rank reports for one group call in one repetition."""
