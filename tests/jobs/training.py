"""Training jobs of any size: seeded ones with every kind of call, and a 1F1B pipeline."""

import random
from itertools import pairwise

import numpy as np

from tests.jobs.model import Comm, all_reduce, call, job_of, recv, send, world


def generate(seed, *, data=1, tensor=1, pipeline=1, expert=1, steps=2, native=False, p2p=True, alike=False):
    """A job of `data * tensor * pipeline` ranks. Expert groups of `expert` divide the data-parallel ones.

    `native` uses the library's own AllToAll, Gather and Scatter. `p2p=False` leaves the world without
    Send/Recv groups. `alike` gives sibling communicators equal counts, as real jobs do, so that only
    Init lines tell them apart.
    """
    generator = _Generator(random.Random(seed), data, tensor, pipeline, expert, native, alike)
    job = generator.job
    generator.set_up(p2p)
    first = len(job.group_calls)
    generator.step()
    job.group_calls[first:] *= steps
    return job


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


class _Generator:
    def __init__(self, rng, data, tensor, pipeline, expert, native, alike):
        self.rng, self.native, self.alike = rng, native, alike
        grid = np.arange(pipeline * data * tensor).reshape(pipeline, data, tensor)
        self.job = world(grid.size)
        self.tensor = self.split(grid.reshape(-1, tensor))
        self.data = self.split(grid.transpose(0, 2, 1).reshape(-1, data))
        self.expert = self.split(grid.transpose(0, 2, 1).reshape(-1, expert))
        self.pipeline = self.split(grid.transpose(1, 2, 0).reshape(-1, pipeline))
        self.stages = pipeline

    def split(self, rows):
        """Split the world into a communicator for each row of ranks, and return their numbers."""
        if rows.shape[1] == 1:
            return []
        if len(rows) == 1:
            return [0]
        comms = self.job.comms
        first, split = len(comms), comms[-1].split + 1
        comms += [Comm(tuple(row), split, color) for color, row in enumerate(rows.tolist())]
        return list(range(first, len(comms)))

    def set_up(self, p2p):
        self.collective([0], "Broadcast", "int64", root=self.rng.randrange(self.job.size))
        self.collective([0], "AllGather", "int32")
        if p2p and self.job.size > 2:
            self.rooted("Scatter", "float32")
            self.all_to_all([0], "float16", even=True)
            self.job.ring(self.count(), "uint8")
            self.rooted("Gather", "float64")

    def step(self):
        rng = self.rng
        activations = rng.choice(["bfloat16", "float16", "float32"])
        self.collective(self.data, "AllGather", activations)
        self.collective(self.tensor, "AllReduce", activations)
        self.all_to_all(self.expert, activations, even=True)
        self.all_to_all(self.expert, activations, even=False)
        links = list(pairwise(range(self.stages)))
        for early, late in links:
            self.between_stages([(early, late)], activations)
        for early, late in links:
            self.between_stages([(early, late), (late, early)], activations)
        for early, late in reversed(links):
            self.between_stages([(late, early)], activations)
        self.collective(self.tensor, "ReduceScatter", activations)
        self.collective(self.tensor, "AllGather", activations)
        self.collective(self.data, "ReduceScatter", "float32", op=rng.choice(["avg", "premulsum"]))
        self.collective(self.data, "AllReduce", "float32", coalesced=rng.choice([1, 2, 3]))
        self.collective([0], "Reduce", "float64")
        self.collective([0], "AllReduce", "int32", op=rng.choice(["max", "min", "prod"]))

    def count(self):
        return 16 * self.rng.randrange(1, 257)

    def counts(self, comms):
        count = self.count()
        return [(comm, count if self.alike else count + 2 * comm) for comm in comms]

    def collective(self, comms, func, datatype, *, coalesced=1, **more):
        more["in_place"] = func not in ("AllToAll", "Gather", "Scatter") and self.rng.random() < 0.5
        for comm, count in self.counts(comms):
            calls = (call(func, count * (k + 1), comm, datatype=datatype, **more) for k in range(coalesced))
            self.job.collective(*calls)

    def between_stages(self, pairs, datatype):
        """One group call on each pipeline, with a message for each (sender, receiver)."""
        for comm, count in self.counts(self.pipeline):
            groups = {}
            for sender, receiver in pairs:
                groups.setdefault(sender, []).append(send(receiver, count, comm, datatype=datatype))
                groups.setdefault(receiver, []).append(recv(sender, count, comm, datatype=datatype))
            self.job.add("Send/Recv", groups, comm)

    def rooted(self, func, datatype):
        ranks = range(self.job.size)
        root = self.rng.choice(ranks)
        if self.native:
            self.collective([0], func, datatype, root=root)
            return
        count = self.count()
        at_root, at_each = (send, recv) if func == "Scatter" else (recv, send)
        groups = {rank: [at_each(root, count, datatype=datatype)] for rank in ranks}
        groups[root][:0] = [at_root(peer, count, datatype=datatype) for peer in ranks]
        self.job.add(func, groups)

    def all_to_all(self, comms, datatype, *, even):
        if even and self.native:
            self.collective(comms, "AllToAll", datatype)
            return
        for comm, count in self.counts(comms):
            members = range(len(self.job.comms[comm].ranks))
            sent = [[count if even else count + 8 * (3 * a + b) for b in members] for a in members]
            groups = {member: [] for member in members}
            for member, group in groups.items():
                for peer in members:
                    group.append(send(peer, sent[member][peer], comm, datatype=datatype))
                    group.append(recv(peer, sent[peer][member], comm, datatype=datatype))
            self.job.add("AllToAll" if even else "AllToAllv", groups, comm)


def one_f_one_b(tensor, data, stages, *, links):
    """One step of a 1F1B pipeline. With `links`, each pair of neighbouring stages has a communicator."""
    size, width = tensor * data * stages, tensor * data
    comms, microbatches = {tuple(range(size)): 0}, stages + 2

    def comm(ranks):
        return comms.setdefault(tuple(ranks), len(comms))

    def message(way, rank, step):
        """A Send or Recv with the next stage (`step` 1) or the one before (-1), if there is one."""
        peer = rank + step * width
        if not 0 <= peer < size:
            return []
        ranks = sorted([rank, peer]) if links else list(range(rank % width, size, width))
        return [way(ranks.index(peer), 512, comm(ranks))]

    scripts = []
    for rank in range(size):
        first = rank - rank % width + rank % tensor
        compute = [all_reduce(64, comm(range(rank - rank % tensor, rank - rank % tensor + tensor)))]
        warm_up = stages - 1 - rank // width
        get, put = message(recv, rank, -1), message(send, rank, 1)
        get_back, put_back = message(recv, rank, 1), message(send, rank, -1)
        script = [all_reduce(1), *(get + compute + put) * warm_up, *get]
        for left in reversed(range(microbatches - warm_up)):
            script += [*compute, put + get_back, *compute, put_back + (get if left else [])]
        script += (get_back + compute + put_back) * warm_up
        script += [call("ReduceScatter", 4096, comm(range(first, first + width, tensor))), all_reduce(2)]
        scripts.append([group for group in script if group])
    return job_of(scripts, list(comms))
