"""Views of a result, and assertions that hold it against its job.

`plan` is a `Plan` or a `Trace`. Where only findings or communicators are read, a `Job` will do too.
"""

from collections import Counter, defaultdict

from tests.jobs.tables import task_rows


def column(plan, name):
    """A column of the group calls."""
    return plan.group_calls[name].to_pylist()


def skipped(plan):
    """The reason for each group call that is skipped."""
    return [kind for kind in column(plan, "skipped") if kind]


def members(plan):
    return plan.communicators["ranks"].to_pylist()


def errors(plan):
    """The kind and the culprits of each error."""
    return [(found.kind, found.culprits) for found in plan.findings if found.severity == "error"]


def warnings(plan):
    """The kind and the culprits of each warning."""
    return [(found.kind, found.culprits) for found in plan.findings if found.severity == "warning"]


def rules(plan):
    return [found.rule for found in plan.findings]


def wording(plan, rule):
    """The messages and details of a rule's findings, for tests of wording."""
    return " ".join(" ".join([f.message, *f.details]) for f in plan.findings if f.rule == rule)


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
    for call, task in task_rows(job):
        logged = dialect.as_logged(call) if dialect else call
        task |= {"count": logged.count, "datatype": logged.datatype.name}
        expected[task["rank"]].append((job.comms[call.comm].ranks, *(task[name] for name in names)))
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
    for group_call in job.group_calls:
        tasks = {
            (rank, made[rank] + k) for rank, calls in group_call.groups.items() for k in range(len(calls))
        }
        expected[frozenset(tasks)] = group_call.name
        for rank, calls in group_call.groups.items():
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


def assert_replayable(plan):
    """Simulate the calls that are not skipped, in order, as blocking ranks would make them."""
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
