"""Writes the logs, dumps and output of very large jobs, for check_speed.py.

tests/jobs simulates every call, which is too slow for 50 million. This job is simple enough to need no
simulation. It has tensor, pipeline and data parallelism, and one rank stops in the last step, just before its
gradients are reduced. Its data-parallel peers wait in that ReduceScatter, and all others in the AllReduce
after it.
"""

import pickle
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

GPUS_PER_HOST = 8
_TENSOR, _MICROBATCHES = 8, 2
_ACTIVATIONS, _PARAMETERS = 1 << 20, 1 << 18
_GROUPS = ("world", "tensor", "data", "pipeline")
_TORCH_NAMES = {
    "AllGather": "_all_gather_base",
    "ReduceScatter": "_reduce_scatter_base",
    "AllReduce": "all_reduce",
}
_FRAMES = [{"name": f"call_{n}", "filename": f"/opt/trainer/layer_{n}.py", "line": 7 * n} for n in range(20)]
_START_S = 1_798_000_000


class Call(NamedTuple):
    group: str
    func: str
    elements: int
    peer: int = 0


@dataclass(frozen=True)
class LargeJob:
    """`ranks` is a multiple of 64, and at least 128."""

    ranks: int
    steps: int = 2
    fails: bool = True
    stages: int = 8

    @property
    def culprit(self) -> int:
        return self.ranks * 5 // 8 + 3

    def members(self, group: str, rank: int) -> range:
        stage_size = self.ranks // self.stages
        stage_start, host_start = rank - rank % stage_size, rank - rank % _TENSOR
        return {
            "world": range(self.ranks),
            "tensor": range(host_start, host_start + _TENSOR),
            "data": range(stage_start + rank % _TENSOR, stage_start + stage_size, _TENSOR),
            "pipeline": range(rank % stage_size, self.ranks, stage_size),
        }[group]

    def calls(self, rank: int) -> list[Call]:
        step = _step(self.members("pipeline", rank).index(rank), self.stages)
        calls = [Call("world", "AllReduce", 1), *step * self.steps]
        if not self.fails:
            return calls
        never_made = 3 if rank == self.culprit else 2 if rank in self.members("data", self.culprit) else 1
        return calls[:-never_made]


@cache
def _step(stage: int, stages: int) -> list[Call]:
    layer = [Call("tensor", "AllGather", _ACTIVATIONS), Call("tensor", "ReduceScatter", _ACTIVATIONS)]

    def through(source: int, target: int) -> list[Call]:
        receive = [Call("pipeline", "Recv", _ACTIVATIONS, source)] * (0 <= source < stages)
        send = [Call("pipeline", "Send", _ACTIVATIONS, target)] * (0 <= target < stages)
        return [*receive, *layer, *send] * _MICROBATCHES

    return [
        *through(stage - 1, stage + 1),
        *through(stage + 1, stage - 1),
        Call("data", "ReduceScatter", _PARAMETERS + stage),
        Call("world", "AllReduce", 1),
        Call("data", "AllGather", _PARAMETERS + stage),
    ]


def _host(rank: int) -> str:
    return f"node-{rank // GPUS_PER_HOST:05d}"


def write_log(folder: Path, job: LargeJob, rank: int, *, timed: bool = False) -> None:
    """One rank's file, as NCCL 2.27 writes it with `NCCL_DEBUG_SUBSYS=INIT,COLL`."""
    rng, device = random.Random(rank), rank % GPUS_PER_HOST
    pid = 4000 + rank % 1000
    comms = {group: f"0x56{rng.getrandbits(36):09x}0" for group in _GROUPS}
    sizes = {group: len(job.members(group, rank)) for group in _GROUPS}
    lines = ["cudaDriverVersion 12090", "NCCL version 2.27.7+cuda12.9"]
    for number, group in enumerate(_GROUPS):
        members = job.members(group, rank)
        member = f"comm {comms[group]} rank {members.index(rank)}"
        gpu = f"nranks {len(members)} cudaDev {device} nvmlDev {device} busId {0x1B + 16 * device:x}000"
        split = f"parent {comms['world']} splitCount {number} color {10**6 + members[0]} key {rank}"
        made = (
            f"ncclCommSplit {member} {gpu} {split}"
            if number
            else f"ncclCommInitRankConfig {member} {gpu} commId 0x6c1f3a9be27d4058"
        )
        local = GPUS_PER_HOST if members.step == 1 else 1
        layout = f"nNodes {len(members) // local} localRanks {local} localRank {device % local} MNNVL 0"
        lines += [f"{made} - Init START", f"{member} nRanks {len(members)} {layout}"]
        lines += ["24 coll channels, 0 nvls channels, 32 p2p channels", f"{made} - Init COMPLETE"]
    launches = dict.fromkeys(_GROUPS, 0)
    for group, func, elements, peer in job.calls(rank):
        buffer = 0x7F0000000000 + (rng.getrandbits(20) << 12)
        send = "(nil)" if group == "pipeline" else hex(buffer + (1 << 36))
        lines.append(
            f"{func}: opCount {launches[group]:x} sendbuff {send} recvbuff {buffer:#x} count {elements} "
            f"datatype 9 op 0 root {peer} comm {comms[group]} [nranks={sizes[group]}] stream {comms[group]}"
        )
        launches[group] += group != "tensor"  # within one host NCCL leaves opCount at 0
    prefix = f"{_host(rank)}:{pid}:{pid} [{device}] NCCL INFO "
    with (folder / f"nccl.{_host(rank)}.{pid}.log").open("w") as file:
        for number, line in enumerate(lines):
            stamp = f"[{_START_S + job.steps * number / len(lines):.6f}] " if timed else ""
            file.write(f"{stamp}{prefix}{line}\n")


def write_dump(folder: Path, job: LargeJob, rank: int) -> None:
    """One rank's Flight Recorder dump, with stacks. Its last call is unfinished, except on the culprit."""
    members = {group: job.members(group, rank) for group in _GROUPS}
    names = {group: str(number * job.ranks + members[group][0]) for number, group in enumerate(_GROUPS)}
    descriptions = {group: "default_pg" if group == "world" else group for group in _GROUPS}
    calls, entries = job.calls(rank), []
    enqueued: Counter[str] = Counter()
    completed: Counter[str] = Counter()
    for number, (group, func, elements, peer) in enumerate(calls, 1):
        done = number < len(calls) or rank == job.culprit
        enqueued[group] += 1
        completed[group] += done
        p2p, size, own = group == "pipeline", len(members[group]), members[group].index(rank)
        name = _TORCH_NAMES.get(func) or (f"send {own}->{peer}" if func == "Send" else f"recv {own}<-{peer}")
        time_ns = _START_S * 10**9 + number * 10**6
        entry = {
            "frames": list(_FRAMES),
            "pg_id": _GROUPS.index(group),
            "process_group": (names[group], descriptions[group]),
            "collective_seq_id": 0 if p2p else enqueued[group],
            "p2p_seq_id": enqueued[group] if p2p else 0,
            "op_id": enqueued[group],
            "time_created_ns": time_ns,
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": time_ns + 1000 if done else None,
            "timeout_ms": 600_000,
            "state": "completed" if done else "scheduled",
            "retired": done,
        }
        tensors = {
            "input_sizes": [[elements * (size if func == "ReduceScatter" else 1)]],
            "output_sizes": [[elements * (size if func == "AllGather" else 1)]],
            "input_dtypes": ["BFloat16"],
            "output_dtypes": ["BFloat16"],
        }
        call = {"record_id": len(entries), "profiling_name": f"nccl:{name}", "is_p2p": p2p}
        entries.append(entry | tensors | call)
        if p2p:  # `batch_isend_irecv` ends with an entry of its own
            end = {"record_id": len(entries), "profiling_name": "nccl:coalesced", "is_p2p": False}
            entries.append(entry | {key: [] for key in tensors} | end | {"frames": list(_FRAMES)})
    config = {
        names[group]: {"name": names[group], "desc": descriptions[group], "ranks": _listed(members[group])}
        for group in _GROUPS
    }
    status = {
        str(number): {
            "last_enqueued_collective": enqueued[group],
            "last_started_collective": -1,
            "last_completed_collective": completed[group],
        }
        for number, group in enumerate(_GROUPS)
    }
    dump = {"version": "2.10", "entries": entries, "pg_config": config, "pg_status": status}
    (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump, protocol=2))


@cache
def _listed(ranks: range) -> str:
    return str(list(ranks))


def watchdog_lines(job: LargeJob) -> Iterator[str]:
    """What `srun -l` collects of a job without NCCL_DEBUG: all ranks time out, except for the culprit."""
    work = "WorkNCCL(SeqNum=900, OpType=ALLREDUCE, NumelIn=4096, NumelOut=4096, Timeout(ms)=600000)"
    for rank in range(job.ranks):
        yield f"{rank // GPUS_PER_HOST}: [rank{rank}]: starting at step 0\n"
    for rank in range(job.ranks):
        start = f"{rank // GPUS_PER_HOST}: [rank{rank}]:[E314 09:41:07.{rank:09d} ProcessGroupNCCL.cpp"
        group = f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
        if rank == job.culprit:
            yield (
                f"{start}:1914] {group} Received a dump signal due to a collective timeout from rank 0 and "
                "we will try our best to dump the debug info. Last enqueued NCCL work: 899, last completed "
                "NCCL work: 899.\n"
            )
            continue
        caught = (
            f"[Rank {rank}] Watchdog caught collective operation timeout: {work} ran for "
            f"{600_000 + rank % 97} milliseconds before timing out.\n"
        )
        yield f"{start}:629] {caught}"
        yield (
            f"{start}:2168] {group}  failure detected by watchdog at work sequence id: 900 PG status: "
            "last enqueued work: 900, last completed work: 899\n"
        )
        yield f"{start}:1895] {group} Process group watchdog thread terminated with exception: {caught}"


def program_lines(job: LargeJob, size: int) -> Iterator[str]:
    """About `size` bytes of a training script's own output, and then the culprit's traceback."""
    rng, step = random.Random(0), 0
    while size > 0:
        step += 1
        rank = step % job.ranks
        line = (
            f"{rank // GPUS_PER_HOST}: [rank{rank}]: 2026-03-14 09:{step // 60 % 60:02d}:{step % 60:02d} "
            f"INFO step {step} | loss {rng.random():.5f} | lr 3.0e-04 | tokens/s {rng.getrandbits(16)}\n"
        )
        size -= len(line)
        yield line
    label = f"{job.culprit // GPUS_PER_HOST}: [rank{job.culprit}]: "
    yield f"{label}Traceback (most recent call last):\n"
    yield f'{label}  File "/opt/trainer/train.py", line 88, in main\n'
    yield f'{label}    loss = model(batch["tokens"])\n'
    yield f"{label}KeyError: 'tokens'\n"
