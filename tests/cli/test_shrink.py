"""`rayreplay shrink`, and the folder that it writes."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import rayreplay
from rayreplay.cli import main
from rayreplay.experiments.shrink import by_check
from rayreplay.experiments.shrink.nccl_tests import nearest_command
from tests.clusters import PATIENCE_S, env_flags, fault
from tests.jobs import (
    FAULTS,
    all_reduce,
    call,
    column,
    errors,
    generate,
    job_of,
    plan_of,
    plant,
    recv,
    send,
    task_table,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
FAULT_COUNT = EXAMPLES / "traces/fault_count/logs"


def shrink(*arguments):
    return CliRunner().invoke(main, ["shrink", *map(str, arguments)])


def reproduce(folder, *arguments):
    """Run the folder's script from elsewhere, as its recipient would."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [folder / "reproduce.sh", "--json", *arguments]
    env = {**os.environ, "PATH": path}
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd="/", timeout=PATIENCE_S)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_keeps_its_kind_on_a_few_ranks_and_blames_nobody_else(kind, seed):
    job = plant(generate(seed, data=4, tensor=4, pipeline=2), kind, seed)
    whole = rayreplay.load(task_table(job))
    shrunk = rayreplay.shrink(whole, progress=False)
    assert shrunk.before.ranks == 32
    assert shrunk.after.ranks <= 4
    assert shrunk.after.calls <= 10
    assert shrunk.after.bytes < 1024
    assert shrunk.reproduced
    assert errors(shrunk.trace)[0][0] == errors(whole)[0][0]
    verdict = shrunk.trace.verdict
    assert {shrunk.original_ranks[rank] for rank in verdict.culprits} <= {job.fault.culprit}
    assert job.fault.culprit in {shrunk.original_ranks[rank] for rank in verdict.culprits + verdict.suspects}


@pytest.mark.parametrize("form", ["logs", "flight_recorder"])
@pytest.mark.parametrize("name", ["fault_count", "fault_missing", "fault_order", "fault_send"])
def test_a_real_fault_keeps_its_rule_and_its_culprit(name, form):
    whole = rayreplay.load(EXAMPLES / "traces" / name / form)
    shrunk = rayreplay.shrink(whole, progress=False)
    assert shrunk.trace.verdict.rule == whole.verdict.rule
    assert (
        tuple(shrunk.original_ranks[rank] for rank in shrunk.trace.verdict.culprits) == whole.verdict.culprits
    )
    assert shrunk.after.ranks < shrunk.before.ranks
    assert shrunk.after.calls < shrunk.before.calls


def test_the_folder_reproduces_the_finding(tmp_path):
    folder = tmp_path / "for the vendor"
    done = shrink(FAULT_COUNT, "-o", folder, "--json")
    answer = json.loads(done.stdout)
    assert done.exit_code == 0
    assert answer == json.loads((folder / "shrink.json").read_text()) | {"folder": str(folder)}
    assert (answer["before"]["ranks"], answer["fault"], answer["complete"]) == (4, "mismatch", True)
    assert answer["versions"]["NCCL"] == ["2.28.9"]
    readme = (folder / "README.txt").read_text()
    assert all(answer[key] in readme for key in ("command", "nccl_tests"))
    status, checked = reproduce(folder)
    assert (status, checked["findings"][0]["message"]) == (1, answer["message"])
    assert (checked["ranks"], checked["group_calls"]) == (answer["after"]["ranks"], answer["after"]["calls"])


@pytest.mark.parametrize("anonymize", [False, True])
def test_settings_are_kept_and_anonymize_leaves_nothing_private(tmp_path, anonymize):
    log = tmp_path / "secret-project" / "job.log"
    log.parent.mkdir()
    lines = "".join(path.read_text() for path in sorted(FAULT_COUNT.iterdir())).splitlines(keepends=True)
    prefix = next(line for line in lines if "AllReduce" in line).partition("AllReduce")[0]
    settings = {"NCCL_ALGO": "Ring", "NCCL_TOPO_FILE": "/secret/topo.xml"}
    lines[:0] = [f"{prefix}{name} set by environment to {value}\n" for name, value in settings.items()]
    log.write_text("".join(lines).replace("vm:", "secret-host:"))

    shrunk = rayreplay.shrink(log, out=tmp_path / "out", anonymize=anonymize, progress=False)
    assert shrunk.reproduced
    assert shrunk.to_dict()["settings"]["NCCL_ALGO"] == ["Ring"]
    trace = shrunk.trace
    texts = [(tmp_path / "out" / name).read_text() for name in ("README.txt", "shrink.json")]
    texts += [str(table.to_pylist()) for table in (trace.tasks, trace.events)]
    assert ["secret" in text for text in texts] == [not anonymize] * len(texts)
    assert (b"secret" in (tmp_path / "out/trace.parquet").read_bytes()) != anonymize


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([EXAMPLES / "traces/ddp/logs"], "`check` finds no fault"),
        ([EXAMPLES / "failures/captured/oom_a/logs"], "calls alone do not show its failure: Rank 4"),
        ([EXAMPLES / "failures/captured/oom_a/logs", "--replay"], "no NCCL or RCCL calls"),
        ([FAULT_COUNT, "--replay", "--tries", 0], "tries must be a whole number"),
        ([FAULT_COUNT, "--replay", "--calls", "500:"], "no group call is selected"),
    ],
)
def test_it_refuses_before_starting_anything_and_leaves_no_folder(tmp_path, arguments, cause):
    done = shrink(*arguments, "-o", tmp_path / "out")
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in done.stderr


def test_it_writes_over_nothing(tmp_path):
    (tmp_path / "trace.parquet").write_text("mine")
    for out, cause in (tmp_path, "is not empty"), (tmp_path / "trace.parquet", "cannot write to"):
        done = shrink(FAULT_COUNT, "-o", out)
        assert (done.exit_code, cause in done.stderr) == (2, True)
    assert (tmp_path / "trace.parquet").read_text() == "mine"


def test_an_interrupt_keeps_the_smallest_trace_so_far(tmp_path, monkeypatch):
    is_met = by_check._Goal.is_met

    def interrupted_at_the_ranks(goal, candidate, exactly):
        if len(candidate.ranks) < 4:
            raise KeyboardInterrupt
        return is_met(goal, candidate, exactly=exactly)

    monkeypatch.setattr(by_check._Goal, "is_met", interrupted_at_the_ranks)
    done = shrink(FAULT_COUNT, "-o", tmp_path, "--json")
    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["complete"], answer["after"]["ranks"]) == (3, False, 4)
    assert answer["after"]["calls"] < answer["before"]["calls"]
    assert errors(rayreplay.load(tmp_path / "trace.parquet")) == [("mismatch", (1,))]


@pytest.mark.parametrize(
    ("scripts", "command"),
    [
        (
            [[all_reduce(4, op="max")], [all_reduce(8, op="max")], [all_reduce(8, op="max")]],
            "-np 3 -x A=b ./all_reduce_perf -g 1 -b 32 -e 32 -d float -o max",
        ),
        (
            [[call("AllGather", 64, datatype="float16")]] * 2,
            "-np 2 -x A=b ./all_gather_perf -g 1 -b 256 -e 256 -d half",
        ),
        ([[call("AllGather", 1)]] * 2, "-np 2 -x A=b ./all_gather_perf -g 1 -b 32 -e 32 -d float"),
        ([[call("Broadcast", root=1)]] * 2, "-np 2 -x A=b ./broadcast_perf -g 1 -b 32 -e 32 -d float -r 1"),
        ([[send(2)], [], [recv(0)]], "-np 2 -x A=b ./sendrecv_perf -g 1 -b 32 -e 32 -d float"),
        (
            [[[made(peer) for peer in range(3) for made in (send, recv)]]] * 3,
            "-np 3 -x A=b ./alltoall_perf -g 1 -b 96 -e 96 -d float",
        ),
    ],
)
def test_the_nearest_nccl_tests_command(scripts, command):
    assert shlex.join(nearest_command(plan_of(scripts), None, {"A": "b"})) == f"mpirun {command}"


@pytest.mark.ray
def test_wrong_data_at_one_size_in_three_runs_of_ten_shrinks_to_that_call(cluster, tmp_path):
    table = task_table(job_of([[all_reduce(1000 + number) for number in range(40)]] * 2))
    pq.write_table(table, tmp_path / "job.parquet")
    planted = env_flags(fault("corrupt", rank=0, count=1023, chance=0.3, seed=0))
    done = shrink(
        tmp_path / "job.parquet", "-o", tmp_path / "out", "--json", "--replay", "--backend=cpu", *planted
    )
    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["fault"], answer["reproduced"]) == (0, "wrong_data", True)
    assert column(rayreplay.load(tmp_path / "out/trace.parquet"), "count") == [1023]
    status, replayed = reproduce(tmp_path / "out", "--out", tmp_path / "results")
    assert (status, replayed["failed"]) == (1, 1)
    cluster.assert_clean()
