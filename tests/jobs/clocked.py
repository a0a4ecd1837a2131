"""Seeded training jobs with a clock: when each host enqueues each call, and when its GPU runs it.

    job = Clocked(tensor=2, data=4, late={7: 0.05})     # rank 7 takes 5% of a step longer
    job.plan("enqueue"), job.plan("device")             # as a log and as a profiler trace would show it

Ranks are numbered tensor first, then data, then pipeline. A step is the microbatches' forward and backward
passes, with an AllReduce over the tensor group in each layer. Then come an AllReduce of the gradients over
the data group, and one of the loss over all ranks. The host reads that loss, so it waits once a step.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.api.trace import load
from rayreplay.collectives import Func
from rayreplay.columns.tables import make_table
from rayreplay.model.events import EVENTS

START_US = 1_798_761_595e6  # five seconds before a new year
STEP_US = 1e6
"""The computing of one rank in one step."""


@dataclass(frozen=True, kw_only=True)
class Clocked:
    seed: int = 0
    tensor: int = 1
    data: int = 8
    pipeline: int = 1
    ranks_per_host: int = 4
    steps: int = 20
    layers: int = 2
    microbatches: int = 2
    runs_ahead: bool = False
    """Hosts enqueue a whole step at once. Otherwise they wait for each call."""
    jitter: float = 0.01
    """The standard deviation of a rank's computing in a step, as a share of it."""
    variety: float = 0.003
    """The same between ranks, for the whole job."""
    pauses: float = 0.0
    """The chance that a rank pauses for a tenth of a step, as for garbage collection."""
    stages: tuple[float, ...] = ()
    """Each stage's computing, as a multiple of the usual."""
    late: dict[int, float] = field(default_factory=dict)
    """Ranks that lose this share of a healthy step, from the step `since` on."""
    slow_gpu: bool = False
    """They lose it in all their computing. Otherwise their host loses it before the step's first call."""
    since: int = 0
    checkpoint_every: int = 0
    """Rank 0 pauses for two steps this often, and all ranks make an extra call."""
    transfer_us: float = 5e3
    slow_data_group: float = 1.0
    """Transfers in the data group of rank 0 take this many times as long."""
    clock_spread_us: float = 0.0
    """Each host's clock is off by up to this much."""

    @property
    def size(self):
        return self.tensor * self.data * self.pipeline

    @cached_property
    def run(self):
        return _Run(self)

    @cached_property
    def healthy_step_us(self):
        calm = replace(self, late={}, checkpoint_every=0, slow_data_group=1.0, steps=5)
        return float(np.median(np.diff(calm.run.step_ends_us)))

    def tasks(self, basis):
        """`basis` is `enqueue` (a log), `completed` (dumps), `durations` (with timing) or `device`."""
        run = self.run
        columns = {name: np.concatenate([part[name] for part in run.parts]) for name in run.parts[0]}
        enqueued, start, end = (columns.pop(name) for name in ("enqueued", "start", "end"))
        rank = columns["rank"]
        clock_us = START_US + run.offsets_us[rank]
        columns |= {"datatype": np.full(len(rank), 7), "time_us": np.round(enqueued + clock_us)}
        if basis == "enqueue":
            columns["host"] = pa.array(self.hosts).take(rank)
        if basis in ("completed", "durations"):  # A watchdog looks about every 100 ms.
            phase_us = np.random.default_rng(self.seed).uniform(0, 1e5, self.size)[rank]
            columns["completed_us"] = np.ceil((end - phase_us) / 100_070) * 100_070 + phase_us + clock_us
        if basis in ("durations", "device"):
            columns["recorded_us"] = end - start
        if basis == "device":
            columns["start_us"] = start + clock_us
        columns["func"] = pa.array([func.name for func in Func]).take(columns["func"])
        columns["root"] = pa.array(columns["root"], mask=columns["root"] < 0)
        return pa.table(columns)

    @property
    def hosts(self):
        return [f"node{rank // self.ranks_per_host}" for rank in range(self.size)]

    def plan(self, basis, *, init_lines=True):
        plan = load(self.tasks(basis))._plan
        if basis != "enqueue" or not init_lines:
            return plan
        # The hosts finish setting up a communicator within some 10 ms of each other.
        noise_us = np.random.default_rng(self.seed).normal(0, 5e3, (3, self.size))
        hosts = np.arange(self.size) // self.ranks_per_host
        times_us = START_US + self.run.offsets_us + noise_us[:, hosts] - 1e6
        columns = {"rank": np.tile(np.arange(self.size), 3), "time_us": times_us.ravel()}
        columns["kind"], columns["count"] = ["init_complete"] * times_us.size, [1] * times_us.size
        columns["fields"] = [[("comm_id", f"0x{comm}")] for comm in range(3) for _ in range(self.size)]
        return replace(plan, events=make_table(EVENTS, columns))


class _Run:
    """Plays the job through. Times count from its start, and arrays have a value for each rank."""

    def __init__(self, job):
        self._job, self._random = job, np.random.default_rng(job.seed)
        self._host_us, self._gpu_us = np.zeros((2, job.size))
        self._ranks = np.arange(job.size).reshape(job.pipeline, job.data, job.tensor)
        self.parts, self.step_ends_us = [], []
        spread_us = self._random.uniform(-1, 1, job.size) * job.clock_spread_us
        self.offsets_us = spread_us[np.arange(job.size) // job.ranks_per_host]
        self._speed = self._random.normal(1, job.variety, job.size)
        self._speed *= np.repeat(job.stages or [1] * job.pipeline, job.data * job.tensor)
        self._late_us = np.zeros(job.size)
        for rank, share in job.late.items():
            self._late_us[rank] = share * job.healthy_step_us
        for step in range(job.steps):
            self._step(step)

    def _step(self, step):
        job, ranks, random = self._job, self._ranks, self._random
        late_us = self._late_us * (step >= job.since)
        self._work_us = STEP_US * self._speed + late_us * job.slow_gpu
        self._host_us += random.exponential(1e3, job.size) + late_us * (not job.slow_gpu)
        self._host_us += (random.random(job.size) < job.pauses) * STEP_US / 10
        if step == 0:  # warm-up
            self._host_us += random.uniform(1, 3, job.size) * STEP_US
        for stages in (range(job.pipeline), range(job.pipeline)[::-1]):
            for _ in range(job.microbatches):
                for stage, following in zip(stages, [*stages[1:], None], strict=True):
                    for _ in range(job.layers):
                        self._compute(ranks[stage].ravel(), 2 * job.microbatches * job.layers)
                        if job.tensor > 1:
                            self._collective(ranks[stage], 1 + stage * job.data, 1 << 20)
                    if following is not None:
                        self._message(stage, following)
        if job.data > 1:
            self._collective(ranks.swapaxes(1, 2).reshape(-1, job.data), 1 + job.size, 1 << 24)
        self._collective(ranks.reshape(1, -1), 0, 1)
        if job.checkpoint_every and step % job.checkpoint_every == job.checkpoint_every - 1:
            self._host_us = self._gpu_us + 2 * STEP_US * (np.arange(job.size) == 0)
            self._collective(ranks.reshape(1, -1), 0, 2)
        self._host_us = self._gpu_us.copy()
        self.step_ends_us.append(self._gpu_us[0])

    def _compute(self, ranks, pieces):
        noise = self._random.normal(1, self._job.jitter * np.sqrt(pieces), len(ranks))
        self._gpu_us[ranks] = (
            np.maximum(self._gpu_us, self._host_us)[ranks] + self._work_us[ranks] / pieces * noise
        )
        if self._job.runs_ahead:
            self._host_us[ranks] += STEP_US / 10 / pieces * self._random.normal(1, 0.03, len(ranks))
        else:
            self._host_us[ranks] = self._gpu_us[ranks]

    def _collective(self, members, first_comm, count):
        """Each row of `members` is a communicator."""
        comm, comm_rank = np.indices(members.shape)
        slowness = np.ones(len(members))
        slowness[0] = self._job.slow_data_group if count == 1 << 24 else 1
        self._call(
            members, slowness, comm + first_comm, comm_rank, members.shape[1], Func.AllReduce, count, -1
        )

    def _message(self, source, target):
        members = np.column_stack([self._ranks[source].ravel(), self._ranks[target].ravel()])
        comm = 1 + 2 * self._job.size + np.arange(len(members))[:, None]
        funcs, stages = [Func.Send, Func.Recv], [source, target]
        self._call(members, 1.0, comm, stages, self._job.pipeline, funcs, 1 << 18, stages[::-1])

    def _call(self, members, slowness, comm, comm_rank, nranks, func, count, root):
        self._host_us[members] += self._random.uniform(20, 60, members.shape)
        enqueued_us = self._host_us[members]
        start_us = np.maximum(self._gpu_us[members], enqueued_us)
        transfer_us = self._job.transfer_us * slowness * self._random.uniform(0.95, 1.05, len(members))
        end_us = (start_us.max(axis=1) + transfer_us)[:, None]
        self._gpu_us[members] = end_us
        if not self._job.runs_ahead:
            self._host_us[members] = end_us
        columns = {"rank": members, "comm": comm, "comm_rank": comm_rank, "nranks": nranks, "func": func}
        columns |= {"count": count, "root": root, "enqueued": enqueued_us, "start": start_us, "end": end_us}
        columns["group"] = len(self.parts)
        self.parts.append(
            {name: np.broadcast_to(value, members.shape).ravel() for name, value in columns.items()}
        )


def random_clocked(seed, *, most_ranks=1024, late=0.0):
    """A job of a random shape and temperament. With `late`, one rank adds that share to a step."""
    random = np.random.default_rng([seed, 1])
    while True:
        tensor, pipeline = (int(random.choice(sizes)) for sizes in ([1, 1, 2, 4, 8], [1, 1, 1, 2, 4, 8]))
        data = int(2 ** random.integers(1, 11))
        if 4 <= tensor * data * pipeline <= most_ranks:
            break
    steps = int(random.integers(16, 41))
    return Clocked(
        seed=seed,
        tensor=tensor,
        data=data,
        pipeline=pipeline,
        ranks_per_host=int(random.choice([2, 4, 8])),
        steps=steps,
        runs_ahead=bool(random.random() < 0.5),
        jitter=random.uniform(0.002, 0.01),
        pauses=random.choice([0, 0, 0.03]),
        stages=tuple(random.uniform(0.8, 1.3, pipeline)) if pipeline > 1 else (),
        late={int(random.integers(tensor * data * pipeline)): late} if late else {},
        slow_gpu=bool(random.random() < 0.5),
        since=int(random.choice([0, 0, steps // 2])),
        checkpoint_every=int(random.choice([0, 5, 10])),
        clock_spread_us=random.choice([0, 5e6]),
    )
