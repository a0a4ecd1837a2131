"""Paced mode: overlap mode with the job's gaps between the calls.

The stream `COMPUTE` stands for the job's computing. It spends each gap, lets the next call start on its own
stream, and waits for a call wherever the job did. For a rank that starts A at 0 on its own clock, waits for A
at 3, and starts B at 5:

    COMPUTE    spend until 3, wait for A's end, spend until 5
    stream 0   A, set the own clock back to 3 if it has passed that, wait for COMPUTE, B

So the sooner A ends, the sooner B starts. The host stays a little ahead of the device. Whenever the device
begins a long gap, the host has it check finished calls and fill the buffers of coming ones, on `MAIN`.
The gap ends at the same moment whether or not that work is done in it.
"""

import heapq
import itertools
import math
import time
from collections import deque
from typing import NamedTuple

from rayreplay.columns.tables import array
from rayreplay.rank.backend import COMPUTE, MAIN, OwnClock
from rayreplay.rank.contract import Position
from rayreplay.rank.replay import POLL_S, RankReplay
from rayreplay.rank.schedule import PACED_WINDOWS
from rayreplay.rank.window import Window, window_rows

LEAD_US = 20_000.0
"""How far the host enqueues ahead of the device, in own time. A shorter pause of the host delays nothing."""
_LONGEST_GAP_US = 5_000.0
"""A longer gap is spent as several, so that the rank shows progress and can be stopped."""
_LONG_GAP_US = 500.0
"""A gap this long is used for filling and checking."""
_SHORTEST_GAP_US = 1.0
_BYTES_PER_US = 1e6
"""A GPU fills or checks at least this much."""
_GAP_EVENTS = math.ceil(LEAD_US / _LONG_GAP_US) + 2


class _LongGap(NamedTuple):
    start_us: float
    length_us: float
    event: int
    """The device has come to its start."""


def run(replay: RankReplay) -> None:
    clock = replay.backend.own_clock(load=replay.settings.gaps == "load")
    # A kernel's first launch loads it, which can wait for every call in flight. So launch each one now.
    replay.backend.follow(COMPUTE, MAIN)
    clock.set_back(0, COMPUTE)
    clock.spend(0, _LONG_GAP_US)
    for repeat, first in replay.rounds():
        replay.state.position = Position("replay", repeat)
        _PacedRepetition(replay, clock, repeat, window_rows(replay, first)).run()


class _PacedRepetition:
    """Calls are filled and checked in the plan's order, and issued in the job's."""

    def __init__(self, replay: RankReplay, clock: OwnClock, repeat: int, rows: list[list[int]]) -> None:
        self._replay, self._backend, self._clock, self._repeat = replay, replay.backend, clock, repeat
        self._rows = rows
        self._places = [(number, index) for number, own in enumerate(rows) for index in range(len(own))]
        """Each call's window and its index there. The next two count how far along this list the rank is."""
        self._filled = self._checked = 0
        self._windows: dict[int, Window] = {}
        """Those whose buffers are in the pool."""
        self._host_bound: dict[int, bool] = {}
        """By row, for the calls that have been issued and not yet checked."""

        own_us, awaited_us = (array(replay.schedule.calls, name) for name in ("own_us", "awaited_us"))
        # A resumed repetition leaves out the time before its first call. The lead lets the host get ahead.
        shift_us = LEAD_US - (own_us[rows[0]].min() if rows and rows[0][0] else 0.0)
        self._own_us, self._awaited_us = (own_us + shift_us).tolist(), (awaited_us + shift_us).tolist()
        self._spent_us = 0.0
        """The reading of the own clock up to which gaps have been enqueued."""
        self._waits: list[tuple[float, int, int]] = []
        """A heap of the issued calls that the rank will wait for: when, the row and the event."""
        self._long_gaps: deque[_LongGap] = deque()
        self._gap_events = itertools.cycle(range(-_GAP_EVENTS, 0))  # the windows use the positive numbers
        self._wait_us = 0.0
        self._origin, self._origin_us = 0, 0.0
        """The origin of the window that is being checked, and the host's time at it."""

    def run(self) -> None:
        replay, backend = self._replay, self._backend
        while self._can_fill():
            self._fill_next()
        replay.finish()
        self._wait_us = replay.meet()
        faulty = array(replay.schedule.calls, "faulty")
        issued = 0
        for number, rows in enumerate(self._rows):
            if faulty[rows].any():  # issuing such a call may block the host for good
                self._check_first(issued)
            issued += len(rows)
            while self._filled < issued:
                if self._can_fill():
                    self._fill_next()
                else:
                    self._check_first(self._checked + 1)
            window = self._windows[number]
            backend.follow(COMPUTE, MAIN)
            backend.mark(window.origin, COMPUTE)
            if number == 0:
                self._start_clock(window)
            for index in window.order:
                self._issue(window, index)
        self._check_first(issued)
        replay.finish()

    def _start_clock(self, window: Window) -> None:
        self._clock.set_back(0, COMPUTE)
        self._replay.wait(window.origin)
        self._origin, self._origin_us = window.origin, time.time() * 1e6

    def _issue(self, window: Window, index: int) -> None:
        backend, row, events = self._backend, window.rows[index], window.events(index)
        while self._waits and self._waits[0][0] <= self._own_us[row]:
            awaited_us, awaited_row, event = heapq.heappop(self._waits)
            self._spend_until(awaited_us)
            if awaited_row in self._host_bound:  # otherwise it has ended, and its event may be in other use
                backend.follow_event(COMPUTE, event)
        self._spend_until(self._own_us[row])
        stream = window.programs[index].streams[0]
        backend.follow(stream, COMPUTE)
        window.issue(index)
        self._host_bound[row] = not self._replay.warm[row] or backend.reached(events.start)
        if math.isfinite(awaited_us := self._awaited_us[row]):
            self._clock.set_back(awaited_us, stream)
            backend.mark(events.clock_set, stream)
            heapq.heappush(self._waits, (awaited_us, row, events.clock_set))
        self._note_position()

    def _spend_until(self, own_us: float) -> None:
        while (length_us := min(own_us - self._spent_us, _LONGEST_GAP_US)) >= _SHORTEST_GAP_US:
            if length_us >= _LONG_GAP_US:
                self._long_gaps.append(_LongGap(self._spent_us, length_us, next(self._gap_events)))
                self._backend.mark(self._long_gaps[-1].event, COMPUTE)
            self._clock.spend(self._spent_us, self._spent_us + length_us)
            self._spent_us += length_us
            while self._long_gaps and self._long_gaps[0].start_us + LEAD_US < self._spent_us:
                self._work_in(self._long_gaps.popleft())

    def _work_in(self, gap: _LongGap) -> None:
        """Wait until the device has come to the gap, and then check and fill as much as fits in it."""
        self._note_position()
        while not self._backend.wait(gap.event, POLL_S):
            self._replay.raise_if_stopped()
            while self._can_check():  # the device is blocked in a call, which may never end
                self._check_next()
        self._replay.raise_if_stopped()
        deadline, room_bytes = time.perf_counter() + gap.length_us / 1e6, gap.length_us * _BYTES_PER_US
        while room_bytes > 0 and time.perf_counter() < deadline:
            if self._can_check():
                room_bytes -= self._check_next()
            elif self._can_fill():
                room_bytes -= self._fill_next()
            else:
                break

    def _can_fill(self) -> bool:
        """Whether a call is left to fill, and the pool has room for its window."""
        if self._filled == len(self._places):
            return False
        return self._places[self._filled][0] < self._places[self._checked][0] + PACED_WINDOWS

    def _fill_next(self) -> int:
        """Returns the size of the call's buffers."""
        number, index = self._places[self._filled]
        if index == 0:
            self._windows[number] = Window(
                self._replay,
                self._repeat,
                self._rows[number],
                base=number % PACED_WINDOWS * self._replay.schedule.window_bytes,
                # One more, because a window's origin is measured from that of the window before it.
                event_set=number % (PACED_WINDOWS + 1),
            )
        self._windows[number].fill(index)
        self._filled += 1
        return self._windows[number].programs[index].size_bytes

    def _can_check(self) -> bool:
        """Whether the first unchecked call has ended."""
        if not self._host_bound:
            return False
        number, index = self._places[self._checked]
        issued = self._rows[number][index] in self._host_bound
        return issued and self._backend.reached(self._windows[number].events(index).end)

    def _check_first(self, count: int) -> None:
        """Wait for so many calls, which must have been issued, and check those that are not yet checked."""
        self._note_position()
        while self._checked < count:
            number, index = self._places[self._checked]
            self._replay.wait(self._windows[number].events(index).end)
            self._check_next()

    def _check_next(self) -> int:
        """Returns the size of the call's buffers."""
        self._replay.raise_if_stopped()  # an aborted call ends too
        number, index = self._places[self._checked]
        window = self._windows[number]
        if window.origin != self._origin:  # events far apart give a less exact time than these two
            self._origin_us += self._backend.elapsed_us(self._origin, window.origin)
            self._origin = window.origin
        wait_us = 0.0 if self._checked else self._wait_us
        window.report(index, self._origin_us, wait_us, self._host_bound.pop(window.rows[index]))
        if index == len(window.rows) - 1:
            del self._windows[number]
        self._checked += 1
        self._note_position()
        return window.programs[index].size_bytes

    def _note_position(self) -> None:
        call, entered = -1, False
        if self._checked < len(self._places):
            number, index = self._places[self._checked]
            row = self._rows[number][index]
            call, entered = self._replay.calls[row], row in self._host_bound
        self._replay.state.position = Position("replay", self._repeat, call, entered, self._spent_us)
