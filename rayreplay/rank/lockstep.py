"""Lockstep mode: every step behind the barrier, timed by the device.

After the barrier a rank enqueues fill, gate, start event, call and end event. Only when every rank's
device stands at its gate are the gates opened, so the two events enclose the call and nothing else.
The gate is a small kernel that holds the stream until the host releases it.
"""

import functools
import time

import numpy as np

from rayreplay.columns.tables import array
from rayreplay.rank import data
from rayreplay.rank.backend import MAIN
from rayreplay.rank.contract import Position
from rayreplay.rank.program import Program
from rayreplay.rank.replay import GATED_LAUNCHES, RankReplay

_START, _END = 0, 1


def warm_up(replay: RankReplay) -> None:
    """Run each shape untimed, which makes its connections and loads its kernels."""
    settings, schedule = replay.settings, replay.schedule
    rows = _rows(replay, array(schedule.steps, "warms"), array(schedule.calls, "warms"))
    passes = [False] * settings.warmup
    if passes and settings.graph and settings.mode == "lockstep":
        passes.append(True)
    for repeat, graph in enumerate(passes, -len(passes)):
        for row in rows:
            call = replay.calls[row] if row >= 0 else -1
            replay.state.position = Position("warmup", repeat, call)
            replay.meet()
            if row >= 0:
                program = replay.program(replay.shapes[row])
                program.checker.fill(0, data.salt(repeat, call))
                replay.state.position = Position("warmup", repeat, call, True)
                if graph:
                    replay.graph(replay.shapes[row], functools.partial(_burst, replay, program))()
                else:
                    program.issue(0)
                replay.finish()


def run(replay: RankReplay) -> None:
    if not replay.barrier.tight:
        replay.backend.line_up()  # its first use opens connections, so do that before any gate is closed
        replay.finish()
    calls, last_calls = array(replay.schedule.calls, "call"), array(replay.schedule.steps, "last_call")
    for repeat, first in replay.rounds():
        salts = data.salts(repeat, calls)
        for row in _rows(replay, last_calls >= first, calls >= first):
            if row >= 0:
                _take_part(replay, repeat, row, salts[row])
            else:
                _stand_by(replay, repeat)


def _rows(replay: RankReplay, steps: np.ndarray, wanted: np.ndarray) -> list[int]:
    """For each step in the mask `steps`, the row of this rank's `wanted` call in it, or -1."""
    rows = np.full(len(replay.schedule.steps), -1)
    rows[array(replay.schedule.calls, "step")[wanted]] = np.flatnonzero(wanted)
    return rows[steps].tolist()


def _stand_by(replay: RankReplay, repeat: int) -> None:
    replay.state.position = Position("replay", repeat)
    replay.meet()
    if replay.barrier.tight:
        replay.meet()
    else:
        replay.backend.line_up()
        replay.finish()


def _take_part(replay: RankReplay, repeat: int, row: int, salt: int) -> None:
    backend, settings, tight = replay.backend, replay.settings, replay.barrier.tight
    call, shape = replay.calls[row], replay.shapes[row]
    replay.state.position = Position("replay", repeat, call)
    program = replay.program(shape)
    graph = replay.graph(shape, functools.partial(_burst, replay, program)) if settings.graph else None
    gated = replay.warm[row] and (graph is not None or program.launches * settings.burst <= GATED_LAUNCHES)
    fills_at_gate = settings.validate and gated and tight
    if settings.validate and not fills_at_gate:
        program.checker.fill(0, salt)
    wait_us = replay.meet()

    if fills_at_gate:
        program.checker.fill_and_hold(0, salt)
    elif gated:
        backend.hold()
    replay.state.position = Position("replay", repeat, call, True)
    if not tight:
        backend.line_up()
    backend.mark(_START, MAIN)
    if graph:
        graph()
    else:
        _burst(replay, program)
    backend.mark(_END, MAIN)
    if gated:
        replay.wait_held()
    if tight:
        wait_us += replay.meet()
    backend.release()
    start_us = time.time() * 1e6

    ticket, checked = 0, None
    if settings.validate:
        ticket, checked = replay.collector.ticket(), (program.regions, salt, replay.operations, row)
        program.checker.check(0, salt, ticket)
    replay.wait(_END)
    time_us = backend.elapsed_us(_START, _END) / settings.burst
    host_bound = not gated or backend.gave_up()
    replay.collector.add((call, repeat, start_us, time_us, wait_us, host_bound), ticket, checked)


def _burst(replay: RankReplay, program: Program) -> None:
    burst = replay.settings.burst
    places = replay.pool_bytes // max(program.size_bytes, 1)
    for index in range(burst):
        program.issue(index % places * program.size_bytes)
