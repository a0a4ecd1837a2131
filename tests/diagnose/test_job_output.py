"""Verdicts on small written outputs, each with one trait that once misled a rule."""

import json
import re

import pytest

from rayreplay import load
from rayreplay.report.verdict import title
from tests.examples import CAPTURED, FAILURES
from tests.jobs.inputs import write_input
from tests.jobs.scenarios import scenario
from tests.log_lines import call

MISMATCH = (
    "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running collective: "
    "CollectiveFingerPrint(SequenceNumber=5, OpType=ALLREDUCE, TensorShape=[{}], TensorDtypes=Float), but"
)
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, {}, NCCL version 2.20.5"
OLD_WARN = "\n[rank1]: Last error:\n[rank1]: Cuda failure 2 'out of memory'"
STARTED = "NCCL version 2.21.5+cuda12.4\n"
PREEMPTED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-14T10:31:12 DUE TO PREEMPTION ***\n"


def raised(ranks, error):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', error]
    return "".join(f"[rank{rank}]: {line}\n" for rank in ranks for line in lines)


def cut_traceback(rank):
    return "".join(raised([rank], "KeyError: 'tokens'").splitlines(keepends=True)[:-1])


def timed_out(ranks):
    return "".join(
        f"[rank{rank}]:[E314 10:30:00.123456789 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught "
        "collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=8, NumelOut=8)\n"
        for rank in ranks
    )


def torchrun_ends(failed, exit_code=1):
    """One host with four ranks. As in PyTorch 2.4, the summary leaves out the workers that were signalled."""
    prefix = "0314 10:31:10.500000 100 torch/distributed/elastic/multiprocessing/api.py:869]"
    lines = [f"W{prefix} Sending process {200 + r} closing signal SIGTERM" for r in range(4) if r != failed]
    lines += [
        f"E{prefix} failed (exitcode: {exit_code}) local_rank: {failed} (pid: {200 + failed})",
        "Root Cause (first observed failure):",
        "  time      : 2026-03-14_10:31:10",
        "  host      : n1",
        f"  rank      : {failed} (local_rank: {failed})",
        f"  exitcode  : {exit_code} (pid: {200 + failed})",
    ]
    return "\n".join([*lines, ""])


UNLABELLED_CUT = cut_traceback(2).replace("[rank2]: ", "")
CASES = {
    "the summary leaves out the stalled rank": (timed_out([1, 2, 3]) + torchrun_ends(1, -6), "stalled", [0]),
    "a monitored barrier names who is missing": (
        raised([0], "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 30000 ms")
        + torchrun_ends(0),
        "stalled",
        [1],
    ),
    "DDP's check is raised by the innocent": (
        raised([0, 1], "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 9 params")
        + torchrun_ends(0),
        "mismatch",
        [],
    ),
    "an object's size is garbage": (
        raised([1], "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.")
        + torchrun_ends(1),
        "mismatch",
        [],
    ),
    "each rank prints its own call": (
        "".join(raised([rank], MISMATCH.format(rank, 4 if rank == 2 else 8)) for rank in range(4)),
        "mismatch",
        [2],
    ),
    "two ranks against two": (
        "".join(raised([rank], MISMATCH.format(rank, 4 if rank < 2 else 8)) for rank in range(4)),
        "mismatch",
        [],
    ),
    "only Last error shows the cause": (
        raised([1], NCCL_ERROR.format("unhandled cuda error") + OLD_WARN),
        "out_of_memory",
        [1],
    ),
    "Last error is an old one": (
        raised([1], NCCL_ERROR.format("remote process exited or there was a network error") + OLD_WARN),
        "unknown",
        [],
    ),
    "cuBLAS gets no memory": (
        raised([2], "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"),
        "out_of_memory",
        [2],
    ),
    "only peers report a broken GPU": (
        raised([0, 2], "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink"),
        "gpu_error",
        [],
    ),
    "a host has no GPU": (raised([3], "RuntimeError: No CUDA GPUs are available"), "setup", [3]),
    "Lightning loses a child": (
        "[rank: 2] Child process with PID 7 terminated with code -9.\n",
        "killed",
        [2],
    ),
    "the output ends inside a traceback": (cut_traceback(2), "unknown", []),
    "a preemption cuts a traceback short": (PREEMPTED + cut_traceback(2), None, []),
    "the output ends inside a traceback without a rank": (STARTED + UNLABELLED_CUT, "unknown", []),
    "the job goes on after half a traceback": (
        STARTED + UNLABELLED_CUT + "step 2\nstep 3\nstep 4\n",
        None,
        [],
    ),
    "a call follows half a traceback": (call(nranks=1) + UNLABELLED_CUT + call(nranks=1), None, []),
    "a traceback ends in a name of no known form": (STARTED + UNLABELLED_CUT + "Retry: 3 left\n", None, []),
    "a rank quotes a traceback's first line": (
        "[rank0]: got Traceback (most recent call last): from a tool\n",
        None,
        [],
    ),
    "a victim's traceback is cut short": (
        raised([1], "KeyError: 'tokens'") + cut_traceback(2),
        "exception",
        [1],
    ),
    "a preemption ends a loader first": (
        raised([1], "RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly") + PREEMPTED,
        None,
        [],
    ),
}


def verdict_on(folder, text):
    (folder / "job.out").write_text(text)
    return load(folder / "job.out").verdict


@pytest.mark.parametrize("name", CASES)
def test_the_cause_and_the_culprits(tmp_path, name):
    text, cause, culprits = CASES[name]
    verdict = verdict_on(tmp_path, f"step 1\n{text}")
    assert (verdict.cause, list(verdict.culprits)) == (cause, culprits)


@pytest.mark.parametrize(
    "saved",
    [lambda line: line * 2, lambda line: f"> {line}", lambda line: json.dumps({"log": line}) + "\n"],
    ids=["shipped twice", "quoted", "as JSON"],
)
def test_a_summary_is_read_however_its_lines_were_saved(tmp_path, saved):
    verdict = verdict_on(tmp_path, "".join(map(saved, torchrun_ends(2, -9).splitlines(keepends=True))))
    assert (verdict.cause, verdict.culprits, verdict.hosts) == ("killed", (2,), ("n1",))


def test_the_librarys_lines_alone_never_say_to_drain_a_host_that_fell_silent(tmp_path):
    (path,) = (CAPTURED / "node_lost_a" / "logs").iterdir()
    lines = [line for line in path.open() if "NCCL INFO" in line or "NCCL WARN" in line]
    verdict = verdict_on(tmp_path, "".join(lines))
    assert (verdict.hosts, verdict.action) == (("gpu-node-045",), "investigate")
    assert load(path).verdict.action == "drain"


def test_a_guessed_rank_number_comes_with_its_pid(tmp_path):
    lines = (CAPTURED.parents[1] / "traces/fault_missing/logs/job.log").read_text().splitlines(keepends=True)
    (sentence,) = verdict_on(tmp_path, "".join(lines[-64:])).assumed
    assert sentence.endswith("rank 3 is pid 1833.")
    assert verdict_on(tmp_path, "".join(lines)).assumed == ()


def test_a_flood_of_one_unknown_warning_is_one_finding(tmp_path):
    lines = (f"n1:77:80 [0] new.cc:9 NCCL WARN something new {number}\n" for number in range(5000))
    assert verdict_on(tmp_path, "".join(lines)).outcome == "no_fault"
    (finding,) = load(tmp_path / "job.out").findings
    assert (finding.severity, "5,000 times" in finding.message) == ("warning", True)


def test_ranks_that_share_a_gpu_keep_their_own_numbers(tmp_path):
    (path,) = (CAPTURED / "init_stall_a" / "logs").iterdir()
    without_signalled = re.sub(r"(?m)^.*\[1\]:\n(?:.*\n){3}.*exitcode  : -15.*\n", "", path.read_text())
    assert "rank      : 2" not in without_signalled
    assert verdict_on(tmp_path, without_signalled).culprits == (2,)


def test_the_headline_does_not_give_one_ranks_cause_to_another():
    headline = title(load(FAILURES / "captured_h100" / "two_crashes" / "logs")._plan)
    assert headline == "Fault found: exception, rank 2 on gpu-23; another fault, rank 1 on gpu-22"


def test_nor_a_hosts_cause_to_a_rank_elsewhere(tmp_path):
    killed = "srun: error: n2: task 1: Out Of Memory\n"
    verdict_on(tmp_path, killed + raised([1], "KeyError: 'tokens'") + torchrun_ends(1))
    assert title(load(tmp_path)._plan) == "Fault found: out of memory, host n2; another fault, rank 1 on n1"


@pytest.mark.parametrize(
    ("ending", "outcome"), [("", "no_fault"), (PREEMPTED, "stopped"), (timed_out([1]), "failed")]
)
def test_in_a_torn_log_an_absent_call_that_nobody_is_seen_to_wait_for_blames_nobody(
    tmp_path, ending, outcome
):
    write_input(scenario(7019), tmp_path)  # a healthy job, of whose last Send by rank 2 no trace is left
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text() + ending)
    verdict = load(path).verdict
    assert (verdict.outcome, verdict.culprits) == (outcome, ())


def test_a_culprit_that_no_line_shows_to_exist_is_said_to_be_assumed(tmp_path):
    write_input(scenario(32312), tmp_path)  # nine ranks, two on each host but the last
    (path,) = tmp_path.iterdir()
    assert load(path).verdict.culprits == ()
    closed = raised([0], "RuntimeError: [pair.cc:534] Connection closed by peer [192.0.2.1]:4000")
    path.write_text(STARTED + closed + "".join(line for line in path.open() if "[rank" not in line))
    verdict = load(path).verdict
    assert (verdict.rule, verdict.culprits) == ("early-exit", (9,))
    assert "No line shows that there is a rank 9" in verdict.assumed[1]


def test_dumps_show_who_waits_for_the_ranks_that_left_none():
    verdict = load(CAPTURED / "link_down_a" / "flight_recorder").verdict
    assert [(wait.ranks, wait.waits_for) for wait in verdict.waits] == [((0, 2, 6), (4,)), ((1, 3, 7), (5,))]
