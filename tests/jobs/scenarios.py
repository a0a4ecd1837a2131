"""Seeded scenarios: a job's shape, its fault, how far each rank got, and what becomes of its output."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from tests.jobs.simulation import Group, Program, Progress, Shape, altered, simulate

WRONG_CALLS = ("skip", "extra", "count", "swap")
CRASHES = ("exception", "kill", "oom")
SOUND = ("healthy", "cancelled")

# Each of these maps a choice to its weight.
_FAULTS = {"stop": 20} | dict.fromkeys(WRONG_CALLS, 10) | dict.fromkeys(CRASHES, 7) | dict.fromkeys(SOUND, 10)
_FORMS = {"calls": 22, "logs": 23, "dumps": 30, "watchdog": 25}
_DAMAGE = {"none": 52, "lost": 14, "no_start": 14, "no_end": 10, "torn": 10}
_SIZES = {(4, 16): 58, (17, 64): 30, (65, 256): 9, (257, 1023): 1.5, (1024, 1024): 1.5}
_AHEAD = {0: 5, 1: 1, 2: 1, 6: 2, 20: 1}
_DIALECTS = ["nccl-2.18", "nccl-2.21", "nccl-2.23", "nccl-2.24", "nccl-2.28", "nccl-2.32", "rccl-2.22"]


class Pending(NamedTuple):
    """The first unfinished operation of a rank in one process group, with that group's counters."""

    group: Group
    sequence: int
    last_enqueued: int
    enqueue_time: float


@dataclass
class Scenario:
    seed: int
    fault: str
    form: str
    """`calls` is NCCL's own files with INIT and COLL lines. `watchdog` is the job's output without those
    lines, `logs` is both in one stream, and `dumps` is the Flight Recorder."""
    damage: str
    """`lost` drops a file or a host, `no_start` and `no_end` cut the output, and `torn` cuts some lines."""
    program: Program
    ahead: int
    ranks_per_host: int
    dialect: str
    torch: str
    progress: list[Progress]
    faulty_step: int = 0
    """From 0, so also the number of healthy steps before it."""
    culprit: int | None = None
    deviation: int = 0
    """The index of the first of the culprit's groups that is not as the program has it."""

    @property
    def size(self):
        return self.program.shape.size

    def host_number(self, rank):
        return rank // self.ranks_per_host

    def host(self, rank):
        return f"node{self.host_number(rank) + 1}"

    def pid(self, rank):
        """Pids repeat from host to host, as they do in containers."""
        return 2000 + 10 * (self.host_number(rank) % 3) + rank % self.ranks_per_host

    def hosts(self):
        """The ranks of each host."""
        ranks = range(self.size)
        return [ranks[first : first + self.ranks_per_host] for first in ranks[:: self.ranks_per_host]]

    def counters(self, rank):
        """For each process group, how many operations the rank has enqueued, and how many finished."""
        progress = self.progress[rank]
        comms = [group.comm for group in progress.enqueued]
        return Counter(comms), Counter(comms[: progress.finished])

    def pending(self, rank):
        """By communicator. PyTorch has a watchdog for each process group, so each of these times out."""
        progress, found = self.progress[rank], {}
        enqueued, finished = self.counters(rank)
        for at in range(progress.finished, len(progress.enqueue_times)):
            group = progress.script[at]
            pending = Pending(
                group, finished[group.comm] + 1, enqueued[group.comm], progress.enqueue_times[at]
            )
            found.setdefault(group.comm, pending)
        return found

    def __str__(self):
        shape = self.program.shape
        text = (
            f"{self.fault}, as {self.form}, damage {self.damage}; {self.size} ranks (tensor {shape.tensor}, "
            f"data {shape.data}, expert {shape.expert}, stages {shape.stages}), {self.ahead} ahead"
        )
        if self.culprit is None:
            return text
        step = self.program.steps[self.culprit]
        due = step[self.deviation % len(step)]
        kind = self.program.comms[due.comm][0]
        return f"{text}; rank {self.culprit} at the {kind} {due.name} of step {self.faulty_step}"


def scenario(seed):
    rng = random.Random(seed)
    fault, form, damage = _draw_kind(rng)
    program = Program(_draw_shape(rng))
    size = program.shape.size
    made = Scenario(
        seed=seed,
        fault=fault,
        form=form,
        damage=damage,
        program=program,
        ahead=_draw(rng, _AHEAD),
        ranks_per_host=8 if size > 32 else rng.choice([each for each in (2, 4, 8) if each < size]),
        dialect=rng.choice(_DIALECTS),
        torch=rng.choice(["2.2", "2.4", "2.11", "2.11"]),
        progress=[],
        faulty_step=1 if size > 256 else rng.choice([1, 2, 2, 3]),
    )
    scripts = [step * (made.faulty_step + 2) for step in program.steps]
    if fault in SOUND:
        made.progress = simulate(program, scripts, made.ahead, rng)
    else:
        _plant(made, scripts, rng)
    if fault == "cancelled":
        time = rng.uniform(0.4, 0.9) * made.progress[0].finish_times[-1]
        made.progress = [progress.until(time) for progress in made.progress]
    return made


def kind_of(seed):
    """The fault, the form and the damage of a scenario, without the cost of running it."""
    return _draw_kind(random.Random(seed))


def shape_of(seed):
    rng = random.Random(seed)
    _draw_kind(rng)
    return _draw_shape(rng)


def _draw(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _draw_kind(rng):
    """A fault, a form and a kind of damage that can occur together."""
    fault = _draw(rng, _FAULTS)
    while True:
        form, damage = _draw(rng, _FORMS), _draw(rng, _DAMAGE)
        # Only the launcher says that a job was cancelled. Without its lines, the job would look hung.
        if fault == "cancelled" and form in ("calls", "dumps"):
            continue
        # In calls alone, a crash is the same input as a stop.
        if fault in CRASHES and form == "calls":
            continue
        # The end is cut after the first error, so there has to be one.
        if damage == "no_end" and (fault in SOUND or form in ("calls", "dumps")):
            continue
        if not (damage == "torn" and form == "dumps"):
            return fault, form, damage


def _draw_shape(rng):
    least, most = _draw(rng, _SIZES)
    while True:
        tensor, stages = rng.choice([1, 2, 2, 4, 8]), rng.choice([1, 1, 2, 3, 4, 8, 16])
        data = rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 16, 32, 64])
        if least <= tensor * data * stages <= most:
            break
    return Shape(
        tensor,
        data,
        stages,
        expert=rng.choice([1, 1, *(size for size in (2, 4) if data % size == 0)]),
        microbatches=2 if most > 256 else rng.choice([1, 2, 3, 4]),
        sequence_parallel=rng.random() < 0.5,
        sharded=rng.random() < 0.5,
    )


def _plant(made, scripts, rng):
    """Plant the fault at random places until it hangs the job. Swapping two equal calls would not."""
    program = made.program
    for _ in range(20):
        culprit = rng.randrange(made.size)
        step, healthy = program.steps[culprit], scripts[culprit]
        # The communicator is drawn first, or nearly every fault would be in the layers.
        comm = rng.choice(program.comms_of(culprit))
        at = rng.choice([at for at, group in enumerate(step) if group.comm == comm])
        extra_comm = rng.choice(
            [comm for comm in program.comms_of(culprit) if _has_collectives(program, comm)]
        )
        faulty = altered(healthy, made.faulty_step * len(step) + at, made.fault, extra_comm)
        if faulty == healthy:
            continue
        made.progress = simulate(
            program, [*scripts[:culprit], faulty, *scripts[culprit + 1 :]], made.ahead, rng
        )
        if any(progress.waits for progress in made.progress):
            made.culprit = culprit
            made.deviation = next(at for at, (a, b) in enumerate(zip_longest(faulty, healthy)) if a != b)
            return
    # No swap hangs a job in which every call is the same.
    made.fault = "stop"
    _plant(made, scripts, rng)


def _has_collectives(program, comm):
    return program.comms[comm][0] in ("world", "tensor", "data")
