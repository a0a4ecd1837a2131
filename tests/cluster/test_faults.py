"""Actors that die, freeze or fail, and drivers that are stopped."""

import json
import os
import signal
import socket
import subprocess
import threading

import pyarrow.parquet as pq
import pytest
import ray

from rayreplay.api.results import load_results
from rayreplay.api.session import replay
from rayreplay.cluster import actor_group
from rayreplay.errors import InputError, ReplayError
from rayreplay.results.files import read_info
from rayreplay.results.folder import Folder
from tests.clusters import (
    PATIENCE_S,
    RAYREPLAY,
    all_reduces,
    assert_each_once,
    env_flags,
    eventually,
    fault,
    rayreplay,
)

pytestmark = pytest.mark.ray


@pytest.fixture(autouse=True)
def _joined_and_left_clean(cluster):
    with cluster.joined():
        yield
        cluster.assert_clean()


def test_a_killed_rank_is_a_crash_and_every_call_recorded_once(tmp_path):
    killed = fault("signal", name="SIGKILL", rank=1, after=150, marker=tmp_path / "pid")
    results = replay(all_reduces(calls=40), backend="cpu", repeat=5, env=killed, out=tmp_path / "out")
    assert not results.ok
    (finding,) = [finding for finding in results.findings if finding.kind == "crashed"]
    assert finding.culprits == (1,) and "dmesg" in finding.details[-1]
    assert_each_once(load_results(tmp_path / "out"), calls=40, ranks=2, repeat=5)
    (restart,) = read_info(tmp_path / "out").restarts
    assert restart.reason == finding.message
    assert (0, 0) < (restart.repeat, restart.call) <= (3, 29)


def test_a_killed_rendezvous_actor_is_replaced_in_overlap_mode_too(tmp_path):
    def kill_rendezvous():
        eventually(lambda: list(tmp_path.glob("parts/*.parquet")), "the first results")
        actors = ray._private.state.actors().values()
        (pid,) = [
            actor["Pid"]
            for actor in actors
            if (actor["ActorClassName"], actor["State"]) == ("Rendezvous", "ALIVE")
        ]
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_rendezvous).start()
    slow = fault("delay", rank=0, seconds=0.02)
    results = replay(all_reduces(calls=10), backend="cpu", mode="overlap", repeat=10, env=slow, out=tmp_path)
    assert results.ok and len(read_info(tmp_path).restarts) == 1
    assert_each_once(results, calls=10, ranks=2, repeat=10)


MEMORY_FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x55d0) on address 0x7f00. Reason: Unknown."


def test_a_crash_is_no_pass_and_a_peer_that_dies_of_it_is_not_blamed(tmp_path):
    out, host = tmp_path / "out", socket.gethostname()
    pq.write_table(all_reduces(ranks=3, calls=30), tmp_path / "trace.parquet")
    abort = {"name": "SIGABRT", "stderr": f"{MEMORY_FAULT}\n", "marker": tmp_path / "pid"}
    flags = env_flags(fault("signal", rank=2, after=17, follower=0, **abort))
    done = rayreplay("run", tmp_path / "trace.parquet", "--backend=cpu", "--warmup=0", "--out", out, *flags)
    assert done.returncode == 1, done.stderr
    assert "Passed" not in done.stdout and MEMORY_FAULT in done.stdout
    assert "Crashed: 30 of 30 group calls ran; rank 2 crashed." in done.stdout
    results = load_results(out)
    assert_each_once(results, calls=30, ranks=3)
    finding = results.findings[0]
    assert (finding.kind, finding.severity, finding.culprits) == ("crashed", "error", (2,))
    assert finding.message == (
        f"Rank 2 on {host} crashed with SIGABRT in group call 17 (AllReduce on communicator 0)."
    )
    assert finding.details[0] == f"stderr: {MEMORY_FAULT}"
    # The driver may end the ranks before rank 0 has died by itself.
    assert finding.details[1:] in ((), ("rank 0 died too, perhaps as a result",))
    assert not results.ok and "Passed" not in repr(results)


def test_restarts_are_bounded_and_a_crash_outlasts_resuming(tmp_path):
    pq.write_table(all_reduces(ranks=1), tmp_path / "trace.parquet")
    abort = fault("signal", name="SIGABRT", rank=0, stderr=MEMORY_FAULT + "\n", marker=tmp_path / "pid")
    with pytest.raises(ReplayError, match=r"(?s)Rank 0 .*warming up.*access fault.*Gave up after 0 restarts"):
        replay(tmp_path / "trace.parquet", backend="cpu", max_restarts=0, env=abort, out=tmp_path / "out")
    done = rayreplay("run", "--resume", tmp_path / "out", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["complete"], report["crashed"]) == (1, True, True)
    assert [one["culprits"] for one in report["findings"] if one["kind"] == "crashed"] == [[0]]


def test_a_crash_fails_a_sweep(tmp_path):
    abort = fault("signal", name="SIGABRT", rank=0, marker=tmp_path / "pid")
    done = rayreplay("bench", "allreduce", "-b1K", "-e1K", "-n1", "--backend=cpu", *env_flags(abort))
    assert done.returncode == 1, done.stderr
    assert "# error [crashed] Rank 0 on" in done.stdout and "values : 0 FAILED" in done.stdout


def test_a_library_error_is_given_in_its_words_with_rank_and_host(tmp_path):
    failing = fault("error", rank=1, after=3, text="remote process exited or there was a network error")
    with pytest.raises(ReplayError) as raised:
        replay(all_reduces(calls=6), backend="cpu", warmup=0, env=failing, out=tmp_path)
    host = read_info(tmp_path).placement[1].host
    assert (
        str(raised.value)
        == f"rank 1 on {host}, in group call 3: remote process exited or there was a network error"
    )
    assert_each_once(load_results(tmp_path), calls=3, ranks=2)


def test_a_frozen_process_is_named_and_killed(monkeypatch):
    monkeypatch.setattr(actor_group, "_ALIVE_TIMEOUT_S", 3)
    monkeypatch.setattr(actor_group, "_STOP_TIMEOUT_S", 1)
    frozen = fault("signal", name="SIGSTOP", rank=1, after=2)
    results = replay(all_reduces(), backend="cpu", timeout=3, env=frozen)
    (finding,) = [finding for finding in results.findings if finding.rule == "stuck-call"]
    assert (finding.culprits, finding.waiting) == ((1,), (0,))
    assert any("does not answer" in line for line in finding.details)


def test_set_up_has_a_deadline_of_its_own(monkeypatch):
    # Shorten it only once the actors are up, which a busy machine may be slow about.
    supervise = actor_group.ActorGroup._supervise
    monkeypatch.setattr(
        actor_group.ActorGroup,
        "_supervise",
        lambda self, busy, limit_s: supervise(self, busy, 3 if self.facts else limit_s),
    )
    with pytest.raises(ReplayError, match=r"(?s)--setup-timeout.*rank 1 on \S+: creating communicator 0"):
        replay(all_reduces(), backend="cpu", env=fault("no_connection", rank=1))


def test_a_run_survives_a_killed_driver_and_a_stopped_one(tmp_path, cluster):
    out, calls = tmp_path / "out", 150
    pq.write_table(all_reduces(calls=calls), tmp_path / "trace.parquet")

    def stop_after_more_results(arguments, number):
        before = set(out.glob("parts/*.parquet"))
        command = [*RAYREPLAY, "run", *map(str, arguments)]
        with subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as driver:
            try:
                eventually(
                    lambda: set(out.glob("parts/*.parquet")) - before or driver.poll() is not None, "results"
                )
                with pytest.raises(InputError, match="another replay is writing"), Folder(out).claimed():
                    pass
            finally:
                driver.send_signal(number)
            errors = driver.communicate(timeout=PATIENCE_S)[1]
        cluster.assert_clean()
        kept = load_results(out)
        assert not kept.ok
        assert_each_once(kept, calls=len(kept.calls), ranks=2)
        return driver.returncode, errors, kept

    slow = env_flags(fault("delay", rank=0, seconds=0.03))
    status, _, first = stop_after_more_results(
        ["trace.parquet", "--backend", "cpu", "--out", out, *slow], signal.SIGKILL
    )
    assert status == -signal.SIGKILL
    status, errors, second = stop_after_more_results(["--resume", out], signal.SIGTERM)
    assert status == 3 and f"--resume {out}" in errors and "Traceback" not in errors
    assert 0 < len(first.calls) < len(second.calls) < calls

    refused = rayreplay("run", "--resume", out, "--repeat", "2")
    assert refused.returncode == 2 and "--repeat differs" in refused.stderr
    done = rayreplay("run", "--resume", out, "--json")
    assert (done.returncode, json.loads(done.stdout)["executed"]) == (0, calls)
    results = load_results(out)
    assert_each_once(results, calls=calls, ranks=2)
    assert results.calls["time_us"][: len(second.calls)] == second.calls["time_us"]
    assert [restart.call for restart in read_info(out).restarts] == [len(first.calls), len(second.calls)]
