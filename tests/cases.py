"""The one table of calls that both backends must pass, as tables of tasks for `rayreplay.load`."""

import itertools

import pyarrow as pa

from rayreplay.collectives import FACTS, DataType, Func, Op

_COLUMNS = (
    *("rank", "comm", "func", "count", "datatype", "op", "root", "in_place", "scalar_on_device", "stream"),
    *("send_counts", "send_displs", "recv_counts", "recv_displs", "group"),
)
EVEN = [func for func in Func if not FACTS[func].p2p and func != Func.AllToAllv]


class Tasks:
    """Builds a table of tasks, one group call at a time."""

    def __init__(self, ranks):
        self.ranks = ranks
        self.calls = 0
        self._rows = []

    def add(self, rank, func, count=None, datatype="float32", comm=0, **more):
        row = {"rank": rank, "func": func, "count": count, "datatype": datatype, "comm": comm}
        self._rows.append(row | {"group": self.calls} | more)

    def end(self):
        self.calls += 1
        return self

    def collective(self, func, count, datatype="float32", members=None, **more):
        for rank in members or range(self.ranks):
            self.add(rank, func, count, datatype, **{"root": 0} | more)
        return self.end()

    def ring(self, count, datatype="float32", hop=1):
        for rank in range(self.ranks):
            self.add(rank, "Send", count, datatype, root=(rank + hop) % self.ranks)
            self.add(rank, "Recv", count, datatype, root=(rank - hop) % self.ranks)
        return self.end()

    def uneven(self, datatype="float32"):
        """An AllToAllv with empty blocks, gaps, and blocks in reverse order."""
        everyone = range(self.ranks)
        for rank in everyone:
            self.add(
                rank,
                "AllToAllv",
                datatype=datatype,
                send_counts=[(rank + 2 * peer + 1) % 4 * 33 for peer in everyone],
                send_displs=[101 * peer + 3 for peer in everyone],
                recv_counts=[(peer + 2 * rank + 1) % 4 * 33 for peer in everyone],
                recv_displs=[120 * (self.ranks - peer) for peer in everyone],
            )
        return self.end()

    def table(self):
        return pa.table({name: [row.get(name) for row in self._rows] for name in _COLUMNS})


def reductions(ranks):
    """Every type and operator, taking the functions and placements in turn."""
    tasks = Tasks(ranks)
    forms = itertools.cycle(itertools.product(("AllReduce", "Reduce", "ReduceScatter"), (False, True)))
    for datatype in DataType:
        for op, on_device in [*((op, False) for op in Op), (Op.premulsum, True)]:
            if ranks == 1 and op >= Op.avg and datatype.name.startswith("fp8"):
                continue  # NCCL 2.28 refuses to scale fp8 on a communicator of one rank
            func, in_place = next(forms)
            arguments = {"op": op.name, "in_place": in_place, "scalar_on_device": on_device}
            tasks.collective(func, 1003, datatype.name, root=tasks.calls % ranks, **arguments)
    return tasks


def functions(ranks):
    """Every function in each of its placements, for each element width."""
    tasks = Tasks(ranks)
    for datatype in ("fp8_e5m2", "bfloat16", "int32", "float64"):
        for func in EVEN:
            for in_place in (False, True)[: 1 + FACTS[func].allows_in_place]:
                tasks.collective(func.name, 777, datatype, root=tasks.calls % ranks, in_place=in_place)
        tasks.ring(777, datatype).uneven(datatype)
    return tasks


def edges(ranks):
    """Zero counts, one-rank and two-rank communicators, a send to self and a mixed group."""
    tasks = Tasks(ranks)
    for func in EVEN:
        tasks.collective(func.name, 0).collective(func.name, 5, members=[ranks - 1], comm=1)
    for op in Op:
        tasks.collective("AllReduce", 300, "float16", members=[ranks - 1], comm=1, op=op.name)
    tasks.ring(0)
    tasks.add(0, "Send", 64, root=0)
    tasks.add(0, "Recv", 64, root=0)
    tasks.end()
    for rank in range(ranks):
        tasks.add(rank, "AllReduce", 10, op="max", stream=1)
        tasks.add(rank, "AllGather", 20, "uint8", stream=1)
        if rank < 2:
            tasks.add(rank, "Broadcast", 30, comm=2, root=0, stream=1)
    return tasks.end()


CASES = {"reductions": reductions, "functions": functions, "edges": edges}
