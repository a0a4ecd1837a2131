"""The tables of a replay's results."""

import pyarrow as pa

from rayreplay.columns.tables import TEXT

FAULTY = ("missing", "mismatch", "deadlock")
"""The reasons for skipping a call that `include_faulty` overrides."""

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
        ("weak", pa.bool_()),  # the result might look right even if one rank's data were lost
        ("wrong", pa.int64()),  # elements that differ
        ("wrong_operation", pa.int64()),  # these four: the first wrong element, else null
        ("wrong_index", pa.int64()),  # in elements from the start of that task's receive buffer
        ("expected", pa.string()),
        ("actual", pa.string()),
    ]
)
"""What one rank reports for one group call in one repetition."""

STORED_ROWS = pa.schema([*RANK_ROWS, ("wrong_file", TEXT), ("wrong_line", pa.int64())])
"""`RANK_ROWS`, and where the input has the task that received the first wrong element."""

TRAFFIC = pa.schema(
    [
        ("comm", pa.int32()),
        ("source", pa.int32()),
        ("destination", pa.int32()),  # null: each other member of the communicator
        ("size_bytes", pa.float64()),
    ]
)
"""Bytes that one repetition has to bring from rank to rank, whatever route the library chooses."""
