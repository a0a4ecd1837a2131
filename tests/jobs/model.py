"""A job as the program sees it: communicators, and group calls in an order that runs."""

import random
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rayreplay.collectives import DataType, Op


class Call(NamedTuple):
    comm: int
    func: str
    count: int
    datatype: DataType
    op: Op | None = None
    root: int | None = None
    in_place: bool = False


@dataclass(frozen=True)
class Comm:
    ranks: tuple[int, ...]
    split: int = 0
    """Which split of the world made it, from 1. The world itself has 0."""
    color: int = 0


@dataclass(frozen=True)
class GroupCall:
    name: str
    brackets: dict[int, tuple[Call, ...]]
    """What each rank issues between ncclGroupStart and ncclGroupEnd."""


class Fault(NamedTuple):
    kind: str
    culprit: int


@dataclass(frozen=True)
class Job:
    comms: list[Comm]
    """The world comes first."""
    group_calls: list[GroupCall]
    fault: Fault | None = None

    @property
    def size(self):
        return len(self.comms[0].ranks)

    @property
    def tasks(self):
        return sum(len(bracket) for group in self.group_calls for bracket in group.brackets.values())


def generate(seed, *, data=1, tensor=1, pipeline=1, expert=1, steps=2, native=False, p2p=True, alike=False):
    """A job of `data * tensor * pipeline` ranks. Expert groups of `expert` divide the data-parallel ones.

    `native` uses the library's own AllToAll, Gather and Scatter. `p2p=False` leaves the world without
    Send/Recv groups. `alike` gives sibling communicators equal counts, as real jobs do, so that only
    Init lines tell them apart.
    """
    return _Builder(random.Random(seed), data, tensor, pipeline, expert, native, alike).job(steps, p2p)


def random_job(seed, **options):
    """A job of 4 to 24 ranks, in a shape that the seed picks, that has sub-communicators."""
    rng = random.Random(seed)
    while True:
        data, tensor, pipeline = rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 3])
        size = data * tensor * pipeline
        if 4 <= size <= 24 and max(data, tensor) > 1 and size > max(data, tensor):
            break
    expert = rng.choice([size for size in range(1, data + 1) if data % size == 0])
    return generate(seed, data=data, tensor=tensor, pipeline=pipeline, expert=expert, **options)


class _Builder:
    def __init__(self, rng, data, tensor, pipeline, expert, native, alike):
        self.rng, self.native, self.alike = rng, native, alike
        grid = np.arange(pipeline * data * tensor).reshape(pipeline, data, tensor)
        self.comms = [Comm(tuple(range(grid.size)))]
        self.tensor = self.split(grid.reshape(-1, tensor))
        self.data = self.split(grid.transpose(0, 2, 1).reshape(-1, data))
        self.expert = self.split(grid.transpose(0, 2, 1).reshape(-1, expert))
        self.pipeline = self.split(grid.transpose(1, 2, 0).reshape(-1, pipeline))
        self.stages = pipeline
        self.calls = []

    def split(self, rows):
        if rows.shape[1] == 1:
            return []
        if len(rows) == 1:
            return [0]
        first, split = len(self.comms), self.comms[-1].split + 1
        self.comms += [Comm(tuple(row), split, color) for color, row in enumerate(rows.tolist())]
        return list(range(first, len(self.comms)))

    def job(self, steps, p2p):
        size = len(self.comms[0].ranks)
        self.collective([0], "Broadcast", DataType.int64, root=self.rng.randrange(size))
        self.collective([0], "AllGather", DataType.int32)
        if p2p and size > 2:
            self.rooted("Scatter", DataType.float32)
            self.all_to_all([0], DataType.float16, even=True)
            self.ring(DataType.uint8)
            self.rooted("Gather", DataType.float64)
        setup, self.calls = self.calls, []
        self.step()
        return Job(self.comms, setup + self.calls * steps)

    def step(self):
        rng = self.rng
        activations = rng.choice([DataType.bfloat16, DataType.float16, DataType.float32])
        self.collective(self.data, "AllGather", activations)
        self.collective(self.tensor, "AllReduce", activations, op=Op.sum)
        self.all_to_all(self.expert, activations, even=True)
        self.all_to_all(self.expert, activations, even=False)
        links = list(pairwise(range(self.stages)))
        for early, late in links:
            self.pass_on([(early, late)], activations)
        for early, late in links:
            self.pass_on([(early, late), (late, early)], activations)
        for early, late in reversed(links):
            self.pass_on([(late, early)], activations)
        self.collective(self.tensor, "ReduceScatter", activations, op=Op.sum)
        self.collective(self.tensor, "AllGather", activations)
        self.collective(self.data, "ReduceScatter", DataType.float32, op=rng.choice([Op.avg, Op.premulsum]))
        self.collective(self.data, "AllReduce", DataType.float32, op=Op.sum, coalesced=rng.choice([1, 2, 3]))
        self.collective([0], "Reduce", DataType.float64, op=Op.sum, root=0)
        self.collective([0], "AllReduce", DataType.int32, op=rng.choice([Op.max, Op.min, Op.prod]))

    def counts(self, comms):
        count = 16 * self.rng.randrange(1, 257)
        return [(comm, count if self.alike else count + 2 * comm) for comm in comms]

    def add(self, name, comm, brackets):
        ranks = self.comms[comm].ranks
        self.calls.append(
            GroupCall(name, {ranks[member]: tuple(calls) for member, calls in brackets.items()})
        )

    def members(self, comm):
        return range(len(self.comms[comm].ranks))

    def collective(self, comms, func, datatype, *, op=None, root=None, coalesced=1):
        in_place = func not in ("AllToAll", "Gather", "Scatter") and self.rng.random() < 0.5
        for comm, count in self.counts(comms):
            calls = [
                Call(comm, func, count * (k + 1), datatype, op, root, in_place) for k in range(coalesced)
            ]
            self.add(func, comm, dict.fromkeys(self.members(comm), tuple(calls)))

    def transfers(self, name, comm, datatype, moves):
        """One group call from (sender, receiver, count), with each member's calls in the order given."""
        brackets = {}
        for sender, receiver, count in moves:
            brackets.setdefault(sender, []).append(Call(comm, "Send", count, datatype, root=receiver))
            brackets.setdefault(receiver, []).append(Call(comm, "Recv", count, datatype, root=sender))
        self.add(name, comm, brackets)

    def pass_on(self, pairs, datatype):
        for comm, count in self.counts(self.pipeline):
            self.transfers("Send/Recv", comm, datatype, [(*pair, count) for pair in pairs])

    def ring(self, datatype):
        [(comm, count)] = self.counts([0])
        size = len(self.members(comm))
        brackets = {
            member: [
                Call(comm, "Send", count, datatype, root=(member + 1) % size),
                Call(comm, "Recv", count, datatype, root=(member - 1) % size),
            ]
            for member in range(size)
        }
        self.add("Send/Recv", comm, brackets)

    def rooted(self, func, datatype):
        root = self.rng.choice(self.members(0))
        if self.native:
            self.collective([0], func, datatype, root=root)
            return
        [(comm, count)] = self.counts([0])
        many, one = ("Send", "Recv") if func == "Scatter" else ("Recv", "Send")
        brackets = {member: [Call(comm, one, count, datatype, root=root)] for member in self.members(comm)}
        brackets[root][:0] = [Call(comm, many, count, datatype, root=peer) for peer in self.members(comm)]
        self.add(func, comm, brackets)

    def all_to_all(self, comms, datatype, *, even):
        if even and self.native:
            self.collective(comms, "AllToAll", datatype)
            return
        for comm, count in self.counts(comms):
            members = self.members(comm)
            sent = [[count if even else count + 8 * (3 * a + b) for b in members] for a in members]
            brackets = {
                member: [
                    call
                    for peer in members
                    for call in (
                        Call(comm, "Send", sent[member][peer], datatype, root=peer),
                        Call(comm, "Recv", sent[peer][member], datatype, root=peer),
                    )
                ]
                for member in members
            }
            self.add("AllToAll" if even else "AllToAllv", comm, brackets)
