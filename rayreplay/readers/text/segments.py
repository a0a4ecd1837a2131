"""A chunk of text cut at every line break and before every `NCCL INFO` and its like.

    50%|█████     |node1:41:41 [0] NCCL INFO AllReduce: opCount 0 ...
    '-------- one segment --------''----- the next segment -------

A record's text then starts a segment, and its prefix ends the segment before, wherever on a line the two
are and whatever else was printed around them.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_COLOURS = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_LEVELS = np.frombuffer(b"INFOWARNCALLTRACATTN", "<u4")


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Whether a regular expression is found in each string."""
    # Arrow compiles the pattern on every call, which would dominate where there is nothing to search.
    return np.asarray(pc.match_substring_regex(text, pattern)) if len(text) else np.empty(0, bool)


def plain(chunk: bytes) -> bytes:
    """The text without colour codes, and with only spaces and line feeds as white space."""
    if b"\x1b" in chunk:
        chunk = _COLOURS.sub(b"", chunk)
    if b"\r" in chunk:
        chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b" ")
    if b"\t" in chunk or b"\xa0" in chunk:  # a web page or a chat turns spaces into no-break ones
        chunk = chunk.replace(b"\t", b" ").replace("\xa0".encode(), b" ")
    return chunk


def split_lines(chunk: bytes, ends: np.ndarray, which: np.ndarray) -> pa.Array:
    """Some lines of a chunk without their line feeds, which are at `ends`."""
    offsets = np.zeros(2 * len(ends) + 1, np.int32)
    offsets[1::2], offsets[2::2] = ends, ends + 1
    both = pa.Array.from_buffers(
        pa.string(), 2 * len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(chunk)]
    )
    return both.take(2 * which)


class Segments:
    """The segments of one `plain` chunk. Methods take and return indices of segments."""

    def __init__(self, chunk: bytes) -> None:
        self._buffer = pa.py_buffer(chunk)
        self.bytes = np.frombuffer(chunk, np.uint8)
        self.gaps = np.flatnonzero(self.bytes <= ord(" "))
        """Where the white space is: what lies between two gaps is a word."""
        space = self.bytes.take(self.gaps)
        breaks = self.gaps[np.flatnonzero((space == ord("\n")) | (space == 0))] + 1
        # A cut is twice its offset, plus 1 if a record starts there. So sorting the cuts keeps their kind.
        cuts = np.concatenate([[0], breaks * 2, self._record_starts(chunk) * 2 + 1])
        cuts.sort(kind="stable")
        cuts = cuts[np.append(np.diff(cuts >> 1) > 0, True)]
        self.starts, self.ends = cuts[:-1] >> 1, cuts[1:] >> 1
        self.starts_record = (cuts[:-1] & 1).astype(bool)
        """Whether the segment starts with `NCCL INFO` or its like."""
        last_byte = self.bytes[self.ends - 1]
        ends_line = last_byte == ord("\n")
        self.line = np.cumsum(ends_line) - ends_line
        self.line_ends = self.ends[ends_line] - 1
        self.lines = len(self.line_ends)
        self.prefixed = self.starts_record & ~np.roll(ends_line | (last_byte == 0), 1)
        """Whether the segment before is this record's prefix."""
        self.text = self._strings(cuts >> 1)
        self.first_gap = np.zeros(len(self.starts), np.int64)
        """For a segment that starts a record, the index in `gaps` of the space after `NCCL`."""
        self.first_gap[self.starts_record] = np.searchsorted(self.gaps, self.starts[self.starts_record])

    def have(self, offsets: np.ndarray, text: bytes) -> np.ndarray:
        """Whether a text of 2, 4 or 8 bytes stands at each offset. The chunk must go on for that long."""
        size = len(text)
        words = np.ndarray(max(len(self.bytes) - size + 1, 0), f"<u{size}", self.bytes, strides=(1,))
        return np.asarray(words[offsets] == words.dtype.type(int.from_bytes(text, "little")))

    def _record_starts(self, chunk: bytes) -> np.ndarray:
        """The offsets of `NCCL INFO` and its like, found by comparing four bytes at a time."""
        found = np.flatnonzero(self.bytes[: -len("NCCL INFO")] == ord("N"))
        four = np.ndarray(max(len(chunk) - 3, 0), "<u4", chunk, strides=(1,))
        found = found[four[found] == int.from_bytes(b"NCCL", "little")]
        return found[(self.bytes[found + 4] == ord(" ")) & np.isin(four[found + 5], _LEVELS)]

    def _strings(self, offsets: np.ndarray) -> pa.Array:
        buffers = [None, pa.py_buffer(offsets.astype(np.int32)), self._buffer]
        return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)

    def slices(self, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
        """The text between pairs of offsets, which must ascend."""
        offsets = np.zeros(2 * len(starts) + 1, np.int32)
        offsets[1::2], offsets[2::2] = starts, ends
        return self._strings(offsets).take(np.arange(1, len(offsets), 2))

    def take(self, which: np.ndarray) -> pa.Array:
        """The text of some segments."""
        return self.text.take(which)

    def split(self, which: np.ndarray, pattern: str) -> tuple[np.ndarray, np.ndarray]:
        """Those of some segments in which a pattern is found, and the others."""
        found = matches(self.take(which), pattern)
        return which[found], which[~found]
