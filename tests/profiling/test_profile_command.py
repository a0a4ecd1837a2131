"""`profile`, and the note of `check`, on real jobs."""

import gzip
import json
import pickle
import random
import re
import shlex
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

import rayreplay
from rayreplay.cli import main
from tests.examples import CAPTURED

ROOT = Path(__file__).parent.parent.parent
EXPECTED = json.loads((CAPTURED / "expected.json").read_text())
INPUTS = [f"{case}/{form}" for case in ("slow_a", "healthy_c") for form in ("logs", "flight_recorder")]
INPUTS += ["profiled_slow_a/kineto", "profiled_healthy_a/kineto"]
STAMP = re.compile(r"\[(\d{4}-\S+ [\d:]+\.\d{6})\] (gpu-node-\d+)")


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def profile_json(*arguments):
    result = invoke("profile", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def restamped(source, folder, stamp):
    """A copy of the logs in which `stamp(time, host)` replaces each timestamp."""
    for file in (CAPTURED / source).iterdir():
        text = STAMP.sub(lambda at: f"{stamp(datetime.fromisoformat(at[1]), at[2])}{at[2]}", file.read_text())
        (folder / file.name).write_text(text)
    return folder


def with_shifted_clocks(source, folder, seed):
    def shift_s(host):
        return random.Random(f"{seed} {host}").uniform(-5, 5)

    if source.endswith("logs"):
        return restamped(
            source, folder, lambda at, host: f"[{at + timedelta(seconds=shift_s(host)):%F %T.%f}] "
        )
    for rank, file in enumerate(sorted((CAPTURED / source).iterdir())):
        shift_ns = int(shift_s(rank // 2) * 1e9)
        if source.endswith("kineto"):
            text = gzip.decompress(file.read_bytes()).decode()
            before, base, after = re.split(r'(?<="baseTimeNanoseconds": )(\d+)', text)
            (folder / file.stem).write_text(f"{before}{int(base) + shift_ns}{after}")
            continue
        dump = pickle.loads(file.read_bytes())
        for entry in dump["entries"]:
            entry |= {key: value + shift_ns for key, value in entry.items() if key.endswith("_ns") and value}
        (folder / file.name).write_bytes(pickle.dumps(dump))
    return folder


@pytest.mark.parametrize("source", INPUTS)
def test_exactly_the_stragglers_are_named_whatever_the_clocks_say(source, tmp_path):
    expected = EXPECTED[source.split("/")[0]]["stragglers"]
    found = profile_json(with_shifted_clocks(source, tmp_path, 0))["stragglers"]
    assert [one["rank"] for one in found] == expected
    assert all(one["late_us"] == pytest.approx(250e3, rel=0.12) for one in found)


def test_the_times_come_from_the_profiles_and_the_hosts_from_the_log():
    found = profile_json(CAPTURED / "profiled_slow_a")
    assert found["times"] == "device"
    assert [(one["rank"], one["host"]) for one in found["stragglers"]] == [(1, "gpu-node-073")]
    assert all(cost["busbw_gbps"] > 0 for cost in found["costs"])


@pytest.mark.parametrize("source", ["slow_a/logs", "healthy_c/logs", "profiled_slow_a"])
def test_check_mentions_a_straggler_in_a_note(source):
    report = json.loads(invoke("check", CAPTURED / source, "--json").stdout)
    notes = [finding for finding in report["findings"] if finding["rule"] == "straggler"]
    expected = EXPECTED[source.split("/")[0]]["stragglers"]
    assert [(note["severity"], int(re.search(r"rank (\d+)", note["message"])[1])) for note in notes] == [
        ("note", rank) for rank in expected
    ]
    assert (report["verdict"]["outcome"], report["verdict"]["culprits"]) == ("no_fault", [])


def test_a_new_year_in_the_middle_changes_nothing(tmp_path):
    shift = datetime(2027, 1, 1) - datetime(2026, 12, 25, 16, 16, 18)
    moved = profile_json(restamped("slow_a/logs", tmp_path, lambda at, host: f"[{at + shift:%F %T.%f}] "))
    original = profile_json(CAPTURED / "slow_a/logs")
    assert "2026-12-31 23:59:59" in next(tmp_path.iterdir()).read_text()
    assert (moved["message"], moved["costs"]) == (original["message"], original["costs"])


@pytest.mark.parametrize(
    ("form", "cause"), [("", "no timestamps"), ("[%F %T] ", "whole seconds"), ("[%T.%f] ", "without a date")]
)
def test_an_input_without_fine_times_names_the_setting(form, cause, tmp_path):
    result = invoke("profile", restamped("slow_a/logs", tmp_path, lambda at, host: at.strftime(form)))
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "NCCL_DEBUG_TIMESTAMP_FORMAT" in result.stderr


@pytest.mark.parametrize("suffix", [".parquet", ".log"])
@pytest.mark.parametrize("source", ["slow_a/logs", "slow_a/flight_recorder"])
def test_convert_keeps_the_times(source, suffix, tmp_path):
    assert invoke("convert", CAPTURED / source, "-o", tmp_path / f"job{suffix}", "--anonymize").exit_code == 0
    before, after = (rayreplay.profile(path) for path in (CAPTURED / source, tmp_path / f"job{suffix}"))
    assert [(one.rank, one.late_us) for one in after.stragglers] == [(7, before.stragglers[0].late_us)]
    assert after.costs == before.costs


def test_the_page_is_one_file_and_keeps_a_hosts_name_as_text(tmp_path):
    tasks = rayreplay.load(CAPTURED / "profiled_slow_a/kineto").tasks
    tasks = tasks.drop_columns("host").append_column("host", [["<b>node</b>"] * len(tasks)])
    profile = rayreplay.profile(tasks)
    profile.save_html(tmp_path / "profile.html")
    page = (tmp_path / "profile.html").read_text()
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 4
    for html in (page, profile._repr_html_()):
        assert "rank 1 on &lt;b&gt;node" in html
        assert "<b>node" not in html


def test_the_manual_shows_what_is_printed(monkeypatch):
    monkeypatch.chdir(CAPTURED)
    examples = re.findall(
        r"^\$ rayreplay (.*)\n((?:[^`].*\n|\n)*)", (ROOT / "docs/slow.md").read_text(), re.M
    )
    assert len(examples) == 2
    for command, shown in examples:
        printed = " ".join(invoke(*shlex.split(command)).stdout.split())
        assert [line for line in shown.splitlines() if " ".join(line.split()) not in f"{printed} ..."] == []


def test_a_real_job_of_three_short_steps_has_no_clock_that_was_set():
    found = profile_json(ROOT / "examples/traces/ddp/flight_recorder")
    assert found["steps"] == 2
    assert {finding["rule"] for finding in found["findings"]} <= {"no-durations", "clocks"}
