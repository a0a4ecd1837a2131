"""`rayreplay check`, as a user sees it."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rayreplay.cli import main
from tests import TRACES
from tests.jobs import DIALECTS, generate, log_text, plant

FAULTY = TRACES / "fault_count" / "logs" / "job.log"


def check(*arguments, **options):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False, **options)


def test_a_healthy_log_gets_a_summary_and_status_0():
    result = check(TRACES / "fsdp_tp" / "logs")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    start = lines.index("4 ranks, 5 communicators, 228 tasks, 111 group calls")
    assert lines[start : start + 3] == [
        "4 ranks, 5 communicators, 228 tasks, 111 group calls",
        "1 host: vm (0-3)",
        "NCCL 2.28.9",
    ]
    assert any(line.startswith("ReduceScatter 18 ") for line in lines)
    assert (result.exit_code, lines[0], lines[-1]) == (0, "No fault found.", "No fault found.")


def test_a_fault_is_shown_with_its_culprit_and_place():
    result = check(FAULTY)
    assert result.exit_code == 1
    first, *_, last = result.stdout.splitlines()
    assert first == "Fault found: mismatch, rank 1 on vm."
    assert last.startswith("Fault found: mismatch, rank 1 on vm (1 error")
    assert f"at {FAULTY}:" in result.stdout


def test_json_has_the_documented_keys_and_points_at_the_line():
    report = json.loads(check("--json", "--verbose", FAULTY).stdout)
    counts = {"ranks", "communicators", "tasks", "group_calls", "skipped"}
    assert set(report) == counts | {"findings", "verdict", "runs"}
    contract = {"outcome", "cause", "culprits", "hosts", "suspects", "action", "message"}
    assert contract <= set(report["verdict"])
    assert report["runs"] == [report["verdict"]]
    finding = report["findings"][0]
    assert {"kind", "severity", "culprits", "message", "locations"} <= set(finding)
    place = finding["locations"][0]
    assert (place["rank"], place["file"]) == (1, str(FAULTY))
    line = FAULTY.read_text().splitlines()[place["line"] - 1]
    assert line.startswith(f"{place['host']}:{place['pid']}:") and "opCount" in line


def test_verbose_lists_every_task_under_its_group_call():
    lines = check("--verbose", FAULTY).stdout.splitlines()
    assert sum(line.startswith("  rank ") for line in lines) == 52
    assert sum(line.startswith("call ") and "(skipped: mismatch)" in line for line in lines) == 1


def test_absent_ranks_qualify_the_verdict():
    result = check(*sorted((TRACES / "fsdp_tp" / "logs").iterdir())[:2])
    assert "\n2 of 4 ranks" in result.stdout
    assert (result.exit_code, "No fault found in what could be read" in result.stdout) == (0, True)


def test_run_picks_one_of_several(tmp_path):
    path = tmp_path / "two.log"
    path.write_text(FAULTY.read_text() + (TRACES / "ddp" / "logs" / "job.log").read_text())
    assert [check(path, "--run", run).exit_code for run in (1, 2, 3)] == [1, 0, 2]


def test_the_report_of_a_thousand_ranks_fits_a_screen(tmp_path):
    job = plant(generate(1, data=32, tensor=8, pipeline=4, steps=1, p2p=False), "deadlock", 1)
    path = tmp_path / "job.log"
    path.write_text(log_text(job, DIALECTS["nccl-2.16"]))
    lines = check(path).stdout.splitlines()
    assert lines[0].startswith(f"Fault found: deadlock, rank {job.fault.culprit} on ")
    assert len(lines) < 50


def test_markup_and_control_characters_in_a_name_stay_text(tmp_path):
    path = tmp_path / "[red]:smile:\x1b[2J.log"
    path.write_bytes(FAULTY.read_bytes())
    output = check("--verbose", path).stdout
    assert "[red]:smile:\\x1b[2J.log" in output
    assert "\x1b" not in output


@pytest.mark.parametrize("content", [None, b"", b"epoch 1: loss 0.5\n", b"PAR1\0\0"])
def test_unusable_input_is_status_2_with_only_the_error_on_stdout(tmp_path, content):
    path = tmp_path / "job.log"
    if content is not None:
        path.write_bytes(content)
    result = check("--json", path)
    assert (result.exit_code, list(json.loads(result.stdout))) == (2, ["error"])
    assert str(path) in result.stderr


def test_check_reads_standard_input_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rayreplay", "check", "-"]
    result = subprocess.run(command, input=FAULTY.read_text(), capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "pyarrow" in imported) == (1, True)
    assert not imported & {"ray", "matplotlib", "jinja2", "ml_dtypes", "pandas.core", "cupy"}


def test_strict_exits_with_1_on_a_warning_and_changes_no_verdict():
    some_ranks = sorted((TRACES / "fsdp_tp" / "logs").iterdir())[:2]
    result = check("--strict", "--json", *some_ranks)
    assert (result.exit_code, json.loads(result.stdout)["verdict"]["outcome"]) == (1, "no_fault")
    assert check("--strict", TRACES / "fsdp_tp" / "logs").exit_code == 0


def test_html_is_written_besides_the_usual_output_and_never_over_an_input(tmp_path):
    page, log = tmp_path / "verdict.html", tmp_path / "job.log"
    result = check(FAULTY, "--json", "--html", page)
    assert (result.exit_code, json.loads(result.stdout)["verdict"]["culprits"]) == (1, [1])
    assert "<h2>Fault found: mismatch, rank 1 on vm</h2>" in page.read_text()
    log.write_bytes(FAULTY.read_bytes())
    for unusable in (log, tmp_path / "no" / "folder.html"):
        assert check(log, "--html", unusable).exit_code == 2
    assert log.read_bytes() == FAULTY.read_bytes()
