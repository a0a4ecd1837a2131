"""From a job's tasks to its group calls and findings."""

import numpy as np
import pyarrow as pa

from rayreplay.plan.arrays import runs
from rayreplay.plan.channels import Channels
from rayreplay.plan.describe import describe
from rayreplay.plan.grouping import Seams, logged_groups
from rayreplay.plan.matching import Operations
from rayreplay.plan.model import GROUP_CALLS, Job, Plan
from rayreplay.plan.ordering import order_calls
from rayreplay.plan.patterns import recognise_patterns
from rayreplay.plan.rows import Rows
from rayreplay.trace.columns import replace


def build_plan(job: Job) -> Plan:
    """Match the tasks across ranks, order them in group calls, and say what is wrong."""
    tasks, group_calls = job.tasks, GROUP_CALLS.empty_table()
    if len(tasks):
        rows = Rows(job)
        channels = Channels(rows)
        operations = Operations(rows, channels, channels.position)
        seams = logged_groups(rows)
        joined = seams.joined | recognise_patterns(rows, operations, seams)
        order = order_calls(rows, operations, Seams(joined, seams.open))
        group = runs(~order.joined)
        group -= group[rows.opens_rank][runs(rows.opens_rank)]
        tasks = replace(tasks, group=group, operation=operations.of_row, call=order.call)
        reason = np.full(len(order.step), -1, np.int32)
        for code, faulty in enumerate((operations.partial, operations.incomplete, operations.differs)):
            reason[order.call[faulty[operations.of_row]]] = code
        reason[order.call[order.cycle >= 0]] = 3
        kinds = ["partial", "missing", "mismatch", "deadlock"]
        skipped = pa.DictionaryArray.from_arrays(pa.array(reason, mask=reason < 0), kinds)
        like = pa.table({"call": np.arange(len(reason)), "step": order.step, "skipped": skipped})
        group_calls = describe(tasks, like)
    return Plan(
        tasks=tasks,
        communicators=job.communicators,
        ranks=job.ranks,
        group_calls=group_calls,
        findings=job.findings,
    )
