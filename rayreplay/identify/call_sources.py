"""Choose between the calls in a job's logs and the same calls in its dumps or profiles."""

from dataclasses import replace

import numpy as np

from rayreplay.columns.tables import array, text_in
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.job import Job
from rayreplay.model.logs import detail_of_times
from rayreplay.units import plural


def best_calls(logged: Job, dumped: Job, *, for_times: bool) -> Job:
    """The job from the source that has the calls of more ranks.

    On a tie, dumps win if they show unfinished calls, which a log cannot. Otherwise the log wins, because
    it has every call with all its arguments. With `for_times`, the source with the better times wins.
    """
    _check_one_job(logged, dumped)
    if not len(logged.tasks):
        return dumped
    in_logs, in_dumps = (np.count_nonzero(array(job.ranks, "logged")) for job in (logged, dumped))
    unfinished = text_in(dumped.tasks, "state", "enqueued", "started").any()
    use_dumps = in_dumps > in_logs or (in_dumps == in_logs and unfinished)
    if for_times:
        of_logs, of_dumps = detail_of_times(logged.tasks), detail_of_times(dumped.tasks)
        # Dumps also say when calls ended, but they hold only the last few thousand.
        most_calls = 2 * len(dumped.tasks) > len(logged.tasks)
        use_dumps = (of_dumps > 0, in_dumps, of_dumps, most_calls) > (of_logs > 0, in_logs, of_logs, False)
    names = ["the logs", "the dumps or profiles"]
    used, unused = reversed(names) if use_dumps else names
    message = (
        f"The calls were taken from {used}, and not again from {unused}. The logs cover "
        f"{plural(int(in_logs), 'rank')} and the others {in_dumps:,}. "
        "To use the other calls, pass only those files."
    )
    job = dumped if use_dumps else logged
    note = Finding(rule="source-of-calls", kind="assumed", severity="note", message=message)
    return replace(job, findings=(*job.findings, note))


def _check_one_job(logged: Job, dumped: Job) -> None:
    if not len(dumped.tasks):
        return
    file = dumped.tasks["file"][0].as_py()
    advice = "so they are not from one job. Pass each job's files on their own"
    has_world = "default_pg" in "".join(filter(None, dumped.communicators["name"].to_pylist()))
    in_logs, in_dumps = len(logged.ranks), len(dumped.ranks)
    whole = logged.size_known and array(logged.ranks, "logged").all()
    if (whole and in_dumps > in_logs) or (has_world and in_logs > in_dumps):
        raise InputError(f"the logs show {plural(in_logs, 'rank')} and {file} shows {in_dumps:,}, {advice}")
    ours, theirs = [np.unique(array(job.tasks, "count")) for job in (logged, dumped)]
    if len(logged.tasks) and not np.isin(ours, theirs).any():
        raise InputError(f"the logs and {file} have no call in common, {advice}")
