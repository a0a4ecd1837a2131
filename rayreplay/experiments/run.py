"""One replay on an engine, recorded so that whatever has finished survives however it ends."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayreplay.api.trace import Trace
from rayreplay.cluster.engine import Engine, Replay
from rayreplay.cluster.environment import library_settings
from rayreplay.cluster.interrupts import deferred
from rayreplay.errors import RayReplayError
from rayreplay.experiments.options import Options
from rayreplay.findings import Finding
from rayreplay.model.plan import Plan
from rayreplay.rank.schedule import Schedule
from rayreplay.report.summary import input_counts
from rayreplay.results.files import check_unused
from rayreplay.results.folder import Folder
from rayreplay.results.result import INTERRUPTED, RunResult
from rayreplay.results.writer import ResultWriter


@dataclass(frozen=True)
class RunOutcome:
    record: RunResult
    failure: BaseException | None
    """The error or interrupt that ended the replay early. A hang is a finding in the record instead."""


def record_replay(
    engine: Engine,
    plan: Plan,
    options: Options,
    *,
    source: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    earlier: Mapping[str, Any] | None = None,
) -> RunOutcome:
    """Run a reshaped plan. `source` is from `describe_source`, and `earlier` is the run.json to complete.

    A failure before the first call is raised, and leaves the folder as it was.
    """
    if out is not None and earlier is None:
        check_unused(out)
    with contextlib.ExitStack() as stack:
        if out is not None:
            stack.enter_context(Folder(out).claimed())  # before any node is paid for
        schedule = Schedule(plan, include_faulty=options.include_faulty)
        resumed = None if earlier is None or out is None else ResultWriter.resume(plan, out)
        replay = Replay(
            plan=plan,
            schedule=schedule,
            settings=options.settings,
            timeout_s=options.timeout,
            append=lambda rows: recorder.append(rows),
            restarted=lambda: recorder.note(**history()),
            restarts=list(earlier.get("restarts", ())) if earlier else [],
            setup_s=earlier.get("setup_s", 0.0) if earlier else 0.0,
            execution_s=earlier.get("execution_s", 0.0) if earlier else 0.0,
        )
        if resumed:
            replay.tally.mark(resumed.finished())
            replay.note_restart("resumed")

        def history() -> dict[str, Any]:
            times = {"setup_s": replay.setup_s, "execution_s": replay.execution_s}
            return {**engine.describe(), "restarts": replay.restarts, **times}

        engine.prepare(replay)
        # What the driver's shell contributed is stored as if asked for, so that resuming repeats it.
        stored = options.to_json()
        stored["env"] |= library_settings(engine.variables)
        if resumed:
            recorder = resumed
            recorder.note(options=stored, **history())
        else:
            recorder = ResultWriter(
                plan, {"mode": options.mode, **source, "options": stored, **history()}, out=out
            )

        findings: list[Finding] = []
        failure: BaseException | None = None
        try:
            findings = engine.run(replay)
        except (RayReplayError, KeyboardInterrupt) as error:
            failure = error
        with deferred():
            recorder.note(**history(), error=None if failure is None else str(failure) or INTERRUPTED)
            return RunOutcome(recorder.finish(findings, complete=failure is None and not findings), failure)


def describe_source(trace: Trace, run: int | None = None) -> dict[str, Any]:
    """For run.json: the inputs as they can be found again from any folder, and what they held."""
    inputs = [
        path if path == "-" or "://" in path else os.path.abspath(os.path.expanduser(path))
        for path in trace._inputs
    ]
    return {"inputs": inputs, "run": run, "read": input_counts(trace._plan)}
