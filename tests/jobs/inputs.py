"""Write a scenario's output, damage it, and say what the files then suffice to show.

`Truth` is worked out from what was planted and what was written. No answer of rayreplay's enters into it.
"""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.jobs.dialects import DIALECTS
from tests.jobs.flight_recorder import Dump, dump_group
from tests.jobs.logs import records
from tests.jobs.model import Comm, GroupCall, Job
from tests.jobs.pytorch_output import Line, job_output, work
from tests.jobs.scenarios import CRASHES, SOUND, WRONG_CALLS
from tests.jobs.scoring import Truth

_CAUSES = {"stop": ["stalled"], "count": ["mismatch"], "exception": ["exception"], "kill": ["killed"]}
_CAUSES |= {"oom": ["out_of_memory"]} | dict.fromkeys(("skip", "extra", "swap"), ("mismatch", "deadlock"))


@dataclass
class _Written:
    """What is left of the output after the damage."""

    incomplete: set[int] = field(default_factory=set)
    """Ranks that lost some of what they wrote from the faulty step on."""
    earlier_steps: int = 0
    """How many whole steps of the culprit precede the faulty one."""
    has_init_lines: bool = True
    has_cause: bool = False
    """The report of the crash is there, whole."""
    has_error: bool = False


def write_input(scenario, folder):
    """Write the scenario's files into `folder`, which must exist. Returns its `Truth`."""
    rng = random.Random(f"output {scenario.seed}")
    written = (_write_dumps if scenario.form == "dumps" else _write_text)(scenario, folder, rng)
    if scenario.fault in SOUND:
        return Truth("no_fault" if scenario.fault == "healthy" else "stopped")
    suffices = _suffices(scenario, written)
    return Truth(
        "failed",
        causes=tuple(_CAUSES[scenario.fault]),
        ranks=frozenset([scenario.culprit]),
        hosts=frozenset([scenario.host(scenario.culprit)]),
        names="rank" if suffices else "nobody",
        shows_outcome=suffices or written.has_error or scenario.damage == "none",
    )


def _suffices(scenario, written):
    """Whether the files single out the culprit. docs/accuracy.md states this rule in words."""
    if scenario.fault in CRASHES:
        return written.has_cause
    if scenario.form != "watchdog" and _calls_suffice(scenario, written):
        return True
    return scenario.form in ("watchdog", "logs") and _watchdog_suffices(scenario, written)


def _calls_suffice(scenario, written):
    program, culprit, at = scenario.program, scenario.culprit, scenario.deviation
    step, progress = program.steps[culprit], scenario.progress[culprit]
    nearby = [step[at % len(step)], *progress.enqueued[at - 1 : progress.finished + 1]]
    involved = {rank for group in nearby for rank in program.participants(culprit, group)}
    if not written.has_init_lines or involved & written.incomplete:
        return False
    if scenario.fault not in WRONG_CALLS:
        return True
    stage = program.shape.stage_of(culprit)
    witnesses = [
        rank
        for rank, other in enumerate(scenario.progress)
        if rank != culprit and program.shape.stage_of(rank) == stage
        if rank not in written.incomplete and len(other.enqueue_times) > at
    ]
    # Each pair of experts exchanges another amount, so no other rank shows which amount was due.
    comparable = not (scenario.fault == "count" and step[at % len(step)].name == "AllToAllv")
    return written.earlier_steps >= 2 or (comparable and len(witnesses) >= 2)


def _watchdog_suffices(scenario, written):
    culprit = scenario.culprit
    if written.incomplete:
        return False
    if scenario.fault == "stop":
        others_wait = all(each.waits for rank, each in enumerate(scenario.progress) if rank != culprit)
        # Before dump signals, the culprit prints nothing. It is missed only if a higher rank shows the gap.
        # Its silence counts only if a neighbour shows that the host's output goes on.
        is_missed = culprit < scenario.size - 1 and len(scenario.hosts()[scenario.host_number(culprit)]) > 1
        return others_wait and (scenario.torch == "2.11" or is_missed)
    # Only recent lines name the process group, without which two timeouts cannot be compared.
    return scenario.torch == "2.11" and any(
        _is_outvoted(scenario, own) for own in scenario.pending(culprit).values()
    )


def _is_outvoted(scenario, own):
    """Whether two or more ranks time out in another collective than the culprit's `own`, at its number."""
    program, comm = scenario.program, own.group.comm
    if own.group.calls[0].is_p2p:
        return False
    others = [scenario.pending(rank).get(comm) for rank in program.members(comm) if rank != scenario.culprit]
    works = [work(program, other.group) for other in others if other and other.sequence == own.sequence]
    return len(works) >= 2 and len(set(works)) == 1 and works[0] != work(program, own.group)


def _write_dumps(scenario, folder, rng):
    program, absent = scenario.program, set()
    if scenario.fault in CRASHES:
        absent.update(scenario.hosts()[scenario.host_number(scenario.culprit)])
    if scenario.damage == "lost":
        absent.update(_lost_ranks(scenario, rng, whole_host=rng.random() < 0.5))
    if len(absent) == scenario.size:
        absent = {scenario.culprit}
    dumps = [_dump(scenario, rank) for rank in range(scenario.size)]
    written = _Written(
        set(absent),
        scenario.faulty_step,
        has_error=all(each.waits for rank, each in enumerate(scenario.progress) if rank not in absent),
    )
    # Without its start, a dump is a ring buffer that has wrapped around.
    ring_size = rng.randint(8, max(9, len(dumps[0].entries) - 1)) if scenario.damage == "no_start" else None
    for rank, dump in enumerate(dumps):
        if rank not in absent:
            dump.write(folder, last=ring_size)
        overwritten = _steps_overwritten(program.steps[rank], dump, ring_size) if ring_size else 0
        if overwritten > scenario.faulty_step:
            written.incomplete.add(rank)
        if rank == scenario.culprit:
            written.earlier_steps -= overwritten
    return written


def _steps_overwritten(step, dump, ring_size):
    """How many steps have lost entries. A batch of messages has an entry for each, and one for itself."""
    entries_per_step = sum(len(group.calls) + 1 if group.name == "Send/Recv" else 1 for group in step)
    return math.ceil(max(0, len(dump.entries) - ring_size) / entries_per_step)


def _dump(scenario, rank):
    program, progress = scenario.program, scenario.progress[rank]
    dump = Dump(rank, {str(comm): program.members(comm) for comm in program.comms_of(rank)})
    operations = Counter()
    for at, (group, time) in enumerate(zip(progress.script, progress.enqueue_times, strict=False)):
        first = len(dump.entries)
        dump_group(dump, group.name, group.calls, done=at < progress.finished)
        for entry in dump.entries[first:]:
            entry["time_created_ns"] = 1_773_478_800 * 10**9 + round(time * 1e9)
            operations[group.comm] += entry["profiling_name"] != "nccl:coalesced"
            entry |= {"op_id": operations[group.comm], "timeout_ms": 600_000, "frames": []}
    return dump


def _lost_ranks(scenario, rng, *, whole_host):
    """In a third of the failed jobs, what is lost is the culprit's output."""
    rank = rng.randrange(scenario.size)
    if scenario.culprit is not None and rng.random() < 1 / 3:
        rank = scenario.culprit
    return scenario.hosts()[scenario.host_number(rank)] if whole_host else [rank]


def _write_text(scenario, folder, rng):
    lines = [] if scenario.form == "watchdog" else _nccl_lines(scenario)
    lines += [] if scenario.form == "calls" else job_output(scenario, rng)
    lines.sort(key=lambda line: line.time)
    layout = rng.choice(["ranks", "one"] if scenario.form == "calls" else ["hosts", "one", "labelled"])
    left = _damaged(scenario, lines, layout, rng)
    files = defaultdict(list)
    for line in filter(None, left):
        host = scenario.host(line.rank)
        name = {"ranks": f"nccl.{host}.{scenario.pid(line.rank)}.log", "hosts": f"{host}.log"}
        label = f"{scenario.host_number(line.rank)}: " if layout == "labelled" else ""
        files[name.get(layout, "slurm-77.out")].append(f"{label}{line.text}\n")
    for name, texts in files.items():
        (folder / name).write_text("".join(texts))
    gone = [line for line, kept in zip(lines, left, strict=True) if kept is not line]
    return _Written(
        incomplete={line.rank for line in gone if line.time >= _faulty_step_start(scenario, line.rank)},
        earlier_steps=0 if any(line.rank == scenario.culprit for line in gone) else scenario.faulty_step,
        has_init_lines=scenario.damage != "no_start",
        has_cause=not any(line.role == "cause" for line in gone),
        has_error=any(
            line.role in ("error", "cause") and kept is line for line, kept in zip(lines, left, strict=True)
        ),
    )


def _faulty_step_start(scenario, rank):
    """When the rank enqueued the last group before the faulty step, or its last one if it hung sooner."""
    groups_before = scenario.faulty_step * len(scenario.program.steps[rank])
    return scenario.progress[rank].enqueue_times[:groups_before][-1]


def _damaged(scenario, lines, layout, rng):
    """For each line, the line itself, what is left of it, or None."""
    left = list(lines)
    errors = [at for at, line in enumerate(lines) if line.role in ("error", "cause")]
    if scenario.damage == "lost":
        lost = _lost_ranks(scenario, rng, whole_host=layout != "ranks")
        kept = [None if line.rank in lost else line for line in lines]
        left = kept if any(kept) else left
    elif scenario.damage == "no_start":
        # The launcher's lines of a cancelled job stay, since nothing else tells it from a hung one.
        stops = [at for at, line in enumerate(lines) if "CANCELLED" in line.text]
        start = rng.randint(1, stops[0] if stops else max(1, len(lines) * 9 // 10))
        left[:start] = [None] * start
    elif scenario.damage == "no_end":
        end = rng.randint(errors[0] + 1, len(lines))
        left[end:] = [None] * (len(lines) - end)
    elif scenario.damage == "torn":
        candidates = [at for at, line in enumerate(lines) if line.role != "other"]
        for at in rng.sample(candidates, min(3, len(candidates))):
            left[at] = lines[at]._replace(text=lines[at].text[: rng.randrange(len(lines[at].text))])
    return left


def _nccl_lines(scenario):
    """The INIT and COLL lines, each at the time when its call was enqueued."""
    program = scenario.program
    comms = [Comm(tuple(members), program.KINDS.index(kind), members[0]) for kind, members in program.comms]
    job, times = Job(scenario.size, comms), []
    for rank, progress in enumerate(scenario.progress):
        job.group_calls += [GroupCall(None, {rank: group.calls}) for group in progress.enqueued]
        pairs = zip(progress.script, progress.enqueue_times, strict=False)
        times.append(iter([time for group, time in pairs for _ in group.calls]))

    def who(rank):
        pid = scenario.pid(rank)
        return f"{scenario.host(rank)}:{pid}:{pid} [{rank % scenario.ranks_per_host}]"

    return [
        Line(next(times[rank]), rank, text[:-1], "call") if "opCount" in text else Line(-1, rank, text[:-1])
        for rank, text in records(job, DIALECTS[scenario.dialect], seed=scenario.seed, who=who)
        if " nNodes 1 " not in text  # these jobs have several hosts
    ]
