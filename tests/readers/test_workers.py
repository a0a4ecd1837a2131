"""An input gives the same result however it is cut into parts, and wherever those are parsed."""

import gzip
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from rayreplay.errors import InputError, ReplayError
from rayreplay.readers import fragments, workers
from rayreplay.readers.read import read
from rayreplay.readers.text import lines
from rayreplay.readers.workers import Workers
from tests import TRACES
from tests.log_lines import call, init

FAILURES = TRACES.parent / "failures" / "captured"


@pytest.fixture
def processes(monkeypatch):
    """Two processes are worth starting for any input."""
    monkeypatch.setattr(workers, "PROCESS_WORK_S", 1e-9)
    monkeypatch.setattr(workers, "cores", lambda: 2)


@pytest.mark.parametrize("case", ["exception_a", "gpu_stuck_a", "node_lost_a"])
def test_a_split_file_reads_as_a_whole_one(monkeypatch, case):
    whole = read([FAILURES / case])
    monkeypatch.setattr(lines, "PART_BYTES", 20_011)
    assert read([FAILURES / case]) == whole


@pytest.mark.parametrize("size", [1, 97, 300])
def test_a_part_may_start_on_any_byte(tmp_path, monkeypatch, size):
    text = "\ufeffé\r\n\n" + init()[:-1] + "\r\n" + call()[:40] + "\0" * 9 + "\n" + call()[:-1]
    (tmp_path / "log").write_text(text if size > 1 else "\ufeffé\n\n" + call()[:-1], newline="")
    whole = read([tmp_path / "log"])
    monkeypatch.setattr(lines, "PART_BYTES", size * 7)
    assert read([tmp_path / "log"]) == whole


def test_processes_give_the_same_logs_and_are_ended(tmp_path, monkeypatch, request):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"n1:1:1 [0] NCCL INFO cudaDriverVersion 1\n")[:-4])
    inputs, before = [FAILURES / "gpu_stuck_a", tmp_path], psutil.Process().children()
    whole = read(inputs)
    assert "broken-archive" in [finding.rule for finding in whole.findings]
    request.getfixturevalue("processes")
    monkeypatch.setattr(lines, "PART_BYTES", 20_011)
    monkeypatch.setattr(fragments, "_BATCH_FILES", 3)
    children = set()
    assert read(inputs, Workers(lambda *_: children.update(psutil.Process().children()))) == whole
    assert len(children.difference(before)) == 2
    assert psutil.Process().children() == before


def die_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return marker.name


def refuse(name):
    raise InputError(f"{name} is damaged")


def test_a_part_is_tried_again_if_its_process_dies(tmp_path, monkeypatch, processes):
    (tmp_path / "b").touch()
    with Workers() as pool:
        names = pool.map(die_once, [tmp_path / "a", tmp_path / "b"], stage="", work_s=1)
        assert list(names) == ["a", "b"]
        with pytest.raises(InputError, match=r"^a is damaged$"):
            list(pool.map(refuse, ["a", "b"], stage="", work_s=1))
        monkeypatch.setattr(workers, "TRIES", 1)
        with pytest.raises(ReplayError, match="lack of memory"):
            list(pool.map(os._exit, [1, 1], stage="", work_s=1))


SMALL_INPUT = """
import subprocess, sys
from rayreplay.api import reading, trace
subprocess.Popen.__init__ = None
reading.QUIET_S = float(sys.argv[2])
trace.load(sys.argv[1])
assert "ray" not in sys.modules
"""


@pytest.mark.parametrize("quiet_s", [0, 600])
def test_a_small_input_starts_nothing_and_a_slow_one_shows_a_bar(quiet_s):
    ours, terminal = pty.openpty()
    command = [sys.executable, "-c", SMALL_INPUT, FAILURES / "gpu_stuck_a", str(quiet_s)]
    subprocess.run(command, stderr=terminal, check=True, timeout=120, env=os.environ | {"TERM": "xterm"})
    os.write(terminal, b".")
    assert ("━" in os.read(ours, 1 << 16).decode(errors="replace")) == (quiet_s == 0)
    os.close(ours)
    os.close(terminal)
