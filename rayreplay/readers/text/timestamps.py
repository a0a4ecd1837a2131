"""When a record was printed, from a timestamp in front of its host.

    [2026-01-05 10:00:00.123456] node1:41:41    NCCL's own format, here with a fraction
    2026-01-05T10:00:00.123456789Z node1:41:41  kubectl, docker and their like
    1767607200.123456node1:41:41                NCCL_DEBUG_TIMESTAMP_FORMAT=%s.%6f, which adds no separator

NCCL prints local time and no zone. Such a time is read as UTC, so it is right relative to other times from
the same zone. A time of day without a date is not read.
"""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.relations import Columns, encode
from rayreplay.readers.text.segments import Segments

# Of several dates the last counts: a launcher adds its own in front of the library's.
_DATE = (
    r"^.*(?P<second>\d{4}[-/]\d\d[-/]\d\d[ T_]\d\d:\d\d:\d\d)(?:[.,](?P<fraction>\d+))?"
    r"(?P<zone>[+-]\d\d:?\d\d)?"
)
# A ten-digit number could be anything, such as a size in the output of nccl-tests. It counts as seconds
# since the epoch only if it lies between the years 2017 and 2033, and the host follows directly.
_EPOCH = r"(?:^|[^\w.])(?P<second>1[5-9]\d{8})[.,]?(?P<fraction>\d*)(?P<zone>)[\]:| ]*[\w.-]*:\d+:\d+ "


@dataclass(frozen=True, kw_only=True)
class Timestamps(Columns):
    """A row for each record that has a timestamp, in order of position. Most logs have few or none."""

    position: np.ndarray
    time_us: np.ndarray

    def at(self, position: np.ndarray) -> pa.Array | None:
        """The `time_us` column of some records, or None if the log has no timestamps."""
        if not len(self):
            return None
        row = np.minimum(np.searchsorted(self.position, position), len(self) - 1)
        return pa.array(self.time_us[row], mask=self.position[row] != position)


def read_timestamps(segments: Segments, which: np.ndarray) -> Timestamps:
    """The timestamps in the prefixes of some records."""
    # A launcher's label repeats on every line, so each distinct prefix is searched only once.
    prefix, prefixes = encode(segments.take(which - 1))
    time_us = np.full(len(prefixes), np.nan)
    for pattern in (_DATE, _EPOCH):
        if len(unread := np.flatnonzero(np.isnan(time_us))):
            found = pc.extract_regex(prefixes.take(unread), pattern)
            time_us[unread[np.asarray(found.is_valid())]] = _microseconds(found.drop_null())
    return Timestamps(position=which, time_us=time_us[prefix]).take(~np.isnan(time_us)[prefix])


def _microseconds(found: pa.StructArray) -> np.ndarray:
    # Many records share a second, so each distinct second is parsed only once.
    second, seconds = encode(pc.binary_join_element_wise(found.field("second"), found.field("zone"), "|"))
    whole = np.array([_seconds(*text.split("|")) for text in seconds.to_pylist()])
    fraction = pc.utf8_slice_codeunits(pc.utf8_rpad(found.field("fraction"), 6, "0"), 0, 6)
    return whole[second] * 1e6 + fraction.cast(pa.int64()).to_numpy()


def _seconds(text: str, zone: str) -> float:
    """Seconds since the epoch, or NaN for a date that does not exist."""
    if text.isdigit():
        return float(text)
    offset = f"{zone[:3]}:{zone[-2:]}" if zone else "+00:00"
    try:
        return datetime.fromisoformat(text.replace("/", "-") + offset).timestamp()
    except ValueError:
        return np.nan
