"""A job as a table of tasks, or as rayreplay's own `Job` or `Plan`, with no log in between."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, DataType, Func, Op
from rayreplay.columns.tables import make_table
from rayreplay.diagnose.plan import build_plan
from rayreplay.model.events import EVENTS, LIBRARY_WARNING
from rayreplay.model.job import COMMUNICATORS, RANK_LOSSES, RANKS, TASKS
from rayreplay.model.job import Job as IdentifiedJob
from tests.jobs.model import job_of


def task_rows(job):
    """(call, its task as a dict) for every call. `group` is the number of the call's group call."""
    comm_ranks = [{rank: at for at, rank in enumerate(comm.ranks)} for comm in job.comms]
    for number, group_call in enumerate(job.group_calls):
        for rank, group in group_call.groups.items():
            for call in group:
                facts = FACTS[call.func]
                row = {
                    "rank": rank,
                    "comm": call.comm,
                    "comm_rank": comm_ranks[call.comm][rank],
                    "nranks": len(job.comms[call.comm].ranks),
                    "func": call.func.name,
                    "count": call.count,
                    "datatype": call.datatype.name,
                    "op": call.op.name if facts.reduces else None,
                    "root": call.root if facts.rooted or facts.p2p else None,
                    "in_place": call.in_place,
                    "stream": call.stream,
                    "group": number,
                }
                yield call, row | (call.columns or {})


def task_table(job):
    """The table that a user would build for `rayreplay.load`."""
    rows = [row for _, row in task_rows(job)]
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: [row.get(name) for row in rows] for name in names})


def typed_tasks(rows):
    """Rows from `task_rows` as a `TASKS` table, sorted by rank."""
    rows = sorted(rows, key=lambda row: row["rank"])
    given = set().union(*rows) if rows else TASKS.names
    columns = {name: [row.get(name) for row in rows] for name in TASKS.names if name in given}
    for name, enum in ("func", Func), ("datatype", DataType), ("op", Op):
        columns[name] = np.array([-1 if value is None else enum[value] for value in columns[name]], int)
    return make_table(TASKS, columns)


def communicator_table(job, names=None):
    members = [list(ranks) for ranks in job.members]
    columns = {"comm": range(len(members)), "nranks": [len(ranks) for ranks in members], "ranks": members}
    return make_table(COMMUNICATORS, columns | {"name": names})


def to_job(job, *, groups="stated", hosts=None, library=None, names=None, warnings=()):
    """What `identify` returns for logs in which rank r has pid 100 + r and a line per call in rank{r}.log.

    `groups` is how those logs show which calls share a group:

        stated   ncclGroupStart and ncclGroupEnd are logged
        task     RCCL's `task` counts the calls queued so far in the group
        launch   `opCount` rises with each group
        call     `opCount` rises with each call, which shows nothing
        never    `opCount` stays 0
        given    each call has its own, as in `all_reduce(op_count=3)`
    """
    hosts = hosts or [f"node{rank // 8}" for rank in range(job.size)]
    rows, losses, lines = [], [], Counter()
    seen = defaultdict(Counter)  # (rank, comm) -> the number of calls in each of its groups so far
    numbers = defaultdict(dict)  # rank -> the rank's own number for each of its groups
    for call, row in sorted(task_rows(job), key=lambda pair: pair[1]["rank"]):
        rank, group = row["rank"], row["group"]
        lines[rank] += 1
        place = {"rank": rank, "file": f"rank{rank}.log", "line": lines[rank]}
        earlier = seen[rank, call.comm]
        earlier[group] += 1
        op_count = earlier.total() - 1 if groups == "call" else len(earlier) - 1 if groups == "launch" else 0
        number = numbers[rank].setdefault(group, len(numbers[rank]))
        row["group"] = number if groups == "stated" else None
        row |= place | {"host": hosts[rank], "pid": 100 + rank, "task": earlier[group] - 1}
        if call.loss is None:
            rows.append({"op_count": op_count} | row)
        else:
            losses.append(place | {"comm": call.comm, "records": 1} | call.loss)
    ranks = {
        "rank": range(job.size),
        "logged": [rank not in job.absent for rank in range(job.size)],
        "host": hosts,
        "pid": range(100, 100 + job.size),
        "library": [library] * job.size,
    }
    return IdentifiedJob(
        tasks=typed_tasks(rows),
        communicators=communicator_table(job, names),
        ranks=make_table(RANKS, ranks),
        queued=pa.array([row["task"] for row in rows], pa.int32()) if groups == "task" else None,
        losses=pa.Table.from_pylist(losses, RANK_LOSSES),
        events=pa.Table.from_pylist([{"kind": LIBRARY_WARNING, **row} for row in warnings], EVENTS),
    )


def to_plan(job, **options):
    """The job, matched and diagnosed. The options are those of `to_job`."""
    return build_plan(to_job(job, **options))


def plan_of(scripts, comms=None, **options):
    """The plan of a job written by hand."""
    return to_plan(job_of(scripts, comms), **options)
