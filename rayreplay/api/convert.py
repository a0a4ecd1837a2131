"""Rewrite a trace as one file, and keep the file only if it reads back to the same plan."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rayreplay.api.outputs import check_not_an_input
from rayreplay.api.reading import progress_bar, workers_at
from rayreplay.collectives import Func
from rayreplay.columns.relations import number
from rayreplay.columns.tables import array, replace
from rayreplay.diagnose.aftermath import without_aftermath
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.plan import build_plan
from rayreplay.diagnose.rules import is_on_events
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.identify import identify
from rayreplay.model.job import Job
from rayreplay.model.plan import Plan
from rayreplay.model.routine import is_routine
from rayreplay.model.verdict import Verdict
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
    "state": "call states",
    "stack": "stacks",
    "algorithm": "algorithms and protocols",
    "scalar_on_device": "where PreMulSum scalars were held",
}


def convert(
    inputs: Sequence[str], output: Path, *, calls: slice | None, anonymize: bool, run: int | None, force: bool
) -> tuple[Plan, list[str]]:
    """Write `output`. Returns the plan that it holds, and remarks on what differs from the request."""
    _check_free(output, inputs, force)
    with progress_bar() as show:
        logs = read(inputs, workers_at(None, show))
    names = [name for column in ("host", "file") for name in logs.processes[column].to_pylist()]
    job = identify(logs, run=run)
    return write_job(job, output, inputs, calls=calls, hidden=names if anonymize else None, force=force)


def write_job(
    job: Job,
    output: Path,
    inputs: Sequence[str],
    *,
    calls: slice | None = None,
    hidden: list[str] | None = None,
    force: bool,
) -> tuple[Plan, list[str]]:
    """`convert` for a job that has been read. To anonymize it, list its hosts and files as `hidden`."""
    _check_free(output, inputs, force)
    whole_job = without_aftermath(EventFacts(job))
    whole_plan = build_plan(whole_job)
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".rayreplay-") as folder:
            draft = Path(folder, f"draft{output.suffix}")
            for window in _windows(whole_plan, calls):
                job, plan = _cut(whole_job, whole_plan, window) if window else (whole_job, whole_plan)
                if output.suffix == ".log" and (array(job.tasks, "func") == Func.AllToAllv).any():
                    job = _with_groups(job, plan, [_AS_SEND_RECV])
                    job = dataclasses.replace(job, tasks=log_writer.as_send_recv(job.tasks))
                    plan = build_plan(job)
                with draft.open("wb") as file:
                    _WRITERS[output.suffix](job if hidden is None else anonymized(job, hidden), file)
                written = build_plan(identify(read([draft])))
                if not (difference := _difference(plan, written, window)):
                    break
            else:
                advice = ": write a .parquet file" if output.suffix == ".log" else ""
                reason = f"it would read back with different {difference}{advice}"
                raise InputError(f"{output} was not written, because {reason}")
            _check_free(output, inputs, force)
            os.replace(draft, output)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    # The places in its findings point into the draft, which is gone.
    findings = tuple(dataclasses.replace(finding, locations=()) for finding in written.findings)
    remarks = [_left_out(job) if output.suffix == ".log" else "", _widened(whole_plan, calls, window)]
    return dataclasses.replace(written, findings=findings), list(filter(None, remarks))


def _check_free(output: Path, inputs: Sequence[str], force: bool) -> None:
    if output.suffix not in _WRITERS:
        raise InputError(f"cannot tell a format from the name {output}: end it in .parquet or .log")
    check_not_an_input(output, inputs)
    if os.path.lexists(output) and not force:
        raise InputError(f"{output} exists: name another file, or pass --force to replace it")


def _with_groups(job: Job, plan: Plan, added: list[Finding]) -> Job:
    """The job with the plan's `group`, which cannot be inferred once calls are cut or rewritten."""
    kept = [finding for finding in plan.findings if finding.kind not in _FAULTS and not is_on_events(finding)]
    tasks = replace(plan.tasks, operation=None, call=None)
    return dataclasses.replace(job, tasks=tasks, queued=None, findings=(*kept, *added))


def _windows(plan: Plan, calls: slice | None) -> Iterator[range | None]:
    """The calls to try writing: those asked for, then ever more, and last the whole trace, which is None.

    A window that begins in the middle of a hang shows only ranks that wait, and would blame one of them.
    """
    total = len(plan.group_calls)
    if calls is not None:
        if not (window := range(total)[calls]):
            has = f"calls 0 to {total - 1:,}" if total else "no calls"
            raise InputError(f"--calls selects nothing: the trace has {has}")
        while len(window) < total:
            yield window
            start = max(window.start - len(window), 0)
            window = range(start, window.stop if window.start else min(2 * window.stop, total))
    yield None


def _cut(job: Job, plan: Plan, window: range) -> tuple[Job, Plan]:
    total = len(plan.group_calls)
    message = (
        f"This is calls {window.start}:{window.stop} of a trace of {plural(total, 'group call')}. "
        "Calls and communicators are numbered anew, and faults outside the window do not show."
    )
    call = array(plan.tasks, "call")
    plan = dataclasses.replace(plan, tasks=plan.tasks.filter((call >= window.start) & (call < window.stop)))
    if window.stop < total:  # how the job ended lies outside the window
        routine = job.events.filter(is_routine(job.events))
        job = dataclasses.replace(job, events=routine, setups=job.setups.slice(0, 0))
    note = Finding(rule="call-window", kind="assumed", severity="note", message=message)
    return _with_groups(job, plan, [note]), plan


def _widened(plan: Plan, calls: slice | None, window: range | None) -> str:
    everything = range(len(plan.group_calls))
    kept = window or everything
    if calls is None or kept == everything[calls]:
        return ""
    return f"The calls asked for would give another verdict, so the file has calls {kept.start}:{kept.stop}."


def _difference(plan: Plan, written: Plan, window: range | None) -> str | None:
    """What differs when the file is read back.

    A window that ends before the last call may leave a fault out, but not change or add one.
    """
    whole = window is None
    has_the_end = window is None or window.stop == len(plan.group_calls)
    if not written.ranks["logged"].equals(plan.ranks["logged"]):
        return "ranks"
    for name in ("rank", "comm_rank", "nranks", "func", "count", "datatype", "op", "root", "in_place"):
        if not np.array_equal(array(plan.tasks, name), array(written.tasks, name)):
            return f"tasks (column {name})"
    if (has_the_end or written.verdict.outcome == "failed") and _gist(plan.verdict) != _gist(written.verdict):
        return "culprits or another cause"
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


def _gist(verdict: Verdict) -> tuple[object, ...]:
    """What has to stay the same in a verdict. Its hosts may have been given aliases."""
    return verdict.outcome, verdict.cause, verdict.culprits, verdict.suspects, len(verdict.hosts)


def _replayable(plan: Plan) -> np.ndarray:
    return array(plan.group_calls, "skipped")[array(plan.tasks, "call")] < 0


def _left_out(job: Job) -> str:
    lost = [what for name, what in _NOT_IN_TEXT.items() if job.tasks[name].null_count < len(job.tasks)]
    if job.communicators["name"].null_count < len(job.communicators):
        lost.append("communicator names")
    return f"A log cannot hold {', '.join(lost)}. A .parquet file keeps them." if lost else ""
