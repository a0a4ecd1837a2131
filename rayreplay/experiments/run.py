"""`rayreplay run`: one replay, stored as it goes, so that the finished calls are kept however it ends."""

import contextlib
import os
from dataclasses import replace
from typing import NamedTuple

from rayreplay.cluster.engine import Engine, ReplayState
from rayreplay.cluster.environment import library_settings
from rayreplay.cluster.interrupts import deferred
from rayreplay.cluster.progress import Progress
from rayreplay.errors import RayReplayError
from rayreplay.experiments.resume import stored_options
from rayreplay.experiments.selection import input_counts
from rayreplay.findings import Finding
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.model.run_info import INTERRUPTED, RunInfo
from rayreplay.rank.contract import Settings
from rayreplay.results.files import check_unused
from rayreplay.results.folder import Folder
from rayreplay.results.result import RunResult
from rayreplay.results.writer import ResultWriter, new_run_info


class RunInput(NamedTuple):
    """What was read, before any option changed it. run.json notes it, so that `--resume` can find it."""

    plan: Plan
    paths: tuple[str, ...]
    run: int | None = None


class RunOutcome(NamedTuple):
    result: RunResult
    failure: BaseException | None
    """The error or interrupt that ended the replay early. A hang is a finding in the result instead."""


def run_replay(
    read: RunInput,
    plan: Plan,
    options: Options,
    *,
    out: str | os.PathLike[str] | None,
    resume: bool = False,
    engine: Engine | None = None,
) -> RunOutcome:
    """Replay a plan from `apply_options`. With `resume`, replay only the calls that `out` lacks.

    It runs on the ranks of `engine`, or else starts ranks and ends them again. A failure before the first
    call is raised, and leaves the folder as it was.
    """
    with contextlib.ExitStack() as stack:
        if engine is None:
            engine = stack.enter_context(Engine(options, Progress(options.progress)))
        stack.callback(engine.crashes.clear)  # a session's next replay begins with none
        if out is not None:
            if not resume:
                check_unused(out)
            stack.enter_context(Folder(out).claimed())  # so that a bad folder fails before any node is held
        replay = ReplayState(plan, Settings(**vars(options)))

        def current(info: RunInfo) -> RunInfo:
            # Variables that the ranks inherited from this shell are stored like `--env`, for `--resume`.
            env = {**options.env, **library_settings(engine.variables)}
            return replace(
                info.with_setup(engine.describe()),
                options=stored_options(replace(options, env=env)),
                restarts=tuple(replay.restarts),
                setup_s=replay.setup_s,
                execution_s=replay.execution_s,
            )

        if resume and out is not None:
            writer = ResultWriter.resume(plan, out)
            engine.variables = dict(options.env)  # those of the first attempt, whatever this shell has
            replay.resume(writer.info, writer.finished())
            engine.prepare(replay)
            writer.update(current(writer.info))
        else:
            engine.prepare(replay)
            info = new_run_info(plan, engine.describe(), options.mode)
            info = replace(info, inputs=_absolute(read.paths), run=read.run, read=input_counts(read.plan))
            writer = ResultWriter(plan, current(info), out=out)

        def store(error: str | None = None) -> None:
            writer.crashes = tuple(crash.finding for crash in engine.crashes)
            writer.update(replace(current(writer.info), error=error))

        replay.on_rows, replay.on_restart = writer.append, store
        if engine.crashes:  # while the ranks were being set up
            store()
        findings: list[Finding] = []
        failure: BaseException | None = None
        try:
            findings = engine.run(replay)
        except (RayReplayError, KeyboardInterrupt) as error:
            failure = error
        with deferred():
            store(None if failure is None else str(failure) or INTERRUPTED)
            return RunOutcome(writer.finish(findings, complete=failure is None and not findings), failure)


def _absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        path if path == "-" or "://" in path else os.path.abspath(os.path.expanduser(path)) for path in paths
    )
