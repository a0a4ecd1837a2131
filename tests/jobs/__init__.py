"""The jobs that tests and benchmarks use. Make one, write it out in some form, and check what is read.

Make a job (model.py, training.py, faults.py):

    job = job_of([[all_reduce(), send(1)], [all_reduce(), recv(0)]])   # what each rank calls
    job = world(4).collective(call("Broadcast", root=2)).ring(64)      # one group call after another
    job = generate(seed, data=2, tensor=2, pipeline=2)                 # a seeded training job
    job = plant(job, "mismatch", seed)                                 # job.fault names the culprit

Write it out:

    log_text(job, DIALECTS["nccl-2.28"], prefix="slurm")   # logs.py
    job_dumps(job, healthy)                                # flight_recorder.py
    job_processes(job)                                     # rccl_recorder.py
    task_table(job), to_job(job), to_plan(job)             # tables.py

Check the result (checks.py):

    assert_same_tasks(trace, job)
    assert errors(trace) == [("mismatch", (job.fault.culprit,))]

A seeded job that hangs, crashes or is cancelled, with all that it prints (scenarios.py, inputs.py):

    truth = write_input(scenario(seed), folder)
    assert mark(truth, check(folder)) == ("right", "")     # scoring.py
"""

from tests.jobs.checks import (
    assert_replayable,
    assert_same_group_calls,
    assert_same_tasks,
    column,
    errors,
    members,
    rules,
    skipped,
    warnings,
    wording,
)
from tests.jobs.dialects import DIALECTS, Dialect
from tests.jobs.faults import FAULTS, plant
from tests.jobs.flight_recorder import Dump, job_dumps
from tests.jobs.logs import (
    PREFIXES,
    concatenated,
    identified,
    interleaved,
    log_text,
    plain_logs,
    planned,
    process_logs,
    records,
)
from tests.jobs.model import Call, Job, all_reduce, call, job_of, lost, recv, send, world
from tests.jobs.rccl_recorder import FORMS, Process, job_processes
from tests.jobs.tables import plan_of, task_table, to_job, to_plan
from tests.jobs.training import generate, one_f_one_b, random_job

__all__ = [
    "DIALECTS",
    "FAULTS",
    "FORMS",
    "PREFIXES",
    "Call",
    "Dialect",
    "Dump",
    "Job",
    "Process",
    "all_reduce",
    "assert_replayable",
    "assert_same_group_calls",
    "assert_same_tasks",
    "call",
    "column",
    "concatenated",
    "errors",
    "generate",
    "identified",
    "interleaved",
    "job_dumps",
    "job_of",
    "job_processes",
    "log_text",
    "lost",
    "members",
    "one_f_one_b",
    "plain_logs",
    "plan_of",
    "planned",
    "plant",
    "process_logs",
    "random_job",
    "records",
    "recv",
    "rules",
    "send",
    "skipped",
    "task_table",
    "to_job",
    "to_plan",
    "warnings",
    "wording",
    "world",
]
