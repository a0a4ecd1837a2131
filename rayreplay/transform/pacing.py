"""`--mode paced`: adds the job's pace to the tasks, before any other change to the plan hides it."""

import dataclasses

import numpy as np
import pyarrow as pa

from rayreplay.columns.relations import group_rows
from rayreplay.columns.tables import array
from rayreplay.errors import InputError
from rayreplay.findings import name_ranks
from rayreplay.model.job import TASKS
from rayreplay.model.plan import GAPS_INCLUDE_TRANSFERS, PACE, Plan
from rayreplay.profiling.gaps import Recording
from rayreplay.transform import editing


def with_pace(plan: Plan) -> Plan:
    """The plan with the columns of `PACE`. Raises `InputError` if the input has no usable times."""
    try:
        recording = Recording(plan)
    except InputError as error:
        raise InputError(f"--mode paced needs the job's times, but {error}") from None
    timed, own = recording.timed, recording.own_times()
    # A rank's tasks in one group call are issued together, so they all get the same values.
    part, first = group_rows(timed.rank, timed.call)
    last = np.zeros(len(first), np.int64)
    np.maximum.at(last, part, np.arange(len(timed)))
    by_part = {
        "own_us": own.start_us[first],
        "gap_us": np.where(timed.opens, 0, np.diff(own.start_us, prepend=0.0))[first],
        "awaited_us": own.awaited_us[last],
        "reached_us": np.cumsum(timed.elapsed_us)[first],
        "ends_step": np.bincount(part, _ends_step(recording)) > 0,
    }
    part_of_task = np.full(len(plan.tasks), -1)
    part_of_task[timed.rows] = part
    picked = pa.array(part_of_task, mask=part_of_task < 0)
    tasks = plan.tasks.select(TASKS.names)
    for field in PACE:
        tasks = tasks.append_column(field, pa.array(by_part[field.name], from_pandas=True).take(picked))
    return _with_notes(dataclasses.replace(plan, tasks=tasks), recording)


def _ends_step(recording: Recording) -> np.ndarray:
    """For each timed task: it is its rank's last in a step, or its last before the first step."""
    timed, steps = recording.timed, recording.steps
    if not steps.repeats:
        return np.zeros(len(timed), bool)
    after = len(steps) + 1
    trailing = timed.call > np.argmax(steps.of_call >= 0)
    # 0 before the first step, then 1, 2 and so on. Adding more for each rank lets one maximum serve all.
    shift = timed.rank.astype(np.int64) * (after + 1)
    number = np.where((recording.step < 0) & trailing, after, recording.step + 1)
    latest = np.maximum.accumulate(number + shift)
    return (np.diff(latest, append=latest[-1] + 1) > 0) & (latest - shift < after)


def _with_notes(plan: Plan, recording: Recording) -> Plan:
    timed = recording.timed
    if timed.basis == "enqueue" and array(plan.tasks, "nranks").max() > 1:
        message = (
            "The input says when each call was enqueued, but not how long it took. Waits for late ranks are "
            "taken out of the gaps. The job's time on the wire is not, so the replay adds its own to it."
        )
        details = "Profiler traces have durations, and so do dumps taken with TORCH_NCCL_ENABLE_TIMING=1."
        plan = editing.with_finding(plan, GAPS_INCLUDE_TRANSFERS, message, details)
    if not timed.has_times.all():
        ranks = name_ranks(np.flatnonzero(~timed.has_times).tolist())
        message = f"The input has no times for {ranks}, whose calls are therefore issued with no gaps."
        plan = editing.with_finding(plan, "no-gaps", message)
    return plan
