"""Events: everything that a process said other than its calls."""

import pyarrow as pa

LIBRARY_WARNING = "library_warning"
"""The kind of a `NCCL WARN` line."""

EVENTS = pa.schema(
    [
        pa.field("time_us", pa.float64()),  # since the Unix epoch, by its own host's clock
        pa.field("host", pa.string()),
        pa.field("pid", pa.int64()),
        pa.field("rank", pa.int32()),  # global
        pa.field("kind", pa.string(), nullable=False),
        pa.field("text", pa.string()),  # the message, without its prefix
        pa.field("fields", pa.map_(pa.string(), pa.string())),  # the values in it, by name
        pa.field("file", pa.string()),
        pa.field("line", pa.int64()),
    ]
)
"""A row for each event, in the order of the input. A value is null where the input does not show it."""

PROCESS_EVENTS = EVENTS.append(pa.field("process", pa.int32()))
"""Events before ranks are identified. `process` is a row of `ParsedLogs.processes`."""
