"""Overlap mode: calls back to back, in the logged order and on mirrors of the logged streams.

A rank fills the buffers of a whole window, issues its calls with nothing between them, and checks them
afterwards. The windows are the same on every rank and follow the plan's order, so waiting at the end of
one adds no deadlock of its own.
"""

import itertools
import time

import numpy as np

from rayreplay.columns.tables import array
from rayreplay.rank import data
from rayreplay.rank.backend import MAIN
from rayreplay.rank.contract import Position
from rayreplay.rank.replay import GATED_LAUNCHES, RankReplay

_ORIGIN = 1
_PATIENCE_S = 1.0  # after this long on one call, check the finished ones: it may never end


def run(replay: RankReplay) -> None:
    schedule = replay.schedule
    step, calls = array(schedule.calls, "step"), array(schedule.calls, "call")
    windows = array(schedule.steps, "window")[step].tolist()
    window_shapes = array(schedule.steps, "window_shape")[step].tolist()
    logged = array(schedule.calls, "logged").tolist()
    for repeat, first in replay.rounds():
        replay.state.position = Position("replay", repeat)
        wait_us = replay.meet()
        for _, members in itertools.groupby(np.flatnonzero(calls >= first).tolist(), windows.__getitem__):
            rows = list(members)
            window = _Window(replay, repeat, rows, wait_us)
            # A repetition that is resumed in the middle runs only part of a window: keep no graph of it.
            shape = None if first else window_shapes[rows[0]]
            window.run(sorted(range(len(rows)), key=[logged[row] for row in rows].__getitem__), shape)
            wait_us = 0.0


def _events(index: int) -> tuple[int, int]:
    return 2 * index + 2, 2 * index + 3


class _Window:
    def __init__(self, replay: RankReplay, repeat: int, rows: list[int], wait_us: float) -> None:
        self._replay = replay
        self._repeat = repeat
        self._rows = rows
        self._wait_us = wait_us
        self._calls = [replay.calls[row] for row in rows]
        self._salts = [data.salt(repeat, call) for call in self._calls]
        self._programs = [replay.program(replay.shapes[row]) for row in rows]
        self._bases = [0, *itertools.accumulate(program.size_bytes for program in self._programs)]

    def run(self, order: list[int], shape: int | None) -> None:
        replay, backend = self._replay, self._replay.backend
        replay.state.position = Position("replay", self._repeat, self._calls[0])
        graph = replay.graph(shape, lambda: self._issue(order)) if replay.settings.graph else None
        if replay.settings.validate:
            for program, base, salt in zip(self._programs, self._bases, self._salts, strict=False):
                program.checker.fill(base, salt)
        warm = all(replay.warm[row] for row in self._rows)
        gated = warm and not graph and sum(program.launches for program in self._programs) <= GATED_LAUNCHES
        if gated:
            backend.hold()
        backend.mark(_ORIGIN, MAIN)
        if graph:
            graph()
        else:
            self._issue(order)
        if gated:
            replay.wait_held()
        backend.release()
        origin_us = time.time() * 1e6
        host_bound = backend.gave_up() if gated else not (warm and graph)

        reported = 0
        for index, call in enumerate(self._calls):
            replay.state.position = Position("replay", self._repeat, call, True)
            _, end = _events(index)
            if not backend.wait(end, _PATIENCE_S):
                self._report(range(reported, index), origin_us, host_bound)
                reported = index
            replay.wait(end)
        self._report(range(reported, len(self._calls)), origin_us, host_bound)
        replay.finish()

    def _issue(self, order: list[int]) -> None:
        replay = self._replay
        streams = {stream for program in self._programs for stream in program.streams}
        for stream in streams:
            replay.backend.follow(stream, MAIN)
        for index in order:
            replay.state.position = Position("replay", self._repeat, self._calls[index], True)
            self._programs[index].issue_mirrored(self._bases[index], *_events(index))
        if replay.settings.graph:  # a capture must end on the stream where it began
            for stream in streams:
                replay.backend.follow(MAIN, stream)

    def _report(self, indices: range, origin_us: float, host_bound: bool) -> None:
        replay, backend = self._replay, self._replay.backend
        for index in indices:
            program, salt, (start, end) = self._programs[index], self._salts[index], _events(index)
            ticket, checked = 0, None
            if replay.settings.validate:
                ticket = replay.collector.ticket()
                checked = (program.regions, salt, replay.operations, self._rows[index])
                program.checker.check(self._bases[index], salt, ticket)
            start_us = origin_us + backend.elapsed_us(_ORIGIN, start)
            wait_us = 0.0 if index else self._wait_us
            timing = (self._calls[index], self._repeat, start_us, backend.elapsed_us(start, end), wait_us)
            replay.collector.add((*timing, host_bound), ticket, checked)
