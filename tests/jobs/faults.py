"""One planted fault in a healthy job, with the rank that a diagnosis has to name."""

import random
from dataclasses import replace

from rayreplay.collectives import FACTS, DataType, Func, Op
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
    index, culprit, group = {"missing": _omit, "mismatch": _alter, "deadlock": _enter_another}[kind](job, rng)
    group_call = job.group_calls[index]
    groups = {rank: calls for rank, calls in (group_call.groups | {culprit: group}).items() if calls}
    logged = [*job.group_calls[:index], GroupCall(group_call.name, groups)]
    blocked = set() if run_on else set(group_call.groups)
    for later in job.group_calls[index + 1 :]:
        arriving = {rank: calls for rank, calls in later.groups.items() if rank not in blocked}
        if len(arriving) < len(later.groups):
            blocked.update(arriving)
        if arriving:
            logged.append(GroupCall(later.name, arriving))
    return replace(job, group_calls=logged, fault=Fault(kind, culprit))


def _second_half(job):
    """(index, group call) for the later half of the job."""
    return list(enumerate(job.group_calls))[len(job.group_calls) // 2 :]


def _is_collective(group_call):
    return all(not call.is_p2p for call in next(iter(group_call.groups.values())))


# Each of the three below returns the index of a group call, the culprit, and the calls that it makes there.


def _omit(job, rng):
    index, group_call = rng.choice(_second_half(job))
    culprit = rng.choice(sorted(group_call.groups))
    calls = group_call.groups[culprit]
    sends = [
        call for call in calls if call.func == Func.Send and job.comms[call.comm].ranks[call.root] != culprit
    ]
    if sends and rng.random() < 0.5:
        dropped = rng.choice(sends)
        return index, culprit, tuple(call for call in calls if call is not dropped)
    return index, culprit, ()


def _alter(job, rng):
    # With two members there is no majority to depart from.
    index, group_call = rng.choice(
        [(i, g) for i, g in _second_half(job) if _is_collective(g) and len(g.groups) > 2]
    )
    culprit = rng.choice(sorted(group_call.groups))
    call, *rest = group_call.groups[culprit]
    changes = [
        {"count": call.count // 2},
        {"datatype": DataType.uint8},  # of another size, so that counts logged in bytes differ too
        {"func": Func.AllGather if call.func == Func.AllReduce else Func.AllReduce, "root": 0, "op": Op.sum},
    ]
    if FACTS[call.func].reduces:
        changes.append({"op": Op.max if call.op == Op.sum else Op.sum})
    if FACTS[call.func].rooted:
        changes.append({"root": (call.root + 1) % len(group_call.groups)})
    return index, culprit, (call._replace(**rng.choice(changes)), *rest)


def _enter_another(job, rng):
    index, _ = rng.choice(
        [(i, g) for i, g in _second_half(job) if _is_collective(g) and len(g.groups) == job.size]
    )
    culprit = rng.randrange(job.size)
    others = [
        group_call.groups[culprit]
        for group_call in job.group_calls
        if culprit in group_call.groups and _is_collective(group_call) and len(group_call.groups) < job.size
    ]
    return index, culprit, rng.choice(others)
