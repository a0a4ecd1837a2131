"""Synthetic plans and timings, for testing everything that comes after the ranks."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, DataType, Func, Op
from rayreplay.columns.tables import TEXT, array, make_table
from rayreplay.match.describe import describe
from rayreplay.model.job import COMMUNICATORS, RANKS, TASKS
from rayreplay.model.plan import Plan
from rayreplay.results.schema import RANK_ROWS
from rayreplay.results.writer import ResultWriter

EPOCH_US = 1.79e15


class Call(NamedTuple):
    """A collective. A `Send` is one message, from the first member to `root`."""

    func: Func = Func.AllReduce
    count: int = 1024
    comm: int = 0
    root: int = 0
    datatype: DataType = DataType.float32
    op: Op = Op.sum
    skipped: str | None = None


def make_plan(calls, comms=((0, 1, 2, 3),), *, file="job.log", name=None, findings=(), **task_columns):
    """The task of call c on rank r is on line 100 c + r + 1. `task_columns` have a value for each call."""
    seats = [[0, one.root] if one.func == Func.Send else range(len(comms[one.comm])) for one in calls]
    call = np.repeat(np.arange(len(calls)), [len(own) for own in seats])
    seat = np.array([seat for own in seats for seat in own])
    rank = np.array([comms[one.comm][seat] for one, own in zip(calls, seats, strict=True) for seat in own])

    def each(value):
        return np.array([value(one) for one in calls])[call]

    receives = (each(lambda one: one.func) == Func.Send) & (seat > 0)
    root = each(lambda one: one.root if FACTS[one.func].rooted or FACTS[one.func].p2p else -1)
    columns = {
        "rank": rank,
        "comm": each(lambda one: one.comm),
        "comm_rank": seat,
        "nranks": each(lambda one: len(comms[one.comm])),
        "func": np.where(receives, Func.Recv, each(lambda one: one.func)),
        "count": each(lambda one: one.count),
        "datatype": each(lambda one: one.datatype),
        "op": each(lambda one: one.op if FACTS[one.func].reduces else -1),
        "root": np.where(receives, 0, root),
        "in_place": np.zeros(len(call), bool),
        "stream": np.zeros(len(call), np.int32),
        "file": pa.array([file], TEXT).take(np.zeros(len(call), int)),
        "line": 100 * call + rank + 1,
        **dict.fromkeys(("group", "operation", "call"), call),
        **{key: pa.array(values, TASKS.field(key).type).take(call) for key, values in task_columns.items()},
    }
    tasks = make_table(TASKS, columns).take(np.argsort(rank, kind="stable"))
    numbers = np.arange(len(calls))
    like = pa.table({"call": numbers, "step": numbers, "skipped": pa.array([c.skipped for c in calls], TEXT)})
    world = max(map(max, comms)) + 1
    return Plan(
        tasks=tasks,
        communicators=make_table(
            COMMUNICATORS,
            {
                "comm": list(range(len(comms))),
                "nranks": [len(members) for members in comms],
                "ranks": [list(members) for members in comms],
                "name": [name] * len(comms),
            },
        ),
        ranks=make_table(RANKS, {"rank": list(range(world)), "logged": [True] * world}),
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


def make_run(plan, *, per_node=8, host="node", library="NCCL 2.28.9", **keys):
    """The `run` of a replay on GPUs."""
    placement = [
        {
            "rank": rank,
            "node": str(rank // per_node),
            "host": f"{host}{rank // per_node}",
            "device": rank % per_node,
            "gpu": "Synthetic GPU",
            "library": library,
        }
        for rank in range(len(plan.ranks))
    ]
    run = {"backend": "gpu", "mode": "lockstep", "shared_gpu": False, "inputs": ["job.log"], "options": {}}
    run |= {"environment": {}, "versions": {"rayreplay": "0.1.0"}, "placement": placement, "restarts": []}
    return run | {"started": "2026-01-01T00:00:00+00:00", "setup_s": 2.5, "execution_s": 1.25} | keys


def make_record(plan, rows=None, *, out=None, findings=(), complete=True, **run_keys):
    recorder = ResultWriter(plan, make_run(plan, **run_keys), out=out)
    recorder.append(make_rows(plan) if rows is None else rows)
    return recorder.finish(findings, complete=complete)
