"""Who printed a record: the `host:pid:tid [device]` before its message."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.relations import Rows, concatenate, encode, take, to_numpy
from rayreplay.readers.text.fields import decimal
from rayreplay.readers.text.segments import Segments

# A timestamp is printed with nothing between it and the host. Its digits cannot be told from a host's.
_STAMP = r"\d\d:\d\d:\d\d(?:[.,]\d+)?Z?|\d[.,]\d{3,}|\b1\d{9}(?:\d{3})*"
_WHO = r"(?P<host>[\w.-]*):(?P<pid>\d{1,10}):(?P<tid>\d{1,18})"
_DEVICE = r"\[(?P<device>-?\d{1,5})\]"
_LEAD = rf"^(?:(?P<stamp>.*(?:{_STAMP}))|.*[^\w.-]|)"
_USUAL = rf"{_LEAD}{_WHO} (?:{_DEVICE} )?$"
# WARN lines, trace builds and patched builds print a function or a file between the device and the level.
_UNUSUAL = rf"{_LEAD}{_WHO}\s+(?:{_DEVICE}\s*(?:[^:]|::|:\d* )*)?$"
_LAUNCHER_ENDS = np.frombuffer(b":])>|Z", np.uint8)
_LONGEST = 400


class Spelling(NamedTuple):
    """A host and pid as printed. Other output may be glued to the front of the host."""

    host: str
    pid: int
    stamped: bool
    """A timestamp was glued to the host, and has taken any leading digits of the name with it."""


NOBODY = Spelling("", -1, False)


def read_prefixes(segments: Segments, which: np.ndarray) -> tuple[Rows, list[Spelling]]:
    """The columns `spelling`, `tid`, `device` and `apart` of some records, and the spellings they index.

    `apart` says that the host starts its line or follows a launcher's label, so nothing seems glued to it.
    """
    headed = segments.headed[which]
    end = segments.starts[which]
    start = np.where(headed, segments.starts[which - 1], end)
    # The last word or two usually say it all, and repeat so often that few need parsing.
    gap = np.searchsorted(segments.gaps, end) - 2 - (segments.bytes[end - 2] == ord("]"))
    word = np.clip(np.where(gap < 0, 0, segments.gaps[np.maximum(gap, 0)] + 1), start, end)
    codes, tails = encode(segments.slices(word, end))
    spellings = {NOBODY: 0}
    rows = take(_parse(tails, _USUAL, spellings), codes)
    unusual = np.flatnonzero((rows["spelling"] == 0) & headed)
    if len(unusual):
        heads = pc.utf8_slice_codeunits(segments.take(which[unusual] - 1), -_LONGEST)
        codes, heads = encode(heads)
        for name, column in _parse(heads, _UNUSUAL, spellings).items():
            rows[name][unusual] = column[codes]
    labelled = (word == start) | np.isin(segments.bytes[word - 2], _LAUNCHER_ENDS)
    labelled[unusual] = segments.bytes[start[unusual]] != ord(" ")
    rows["apart"] = labelled & headed & ~segments.marked[which - 1]
    return rows, list(spellings)


def _parse(heads: pa.Array, pattern: str, spellings: dict[Spelling, int]) -> Rows:
    """Parses prefixes, and adds to `spellings` the new ones among them."""
    found = pc.extract_regex(heads, pattern)
    matched = to_numpy(found.is_valid())
    parts = found.drop_null()
    stamped = to_numpy(pc.binary_length(parts.field("stamp"))) > 0
    host, hosts = encode(parts.field("host"))
    pid = decimal(parts.field("pid"))
    keys, first, codes = np.unique(
        (pid * len(hosts) + host) * 2 + stamped, return_index=True, return_inverse=True
    )
    names = hosts.to_pylist()
    numbers = np.empty(len(keys), np.int32)
    for key, row in enumerate(first.tolist()):
        spelling = Spelling(names[host[row]], int(pid[row]), bool(stamped[row]))
        numbers[key] = spellings.setdefault(spelling, len(spellings))
    nobody = {"spelling": np.zeros(1, np.int32), "tid": np.full(1, -1), "device": np.full(1, -1, np.int32)}
    device = decimal(parts.field("device")).astype(np.int32)
    rows = concatenate(
        [nobody, {"spelling": numbers[codes], "tid": decimal(parts.field("tid")), "device": device}]
    )
    return take(rows, np.cumsum(matched) * matched)
