"""Events get the right rank, host and attempt, or none."""

import random

import pytest

from rayreplay.errors import InputError
from rayreplay.identify import Runs, identify
from rayreplay.readers.read import read
from tests import TRACES
from tests.examples import FAILURES
from tests.log_lines import call, column, info, init


def timeout(rank, at="10:00:00"):
    return (
        f"[rank{rank}]:[E105 {at}.000000000 ProcessGroupNCCL.cpp:629] [Rank 0] Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) "
        "ran for 600030 milliseconds before timing out.\n"
    )


def exception(rank, name="KeyError"):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 8, in <module>', f"{name}: 'x'"]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


def torchrun(message, launcher, at):
    return f"E0105 {at}.000000 {launcher} torch/distributed/elastic/multiprocessing/api.py:986] {message}\n"


def failed(pid, local_rank=0, launcher=7, at="10:00:05"):
    return torchrun(f"failed (exitcode: 1) local_rank: {local_rank} (pid: {pid}) of binary: p", launcher, at)


def signalled(pid, launcher=7, at="10:00:04"):
    return torchrun(f"Sending process {pid} closing signal SIGTERM", launcher, at)


def summary(host, rank, local_rank, pid, at="10:00:05"):
    return (
        f"Root Cause (first observed failure):\n[0]:\n  time      : 2026-01-05_{at}\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: {local_rank})\n  exitcode  : 1 (pid: {pid})\n"
    )


def closed(who, peer="n9"):
    return (
        f"{who}:1 [0] misc/socket.cc:7 NCCL WARN socketProgress: Connection closed by remote peer {peer}<1>\n"
    )


def labelled(task, *texts):
    return "".join(f"{task}: {line}" for line in "".join(texts).splitlines(keepends=True))


def world(pids, comm_id="0xabc", end="COMPLETE", nranks=2):
    lines = (
        init(f"n{rank}:{pid}:1 [0]", rank=rank, nranks=nranks, fields=f"commId {comm_id}", end=end)
        for rank, pid in enumerate(pids)
    )
    return "".join(lines)


def calls(pids):
    return "".join(call(who=f"n{rank}:{pid}:1 [0]", nranks=2) for rank, pid in enumerate(pids))


@pytest.fixture
def runs_of(tmp_path):
    def runs(*texts, **files):
        for name, text in (files or {"job": "".join(texts)}).items():
            (tmp_path / f"{name}.log").write_text(text)
        found = Runs(read([tmp_path]))
        return [found.job(run + 1) for run in range(len(found))]

    return runs


def who(job, kind):
    return [(row["rank"], row["host"]) for row in job.events.to_pylist() if row["kind"] == kind]


def test_a_summary_gives_a_pid_its_rank_and_a_label_its_host(runs_of):
    (job,) = runs_of(
        labelled(1, closed("n1:50"), timeout(3), failed(50), summary("n1.cluster.local", 2, 0, 50)),
        labelled(0, timeout(0)),
    )
    assert who(job, "peer_closed") == [(2, "n1")]
    assert who(job, "timeout") == [(3, "n1"), (0, None)]
    assert who(job, "worker_exit") == [(2, "n1")] * 2


def test_launchers_with_one_pid_are_not_taken_for_one_host(runs_of):
    (job,) = runs_of(
        *(failed(50), summary("n0", 0, 0, 50), failed(60), summary("n1", 2, 0, 60)),
        *(failed(50), summary("n2", 4, 0, 50)),
    )
    assert who(job, "worker_exit") == [(None, None), (0, "n0"), (2, "n1"), (2, "n1"), (None, None), (4, "n2")]


def test_the_one_host_that_a_shared_file_names_is_not_everyones(runs_of):
    (job,) = runs_of(timeout(1), timeout(9), summary("n0", 2, 2, 50))
    assert who(job, "timeout") == [(1, "n0"), (9, None)]
    assert column(job.ranks, "host_assumed")[:4] == [True, True, False, False]
    assert not job.size_known


def test_a_silent_rank_gets_its_host_from_blocks_but_not_from_ranks_dealt_in_turn(runs_of):
    def hosts(n0, n1):
        lines = (labelled(n, closed(f"n{n}:5"), *map(timeout, ranks)) for n, ranks in enumerate([n0, n1]))
        return column(runs_of(*lines)[0].ranks, "host")

    assert hosts([0, 1, 2], [3, 5]) == ["n0"] * 3 + ["n1"] * 3
    assert hosts([0, 2, 4], [1, 5]) == ["n0", "n1", "n0", None, "n0", "n1"]


def test_a_task_is_a_rank_only_without_torchrun(runs_of):
    killed = "srun: error: n0: task 1: Killed\n"
    (ranks,) = runs_of(labelled(0, timeout(0)), labelled(2, timeout(2)), killed)
    assert who(ranks, "worker_exit") == [(1, "n0")]
    (hosts,) = runs_of(labelled(0, timeout(0), timeout(1)), labelled(1, timeout(2)), killed)
    assert who(hosts, "worker_exit") == [(None, "n0")]
    assert who(hosts, "timeout")[-1] == (2, "n0")


def test_a_file_for_each_host(runs_of):
    (job,) = runs_of(n0=closed("n0:5") + timeout(0), n1=timeout(2))
    assert who(job, "timeout") == [(0, "n0"), (2, "n1")]


@pytest.mark.parametrize("peer", ["192.0.2.2", "n1.cluster.local", "n1-ib0", "ip-192-0-2-2.ec2.internal"])
def test_a_peer_is_known_by_any_name(runs_of, peer):
    (job,) = runs_of(info("Bootstrap: Using eth0:192.0.2.2<0>", "n1:6:6 [0]"), closed("n0:5", peer))
    (fields,) = [dict(row["fields"]) for row in job.events.to_pylist() if row["kind"] == "peer_closed"]
    assert fields["peer_host"] == "n1"


def test_the_kernel_names_a_rank_by_its_gpu(runs_of):
    xid = "Jan  5 10:00:00 n1 kernel: NVRM: Xid (PCI:0000:1b:00): 79, pid=9999, GPU has fallen off the bus.\n"
    (job,) = runs_of(job=world([5, 6]), dmesg=xid)
    assert who(job, "gpu_error") == [(1, "n1")]


def test_a_subgroup_does_not_number_ranks_against_pytorch(runs_of):
    (job,) = runs_of(world([5, 6]), summary("n0", 4, 0, 5), summary("n1", 6, 0, 6))
    assert column(job.ranks, "pid")[4:7] == [5, None, 6]


def test_a_member_that_never_started_follows_from_the_others(runs_of):
    starts = (
        init(f"n{2 * n}:1:1 [0]", comm="0x77", rank=n, fields="commId 0xd", end="START") for n in (0, 2, 3)
    )
    (job,) = runs_of(world([1] * 8, nranks=8), *starts)
    assert job.setups.select(["ranks", "started"]).to_pylist() == [
        {"ranks": [0, 2, 4, 6], "started": [0, 4, 6]}
    ]


def test_silent_restarts_of_torchrun_are_runs(runs_of):
    first, second = runs_of(
        exception(1), signalled(50), failed(51, 1), signalled(70, launcher=8, at="10:00:09"),
        exception(2, "ValueError"), signalled(81, launcher=8, at="10:05:00"), timeout(3, "10:00:02"),
        failed(80, launcher=8, at="10:05:01"), summary("n1", 2, 0, 80, "10:05:01"),
    )  # fmt: skip
    assert [rank for rank, _ in who(first, "exception") + who(first, "timeout")] == [1, 3]
    assert who(second, "exception") == [(2, "n1")]


def test_hosts_that_fail_one_after_another_are_one_run(runs_of):
    (job,) = runs_of(
        exception(1), failed(51, 1), summary("n0", 1, 1, 51), timeout(2, "10:10:00"),
        failed(60, at="10:11:00"), summary("n1", 2, 0, 60, "10:11:00"),
    )  # fmt: skip
    assert who(job, "timeout") == [(2, "n1")]


def test_a_requeued_job_is_two_runs(runs_of):
    launch = "Setting OMP_NUM_THREADS environment variable for each process to be 1"
    first, second = runs_of(
        torchrun(launch, 7, "09:00:00"),
        "slurmstepd: error: *** JOB 7 ON n0 CANCELLED AT 2026-01-05T10:00:00 DUE TO JOB REQUEUE ***\n",
        torchrun(launch, 9, "10:02:00"),
        exception(3),
    )
    assert (len(who(first, "stop")), who(first, "exception")) == (1, [])
    assert (who(second, "stop"), who(second, "exception")) == ([], [(3, None)])


def test_a_late_warning_stays_with_its_run_and_the_last_run_may_die_in_setup(runs_of):
    first, second = runs_of(world([5, 6]), calls([5, 6]), world([15, 16], "0xdef", "START"), closed("n1:6"))
    assert (who(first, "peer_closed"), who(second, "peer_closed")) == ([(1, "n1")], [])
    assert column(second.setups, "started") == [[0, 1]]
    assert second.why_no_calls.endswith("--run 1")


def test_a_run_that_died_before_its_first_init_line_is_the_last(runs_of):
    _, last = runs_of(world([5, 6]), calls([5, 6]), failed(6), exception(1), failed(16, at="10:01:00"))
    assert (len(last.tasks), [rank for rank, _ in who(last, "exception")]) == (0, [1])


def test_logs_and_dumps_are_one_job():
    logs, dumps = (TRACES / "fault_missing" / name for name in ("logs", "flight_recorder"))
    both, logged, dumped = (identify(read(paths)) for paths in ([logs, dumps], [logs], [dumps]))
    assert len(both.tasks) == len(dumped.tasks)
    assert column(both.tasks, "state") == column(dumped.tasks, "state")
    assert column(both.ranks, "pid") == column(logged.ranks, "pid")


def test_logs_and_dumps_of_different_jobs_are_refused():
    with pytest.raises(InputError, match=r"logs show 8 ranks and .* shows 4, so they are not from one job"):
        identify(read([TRACES / "rccl_8_ranks", TRACES / "ddp" / "flight_recorder"]))


@pytest.mark.parametrize("case", ["killed_a", "oom_a", "exception_a", "node_lost_a"])
def test_any_stretch_of_a_real_log_agrees_with_the_whole(tmp_path, case):
    (path,) = FAILURES.glob(f"**/{case}/**/*.out")
    whole = identify(read([path]))
    hosts, lines = column(whole.ranks, "host"), path.read_text().splitlines(keepends=True)
    rank_of_pid = {pid: rank for rank, pid in enumerate(column(whole.ranks, "pid")) if pid}
    generator = random.Random(case)
    for _ in range(4):
        start = generator.randrange(len(lines) // 2)
        (tmp_path / "cut").write_text("".join(lines[start : start + len(lines) // 2]))
        runs = Runs(read([tmp_path / "cut"]))
        assert len(runs) == 1
        for event in runs.job().events.to_pylist():
            if event["rank"] is not None:
                assert event["host"] in (None, hosts[event["rank"]])
                assert event["rank"] == rank_of_pid.get(event["pid"], event["rank"])
