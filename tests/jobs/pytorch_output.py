"""What PyTorch, torchrun and Slurm print as a scenario's job runs and ends. The timeout is ten minutes."""

from datetime import datetime, timedelta
from typing import NamedTuple

from rayreplay.collectives import Func
from tests.jobs.scenarios import CRASHES

TIMEOUT_S = 600
_START = datetime(2026, 3, 14, 9, 0)
_TORCH = "/opt/venv/lib/python3.12/site-packages/torch"
_OP_TYPES = {
    "AllReduce": "ALLREDUCE",
    "AllGather": "_ALLGATHER_BASE",
    "ReduceScatter": "_REDUCE_SCATTER_BASE",
}
_OP_TYPES |= {"AllToAllv": "ALLTOALL_BASE", "Send/Recv": "COALESCED"}
_SIGNALS = {-6: "SIGABRT", -9: "SIGKILL", -15: "SIGTERM"}
_EXCEPTIONS = {
    "exception": "KeyError: 'attention_mask'",
    "oom": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.50 GiB. GPU 0 has a total "
    "capacity of 79.11 GiB of which 1.20 GiB is free.",
}


class Line(NamedTuple):
    time: float
    rank: int
    """The rank that printed it. For a launcher's line, the first rank of its host."""
    text: str
    role: str = "other"
    """`call` is a COLL line, `error` reports a failure, and `cause` belongs to the report of a crash."""


def work(program, group):
    """An operation as the watchdog describes it: OpType, NumelIn and NumelOut."""
    count, size = group.calls[0].count, len(program.members(group.comm))
    if group.name == "AllToAllv":
        sizes = [
            sum(each.count for each in group.calls if each.func == way) for way in (Func.Send, Func.Recv)
        ]
    elif group.name == "Send/Recv":
        sizes = [2**64 - 1] * 2
    else:
        sizes = [count * size if group.name == wide else count for wide in ("ReduceScatter", "AllGather")]
    return _OP_TYPES[group.name], *sizes


def job_output(scenario, rng):
    """The lines in no particular order."""
    return list(_Output(scenario, rng).lines())


class _Output:
    def __init__(self, scenario, rng):
        self.scenario, self.program, self.rng = scenario, scenario.program, rng
        self.end = max(time for each in scenario.progress for time in each.enqueue_times[-1:])

    def lines(self):
        scenario = self.scenario
        yield from self.training()
        if scenario.fault == "healthy":
            text = "Warning: WARNING: destroy_process_group() was not called before program exit, which can "
            text += "leak resources. (function operator())"
            yield self.logged(self.end + 1, 0, text, level="W", role="other")
        elif scenario.fault == "cancelled":
            yield from self.cancellation()
        else:
            for ranks in scenario.hosts():
                crashed = scenario.fault in CRASHES and scenario.culprit in ranks
                yield from self.crash(ranks) if crashed else self.hang(ranks)

    def training(self):
        if self.scenario.form == "watchdog":
            yield Line(0, 0, "NCCL version 2.21.5+cuda12.4")
        length = len(self.program.steps[0])
        for step, time in enumerate(self.scenario.progress[0].finish_times[length - 1 :: length]):
            yield Line(time, 0, f"step {step} | loss {4 / (step + 1):.4f}")
        if self.rng.random() < 0.25:
            rank = self.rng.randrange(self.scenario.size)
            caught = [
                "WARNING:data:cannot read a shard, trying the next",
                *_traceback("OSError: [Errno 5] I/O"),
            ]
            yield from (Line(0.001, rank, text) for text in caught)

    def cancellation(self):
        time = self.end + 0.1
        stamp = f"{_clock(time):%Y-%m-%dT%H:%M:%S}"
        yield Line(
            time, 0, f"slurmstepd: error: *** STEP 77.0 ON node1 CANCELLED AT {stamp} DUE TO TIME LIMIT ***"
        )
        for ranks in self.scenario.hosts():
            yield self.launcher(
                time, ranks, "W", "Received Signals.SIGTERM death signal, shutting down workers"
            )
            yield from self.terminations(time, ranks, ranks)
            error = (
                "torch.distributed.elastic.multiprocessing.api.SignalException: Process 1900 got signal: 15"
            )
            yield from (Line(time + 0.5, ranks[0], text) for text in _launcher_traceback(error))

    def crash(self, ranks):
        """The culprit dies, and its torchrun ends the other ranks of the host."""
        culprit, time = self.scenario.culprit, self.end + 0.1
        if self.scenario.fault == "kill":
            yield from self.summary(time + 0.1, ranks, {culprit: -9}, role="cause")
            return
        # PyTorch 2.2 does not yet put the rank before a traceback, so only torchrun says whose it is.
        old = self.scenario.torch == "2.2"
        for text in _traceback(_EXCEPTIONS[self.scenario.fault]):
            yield Line(time, culprit, text if old else f"[rank{culprit}]: {text}", "cause")
        yield from self.summary(time + 1, ranks, {culprit: 1}, role="cause" if old else "error")

    def hang(self, ranks):
        """The ranks of one host wait until they time out, or until they notice that a peer is gone."""
        scenario = self.scenario
        if scenario.fault in CRASHES and (
            noticing := [rank for rank in ranks if self.waits_for_crashed(rank)]
        ):
            for rank in noticing:
                yield from self.remote_error(rank)
            yield from self.summary(self.end + 5, ranks, dict.fromkeys(noticing, -6))
            return
        waiting = [rank for rank in ranks if scenario.progress[rank].waits]
        for rank in ranks:
            for pending in scenario.pending(rank).values():
                yield from self.timeout(rank, pending)
            if scenario.torch == "2.11" and scenario.fault not in CRASHES and self.is_running(rank):
                yield from self.dump_signal(rank)
        for rank in waiting:
            pending = next(iter(scenario.pending(rank).values()))
            yield from self.abort(
                self.end + TIMEOUT_S + 60, rank, pending, self.timeout_message(rank, pending)
            )
        if waiting:
            yield from self.summary(self.end + TIMEOUT_S + 62, ranks, dict.fromkeys(waiting, -6))

    def is_running(self, rank):
        """A rank that skipped a call may get to the end of its script and exit."""
        return self.scenario.progress[rank].waits or self.scenario.fault == "stop"

    def waits_for_crashed(self, rank):
        """Whether the rank is in an operation with the culprit, whose sockets have closed."""
        progress = self.scenario.progress[rank]
        return progress.waits and self.scenario.culprit in self.program.participants(
            rank, progress.script[progress.finished]
        )

    def remote_error(self, rank):
        scenario, time = self.scenario, self.end + self.rng.uniform(2, 3)
        pending = next(iter(scenario.pending(rank).values()))
        error = "NCCL error: remote process exited or there was a network error, NCCL version 2.21.5"
        closed = f"socketProgress: Connection closed by remote peer {scenario.host(scenario.culprit)}<40732>"
        if scenario.form == "logs":
            who = f"{scenario.host(rank)}:{scenario.pid(rank)}:2900 [{rank % scenario.ranks_per_host}]"
            yield Line(time, rank, f"{who} misc/socket.cc:50 NCCL WARN {closed}", "error")
        yield from self.abort(time, rank, pending, error)
        remote = "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
        yield from (
            Line(time, rank, text, "error") for text in (remote + "prematurely.", "Last error:", closed)
        )

    def timeout_message(self, rank, pending):
        op_type, numel_in, numel_out = work(self.program, pending.group)
        return (
            f"[Rank {self.program.members(pending.group.comm).index(rank)}] Watchdog caught collective "
            f"operation timeout: WorkNCCL(SeqNum={pending.sequence}, OpType={op_type}, NumelIn={numel_in}, "
            f"NumelOut={numel_out}, Timeout(ms)={TIMEOUT_S}000) ran for {TIMEOUT_S}0{rank % 90 + 10} "
            "milliseconds before timing out."
        )

    def timeout(self, rank, pending):
        time = pending.enqueue_time + TIMEOUT_S + self.rng.uniform(0, 0.1)
        yield self.logged(time, rank, self.timeout_message(rank, pending))
        tag, sequence = self.tag(rank, pending.group.comm), pending.sequence
        enqueued, completed = pending.last_enqueued, sequence - 1 or -1
        if self.scenario.torch == "2.4":
            text = f"{tag} Exception (either an error or timeout) detected by watchdog at work: {sequence}, "
            text += f"last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}."
            yield self.logged(time, rank, text)
        if self.scenario.torch == "2.11":
            text = f"{tag}  failure detected by watchdog at work sequence id: {sequence} PG status: "
            text += f"last enqueued work: {enqueued}, last completed work: {completed}"
            yield self.logged(time, rank, text)

    def dump_signal(self, rank):
        time, tag = self.end + TIMEOUT_S + self.rng.uniform(1, 2), self.tag(rank, 0)
        first = next(rank for rank, progress in enumerate(self.scenario.progress) if progress.waits)
        if rank != first:
            text = "Observed flight recorder dump signal from another rank via TCPStore."
            yield self.logged(time, rank, f"{tag} {text}")
        enqueued, finished = self.scenario.counters(rank)
        source = "this local rank" if rank == first else f" rank {first}"
        text = (
            f"{tag} Received a dump signal due to a collective timeout from {source} and we will try our "
            f"best to dump the debug info. Last enqueued NCCL work: {enqueued[0] or -1}, last completed "
            f"NCCL work: {finished[0] or -1}.This is most likely caused by incorrect usages of collectives"
        )
        yield self.logged(time, rank, text)

    def abort(self, time, rank, pending, error):
        comm_rank = self.program.members(pending.group.comm).index(rank)
        text = f"[Rank {comm_rank}] To avoid data inconsistency, we are taking the entire process down."
        yield self.logged(time, rank, text)
        thread = "NCCL" if self.scenario.torch == "2.2" else "Process group"
        tag = self.tag(rank, pending.group.comm)
        yield self.logged(time, rank, f"{tag} {thread} watchdog thread terminated with exception: {error}")

    def tag(self, rank, comm):
        kind, members = self.program.comms[comm]
        local, comm_rank = self.program.comms_of(rank).index(comm), members.index(rank)
        description = f"{kind.upper()}_GROUP" if comm else "default_pg"
        return {
            "2.2": f"[Rank {comm_rank}]",
            "2.4": f"[PG {local} Rank {comm_rank}]" if comm else f"[PG 0 (default_pg) Rank {comm_rank}]",
            "2.11": f"[PG ID {local} PG GUID {comm}({description}) Rank {comm_rank}]",
        }[self.scenario.torch]

    def logged(self, time, rank, text, level="E", role="error"):
        """A line of PyTorch's C++ logger."""
        stamp = "" if self.scenario.torch == "2.2" else f"{_clock(time):%m%d %H:%M:%S.%f}000"
        return Line(time, rank, f"[rank{rank}]:[{level}{stamp} ProcessGroupNCCL.cpp:689] {text}", role)

    def launcher(self, time, ranks, level, text, role="other"):
        source = "torch/distributed/elastic/multiprocessing/api.py:869"
        return Line(time, ranks[0], f"{level}{_clock(time):%m%d %H:%M:%S.%f} 1900 {source}] {text}", role)

    def terminations(self, time, ranks, running):
        for rank in running:
            text = f"Sending process {self.scenario.pid(rank)} closing signal SIGTERM"
            yield self.launcher(time, ranks, "W", text)

    def summary(self, time, ranks, exit_codes, role="error"):
        """What torchrun prints when some of its workers have ended with these codes."""
        scenario = self.scenario
        running = [rank for rank in ranks if rank not in exit_codes]
        yield from self.terminations(time, ranks, running)
        first, *others = exit_codes
        text = f"failed (exitcode: {exit_codes[first]}) local_rank: {first - ranks[0]} "
        yield self.launcher(time, ranks, "E", text + f"(pid: {scenario.pid(first)}) of binary: python", role)
        if scenario.torch == "2.11":
            others, exit_codes = others + running, exit_codes | dict.fromkeys(running, -15)
        texts = _launcher_traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        texts += [
            "=" * 60,
            "train.py FAILED",
            "-" * 60,
            "Failures:",
            *["  <NO_OTHER_FAILURES>"] * (not others),
        ]
        for number, rank in enumerate(others, 1):
            texts += self.failure(number, time, rank, exit_codes[rank])
        texts += ["-" * 60, "Root Cause (first observed failure):"]
        texts += [*self.failure(0, time, first, exit_codes[first]), "=" * 60]
        yield from (Line(time, ranks[0], text, role) for text in texts)

    def failure(self, number, time, rank, code):
        scenario, pid = self.scenario, self.scenario.pid(rank)
        ending = "To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html"
        if code < 0:
            ending = f"Signal {-code} ({_SIGNALS[code]}) received by PID {pid}"
        return [
            f"[{number}]:",
            f"  time      : {_clock(time):%Y-%m-%d_%H:%M:%S}",
            f"  host      : {scenario.host(rank)}",
            f"  rank      : {rank} (local_rank: {rank % scenario.ranks_per_host})",
            f"  exitcode  : {code} (pid: {pid})",
            "  error_file: <N/A>",
            f"  traceback : {ending}",
        ]


def _clock(time):
    return _START + timedelta(seconds=time)


def _traceback(error):
    frame = ['  File "/workspace/train.py", line 88, in <module>', "    loss = step(next(batches))"]
    return ["Traceback (most recent call last):", *frame, error]


def _launcher_traceback(error):
    frame = [f'  File "{_TORCH}/distributed/run.py", line 981, in run', "    elastic_launch("]
    return ["Traceback (most recent call last):", *frame, error]
