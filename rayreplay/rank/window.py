"""What overlap and paced mode share: filling, issuing and checking a rank's calls in one window."""

import itertools
from typing import NamedTuple

import numpy as np

from rayreplay.columns.tables import array
from rayreplay.rank import data
from rayreplay.rank.contract import Position
from rayreplay.rank.replay import RankReplay
from rayreplay.rank.schedule import WINDOW_STEPS


class CallEvents(NamedTuple):
    start: int
    end: int
    clock_set: int
    """In paced mode: the call has ended, and the own clock has been set back by the wait for it."""


_EVENTS_PER_CALL = len(CallEvents._fields)


def window_rows(replay: RankReplay, first: int) -> list[list[int]]:
    """The rank's calls from the group call `first` on, as rows of its schedule, window by window."""
    calls = replay.schedule.calls
    windows = array(replay.schedule.steps, "window")[array(calls, "step")].tolist()
    rows = np.flatnonzero(array(calls, "call") >= first).tolist()
    return [list(members) for _, members in itertools.groupby(rows, windows.__getitem__)]


class Window:
    """An `index` counts the window's calls in the plan's order.

    Its buffers begin at `base` in the pool. Windows with different numbers in `event_set` share no event.
    """

    def __init__(
        self, replay: RankReplay, repeat: int, rows: list[int], *, base: int = 0, event_set: int = 0
    ) -> None:
        self.repeat = repeat
        self.rows = rows
        self.calls = [replay.calls[row] for row in rows]
        self.programs = [replay.program(replay.shapes[row]) for row in rows]
        self.order: list[int] = np.argsort(replay.logged[rows]).tolist()
        """The indices in the order in which the job made the calls."""
        self.origin = 1 + event_set * (1 + _EVENTS_PER_CALL * WINDOW_STEPS)
        """An event to mark before the first call. The calls' starts are measured from it."""
        self._replay = replay
        self._salts = [data.salt(repeat, call) for call in self.calls]
        self._bases = list(itertools.accumulate((one.size_bytes for one in self.programs), initial=base))

    def events(self, index: int) -> CallEvents:
        start = self.origin + 1 + _EVENTS_PER_CALL * index
        return CallEvents(start, start + 1, start + 2)

    def fill(self, index: int) -> None:
        if self._replay.settings.validate:
            self.programs[index].checker.fill(self._bases[index], self._salts[index])

    def issue(self, index: int) -> None:
        self._replay.state.position = Position("replay", self.repeat, self.calls[index], True)
        start, end, _ = self.events(index)
        self.programs[index].issue_mirrored(self._bases[index], start, end)

    def report(self, index: int, origin_us: float, wait_us: float, host_bound: bool) -> None:
        """Check a call that has ended, and add its row. `origin_us` is the host's time at `origin`."""
        replay, backend = self._replay, self._replay.backend
        program, salt, (start, end, _) = self.programs[index], self._salts[index], self.events(index)
        ticket, checked = 0, None
        if replay.settings.validate:
            ticket = replay.collector.ticket()
            checked = (program.regions, salt, replay.operations, self.rows[index])
            program.checker.check(self._bases[index], salt, ticket)
        start_us, time_us = origin_us + backend.elapsed_us(self.origin, start), backend.elapsed_us(start, end)
        timing = (self.calls[index], self.repeat, start_us, time_us, wait_us, host_bound)
        replay.collector.add(timing, ticket, checked)
