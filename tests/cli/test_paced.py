"""`--mode paced` as a user meets it."""

import json

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import rayreplay
from rayreplay.cli import main
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import Options
from tests import TRACES
from tests.clusters import fault
from tests.jobs.profiles import Ran, profile_table

SLOW = TRACES.parent / "failures/captured/slow_a"
PACED = ("--mode", "paced", "--backend", "cpu")


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Five steps of 30 ms, of which rank 1 computes for 29."""
    monkeypatch.chdir(tmp_path)
    early, late = ([Ran(30 * step + delay, 25 - delay) for step in range(6)] for delay in (0, 24))
    pq.write_table(profile_table(early, late), "job.parquet")
    return "job.parquet"


@pytest.mark.parametrize("command", ["run", "ab", "tune"])
def test_an_input_without_times_names_the_setting(command):
    done = invoke(command, TRACES / "ddp/logs", *PACED)
    assert done.exit_code == 2
    assert "--mode paced needs the job's times" in done.stderr
    assert "NCCL_DEBUG_TIMESTAMP_LEVELS=ALL" in done.stderr


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(("--gaps", "load"), "add --mode paced"), ((*PACED, "--graph"), "leave out --graph")],
)
def test_flags_that_do_not_go_together_are_refused(job, flags, advice):
    done = invoke("run", job, *flags)
    assert (done.exit_code, advice in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("source", "name", "flags"),
    [
        (SLOW / "logs", "trace.log", ()),
        (SLOW / "logs", "trace.parquet", ("--anonymize",)),
        (SLOW / "flight_recorder", "trace.parquet", ()),
        (TRACES / "pipe_moe/kineto", "trace.parquet", ()),
    ],
)
def test_a_converted_trace_has_the_same_pace(tmp_path, source, name, flags):
    assert invoke("convert", source, "-o", tmp_path / name, *flags).exit_code == 0
    original, converted = (
        apply_options(rayreplay.load(one)._plan, Options(mode="paced")).tasks
        for one in (source, tmp_path / name)
    )
    for column in ("own_us", "awaited_us"):
        assert converted[column].to_pylist() == pytest.approx(original[column].to_pylist(), abs=100)


@pytest.mark.ray
def test_the_summary_the_files_and_the_report_give_both_step_times(cluster, job, tmp_path):
    done = invoke("run", job, *PACED, "--gaps", "load", "--repeat", 2, "--calls", "1:", "--out", "out")
    assert done.exit_code == 0
    step = json.loads((tmp_path / "out/run.json").read_text())["step"]
    assert (step["recorded_us"], step["steps"]) == (30_000, 4)
    assert json.loads(invoke("report", "out", "--json", "--html", "page.html").stdout)["step"] == step
    results = rayreplay.load_results("out")
    assert (vars(results.step), len(results.calls), results.ok) == (step, 10, True)
    late = results.ranks.filter(results.ranks["rank"].to_numpy() == 1)["start_us"].to_numpy()
    assert (late[1:] - late[:-1]).min() > 29_000
    for text in (done.stdout, (tmp_path / "page.html").read_text()):
        assert "Step time: " in text and "replayed, 30.0 ms recorded" in text


@pytest.mark.ray
def test_a_gap_that_is_longer_than_the_timeout_is_no_hang(cluster):
    results = rayreplay.replay(
        profile_table([Ran(0, 1), Ran(3500, 1)]), mode="paced", backend="cpu", timeout=2
    )
    assert results.ok
    assert results.step.replayed_us > 3.4e6


@pytest.mark.ray
def test_ab_gives_the_step_of_each_side(cluster):
    job = profile_table([Ran(30 * step, 1) for step in range(4)])
    slow = fault("delay", rank=0, seconds=0.05)
    found = rayreplay.ab(job, b_env=slow, mode="paced", backend="cpu", rounds=2, repeat=1)
    assert found.step.a_us > 29_000 and found.step.b_us > 79_000
    assert "Step time: " in found._repr_html_()
