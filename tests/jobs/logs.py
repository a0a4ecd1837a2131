"""A job's log, as its processes would print it."""

import random
from collections import Counter

from rayreplay.collectives import ITEM_BYTES, Func, Op
from rayreplay.diagnose.plan import build_plan
from rayreplay.identify import identify
from rayreplay.readers.read import read
from tests.jobs.dialects import Dialect

_GPUS_PER_HOST = 8

PREFIXES = {
    "none": "",
    "slurm": "{rank:>3}: ",
    "mpirun": "[1,{rank}]<stdout>:",
    "torchrun": "[default{device}]:",
    "pdsh": "{host}: ",
    "kubectl": "[pod/{host}/trainer] 2026-01-05T10:00:00.123456789Z ",
    "ray": "\x1b[36m(Worker pid={pid}, ip=10.0.0.7)\x1b[0m ",
    "timestamp": "[2026-01-05 10:00:00] ",
}


def log_text(job, dialect, *, seed=0, **options):
    """One file for the whole job, with the ranks' lines interleaved at random."""
    return "".join(interleaved(_lines_by_rank(job, dialect, seed=seed, **options), seed))


def process_logs(job, dialect, **options):
    """The text of each rank's own file."""
    return ["".join(lines) for lines in _lines_by_rank(job, dialect, **options)]


def plain_logs(job, *, init=False, globalrank=False, who=None, run=0, seed=None):
    """Each rank's lines, which say no more about who is who than a test asks for.

    `init` adds an `Init COMPLETE` line for each communicator, and `globalrank` adds RCCL's field of that
    name. Rank r has pid 100 + r, unless `who(r)` gives its `host:pid:tid [device]`. Another `run` has other
    pids, and other communicator ids unless it is given the same `seed`.
    """

    def in_launch_order(rank):
        return f"node{rank // _GPUS_PER_HOST}:{1000 * run + 100 + rank}:1 [{rank % _GPUS_PER_HOST}]"

    dialect = Dialect(26, "never", rccl=globalrank, init=init, terse=True)
    return _lines_by_rank(job, dialect, seed=run if seed is None else seed, who=who or in_launch_order)


def interleaved(logs, seed=0):
    """The lines of several logs, mixed at random. Each log's own lines keep their order."""
    turns = [rank for rank, lines in enumerate(logs) for _ in lines]
    random.Random(seed).shuffle(turns)
    pending = [iter(lines) for lines in logs]
    return [next(pending[rank]) for rank in turns]


def concatenated(logs):
    return [line for lines in logs for line in lines]


def identified(folder, lines, **options):
    """Write the lines to a file in `folder`, read it, and identify its ranks."""
    path = folder / "job.log"
    path.write_text("".join(lines))
    return identify(read([path]), **options)


def planned(folder, lines, **options):
    return build_plan(identified(folder, lines, **options))


def _lines_by_rank(job, dialect, **options):
    by_rank = [[] for _ in range(job.size)]
    for rank, line in records(job, dialect, **options):
        by_rank[rank].append(line)
    return by_rank


def records(job, dialect, *, seed=0, prefix="none", ranks_per_process=1, who=None):
    """(rank, line) in the order of the group calls, one at a time, for logs too large to hold."""
    rng = random.Random(seed)
    # Pids are out of order, and pids and pointers repeat from host to host, as they do in containers.
    pids = rng.sample(range(1000, 9000, 10), _GPUS_PER_HOST)
    printers = {}
    for rank in range(job.size):
        host, device = f"node{rank // _GPUS_PER_HOST + 1}", rank % _GPUS_PER_HOST
        pid, thread = pids[device // ranks_per_process], rank % ranks_per_process
        start = PREFIXES[prefix].format(rank=rank, device=device, host=host, pid=pid)
        start += who(rank) if who else f"{host}:{pid}:{pid + thread} [{device}]"
        # `who` may put any ranks in one process, so then no two ranks have a pointer in common.
        first_pointer = 0x55AA000000 + 0x100000 * (rank if who else thread)
        if rank not in job.absent:
            printers[rank] = _Printer(job, dialect, start, device, first_pointer, thread)
    if dialect.init and not dialect.terse and 0 in printers:
        yield 0, printers[0].info + dialect.banner() + "\n"
    ids = {}
    for number, comm in enumerate(job.comms):
        # Until 2.22 a child's id depends only on its parent and colour, so different splits share ids.
        key = ("color", comm.color) if dialect.is_split(comm) and dialect.minor <= 22 else number
        comm_id = ids.setdefault(key, rng.getrandbits(64))
        for comm_rank, rank in enumerate(comm.ranks):
            if rank in printers:
                for line in printers[rank].create(number, comm_rank, comm_id):
                    yield rank, line
    for rank, group in job.groups():
        for line in printers[rank].issue(group):
            yield rank, line


class _Printer:
    """One rank's lines. `start` is what they begin with, up to and including `[device]`."""

    def __init__(self, job, dialect, start, device, first_pointer, thread):
        self.job, self.dialect, self.device, self.first_pointer = job, dialect, device, first_pointer
        self.info, self.call = f"{start} NCCL INFO ", f"{start.rpartition(' ')[0]} NCCL CALL "
        self.pointers, self.comm_ranks, self.op_counts = {}, {}, Counter()
        self.first_stream = 0x55CC000000 + 0x1000 * thread

    def create(self, number, comm_rank, comm_id):
        """The lines that this rank prints as it joins a communicator."""
        comm, dialect = self.job.comms[number], self.dialect
        pointer = self.pointers[number] = self.first_pointer + 0x1000 * len(self.pointers)
        self.comm_ranks[number] = comm_rank
        if dialect.init:
            for message in dialect.init_messages(
                comm,
                pointer=pointer,
                parent=self.pointers.get(0),
                rank=comm_rank,
                device=self.device,
                comm_id=comm_id,
            ):
                yield f"{self.info}{message}\n"
        if dialect.call_lines:
            size = len(comm.ranks)
            if dialect.is_split(comm):
                arguments = (
                    f"{self.pointers[0]:#x}, {comm.color}, {comm_rank}, {pointer:#x}, {comm_rank}, {size}"
                )
                yield f"{self.call}ncclCommSplit({arguments})\n"
            else:
                arguments = f"{pointer:#x}, {size}, {comm_id:#x}, {comm_rank}, {self.device}"
                yield f"{self.call}ncclCommInitRank({arguments})\n"

    def issue(self, group):
        """The lines of one group. Until 2.23, each Send and Recv also logs a group of its own."""
        dialect, queued = self.dialect, Counter()
        lines = []
        for call in group:
            own = self.lines(dialect.as_logged(call), queued[call.comm])
            lines += self.grouped(own) if dialect.minor <= 23 and call.is_p2p else own
            queued[call.comm] += self.queues(call)
            self.op_counts[call.comm] += dialect.op_count == "call"
        for comm in queued:
            self.op_counts[comm] += dialect.op_count == "launch"
        return self.grouped(lines) if len(group) > 1 else lines

    def grouped(self, lines):
        if not self.dialect.call_lines:
            return lines
        return [f"{self.call}ncclGroupStart()\n", *lines, f"{self.call}ncclGroupEnd()\n"]

    def queues(self, call):
        """What the call adds to RCCL's `task`."""
        size = len(self.job.comms[call.comm].ranks)
        if call.func in (Func.Gather, Func.Scatter) and call.root == self.comm_ranks[call.comm]:
            return size + 1
        return 2 * size if call.func == Func.AllToAll else 1

    def buffers(self, call):
        """`sendbuff` and `recvbuff`. A Send, like a Recv, logs its buffer as `recvbuff`."""
        base, other = 0x7F0000000000, 0x7F8000000000
        if call.is_p2p:
            return 0, base
        if not call.in_place:
            return base, other
        own = base + self.comm_ranks[call.comm] * call.count * int(ITEM_BYTES[call.datatype])
        return {Func.AllGather: (own, base), Func.ReduceScatter: (base, own)}.get(call.func, (base, base))

    def lines(self, call, queued):
        dialect, pointer = self.dialect, self.pointers[call.comm]
        name = call.func.name.replace("AllToAll", "AlltoAll")
        send, recv = self.buffers(call)
        # A PreMulSum handle differs on every rank.
        op = 1_000_003 * (self.comm_ranks[call.comm] + 7) if call.op == Op.premulsum else int(call.op)
        root, datatype, stream = call.root, int(call.datatype), self.first_stream + 0x10 * call.stream
        acc = " acc (nil)" if dialect.rccl and dialect.minor >= 27 else ""
        tail = f" task {queued} globalrank {self.comm_ranks[call.comm]}" if dialect.has_tail else ""
        size, sendbuff = len(self.job.comms[call.comm].ranks), hex(send) if send else "(nil)"
        lines = [
            f"{self.info}{name}: opCount {self.op_counts[call.comm]:x} sendbuff {sendbuff} "
            f"recvbuff {recv:#x}{acc} count {call.count} datatype {datatype} op {op} root {root} "
            f"comm {pointer:#x} [nranks={size}] stream {stream:#x}{tail}\n"
        ]
        if dialect.call_lines:
            arguments = f"{send:x},{recv:x},{call.count},{datatype},{op},{root},{pointer:#x},{stream:#x}"
            lines.append(f"{self.call}nccl{name}({arguments})\n")
        return lines
