"""Overlap mode: calls back to back, in the logged order and on mirrors of the logged streams.

A rank fills the buffers of a whole window, issues its calls with nothing between them, and checks them
afterwards. The windows are the same on every rank and follow the plan's order, so waiting at the end of
one adds no deadlock of its own.
"""

import time

from rayreplay.columns.tables import array
from rayreplay.rank.backend import MAIN
from rayreplay.rank.contract import Position
from rayreplay.rank.replay import GATED_LAUNCHES, RankReplay
from rayreplay.rank.window import Window, window_rows

_PATIENCE_S = 1.0  # after this long on one call, check the finished ones: it may never end


def run(replay: RankReplay) -> None:
    schedule = replay.schedule
    window_shapes = array(schedule.steps, "window_shape")[array(schedule.calls, "step")].tolist()
    for repeat, first in replay.rounds():
        replay.state.position = Position("replay", repeat)
        wait_us = replay.meet()
        for rows in window_rows(replay, first):
            # A repetition that is resumed in the middle runs only part of a window: keep no graph of it.
            shape = None if first else window_shapes[rows[0]]
            _run_window(replay, Window(replay, repeat, rows), shape, wait_us)
            wait_us = 0.0


def _run_window(replay: RankReplay, window: Window, shape: int | None, wait_us: float) -> None:
    backend, indices = replay.backend, range(len(window.rows))
    replay.state.position = Position("replay", window.repeat, window.calls[0])
    graph = replay.graph(shape, lambda: _issue(replay, window)) if replay.settings.graph else None
    for index in indices:
        window.fill(index)
    warm = all(replay.warm[row] for row in window.rows)
    gated = warm and not graph and sum(program.launches for program in window.programs) <= GATED_LAUNCHES
    if gated:
        backend.hold()
    backend.mark(window.origin, MAIN)
    if graph:
        graph()
    else:
        _issue(replay, window)
    if gated:
        replay.wait_held()
    backend.release()
    origin_us = time.time() * 1e6
    host_bound = backend.gave_up() if gated else not (warm and graph)

    def report(finished: range) -> None:
        for index in finished:
            window.report(index, origin_us, 0.0 if index else wait_us, host_bound)

    reported = 0
    for index in indices:
        replay.state.position = Position("replay", window.repeat, window.calls[index], True)
        end = window.events(index).end
        if not backend.wait(end, _PATIENCE_S):
            report(indices[reported:index])
            reported = index
        replay.wait(end)
    report(indices[reported:])
    replay.finish()


def _issue(replay: RankReplay, window: Window) -> None:
    streams = {stream for program in window.programs for stream in program.streams}
    for stream in streams:
        replay.backend.follow(stream, MAIN)
    for index in window.order:
        window.issue(index)
    if replay.settings.graph:  # a capture must end on the stream where it began
        for stream in streams:
            replay.backend.follow(MAIN, stream)
