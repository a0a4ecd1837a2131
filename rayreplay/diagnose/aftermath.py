"""Leaves out the calls that ranks logged after the job had failed.

    rank 0:  AllReduce   Watchdog caught collective operation timeout   AllReduce   AllReduce

An abort releases a rank that was blocked, and it logs a few more calls before it exits. The job never made
those, and the other ranks would seem to lack them.
"""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from rayreplay.columns.tables import array
from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.findings import Finding
from rayreplay.match.loops import NeedsAllCalls
from rayreplay.model.events import EventKind as Kind
from rayreplay.model.job import Job
from rayreplay.units import plural

_NEVER = np.iinfo(np.int64).max


def without_aftermath(facts: EventFacts) -> Job:
    job = facts.job
    if not len(job.tasks) or not (ends := _last_lines(facts)):
        return job
    files = pc.dictionary_encode(job.tasks["file"].cast("string").combine_chunks())
    code_of = {file: code for code, file in enumerate(files.dictionary.to_pylist())}
    file, rank, line = (
        files.indices.fill_null(-1).to_numpy(),
        array(job.tasks, "rank"),
        array(job.tasks, "line"),
    )
    starts = np.searchsorted(rank, np.arange(facts.nranks + 1))
    late = np.zeros(len(rank), bool)
    for (own_rank, own_file), end in ends.items():
        if own_file in code_of:
            rows = slice(starts[own_rank], starts[own_rank + 1])
            late[rows] |= (file[rows] == code_of[own_file]) & (line[rows] > end)
    if not late.any() or late.all():
        return job
    # If the first call after the cut is late, so may be some of those that were left out.
    if job.weights is not None and (job.weights.fill_null(1).to_numpy()[late | np.roll(late, -1)] > 1).any():
        raise NeedsAllCalls
    message = f"Left out: {plural(int(late.sum()), 'call')} that ranks logged after the job had failed."
    note = Finding(rule="calls-after-failure", kind="assumed", severity="note", message=message)
    queued, weights = (
        None if column is None else column.filter(~late) for column in (job.queued, job.weights)
    )
    tasks, findings = job.tasks.filter(~late), (*job.findings, note)
    return replace(job, tasks=tasks, queued=queued, weights=weights, findings=findings)


def _last_lines(facts: EventFacts) -> dict[tuple[int, str | None], int]:
    """By rank and file, the line at which the failure has reached that rank."""
    failure, timeline = facts.failure, facts.timeline
    if failure.first_error is None:
        return {}
    marks = [(rank, event) for rank, event in failure.victims.items()]
    if failure.timeout.first is not None:
        # With NCCL_DEBUG_FILE the timeout is in another file than the calls, but the abort is not.
        aborts = [event for event in facts.of(Kind.COMM_END) if event.fields.get("how") == "Abort"]
        marks += [(event.rank, event) for event in aborts if event.rank is not None]
        for timeout in timeline.first_in_each_file(failure.of(Kind.TIMEOUT)).values():
            marks += [(rank, timeout) for rank in timeline.ranks_writing_at(timeout)]
    # A rank that goes on to set up a new communicator has recovered.
    recovered = {(event.rank, event.file): event.row for event in facts.of(Kind.INIT_COMPLETE)}
    ends: dict[tuple[int, str | None], int] = {}
    for rank, event in marks:
        key = rank, event.file
        if event.line and rank < facts.nranks and recovered.get(key, -1) < event.row:
            ends[key] = min(ends.get(key, _NEVER), event.line)
    return ends
