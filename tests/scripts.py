"""Small jobs for the planner's tests, written as what each rank calls."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, DataType, Func, Op
from rayreplay.columns.tables import make_table
from rayreplay.diagnose.plan import build_plan
from rayreplay.model.events import EVENTS, LIBRARY_WARNING
from rayreplay.model.job import COMMUNICATORS, RANK_LOSSES, RANKS, TASKS, Job


def call(func, count=8, comm=0, **columns):
    return {"func": func, "count": count, "comm": comm, **columns}


def reduce(count=8, comm=0, **columns):
    return call("AllReduce", count, comm, **columns)


def send(peer, count=8, comm=0, **columns):
    return call("Send", count, comm, root=peer, **columns)


def recv(peer, count=8, comm=0, **columns):
    return call("Recv", count, comm, root=peer, **columns)


def lost(made, **columns):
    """A call whose record was torn. The columns override what the reader could tell about it."""
    return made | {"lost": columns}


def make_job(scripts, comms=None, *, groups="stated", hosts=None, library=None, names=None, warnings=()):
    """A job from a script per rank: calls, and lists of calls for groups. None is a rank with no log.

    `groups` says how the log shows them: `stated`, RCCL's `task`, an `opCount` that rises per `launch`,
    per `call` or `never`, or `given` by the calls' own `op_count`. Each rank has a file, a call to a line.
    """
    comms = comms or [range(len(scripts))]
    seats = [{rank: seat for seat, rank in enumerate(members)} for members in comms]
    hosts = hosts or [f"node{rank // 8}" for rank in range(len(scripts))]
    rows, losses = [], []
    for rank, script in enumerate(scripts):
        counters, line = {}, 0
        for number, group in enumerate(script or ()):
            queued = {}
            for made in group if isinstance(group, list) else [group]:
                comm, line = made["comm"], line + 1
                place = {"rank": rank, "file": f"rank{rank}.log", "line": line}
                counter = counters.get(comm, 0)
                row = {
                    **place,
                    "comm_rank": seats[comm][rank],
                    "nranks": len(seats[comm]),
                    "datatype": "float32",
                    "op": "sum" if FACTS[Func[made["func"]]].reduces else None,
                    "stream": 0,
                    "host": hosts[rank],
                    "pid": 100 + rank,
                    "group": number if groups == "stated" else None,
                    "op_count": {"launch": counter, "call": counter + queued.get(comm, 0)}.get(groups, 0),
                    "task": queued.get(comm, 0),
                } | made
                queued[comm] = queued.get(comm, 0) + 1
                if "lost" in made:
                    losses.append(place | {"comm": comm, "records": 1} | made["lost"])
                else:
                    rows.append(row)
            for comm, calls in queued.items():
                counters[comm] = counters.get(comm, 0) + (calls if groups == "call" else 1)

    columns = {name: [row.get(name) for row in rows] for name in TASKS.names}
    for name, enum in ("func", Func), ("datatype", DataType), ("op", Op):
        columns[name] = np.array([-1 if value is None else enum[value] for value in columns[name]], int)
    return Job(
        tasks=make_table(TASKS, columns),
        communicators=make_table(
            COMMUNICATORS,
            {
                "comm": range(len(comms)),
                "nranks": [len(members) for members in comms],
                "ranks": [list(members) for members in comms],
                "name": names,
            },
        ),
        ranks=make_table(
            RANKS,
            {
                "rank": range(len(scripts)),
                "logged": [script is not None for script in scripts],
                "host": hosts,
                "pid": range(100, 100 + len(scripts)),
                "library": [library] * len(scripts),
            },
        ),
        queued=pa.array([row["task"] for row in rows], pa.int32()) if groups == "task" else None,
        losses=pa.Table.from_pylist(losses, RANK_LOSSES),
        events=pa.Table.from_pylist([{"kind": LIBRARY_WARNING, **row} for row in warnings], EVENTS),
    )


def plan_of(scripts, comms=None, **options):
    return build_plan(make_job(scripts, comms, **options))


def scripts_of(job):
    """The scripts and communicators of a job from `tests.jobs`."""
    scripts = [[] for _ in range(job.size)]
    for group in job.group_calls:
        for rank, bracket in group.brackets.items():
            scripts[rank].append(
                [
                    made._asdict() | {"datatype": made.datatype.name, "op": getattr(made.op, "name", None)}
                    for made in bracket
                ]
            )
    return scripts, [comm.ranks for comm in job.comms]


def column(plan, name):
    return plan.group_calls[name].to_pylist()


def verdicts(plan, severity="error"):
    return [(found.kind, found.culprits) for found in plan.findings if found.severity == severity]


def assert_replayable(plan):
    """Act out the calls that are not skipped, in order, as blocking ranks would make them."""
    by_call = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    sizes = {}
    for task in plan.tasks.select(["call", "rank", "group", "operation", "func", "nranks"]).to_pylist():
        by_call[task["call"]][task["rank"]][task["group"]].append(task["operation"])
        sizes[task["operation"]] = 2 if task["func"] in ("Send", "Recv") else task["nranks"]
    busy = defaultdict(set)
    for described in plan.group_calls.select(["call", "step", "skipped"]).to_pylist():
        queues = {rank: list(groups.values()) for rank, groups in by_call[described["call"]].items()}
        assert busy[described["step"]].isdisjoint(queues), f"{described} shares a rank with its step"
        busy[described["step"]].update(queues)
        posted = Counter(operation for groups in queues.values() for operation in groups[0])
        while queues and not described["skipped"]:
            free = [r for r, groups in queues.items() if all(posted[o] == sizes[o] for o in groups[0])]
            assert free, f"{described} hangs with {queues}"
            for rank in free:
                del queues[rank][0]
                if queues[rank]:
                    posted.update(queues[rank][0])
                else:
                    del queues[rank]


def skipped(plan):
    return [kind for kind in column(plan, "skipped") if kind]
