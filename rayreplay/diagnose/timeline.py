"""A job's events as objects, and which of two came first."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.columns.relations import encode, group_rows
from rayreplay.columns.tables import text_in
from rayreplay.model.events import EventKind

CLOCK_SLACK_US = 2e6
"""Closer times do not show an order. Most lines are stamped to the second, and hosts' clocks differ."""


@dataclass(frozen=True, eq=False, slots=True)
class Event:
    """One row of `Job.events`."""

    row: int
    kind: str
    rank: int | None
    host: str | None
    pid: int | None
    time_us: float | None
    text: str
    fields: dict[str, str]
    file: str | None
    line: int | None
    source: str | None
    label: str | None
    count: int

    def number(self, field: str) -> int | None:
        """A field that holds a whole number."""
        value = self.fields.get(field, "")
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 20 else None

    @property
    def peer(self) -> str:
        """The host that the line points at: its name if that is known, else as printed. May be empty."""
        peer = self.fields.get("peer_host") or self.fields.get("peer", "")
        is_loopback = peer in ("localhost", "::1") or peer.startswith("127.")
        return (self.host or "") if is_loopback else peer

    def listed_ranks(self, field: str, limit: int) -> list[int]:
        """The ranks below `limit` in a field such as `0-3,7`."""
        ranks: list[int] = []
        for part in self.fields.get(field, "").split(","):
            first, _, last = part.strip().partition("-")
            if first.isdecimal() and (last or first).isdecimal():
                ranks += range(int(first), min(int(last or first) + 1, limit))
        return ranks


class Timeline:
    def __init__(self, events: pa.Table) -> None:
        self._table = events
        self._by_kind: dict[str, list[Event]] = {}

    def of(self, *kinds: EventKind) -> list[Event]:
        """The events of these kinds, in the order of the input."""
        return sorted((event for kind in kinds for event in self._of_kind(kind)), key=_row)

    def once_per_host(self, kind: EventKind) -> list[Event]:
        """Like `of`, with only the first of a host's equal lines. It suits kinds that all ranks print."""
        if not self.has(kind):
            return []
        rows = np.flatnonzero(text_in(self._table, "kind", kind.value))
        columns = (self._table[name].take(rows).combine_chunks().fill_null("") for name in ("host", "text"))
        return self.at(rows[group_rows(*(encode(column)[0] for column in columns))[1]].tolist())

    def has(self, *kinds: EventKind) -> bool:
        return any(kind.value in self._kinds for kind in kinds)

    def first_row(self, *kinds: EventKind) -> int | None:
        """The row of the first such event. It makes no objects, so it suits kinds that all ranks print."""
        rows = np.flatnonzero(text_in(self._table, "kind", *(kind.value for kind in kinds)))
        return int(rows[0]) if len(rows) else None

    @cached_property
    def _kinds(self) -> set[str]:
        return set(self._table["kind"].unique().to_pylist())

    def _of_kind(self, kind: EventKind) -> list[Event]:
        if self.has(kind) and kind.value not in self._by_kind:
            self._by_kind[kind.value] = self.at(
                np.flatnonzero(text_in(self._table, "kind", kind.value)).tolist()
            )
        return self._by_kind.get(kind.value, [])

    def at(self, rows: list[int]) -> list[Event]:
        if not rows:
            return []
        events = []
        for row, values in zip(rows, self._table.take(rows).to_pylist(), strict=True):
            values.update(text=values["text"] or "", fields=dict(values["fields"] or ()))
            events.append(Event(row=row, **values | {"count": values["count"] or 1}))
        return events

    def before(self, first: Event, second: Event) -> bool:
        """Whether `first` is known to have happened before `second`.

        Times decide if they are far enough apart. Otherwise lines do, but only if the two ranks wrote to the
        file side by side: in `cat rank0.log rank1.log`, rank 0's lines are not earlier than rank 1's.
        """
        start, end = first.time_us, second.time_us
        if start is not None and end is not None and abs(end - start) > CLOCK_SLACK_US:
            return start < end
        if first.file != second.file or first.row >= second.row:
            return False
        if first.rank is None or second.rank is None:
            return True
        spans = self._spans_by_file[first.file]
        return spans[first.rank][1] >= spans[second.rank][0]

    def earliest(self, events: Iterable[Event]) -> Event | None:
        """The first in the input, unless another is known to be earlier."""
        found = None
        for event in events:
            if found is None or self.before(event, found):
                found = event
        return found

    def first_in_each_file(self, events: Iterable[Event]) -> dict[str | None, Event]:
        firsts: dict[str | None, Event] = {}
        for event in events:
            if event.file not in firsts or self.before(event, firsts[event.file]):
                firsts[event.file] = event
        return firsts

    def ranks_writing_at(self, event: Event) -> list[int]:
        """The ranks that had printed something to the event's file before it."""
        spans = self._spans_by_file.get(event.file, {})
        return [rank for rank, (first, _) in spans.items() if rank is not None and first <= event.row]

    @cached_property
    def _spans_by_file(self) -> dict[str | None, dict[int | None, tuple[int, int]]]:
        """The rows of the first and last event of each rank in each file."""
        table = self._table.select(["file", "rank"]).append_column(
            "row", pa.array(np.arange(len(self._table)))
        )
        found: dict[str | None, dict[int | None, tuple[int, int]]] = {}
        for span in table.group_by(["file", "rank"]).aggregate([("row", "min"), ("row", "max")]).to_pylist():
            found.setdefault(span["file"], {})[span["rank"]] = span["row_min"], span["row_max"]
        return found


class Moment:
    """The first of some events, such as the timeouts, for asking whether another event follows it."""

    def __init__(self, timeline: Timeline, events: list[Event]) -> None:
        self._timeline = timeline
        self._by_file = timeline.first_in_each_file(events)
        self.first = timeline.earliest(self._by_file.values())

    def precedes(self, event: Event) -> bool:
        firsts = (self.first, self._by_file.get(event.file))
        return any(first and self._timeline.before(first, event) for first in firsts)


def _row(event: Event) -> int:
    return event.row
