"""The jobs that both backends must replay with the right data. Each is a function of the number of ranks."""

import itertools

from rayreplay.collectives import FACTS, DataType, Func, Op
from tests.jobs import all_reduce, call, recv, send, world

EVEN = [func for func in Func if not FACTS[func].p2p and func != Func.AllToAllv]


def add_all_to_all_v(job, datatype="float32"):
    """Append an AllToAllv with empty blocks, gaps, and blocks in reverse order."""
    ranks = range(job.size)

    def made_by(rank):
        return call(
            "AllToAllv",
            datatype=datatype,
            send_counts=[(rank + 2 * peer + 1) % 4 * 33 for peer in ranks],
            send_displs=[101 * peer + 3 for peer in ranks],
            recv_counts=[(peer + 2 * rank + 1) % 4 * 33 for peer in ranks],
            recv_displs=[120 * (job.size - peer) for peer in ranks],
        )

    return job.add("AllToAllv", {rank: [made_by(rank)] for rank in ranks})


def reductions(ranks):
    """Every type and operator, taking the functions and placements in turn."""
    job = world(ranks)
    forms = itertools.cycle(itertools.product(("AllReduce", "Reduce", "ReduceScatter"), (False, True)))
    for datatype in DataType:
        for op, on_device in [*((op, False) for op in Op), (Op.premulsum, True)]:
            if ranks == 1 and op >= Op.avg and datatype.name.startswith("fp8"):
                continue  # NCCL 2.28 refuses to scale fp8 on a communicator of one rank
            func, in_place = next(forms)
            root = len(job.group_calls) % ranks
            arguments = {"op": op.name, "in_place": in_place, "scalar_on_device": on_device}
            job.collective(call(func, 1003, datatype=datatype.name, root=root, **arguments))
    return job


def functions(ranks):
    """Every function in each of its placements, for each element width."""
    job = world(ranks)
    for datatype in ("fp8_e5m2", "bfloat16", "int32", "float64"):
        for func in EVEN:
            for in_place in (False, True)[: 1 + FACTS[func].allows_in_place]:
                root = len(job.group_calls) % ranks
                job.collective(call(func.name, 777, datatype=datatype, root=root, in_place=in_place))
        job.ring(777, datatype)
        add_all_to_all_v(job, datatype)
    return job


def edges(ranks):
    """Zero counts, one-rank and two-rank communicators, a send to self and a mixed group."""
    job = world(ranks, [ranks - 1], range(min(ranks, 2)))
    for func in EVEN:
        job.collective(call(func.name, 0)).collective(call(func.name, 5, comm=1))
    for op in Op:
        job.collective(all_reduce(300, comm=1, datatype="float16", op=op.name))
    job.ring(0)
    job.add("Send/Recv", {0: [send(0, 64), recv(0, 64)]})
    on_world = [all_reduce(10, op="max", stream=1), call("AllGather", 20, datatype="uint8", stream=1)]
    on_pair = [call("Broadcast", 30, comm=2, stream=1)]
    return job.add("Group", {rank: on_world + on_pair * (rank < 2) for rank in range(ranks)})


CASES = {"reductions": reductions, "functions": functions, "edges": edges}
