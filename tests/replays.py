"""Synthetic plans and timings, for testing everything that comes after the ranks."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.collectives import Func
from rayreplay.columns.tables import TEXT, array, make_table
from rayreplay.match.describe import describe
from rayreplay.model.job import RANKS
from rayreplay.model.plan import Plan
from rayreplay.results.schema import RANK_ROWS
from tests.jobs.model import Comm, Job
from tests.jobs.tables import communicator_table, task_rows, typed_tasks

EPOCH_US = 1.79e15


def make_plan(calls, comms=((0, 1, 2, 3),), *, file="job.log", name=None, findings=(), **task_columns):
    """A plan with one step for each of `calls`. A `Send` is one message, from the first member to `root`.

    The task of call c on rank r is on line 100 c + r + 1. `task_columns` have a value for each call.
    """
    job = Job(max(map(max, comms)) + 1, [Comm(tuple(ranks)) for ranks in comms])
    for call in calls:
        if call.func == Func.Send:
            job.add("Send/Recv", {0: [call], call.root: [call._replace(func=Func.Recv, root=0)]}, call.comm)
        else:
            job.collective(call)
    rows = [row for _, row in task_rows(job)]
    for row in rows:
        number = row["group"]
        row |= {"operation": number, "call": number, "file": file, "line": 100 * number + row["rank"] + 1}
        row |= {key: values[number] for key, values in task_columns.items()}
    tasks = typed_tasks(rows)
    numbers = np.arange(len(calls))
    like = pa.table({"call": numbers, "step": numbers, "skipped": pa.array([c.skipped for c in calls], TEXT)})
    return Plan(
        tasks=tasks,
        communicators=communicator_table(job, [name] * len(comms)),
        ranks=make_table(RANKS, {"rank": list(range(job.size)), "logged": [True] * job.size}),
        group_calls=describe(tasks, like),
        findings=tuple(findings),
    )


def make_rows(plan, repeat=1, time_us=100.0, *, include_faulty=False, **columns):
    """Rows by repetition, call and rank. A column is a value, an array, or a function of the rows' keys.

    Such a function gets `repeat`, `call`, `rank` and `size`, as attributes of one argument.
    """
    call, rank = array(plan.tasks, "call"), array(plan.tasks, "rank")
    order = np.lexsort((rank, call))
    order = order[include_faulty | (array(plan.group_calls, "skipped")[call[order]] < 0)]
    call, rank = np.tile(call[order], repeat), np.tile(rank[order], repeat)
    keys = _Keys(
        np.repeat(np.arange(repeat), len(order)), call, rank, array(plan.group_calls, "size_bytes")[call]
    )
    given = {
        "time_us": time_us,
        "wait_us": 1.0,
        "host_bound": False,
        "checked": 1024,
        "weak": False,
        "wrong": 0,
    }
    values = {
        name: np.broadcast_to(value(keys) if callable(value) else value, len(call)).copy()
        for name, value in (given | columns).items()
    }
    slot = keys.repeat * len(plan.group_calls) + call
    longest = np.zeros(repeat * len(plan.group_calls))
    np.maximum.at(longest, slot, values["time_us"] + 20)
    values.setdefault("start_us", EPOCH_US + (np.cumsum(longest) - longest)[slot])
    right = values["wrong"] == 0
    for name, value in {
        "wrong_operation": call,
        "wrong_index": 7,
        "expected": "3.0",
        "actual": "nan",
    }.items():
        values[name] = pa.array(np.broadcast_to(value, len(call)).copy(), mask=right)
    return make_table(RANK_ROWS, {"call": call, "repeat": keys.repeat, "rank": rank, **values})


class _Keys(NamedTuple):
    repeat: np.ndarray
    call: np.ndarray
    rank: np.ndarray
    size: np.ndarray
