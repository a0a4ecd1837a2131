"""How much input rayreplay accepts. Each limit is far above real use; docs/capture.md lists them."""

MAX_RANKS = 1 << 20
"""Ranks in one communicator."""
MAX_CALL_BYTES = 1 << 44
"""The larger buffer of one call."""
MAX_LINE_BYTES = 64 << 20
"""One line of a text log, program output included."""
MAX_RECORD_BYTES = 4096
"""What is read of one message in a text log. The libraries print at most 1,024 bytes."""
MAX_FILE_BYTES = 256 << 30
"""One input, after decompression."""
MAX_EXPANSION = 500
"""Decompressed over compressed size, for an archive that holds more than `SMALL_ARCHIVE_BYTES`."""
SMALL_ARCHIVE_BYTES = 2 << 30
MAX_MEMBERS = 1 << 24
"""All communicators' sizes together. A short input can claim many huge ones, and each gets a list."""
MAX_TASKS = 30_000_000
"""Tasks in a plan that was filled in or resized."""
MAX_PARQUET_ROWS = 100_000_000
"""A few bytes of Parquet can claim any number of rows."""
MAX_DUMP_BYTES = 1 << 30
"""One Flight Recorder dump, which is read whole."""
MAX_SPLITS = 1 << 28
"""The counts for each peer, over all uneven all-to-all calls in PyTorch's recordings."""
MAX_JSON_DEPTH = 64
"""Nesting in a profiler trace."""
