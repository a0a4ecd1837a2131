"""The time in the prefix of a line.

    2026-03-14T09:41:07.123Z    NCCL, kubectl, Slurm, Python's logging
    1773481267.123456           NCCL with NCCL_DEBUG_TIMESTAMP_FORMAT=%s.%6f
    [Sat Mar 14 09:41:07 2026]  dmesg -T
    [E314 09:41:07.123456789    PyTorch and torchrun. This and the next two have no year
    ERROR 03-14 09:41:07        vLLM
    Mar 14 09:41:07             syslog

A time without a zone is read as UTC, so it is right relative to other times from the same zone.

PyTorch's C++ takes its nine digits after the point from another clock than the second: one process prints
`27.997149628` and then `27.000135842`. They are left out.
"""

import re
from contextlib import suppress
from datetime import datetime, timezone
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import array, replace

_NO_YEAR = "2000"  # a leap year, so that every day exists
_DAY_US = 86_400e6
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_CLOCK = r"(?P<clock>\d\d:\d\d:\d\d)(?:[.,](?P<fraction>\d{1,9}))?"
_FORMATS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # Of several dates the last counts: a launcher adds its own in front of the library's.
        rf"^.*(?P<year>\d{{4}})[-/](?P<month>\d\d)[-/](?P<day>\d\d)[ T_]{_CLOCK}(?P<zone>[+-]\d\d:?\d\d)?",
        rf"\b[IWEF](?P<month>\d\d?)(?P<day>\d\d) {_CLOCK}",
        rf"\b(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_CLOCK}(?: (?P<year>20\d\d)\b)?",
        rf"\b(?P<month>\d\d)-(?P<day>\d\d) {_CLOCK}",
    )
]
_EPOCH = re.compile(r"(?:^|[^\w.])(1[5-9]\d{8})[.,]?(\d{0,9})[\]:| ]*[\w.-]*:\d+:\d+ ", re.ASCII)


@lru_cache(maxsize=1024)
def read_time(prefix: str) -> tuple[float | None, bool]:
    """Microseconds since the epoch, and whether the year is only a placeholder."""
    for pattern in _FORMATS if prefix.count(":") >= 2 else ():
        if found := pattern.search(prefix):
            part = found.groupdict()
            year = part.get("year")
            seconds = _seconds(year or _NO_YEAR, part["month"], part["day"], part["clock"], part.get("zone"))
            if seconds is not None:
                fraction = part["fraction"] or ""
                from_another_clock = not year and len(fraction) == 9
                return seconds * 1e6 + _microseconds("" if from_another_clock else fraction), not year
    if found := _EPOCH.search(prefix):
        return int(found[1]) * 1e6 + _microseconds(found[2]), False
    return None, False


def _microseconds(fraction: str) -> int:
    return int(fraction[:6].ljust(6, "0"))


@lru_cache(maxsize=1024)
def _seconds(year: str, month: str, day: str, clock: str, zone: str | None) -> float | None:
    number = _MONTHS.index(month) + 1 if month in _MONTHS else int(month)
    offset = f"{zone[:3]}:{zone[-2:]}" if zone else "+00:00"
    with suppress(ValueError):
        if "1971" <= year <= "2999":
            return datetime.fromisoformat(f"{year}-{number:02}-{day:0>2}T{clock}{offset}").timestamp()
    return None


def with_years(events: pa.Table) -> pa.Table:
    """Moves each time that has no year to the year that puts it nearest to the times that have one.

    If none has, it goes nearest to the first time. Either way 1 January comes after 31 December.
    """
    clock = pc.map_lookup(events["fields"], "clock", "first")
    rows = np.flatnonzero(pc.equal(clock, "no_year").fill_null(False).to_numpy())
    if not len(rows):
        return events
    times = array(events, "time_us", np.nan).copy()
    dated = np.delete(times, rows)
    dated = dated[~np.isnan(dated)]
    near = float(np.median(dated)) if len(dated) else times[rows[0]]
    days, day = np.unique(times[rows] // _DAY_US * _DAY_US, return_inverse=True)
    times[rows] += np.array([_nearest_year(start, near) - start for start in days])[day]
    return replace(events, time_us=pa.array(times, mask=np.isnan(times)))


def _nearest_year(day_us: float, near_us: float) -> float:
    day, near = (datetime.fromtimestamp(time / 1e6, timezone.utc) for time in (day_us, near_us))
    choices = []
    for year in range(near.year - 1, near.year + 2):
        with suppress(ValueError):  # 29 February
            choices.append(day.replace(year=year).timestamp() * 1e6)
    return min(choices, key=lambda choice: abs(choice - near_us), default=day_us)
