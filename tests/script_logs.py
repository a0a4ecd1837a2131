"""Logs of the small jobs of `tests.scripts`, with as much or as little identity as a test wants."""

import random

from rayreplay.collectives import Func, in_place_shift
from rayreplay.diagnose.plan import build_plan
from rayreplay.identify import identify
from tests import log_lines
from tests.scripts import call, recv, reduce, send


def rank_logs(scripts, comms=None, *, init=False, globalrank=False, who=None, run=0):
    """Each rank's lines. `who` gives a rank's `host:pid:tid [dev]`; `run` changes pids and ids."""
    comms = [list(members) for members in comms or [range(len(scripts))]]
    logs = []
    for rank, script in enumerate(scripts):
        prefix = who(rank) if who else f"node{rank // 8}:{1000 * run + 100 + rank}:1 [{rank % 8}]"
        pointers = [hex(0x5500000 + 0x10000 * rank + 0x10 * comm) for comm in range(len(comms))]
        lines = []
        for comm, members in enumerate(comms):
            if init and rank in members:
                line = log_lines.init(
                    prefix,
                    comm=pointers[comm],
                    rank=members.index(rank),
                    nranks=len(members),
                    fields=f"commId {0x1000 * (run + 1) + comm:#x}",
                )
                lines.append(line.replace("0 busId 1b000", f"{rank % 8} busId {rank % 8 + 1}b000"))
        for group in script:
            for task, made in enumerate(group if isinstance(group, list) else [group]):
                members = comms[made["comm"]]
                shift = in_place_shift(Func[made["func"]], made["count"], 7, members.index(rank))
                lines.append(
                    log_lines.call(
                        made["func"],
                        prefix,
                        send=hex(0x7F000000 + shift if made.get("in_place") else 0x6F000000),
                        recv="0x7f000000",
                        count=made["count"],
                        root=made.get("root") or 0,
                        comm=pointers[made["comm"]],
                        nranks=len(members),
                        tail=f" task {task} globalrank {members.index(rank)}" if globalrank else "",
                    )
                )
        logs.append(lines)
    return logs


def interleaved(logs, seed=0):
    turns = [rank for rank, lines in enumerate(logs) for _ in lines]
    random.Random(seed).shuffle(turns)
    pending = [iter(lines) for lines in logs]
    return [next(pending[rank]) for rank in turns]


def concatenated(logs):
    return [line for lines in logs for line in lines]


def identified(folder, lines, **options):
    return identify(log_lines.read_log(folder, *lines), **options)


def planned(folder, lines, **options):
    return build_plan(identified(folder, lines, **options))


def members(job):
    return job.communicators["ranks"].to_pylist()


def said(job, kind):
    """The text of all findings of a kind."""
    return " ".join(" ".join([f.message, *f.details]) for f in job.findings if f.kind == kind)


def one_f_one_b(tensor, data, stages, *, links):
    """Scripts and communicators of a 1F1B pipeline. With `links`, each pair of stages has its own."""
    size, width = tensor * data * stages, tensor * data
    comms, microbatches = {tuple(range(size)): 0}, stages + 2

    def comm(ranks):
        return comms.setdefault(tuple(ranks), len(comms))

    def message(way, rank, step):
        peer = rank + step * width
        if not 0 <= peer < size:
            return []
        ranks = sorted([rank, peer]) if links else list(range(rank % width, size, width))
        return [way(ranks.index(peer), 512, comm(ranks))]

    scripts = []
    for rank in range(size):
        first = rank - rank % width + rank % tensor
        compute = [reduce(64, comm(range(rank - rank % tensor, rank - rank % tensor + tensor)))]
        warm_up = stages - 1 - rank // width
        get, put = message(recv, rank, -1), message(send, rank, 1)
        get_back, put_back = message(recv, rank, 1), message(send, rank, -1)
        script = [reduce(1), *(get + compute + put) * warm_up, *get]
        for left in reversed(range(microbatches - warm_up)):
            script += [*compute, put + get_back, *compute, put_back + (get if left else [])]
        script += (get_back + compute + put_back) * warm_up
        script += [call("ReduceScatter", 4096, comm(range(first, first + width, tensor))), reduce(2)]
        scripts.append([group for group in script if group])
    return scripts, list(comms)
