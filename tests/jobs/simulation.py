"""A training job that runs until a planted fault hangs it.

Each rank runs its groups in order, and a group finishes when all that it needs has been matched. Calls
that differ in function, count or type never match. The host may be `ahead` groups in front of its GPU,
so a rank can log calls after the one that it waits in.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from rayreplay.collectives import Func
from tests.jobs.model import Call, all_reduce, call, recv, send


class Group(NamedTuple):
    """The calls of one PyTorch operation. All are on one communicator."""

    name: str
    calls: tuple[Call, ...]

    @property
    def comm(self):
        return self.calls[0].comm


class Shape(NamedTuple):
    tensor: int
    data: int
    stages: int
    expert: int = 1
    """Groups of this many data-parallel ranks exchange tokens."""
    microbatches: int = 2
    sequence_parallel: bool = False
    """A layer is an AllGather and a ReduceScatter instead of an AllReduce."""
    sharded: bool = False
    """Gradients go through ReduceScatter and AllGather instead of AllReduce."""

    @property
    def size(self):
        return self.tensor * self.data * self.stages

    def stage_of(self, rank):
        return rank // (self.tensor * self.data)

    def members(self, kind, rank):
        """The ranks of the communicator of this kind that `rank` is in."""
        width = self.tensor * self.data
        stride, size = {
            "world": (1, self.size),
            "tensor": (1, self.tensor),
            "data": (self.tensor, self.data),
            "expert": (self.tensor, self.expert),
            "pipeline": (width, self.stages),
        }[kind]
        first = rank - rank // stride % size * stride
        return range(first, first + stride * size, stride)


class Program:
    """What each rank of a Megatron-style job calls in one step, under a 1F1B schedule."""

    KINDS = ("world", "tensor", "data", "expert", "pipeline")

    def __init__(self, shape):
        self.shape = shape
        ranks = range(shape.size)
        found = dict.fromkeys((kind, shape.members(kind, rank)) for kind in self.KINDS for rank in ranks)
        self.comms = [(kind, members) for kind, members in found if len(members) > 1]
        self._numbers = {comm: number for number, comm in enumerate(self.comms)}
        self.steps = [self._step(rank) for rank in ranks]

    def comm(self, kind, rank):
        """The communicator's number, or None if it would have one member."""
        return self._numbers.get((kind, self.shape.members(kind, rank)))

    def comms_of(self, rank):
        return [comm for kind in self.KINDS if (comm := self.comm(kind, rank)) is not None]

    def members(self, comm):
        return self.comms[comm][1]

    def participants(self, rank, group):
        members = self.members(group.comm)
        if group.calls[0].is_p2p:
            return {rank, *(members[each.root] for each in group.calls)}
        return set(members)

    def _step(self, rank):
        shape, stage = self.shape, self.shape.stage_of(rank)

        def messages(*wanted):
            comm = self.comm("pipeline", rank)
            calls = [way(peer, 65536, comm) for way, peer in wanted if 0 <= peer < shape.stages]
            return [Group("Send/Recv", tuple(calls))] if calls else []

        get, put = (recv, stage - 1), (send, stage + 1)
        get_back, put_back = (recv, stage + 1), (send, stage - 1)
        layer = self._layer(rank)
        warm_up = min(shape.stages - 1 - stage, shape.microbatches)
        step = (messages(get) + layer + messages(put)) * warm_up
        if warm_up < shape.microbatches:
            step += messages(get)
        for left in reversed(range(shape.microbatches - warm_up)):
            step += layer + messages(put, get_back) + layer
            step += messages(put_back, get) if left else messages(put_back)
        step += (messages(get_back) + layer + messages(put_back)) * warm_up
        weights = 262144 + 1024 * stage
        step += self._collective("data", rank, "ReduceScatter" if shape.sharded else "AllReduce", weights)
        step += self._collective("world", rank, "AllReduce", 1)
        if shape.sharded:
            step += self._collective("data", rank, "AllGather", weights, datatype="bfloat16")
        return step

    def _layer(self, rank):
        if not self.shape.sequence_parallel:
            return self._collective("tensor", rank, "AllReduce", 65536, datatype="bfloat16") + self._tokens(
                rank
            )
        gather = self._collective("tensor", rank, "AllGather", 16384, datatype="bfloat16")
        scatter = self._collective("tensor", rank, "ReduceScatter", 16384, datatype="bfloat16")
        return gather + self._tokens(rank) + scatter

    def _collective(self, kind, rank, func, count, **more):
        comm = self.comm(kind, rank)
        return [] if comm is None else [Group(func, (call(func, count, comm, **more),))]

    def _tokens(self, rank):
        """An all-to-all in which each pair of experts exchanges another amount."""
        comm = self.comm("expert", rank)
        if comm is None:
            return []
        calls = []
        for at, peer in enumerate(self.members(comm)):
            calls += [send(at, 512 + 24 * rank + 8 * peer, comm), recv(at, 512 + 24 * peer + 8 * rank, comm)]
        return [Group("AllToAllv", tuple(calls))]


def altered(script, at, fault, extra_comm):
    """One rank's script with a fault at group `at`. Any fault not named here just stops the rank."""
    before, group, after = script[:at], script[at], script[at + 1 :]
    if fault == "skip":
        return before + after
    if fault == "extra":
        return [*before, Group("AllReduce", (all_reduce(3, extra_comm),)), group, *after]
    if fault == "swap":
        return [*before, after[0], group, *after[1:]]
    if fault == "count":
        first, *others = group.calls
        return [*before, Group(group.name, (first._replace(count=first.count + 64), *others)), *after]
    return before


@dataclass
class Progress:
    """How far one rank got. Times are in seconds from the start."""

    script: list[Group]
    finish_times: list[float]
    enqueue_times: list[float]

    @property
    def finished(self):
        return len(self.finish_times)

    @property
    def enqueued(self):
        return self.script[: len(self.enqueue_times)]

    @property
    def waits(self):
        return len(self.enqueue_times) > self.finished

    def until(self, time):
        """The same rank, as it was at `time`."""
        finish_times = [each for each in self.finish_times if each <= time]
        return Progress(self.script, finish_times, [each for each in self.enqueue_times if each <= time])


def simulate(program, scripts, ahead, rng):
    """Run the scripts until no rank can go on. Returns each rank's `Progress`."""
    finish_times = [[] for _ in scripts]
    unmatched, clocks = [0] * len(scripts), [0.0] * len(scripts)
    arrivals, counts = defaultdict(list), Counter()
    ready = list(range(len(scripts)))
    while ready:
        rank = ready.pop()
        if len(finish_times[rank]) == len(scripts[rank]):
            continue
        group = scripts[rank][len(finish_times[rank])]
        unmatched[rank] = len(group.calls)
        clocks[rank] += rng.uniform(0.01, 0.03)
        for each in group.calls:
            channel, needed = _channel(program, rank, each)
            counts[rank, channel, each.func == Func.Send] += 1
            arrived = arrivals[channel, counts[rank, channel, each.func == Func.Send]]
            arrived.append((rank, ("message" if each.is_p2p else each.func, each.count, each.datatype)))
            if len(arrived) < needed or len({signature for _, signature in arrived}) > 1:
                continue
            matched_at = max(clocks[member] for member, _ in arrived)
            for member, _ in arrived:
                clocks[member] = matched_at
                unmatched[member] -= 1
                if not unmatched[member]:
                    finish_times[member].append(matched_at)
                    ready.append(member)
    return [_progress(script, times, ahead, rng) for script, times in zip(scripts, finish_times, strict=True)]


def _channel(program, rank, made):
    """The queue in which a call is matched in order, and how many calls it takes to match."""
    members = program.members(made.comm)
    if not made.is_p2p:
        return made.comm, len(members)
    peer = members[made.root]
    return (made.comm, rank, peer) if made.func == Func.Send else (made.comm, peer, rank), 2


def _progress(script, finish_times, ahead, rng):
    """The host enqueues a group once the one `ahead` + 1 places before it has finished."""
    enqueue_times, time = [], 0.0
    for allowed in ([0.0] * (ahead + 1) + finish_times)[: len(script)]:
        time = max(time + 1e-5, allowed + rng.uniform(0, 0.009))
        enqueue_times.append(time)
    return Progress(script, finish_times, enqueue_times)
