"""One planted fault in a healthy job, with the rank that a diagnosis has to name."""

import random
from dataclasses import replace

from rayreplay.collectives import DataType, Op
from tests.jobs.model import Fault, GroupCall

FAULTS = ("missing", "mismatch", "deadlock")


def plant(job, kind, seed, *, run_on=False):
    """The job as it would be logged had one rank gone wrong in the second half.

    missing   the rank stops before a call, or leaves a Send out of its group
    mismatch  it passes another count, type, operator or root, or calls another function
    deadlock  it enters a sub-communicator's collective while the rest wait in the world's

    Each rank's log ends with the call that it blocks in. With `run_on` (for a mismatch) every rank
    enqueues the whole job regardless, as ranks that never wait for their streams do.
    """
    rng = random.Random(seed)
    index, culprit, bracket = {"missing": _omit, "mismatch": _alter, "deadlock": _stray}[kind](job, rng)
    group = job.group_calls[index]
    brackets = {rank: calls for rank, calls in (group.brackets | {culprit: bracket}).items() if calls}
    logged = [*job.group_calls[:index], GroupCall(group.name, brackets)]
    blocked = set() if run_on else set(group.brackets)
    for later in job.group_calls[index + 1 :]:
        arriving = {rank: calls for rank, calls in later.brackets.items() if rank not in blocked}
        if len(arriving) < len(later.brackets):
            blocked.update(arriving)
        if arriving:
            logged.append(GroupCall(later.name, arriving))
    return replace(job, group_calls=logged, fault=Fault(kind, culprit))


def _late(job):
    return list(enumerate(job.group_calls))[len(job.group_calls) // 2 :]


def _is_collective(group):
    return all(call.func not in ("Send", "Recv") for call in next(iter(group.brackets.values())))


def _omit(job, rng):
    index, group = rng.choice(_late(job))
    culprit = rng.choice(sorted(group.brackets))
    calls = group.brackets[culprit]
    sends = [
        call for call in calls if call.func == "Send" and job.comms[call.comm].ranks[call.root] != culprit
    ]
    if sends and rng.random() < 0.5:
        dropped = rng.choice(sends)
        return index, culprit, tuple(call for call in calls if call is not dropped)
    return index, culprit, ()


def _alter(job, rng):
    # With two members there is no majority to depart from.
    index, group = rng.choice([(i, g) for i, g in _late(job) if _is_collective(g) and len(g.brackets) > 2])
    culprit = rng.choice(sorted(group.brackets))
    call, *rest = group.brackets[culprit]
    changes = [
        {"count": call.count // 2},
        {"datatype": DataType.uint8},  # of another size, so that counts logged in bytes differ too
        {"func": "AllGather" if call.func == "AllReduce" else "AllReduce", "root": None},
    ]
    if call.op is not None:
        changes.append({"op": Op.max if call.op == Op.sum else Op.sum})
    if call.root is not None:
        changes.append({"root": (call.root + 1) % len(group.brackets)})
    change = rng.choice(changes)
    if "func" in change:
        change["op"] = Op.sum if change["func"] == "AllReduce" else None
    return index, culprit, (call._replace(**change), *rest)


def _stray(job, rng):
    index, _ = rng.choice(
        [(i, g) for i, g in _late(job) if _is_collective(g) and len(g.brackets) == job.size]
    )
    culprit = rng.randrange(job.size)
    strays = [
        group.brackets[culprit]
        for group in job.group_calls
        if culprit in group.brackets and _is_collective(group) and len(group.brackets) < job.size
    ]
    return index, culprit, rng.choice(strays)
