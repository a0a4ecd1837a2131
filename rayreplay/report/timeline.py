"""The events around a failure, in order. A message that many ranks printed is listed once."""

import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.findings import name_ranks
from rayreplay.model.plan import Plan
from rayreplay.model.routine import is_routine
from rayreplay.report.findings import file_and_line
from rayreplay.units import plural

_MOST_BEFORE, _MOST_AFTER = 5, 20
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
_EPOCH = datetime(1970, 1, 1)
_LATEST_US = (datetime.max - _EPOCH).days * 86400e6


@dataclass
class TimelineEntry:
    """An event, and the later ones that differ from it only in their numbers."""

    event: dict[str, Any]
    role: str
    is_evidence: bool = False
    is_first_error: bool = False
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    hosts: dict[str, None] = field(default_factory=dict)

    @property
    def time(self) -> str:
        """`16:20:25.145`, `16:20:25` for a line stamped to the second, or nothing without a time."""
        time_us = self.event["time_us"]
        if time_us is None or not 0 <= time_us < _LATEST_US:
            return ""
        precision = "milliseconds" if time_us % 1e6 else "seconds"
        return (_EPOCH + timedelta(microseconds=time_us)).time().isoformat(precision)

    @property
    def who(self) -> str:
        return name_ranks(self.ranks) if self.ranks else self.event["source"] or "unknown"

    @property
    def where(self) -> str:
        place = file_and_line(os.path.basename(self.event["file"] or ""), self.event["line"])
        more = f"the first of {self.count:,} such lines" if self.count > 1 else ""
        hosts = plural(len(self.hosts), "host") if len(self.hosts) > 2 else ", ".join(self.hosts)
        return " · ".join(filter(None, [hosts, place, more]))


def timeline(plan: Plan, roles: dict[int, str]) -> tuple[list[TimelineEntry], int]:
    """The entries around the first error, with all of the verdict's evidence, and how many were left out."""
    verdict = plan.verdict
    evidence = {(each.file, each.line) for each in verdict.evidence}
    first_error = verdict.first_error and (verdict.first_error.file, verdict.first_error.line)
    entries: dict[tuple[object, ...], TimelineEntry] = {}
    for event in _in_order(plan.events):
        place, role = (event["file"], event["line"]), roles.get(event["rank"], "other")
        if ("repeat", "yes") in (event["fields"] or ()) and place not in evidence:
            continue
        # A culprit's line is never counted among those of its victims.
        key = (event["kind"], role, _NUMBER.sub("", event["text"] or ""))
        entry = entries.setdefault(key, TimelineEntry(event, role))
        entry.count += event["count"] or 1
        entry.is_evidence |= place in evidence
        entry.is_first_error |= place == first_error
        if event["rank"] is not None:
            entry.ranks.add(event["rank"])
        if event["host"]:
            entry.hosts[event["host"]] = None
    listed = list(entries.values())
    start = next((number for number, entry in enumerate(listed) if entry.is_first_error), 0)
    near = range(start - _MOST_BEFORE, start + _MOST_AFTER)
    shown = [entry for number, entry in enumerate(listed) if number in near or entry.is_evidence]
    return shown, len(listed) - len(shown)


def _in_order(events: pa.Table) -> list[dict[str, Any]]:
    """The events that are not routine, by time.

    One without a time, such as a traceback, goes just before the next timed event of its file. That is
    closer than the one before it, which may be from the start of the job.
    """
    rows = events.filter(pc.invert(is_routine(events))).to_pylist()
    # If some lines are stamped to the second, only the input's own order holds within a second.
    step_us = 1e6 if any(row["time_us"] and not row["time_us"] % 1e6 for row in rows) else 1
    next_time: dict[str | None, float] = {}
    for row in reversed(rows):
        if row["time_us"] is not None:
            next_time[row["file"]] = row["time_us"] // step_us
        row["order"] = next_time.get(row["file"], float("inf"))
    return sorted(rows, key=lambda row: row["order"])
