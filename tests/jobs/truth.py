"""A job's right reading, to hold a plan against."""

from collections import defaultdict

import pyarrow as pa


def task_table(job):
    """The job as a table of tasks, which `load` takes without any log."""
    places = [{rank: place for place, rank in enumerate(comm.ranks)} for comm in job.comms]
    return pa.Table.from_pylist(
        [
            call._asdict()
            | {
                "rank": rank,
                "comm_rank": places[call.comm][rank],
                "nranks": len(places[call.comm]),
                "datatype": call.datatype.name,
                "op": None if call.op is None else call.op.name,
                "group": number,
            }
            for number, group in enumerate(job.group_calls)
            for rank, bracket in group.brackets.items()
            for call in bracket
        ]
    )


def assert_same_tasks(plan, job, dialect=None):
    """Every rank makes the job's calls, in order, on communicators of the right members.

    `plan` is anything with `tasks` and `communicators`.
    """
    members = {row["comm"]: tuple(row["ranks"]) for row in plan.communicators.to_pylist()}
    names = ["func", "count", "datatype", "op", "root", "in_place"]
    found, expected = defaultdict(list), defaultdict(list)
    for task in plan.tasks.select(["rank", "comm", *names]).to_pylist():
        found[task["rank"]].append((members[task["comm"]], *(task[name] for name in names)))
    used = set()
    for group in job.group_calls:
        for rank, bracket in group.brackets.items():
            for call in map(dialect.as_logged, bracket) if dialect else bracket:
                op = None if call.op is None else call.op.name
                arguments = (call.func, call.count, call.datatype.name, op, call.root, call.in_place)
                expected[rank].append((job.comms[call.comm].ranks, *arguments))
                used.add(call.comm)
    assert sorted(found) == sorted(expected)
    for rank, calls in expected.items():
        for index, (seen, call) in enumerate(zip(found[rank], calls, strict=False)):
            assert seen == call, f"task {index} of rank {rank} is {seen}, not {call}"
        assert len(found[rank]) == len(calls), f"rank {rank} has {len(found[rank])} tasks, not {len(calls)}"
    assert len(members) == len(used), f"{len(members)} communicators, not {len(used)}"


def assert_same_group_calls(plan, job):
    """The plan's group calls hold the same tasks as the job's, and have the same names."""
    made = defaultdict(int)
    expected = {}
    for group in job.group_calls:
        tasks = {(rank, made[rank] + k) for rank, calls in group.brackets.items() for k in range(len(calls))}
        expected[frozenset(tasks)] = group.name
        for rank, calls in group.brackets.items():
            made[rank] += len(calls)
    made.clear()
    found = defaultdict(set)
    for rank, call in zip(plan.tasks["rank"].to_pylist(), plan.tasks["call"].to_pylist(), strict=True):
        found[call].add((rank, made[rank]))
        made[rank] += 1
    for call, name in enumerate(plan.group_calls["name"].to_pylist()):
        truth = expected.get(frozenset(found[call]))
        assert truth, f"call {call} ({name}) joins the wrong (rank, task) pairs: {sorted(found[call])}"
        assert name == truth, f"call {call} is named {name}, not {truth}"
    assert len(found) == len(expected)
