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
