"""Seeded training jobs whose right reading is known, and their logs in each dialect.

job = generate(seed, data=2, tensor=2, pipeline=2)
broken = plant(job, "mismatch", seed)                  # .fault has the kind and the culprit
path.write_text(log_text(broken, DIALECTS["nccl-2.28"], seed=seed, prefix="slurm"))
assert_same_tasks(plan, job, dialect)
assert_same_group_calls(plan, job)
"""

from tests.jobs.dialects import DIALECTS, Dialect
from tests.jobs.faults import FAULTS, plant
from tests.jobs.model import Call, Comm, Fault, GroupCall, Job, generate, random_job
from tests.jobs.printing import PREFIXES, log_text, process_logs, records
from tests.jobs.truth import assert_same_group_calls, assert_same_tasks, task_table

__all__ = [
    "DIALECTS",
    "FAULTS",
    "PREFIXES",
    "Call",
    "Comm",
    "Dialect",
    "Fault",
    "GroupCall",
    "Job",
    "assert_same_group_calls",
    "assert_same_tasks",
    "generate",
    "log_text",
    "plant",
    "process_logs",
    "random_job",
    "records",
    "task_table",
]
