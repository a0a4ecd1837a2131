"""Who printed a record: the `host:pid:tid [device]` before its text."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.arrays import marked
from rayreplay.columns.relations import encode, group_rows, number_keys, tuples
from rayreplay.readers.text.fields import decimal
from rayreplay.readers.text.records import Prefixes
from rayreplay.readers.text.segments import Segments, matches
from rayreplay.readers.text.timestamps import Timestamps, read_timestamps

# The end of a timestamp that touches the host, as in `1798198809.182510node1:41:41`.
_STAMP = r"\d\d:\d\d:\d\d(?:[.,]\d+)?Z?|\d[.,]\d{3,}|\b1\d{9}(?:\d{3})*"
_WHO = r"(?P<host>[\w.-]*):(?P<pid>\d{1,10}):(?P<tid>\d{1,18})"
_DEVICE = r"\[(?P<device>-?\d{1,5})\]"
_LEAD = rf"^(?:(?P<stamp>.*(?:{_STAMP}))|.*[^\w.-]|)"
_USUAL = rf"{_LEAD}{_WHO} (?:{_DEVICE} )?$"
# WARN lines and trace or patched builds add a function or a file: `node1:41:41 [0] init.cc:80 NCCL WARN`.
_UNUSUAL = rf"{_LEAD}{_WHO}\s+(?:{_DEVICE}\s*(?:[^:]|::|:\d* )*)?$"
_ENDS_LABEL = marked(np.frombuffer(b":])>|Z", np.uint8), 256)
_LONGEST = 400
_SHORTEST_TIMESTAMP = len("1798198809")


class PrintedName(NamedTuple):
    """A host and pid as printed. Other output may be glued to the front of the host: see `hosts`."""

    host: str
    pid: int
    stamped: bool
    """A timestamp touches the host. Digits at the start of the host were taken for part of the timestamp."""


NOBODY = PrintedName("", -1, False)


def read_prefixes(segments: Segments, which: np.ndarray) -> tuple[Prefixes, list[PrintedName], Timestamps]:
    """The prefixes of some records, the names that their `process` column indexes, and their timestamps."""
    prefixed = segments.prefixed[which]
    end = segments.starts[which]
    start = np.where(prefixed, segments.starts[which - 1], end)
    # Usually the last word or two, `node1:41:41 [0] `, are all that is needed. They repeat from line to
    # line, so each distinct one is parsed once.
    gap = segments.first_gap[which] - 2 - (segments.bytes[end - 2] == ord("]"))
    word = np.clip(np.where(gap < 0, 0, segments.gaps[np.maximum(gap, 0)] + 1), start, end)
    tail, tails = encode(segments.slices(word, end))
    names = {NOBODY: 0}
    values = _parse(tails, _USUAL, names).take(tail, axis=1)
    unusual = np.flatnonzero((values[0] == 0) & prefixed)
    if len(unusual):
        head, heads = encode(pc.utf8_slice_codeunits(segments.take(which[unusual] - 1), -_LONGEST))
        values[:, unusual] = _parse(heads, _UNUSUAL, names)[:, head]
    labelled = (word == start) | _ENDS_LABEL[segments.bytes[word - 2]]
    labelled[unusual] = segments.bytes[start[unusual]] != ord(" ")
    process, tid, device = values
    prefixes = Prefixes(
        process=process.astype(np.int32),
        tid=tid,
        device=device.astype(np.int32),
        separated=labelled & prefixed & ~segments.starts_record[which - 1],
    )
    # Searching each prefix is slow. A timestamp either has room before the last words, or is in them.
    may_have_time = (word - start >= _SHORTEST_TIMESTAMP) | matches(tails, r"\d\d:\d\d:\d\d|\d{10}")[tail]
    return prefixes, list(names), read_timestamps(segments, which[may_have_time])


def _parse(prefixes: pa.Array, pattern: str, names: dict[PrintedName, int]) -> np.ndarray:
    """Three rows: the process, tid and device of each prefix. New names are added to `names`."""
    found = pc.extract_regex(prefixes, pattern)
    parts = found.drop_null()
    stamped = pc.binary_length(parts.field("stamp")).to_numpy() > 0
    host, hosts = encode(parts.field("host"))
    pid = decimal(parts.field("pid"))
    name, first = group_rows(host, pid, stamped.astype(np.int8))
    printed = tuples(hosts.to_numpy(zero_copy_only=False)[host[first]], pid[first], stamped[first])
    process = number_keys(map(PrintedName._make, printed), names)[name]
    tid, device = decimal(parts.field("tid")), decimal(parts.field("device"))
    values = np.tile([[0], [-1], [-1]], len(prefixes))
    values[:, np.asarray(found.is_valid())] = process, tid, device
    return values
