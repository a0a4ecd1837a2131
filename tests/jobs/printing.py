"""A job's log, as its processes would print it."""

import random
from collections import Counter

from rayreplay.collectives import ITEM_BYTES, Op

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


def log_text(job, dialect, *, seed=0, prefix="none", ranks_per_process=1):
    """One file for the whole job, with the ranks' lines interleaved at random."""
    by_rank = [[] for _ in range(job.size)]
    for rank, line in records(job, dialect, seed=seed, prefix=prefix, ranks_per_process=ranks_per_process):
        by_rank[rank].append(line)
    turns = [rank for rank, lines in enumerate(by_rank) for _ in lines]
    random.Random(seed).shuffle(turns)
    pending = [iter(lines) for lines in by_rank]
    return "".join(next(pending[rank]) for rank in turns)


def process_logs(job, dialect, **options):
    """The text of each rank's own file."""
    by_rank = [[] for _ in range(job.size)]
    for rank, line in records(job, dialect, **options):
        by_rank[rank].append(line)
    return ["".join(lines) for lines in by_rank]


def records(job, dialect, *, seed=0, prefix="none", ranks_per_process=1):
    """(rank, line) in the order of the group calls, one at a time, for logs too large to hold."""
    rng = random.Random(seed)
    # Pids are out of order, and pids and pointers repeat from host to host, as they do in containers.
    pids = rng.sample(range(1000, 9000, 10), _GPUS_PER_HOST)
    ranks = [
        _Rank(job, dialect, rank, pids[rank % _GPUS_PER_HOST // ranks_per_process], ranks_per_process, prefix)
        for rank in range(job.size)
    ]
    if dialect.init:
        yield 0, ranks[0].info + dialect.banner() + "\n"
    ids = {}
    for number, comm in enumerate(job.comms):
        # Until 2.22 a child's id depends only on its parent and colour, so different splits share ids.
        key = ("color", comm.color) if dialect.is_split(comm) and dialect.minor <= 22 else number
        comm_id = ids.setdefault(key, rng.getrandbits(64))
        for comm_rank, rank in enumerate(comm.ranks):
            for line in ranks[rank].create(number, comm_rank, comm_id):
                yield rank, line
    for group in job.group_calls:
        for rank, bracket in group.brackets.items():
            for line in ranks[rank].issue(bracket):
                yield rank, line


class _Rank:
    def __init__(self, job, dialect, rank, pid, ranks_per_process, prefix):
        self.job, self.dialect = job, dialect
        self.device, self.thread = rank % _GPUS_PER_HOST, rank % ranks_per_process
        host = f"node{rank // _GPUS_PER_HOST + 1}"
        start = PREFIXES[prefix].format(rank=rank, device=self.device, host=host, pid=pid)
        start += f"{host}:{pid}:{pid + self.thread}"
        self.info, self.call = f"{start} [{self.device}] NCCL INFO ", f"{start} NCCL CALL "
        self.pointers, self.comm_ranks, self.op_counts = {}, {}, Counter()
        self.stream = 0x55CC000000 + 0x1000 * self.thread

    def create(self, number, comm_rank, comm_id):
        comm, dialect = self.job.comms[number], self.dialect
        pointer = self.pointers[number] = 0x55AA000000 + 0x100000 * self.thread + 0x1000 * comm.split
        self.comm_ranks[number] = comm_rank
        if dialect.init:
            for message in dialect.init_messages(
                comm,
                pointer=pointer,
                parent=self.pointers[0],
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

    def issue(self, bracket):
        dialect, queued = self.dialect, Counter()
        lines = []
        for call in bracket:
            own = self.lines(dialect.as_logged(call), queued[call.comm])
            lines += self.grouped(own) if dialect.minor <= 23 and call.func in ("Send", "Recv") else own
            queued[call.comm] += self.queues(call)
            self.op_counts[call.comm] += dialect.op_count == "call"
        for comm in queued:
            self.op_counts[comm] += dialect.op_count == "launch"
        return self.grouped(lines) if len(bracket) > 1 else lines

    def grouped(self, lines):
        if not self.dialect.call_lines:
            return lines
        return [f"{self.call}ncclGroupStart()\n", *lines, f"{self.call}ncclGroupEnd()\n"]

    def queues(self, call):
        """What the call adds to RCCL's `task`."""
        size = len(self.job.comms[call.comm].ranks)
        if call.func in ("Gather", "Scatter") and call.root == self.comm_ranks[call.comm]:
            return size + 1
        return 2 * size if call.func == "AllToAll" else 1

    def buffers(self, call):
        base, other = 0x7F0000000000, 0x7F8000000000
        if call.func in ("Send", "Recv"):
            return 0, base
        if not call.in_place:
            return base, other
        own = base + self.comm_ranks[call.comm] * call.count * int(ITEM_BYTES[call.datatype])
        return {"AllGather": (own, base), "ReduceScatter": (base, own)}.get(call.func, (base, base))

    def lines(self, call, queued):
        dialect, pointer = self.dialect, self.pointers[call.comm]
        name = call.func.replace("AllToAll", "AlltoAll")
        send, recv = self.buffers(call)
        # A PreMulSum handle differs on every rank.
        op = 1_000_003 * (self.comm_ranks[call.comm] + 7) if call.op == Op.premulsum else int(call.op or 0)
        root, datatype = call.root or 0, int(call.datatype)
        acc = " acc (nil)" if dialect.rccl and dialect.minor >= 27 else ""
        tail = f" task {queued} globalrank {self.comm_ranks[call.comm]}" if dialect.has_tail else ""
        size, sendbuff = len(self.job.comms[call.comm].ranks), hex(send) if send else "(nil)"
        lines = [
            f"{self.info}{name}: opCount {self.op_counts[call.comm]:x} sendbuff {sendbuff} "
            f"recvbuff {recv:#x}{acc} count {call.count} datatype {datatype} op {op} root {root} "
            f"comm {pointer:#x} [nranks={size}] stream {self.stream:#x}{tail}\n"
        ]
        if dialect.call_lines:
            arguments = f"{send:x},{recv:x},{call.count},{datatype},{op},{root},{pointer:#x},{self.stream:#x}"
            lines.append(f"{self.call}nccl{name}({arguments})\n")
        return lines
