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
MAX_EXPANSION = 200
"""Decompressed over compressed size, once a file or an archive has given `SMALL_ARCHIVE_BYTES`."""
SMALL_ARCHIVE_BYTES = 1 << 30
SMALL_JSON_BYTES = 16 << 20
"""Takes the place of `SMALL_ARCHIVE_BYTES` for JSON and pickles, which are far slower to read than logs."""
MAX_ARCHIVE_FILES = 1 << 19
"""Entries in one tar or zip archive."""
MAX_KEPT_BYTES = 2 << 30
"""What the files of one tar or zip archive take in memory, where they are kept compressed."""
MAX_MEMBERS = 1 << 24
"""All communicators' sizes together. A short input can claim many huge ones, and each gets a list."""
MAX_TASKS = 30_000_000
"""Tasks in a plan that was filled in or resized."""
MAX_PARQUET_ROWS = 100_000_000
"""A few bytes of Parquet can claim any number of rows."""
MAX_METADATA_BYTES = 1 << 30
"""What a converted Parquet file stores beside its rows, decompressed."""
MAX_DUMP_BYTES = 128 << 20
"""One Flight Recorder dump, which is read whole. PyTorch's default of 2,000 entries takes about 1 MiB."""
MAX_REPORT_BYTES = 1 << 30
"""One file of RAS reports as JSON, which is read whole too."""
MAX_CONTAINERS = 1 << 22
"""Lists and objects in either of those. One byte can make a list, which then takes 60 bytes of memory."""
MAX_SPLITS = 1 << 28
"""The counts for each peer, over all uneven all-to-all calls in PyTorch's recordings."""
MAX_JSON_DEPTH = 64
"""Nesting in a profiler trace or an execution trace."""
MAX_EVENT_BYTES = 16 << 20
"""One event or node of such a trace."""
MAX_TRACE_EVENTS = 1 << 20
"""The events about communication in one such trace. A call has up to five."""
