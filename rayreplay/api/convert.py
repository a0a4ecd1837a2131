"""Rewrite a trace as one file, and keep the file only if it reads back to the same plan."""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rayreplay.api.outputs import check_not_an_input
from rayreplay.api.trace import load
from rayreplay.collectives import Func
from rayreplay.columns.relations import number
from rayreplay.columns.tables import array, replace
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.identify import identify
from rayreplay.model.job import Job
from rayreplay.model.plan import Plan
from rayreplay.readers.read import read
from rayreplay.readers.stored import log_writer, parquet
from rayreplay.transform.anonymize import anonymize as anonymized
from rayreplay.units import plural

_WRITERS = {".parquet": parquet.write, ".log": log_writer.write}
_FAULTS = ("missing", "mismatch", "deadlock")
_AS_SEND_RECV = Finding(
    rule="all-to-all-as-send-recv",
    kind="assumed",
    severity="note",
    message="A log has no line for AllToAllv, so those calls became Send/Recv groups, without displacements.",
)
_NOT_IN_TEXT = {
    "recorded_us": "recorded times",
    "time_us": "enqueue times",
    "state": "call states",
    "stack": "stacks",
    "algorithm": "algorithms and protocols",
    "scalar_on_device": "where PreMulSum scalars were held",
}


def convert(
    inputs: Sequence[str], output: Path, *, calls: slice | None, anonymize: bool, run: int | None, force: bool
) -> tuple[Plan, list[str]]:
    """Write `output`. Returns the plan that it holds, and what its format could not hold."""
    if output.suffix not in _WRITERS:
        raise InputError(f"cannot tell a format from the name {output}: end it in .parquet or .log")
    _check_free(output, inputs, force)
    logs = read(inputs)
    job = identify(logs, run=run)
    plan = build_plan(job)
    if calls is not None:
        job, plan = _window(job, plan, calls)
    if output.suffix == ".log" and (array(job.tasks, "func") == Func.AllToAllv).any():
        job = _with_groups(job, plan, [_AS_SEND_RECV])
        job = dataclasses.replace(job, tasks=log_writer.as_send_recv(job.tasks))
        plan = build_plan(job)
    if anonymize:
        found = [name for column in ("host", "file") for name in logs.processes[column].to_pylist()]
        job = anonymized(job, found)
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".rayreplay-") as folder:
            draft = Path(folder, f"draft{output.suffix}")
            with draft.open("wb") as file:
                _WRITERS[output.suffix](job, file)
            written = load(draft)._plan
            _check_same(plan, written, output, whole=calls is None)
            _check_free(output, inputs, force)
            os.replace(draft, output)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    # The places in its findings point into the draft, which is gone.
    findings = tuple(dataclasses.replace(finding, locations=()) for finding in written.findings)
    written = dataclasses.replace(written, findings=findings)
    return written, _left_out(job) if output.suffix == ".log" else []


def _check_free(output: Path, inputs: Sequence[str], force: bool) -> None:
    check_not_an_input(output, inputs)
    if os.path.lexists(output) and not force:
        raise InputError(f"{output} exists: name another file, or pass --force to replace it")


def _with_groups(job: Job, plan: Plan, added: list[Finding]) -> Job:
    """The job with the plan's `group`, which cannot be inferred once calls are cut or rewritten."""
    kept = [finding for finding in plan.findings if finding.kind not in _FAULTS]
    tasks = replace(plan.tasks, operation=None, call=None)
    return dataclasses.replace(job, tasks=tasks, queued=None, findings=(*kept, *added))


def _window(job: Job, plan: Plan, calls: slice) -> tuple[Job, Plan]:
    total = len(plan.group_calls)
    chosen = range(total)[calls]
    if not chosen:
        raise InputError(f"--calls selects nothing: the trace has calls 0 to {total - 1:,}")
    message = (
        f"This is calls {chosen.start}:{chosen.stop} of a trace of {plural(total, 'group call')}. "
        "Calls and communicators are numbered anew, and faults outside the window do not show."
    )
    call = array(plan.tasks, "call")
    plan = dataclasses.replace(plan, tasks=plan.tasks.filter((call >= chosen.start) & (call < chosen.stop)))
    note = Finding(rule="call-window", kind="assumed", severity="note", message=message)
    return _with_groups(job, plan, [note]), plan


def _check_same(plan: Plan, written: Plan, output: Path, *, whole: bool) -> None:
    if difference := _difference(plan, written, whole):
        message = f"{output} was not written, because it would read back with different {difference}"
        if not whole:
            raise InputError(f"{message}: choose other --calls")
        raise InputError(f"{message}: write a .parquet file" if output.suffix == ".log" else message)


def _difference(plan: Plan, written: Plan, whole: bool) -> str | None:
    """What differs when the file is read back. `--calls` may leave a fault out, but not add one."""
    if not written.ranks["logged"].equals(plan.ranks["logged"]):
        return "ranks"
    for name in ("rank", "comm_rank", "nranks", "func", "count", "datatype", "op", "root", "in_place"):
        if not np.array_equal(array(plan.tasks, name), array(written.tasks, name)):
            return f"tasks (column {name})"
    blamed, blamed_now = _blamed(plan), _blamed(written)
    if blamed_now - blamed or (whole and blamed - blamed_now):
        return "culprits"
    runs, runs_now = _replayable(plan), _replayable(written)
    if (runs & ~runs_now).any() or (whole and (runs != runs_now).any()):
        return "skipped calls"
    rank = array(plan.tasks, "rank").astype(np.int64)
    for name, scope in (("comm", 0), ("call", 0), ("group", rank << 32), ("stream", rank << 32)):
        # Numbered by first appearance, the columns are equal if they put the same tasks together.
        before, after = (number((array(each.tasks, name) + scope)[runs]) for each in (plan, written))
        if not np.array_equal(before, after):
            return f"tasks (column {name})"
    return None


def _blamed(plan: Plan) -> set[int | None]:
    """The culprits of all errors. Any error adds None, so that one without culprits counts too."""
    errors = [finding for finding in plan.findings if finding.severity == "error"]
    return {rank for finding in errors for rank in (None, *finding.culprits)}


def _replayable(plan: Plan) -> np.ndarray:
    return array(plan.group_calls, "skipped")[array(plan.tasks, "call")] < 0


def _left_out(job: Job) -> list[str]:
    lost = [what for name, what in _NOT_IN_TEXT.items() if job.tasks[name].null_count < len(job.tasks)]
    named = job.communicators["name"].null_count < len(job.communicators)
    return lost + ["communicator names"] * named
