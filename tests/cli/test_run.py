"""`rayreplay run`: its output, files, exit codes and errors."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import ray
from click.testing import CliRunner

from rayreplay.cli import main
from tests import TRACES
from tests.clusters import PATIENCE_S, RAY, all_reduces, env_flags, fault, rayreplay

DDP = str(TRACES / "ddp" / "logs")


def invoke(*arguments):
    return CliRunner().invoke(main, ["run", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def missing_call(tmp_path):
    """Rank 1 never makes the third call."""
    table = all_reduces().slice(0, 5)
    pq.write_table(table, tmp_path / "missing.parquet")
    return "missing.parquet"


@pytest.mark.ray
def test_json_is_all_that_stdout_gets_and_the_files_are_written(cluster, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")  # it finds the cluster that `ray start` runs on this machine
    done = rayreplay(
        "run", TRACES / "rccl_8_ranks" / "logs", "--backend", "cpu", "--warmup", "0", "--json", "-v"
    )
    report = json.loads(done.stdout)
    expected = {"ranks": 8, "communicators": 17, "tasks": 512, "group_calls": 98, "skipped": 0}
    expected |= {"backend": "cpu", "executed": 98, "failed": 0}
    assert (done.returncode, {key: report[key] for key in expected}) == (0, expected)
    assert "Placed 8 cpu ranks" in done.stderr and "Replayed 98 of 98" in done.stderr
    (out,) = tmp_path.iterdir()
    assert {"calls.parquet", "ranks.parquet", "run.json", "replayer_data.csv"} <= {
        file.name for file in out.iterdir()
    }
    run = json.loads((out / "run.json").read_text())
    assert (run["options"]["warmup"], len(run["placement"]), run["restarts"]) == (0, 8, [])
    assert {"ray", "python", "numpy"} <= set(run["versions"])
    with cluster.joined():
        assert run["placement"][0]["node"] == ray.nodes()[0]["NodeID"]


@pytest.mark.ray
def test_skipped_calls_fail_only_a_strict_run_and_a_hang_exits_with_3(cluster, missing_call):
    lenient = invoke(missing_call, "--backend", "cpu", "--out", "lenient")
    assert lenient.exit_code == 0
    for line in (
        "Executed group calls: 2",
        "Skipped group calls: 1",
        "Failed group calls: 0",
        "Execution Time:",
    ):
        assert line in " ".join(lenient.stdout.split())
    assert invoke("--resume", "lenient", "--strict").exit_code == 1
    hung = invoke(
        missing_call, "--backend", "cpu", "--include-faulty", "--timeout", "3", "--json", "--out", "hung"
    )
    report = json.loads(hung.stdout)
    (stuck,) = [finding for finding in report["findings"] if finding["rule"] == "stuck-call"]
    assert (hung.exit_code, stuck["culprits"], report["executed"], report["skipped"]) == (3, [1], 2, 0)
    assert pq.read_table("hung/calls.parquet").num_rows == 2
    cluster.assert_clean()


@pytest.mark.ray
def test_ray_job_submit_succeeds_and_fails_on_wrong_data(cluster, tmp_path):
    (tmp_path / "job").mkdir()
    shutil.copy(TRACES / "ddp" / "logs" / "job.log", tmp_path / "job" / "trace.log")

    def submit(*arguments):
        env = {**cluster.env, "RAY_ADDRESS": cluster.dashboard}
        command = [*RAY, "job", "submit", *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)

    few = ("--backend", "cpu", "--calls", ":4")
    good = submit(
        "--working-dir",
        "job",
        "--",
        "rayreplay",
        "run",
        "trace.log",
        *few,
        "--out",
        (tmp_path / "a").as_uri(),
    )
    assert good.returncode == 0, good.stdout + good.stderr
    assert "Replayed 4 of 4" in good.stdout and "Executed group calls: 4" in " ".join(good.stdout.split())
    assert pq.read_table(tmp_path / "a" / "calls.parquet").num_rows == 4
    corrupt = env_flags(fault("corrupt", rank=2))
    bad = submit("--", "rayreplay", "run", tmp_path / "job" / "trace.log", *few, *corrupt)
    assert bad.returncode == 1
    assert "wrong_data" in bad.stdout and "stays on the cluster" in bad.stdout
    cluster.assert_clean()


def test_only_faulty_calls_need_no_ranks(missing_call):
    done = invoke(missing_call, "--calls", "2", "--json", "--address", "never:used")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["executed"], report["skipped"]) == (0, 0, 1)
    assert (report["tasks"], report["group_calls"], report["selected"]) == (5, 3, 1)
    assert json.loads(CliRunner().invoke(main, ["report", report["out"], "--json"]).stdout) == report


@pytest.mark.parametrize("command", ["run", "bench", "doctor"])
def test_help_needs_no_ray(command):
    script = "import sys; sys.modules['ray'] = None; from rayreplay.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, command, "--help"], capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0 and "--address" in done.stdout


def test_a_dry_run_gives_the_needs_without_ray(tmp_path):
    pq.write_table(all_reduces(ranks=6, per_host=4, count=1 << 28), tmp_path / "big.parquet")
    script = "import sys; sys.modules['ray'] = None; from rayreplay.cli import main; main()"
    command = [sys.executable, "-c", script, "run", "big.parquet", "--dry-run", "--json"]
    needs = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE_S).stdout)
    assert (needs["gpus"], needs["nodes"], needs["group_calls"]) == (6, 2, 3)
    assert [node["ranks"] for node in needs["layout"]] == [[0, 1, 2, 3], [4, 5]]
    assert (needs["gpu_memory_bytes"] >> 20, needs["node_memory_bytes"] >> 20) == (2048, 8192)
    shared = invoke("big.parquet", "--dry-run", "--share-gpu", "--max-bytes", "512M").stdout
    assert "1 GPU on 1 node" in shared and "up to 6 GiB on one GPU" in shared
    assert "6 GPUs on 3 nodes" in invoke("big.parquet", "--dry-run", "--gpus-per-node", "2").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["big.parquet"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the log"),
        (["absent.log"], "absent.log"),
        ([DDP, "--repeat", "0"], "repeat must be a whole number from 1"),
        ([DDP, "--timeout", "nan"], "timeout must be a number of seconds"),
        ([DDP, "--max-bytes", "0"], "at least one byte"),
        ([DDP, "--calls", "15:"], "the trace has 15 group calls"),
        ([DDP, "--env", "NCCL_ALGO"], "is not like NCCL_ALGO=Ring"),
        ([DDP, "--env", "HIP_VISIBLE_DEVICES=1"], "Ray assigns the GPUs"),
        ([DDP, "--backend", "cpu", "--share-gpu"], "--share-gpu is for the gpu backend"),
        ([DDP, "--backend", "cpu", "--memory", "fine"], "no fine memory"),
        ([DDP, "--address", "http://127.0.0.1:8265"], "ray job submit"),
        ([DDP, "--address", "head"], "not a Ray address"),
        ([DDP, "--out", ""], "expected a path"),
        ([DDP, "--out", "/dev/null/out", "--address", "never:used"], "cannot create /dev/null/out"),
        ([DDP, "--bogus"], "No such option"),
        (["--resume", "."], "holds no results"),
        (["--resume", "a", "--out", "b"], "leave out --out"),
    ],
)
def test_bad_usage_exits_with_2_and_writes_nothing(arguments, message, tmp_path):
    done = invoke(*arguments)
    assert (done.exit_code, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.stderr
    assert message in json.loads(invoke(*arguments, "--json").stdout)["error"]


def test_an_existing_result_is_refused_before_any_node_is_asked_for(tmp_path):
    (tmp_path / "run.json").write_text("mine")
    done = invoke(DDP, "--out", tmp_path, "--address", "never:used")
    assert done.exit_code == 2 and "overwritten" in done.stderr
    assert (tmp_path / "run.json").read_text() == "mine"


@pytest.mark.parametrize("arguments", [("run", DDP), ("doctor",)])
def test_a_ray_that_cannot_be_imported_is_explained(arguments, tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise KeyError('libamd_smi.so')")  # as with amdsmi but no ROCm
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = rayreplay(*arguments)
    assert done.returncode == 3
    assert "pip uninstall amdsmi" in done.stderr and "Traceback" not in done.stderr


def test_a_cluster_that_does_not_answer_is_reported_at_once():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        done = invoke(DDP, "--address", f"127.0.0.1:{silent.getsockname()[1]}")
    assert done.exit_code == 3 and "no Ray cluster answers" in done.stderr
