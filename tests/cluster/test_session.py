"""`Session` and `replay` on a running cluster."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pyarrow.compute as pc
import pytest
import ray

from rayreplay.api.results import load_results
from rayreplay.api.session import Session, replay
from rayreplay.api.trace import load
from rayreplay.errors import InputError, ReplayError
from rayreplay.results import files
from rayreplay.results.folder import Folder
from tests import TRACES
from tests.clusters import PATIENCE_S, all_reduces, assert_each_once, eventually, fault, living

pytestmark = pytest.mark.ray

EXPECTED = json.loads((TRACES / "expected.json").read_text())
HEALTHY = [case for case, facts in EXPECTED.items() if "fault" not in facts and facts["ranks"] == 4]
WHO_ENTERED = {
    "fault_missing": "ranks 0-1, 3 entered it, rank 2 did not",
    "fault_count": "all of ranks 0-3 entered it",
    "fault_order": "rank 3 did not; rank 3 entered AllReduce on communicator 2, rank 2 did not",
    "fault_send": "rank 1 did not",
}


def actor_pids():
    actors = ray._private.state.actors().values()
    return {
        actor["Pid"]
        for actor in actors
        if actor["State"] == "ALIVE" and actor["ActorClassName"] == "RankActor"
    }


@pytest.fixture(scope="class")
def session(_shared_cluster):
    with pytest.MonkeyPatch.context() as monkeypatch:
        _shared_cluster.point_at(monkeypatch)
        with _shared_cluster.joined():
            with Session(TRACES / "fsdp_tp" / "logs", backend="cpu", warmup=0) as opened:
                yield opened
            assert ray.is_initialized()
            _shared_cluster.assert_clean()


class TestOneSession:
    """These share four ranks, on a Ray that the caller has joined."""

    @pytest.mark.parametrize("case", HEALTHY)
    def test_every_healthy_log_replays_on_the_same_actors(self, session, case):
        pids, trace = actor_pids(), load(TRACES / case / "logs")
        results = session.replay(trace, max_bytes="256K" if case == "llama_fsdp" else None)
        result = results._result
        assert (results.ok, result.skipped, result.failed) == (True, 0, 0)
        assert result.executed == EXPECTED[case].get("group_calls", len(trace.group_calls))
        assert pc.sum(results.ranks["checked"]).as_py() > 0
        assert len(pids) == 4 and actor_pids() == pids

    def test_overlap_mode_with_warm_up(self, session):
        results = session.replay(TRACES / "pipe_moe" / "logs", mode="overlap", warmup=1, repeat=2)
        assert (results.ok, len(results.calls)) == (True, 68)

    def test_picking_calls(self, session):
        calls = load(TRACES / "fsdp_tp" / "logs").group_calls.to_pylist()

        def picked(**options):
            return session.replay(**options).calls["call"].to_pylist()

        assert picked(calls=slice(10, 13), repeat=2) == [10, 11, 12] * 2
        assert picked(calls=[7, -1, 3]) == [3, 7, 110]
        size_bytes = calls[-1]["size_bytes"]
        for options, wanted in [
            ({"collective": "reduce_scatter"}, lambda call: call["name"] == "ReduceScatter"),
            ({"communicator": 1}, lambda call: call["comm"] == 1),
            ({"min_size": size_bytes, "max_size": size_bytes}, lambda call: call["size_bytes"] == size_bytes),
        ]:
            expected = [call["call"] for call in calls[50:] if wanted(call)]
            assert picked(calls=slice(50, None), **options) == expected != []

    def test_an_edited_table_replays(self, session):
        trace = load(all_reduces(ranks=4))
        at = trace.tasks.schema.get_field_index("count")
        doubled = trace.tasks.set_column(at, "count", pc.multiply(trace.tasks["count"], 2))
        assert session.replay(doubled).calls["size_bytes"].to_pylist() == [2048] * 3

    def test_files_are_written_only_when_asked_for(self, session, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        session.replay(calls=0)
        assert list(tmp_path.iterdir()) == []
        results = session.replay(calls=0, out="kept")
        assert load_results("kept").calls == results.calls
        with pytest.raises(InputError, match="overwritten"):
            session.replay(calls=0, out="kept")

    def test_refusals_leave_the_ranks_running(self, session):
        pids = actor_pids()
        with pytest.raises(InputError, match=r"ranks 0-3 take .* free.*--max-bytes"):
            session.replay(all_reduces(ranks=4, count=1 << 37))
        with pytest.raises(InputError, match=r"pass it to Session\(\)"):
            session.replay(backend="gpu")
        assert session.replay(calls=0).ok and actor_pids() == pids

    def test_an_interrupt_keeps_what_finished_and_the_session_usable(self, session, tmp_path, ctrl_c):
        before = [psutil.Process(pid) for pid in actor_pids()]

        def interrupt():
            eventually(lambda: list(tmp_path.glob("parts/*.parquet")), "the first results")
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            session.replay(all_reduces(ranks=4, calls=1), repeat=100_000, out=tmp_path)
        kept = load_results(tmp_path)
        assert not kept.ok and len(kept.calls) > 0
        assert_each_once(kept, calls=1, ranks=4, repeat=len(kept.calls))
        assert session.replay(calls=slice(5)).ok
        assert living(before) == []

    @pytest.mark.parametrize("case", [case for case, facts in EXPECTED.items() if "fault" in facts])
    def test_a_planted_fault_hangs_and_is_named(self, session, case):
        trace = load(TRACES / case / "logs")
        calls = trace.group_calls.to_pylist()
        faulty = next(call["call"] for call in calls if call["skipped"])
        results = session.replay(trace, include_faulty=True, timeout=3)
        (finding,) = [finding for finding in results.findings if finding.rule == "stuck-call"]
        assert not results.ok
        assert finding.message.startswith(f"Group call {faulty} ")
        logged = {(task["file"], task["line"]) for task in trace.tasks.to_pylist() if task["call"] == faulty}
        assert logged >= {(place.file, place.line) for place in finding.locations} != set()
        assert list(finding.culprits) == EXPECTED[case]["fault"]["culprits"]
        assert WHO_ENTERED[case] in finding.message
        earlier = {call["call"] for call in calls if call["step"] < calls[faulty]["step"]}
        assert set(results.calls["call"].to_pylist()) >= earlier != set()

    def test_a_clean_replay_follows_a_hang(self, session):
        results = session.replay(TRACES / "fault_missing" / "logs")
        assert results.ok and results._result.skipped > 0
        assert not session.replay(TRACES / "fault_missing" / "logs", strict=True).ok

    def test_a_delayed_rank_is_named_and_no_other(self, session):
        table = all_reduces(ranks=4, calls=24)
        assert session.replay(table).slow_ranks == ()
        delayed = replay(table, backend="cpu", env=fault("late", rank=2, seconds=0.15))
        assert delayed.slow_ranks == (2,)


def test_a_closed_session_refuses_and_a_dropped_one_frees_its_ranks(cluster):
    with cluster.joined():
        with Session(all_reduces(ranks=1), backend="cpu") as session:
            assert "1 cpu rank, open" in repr(session)
        session.close()
        with pytest.raises(ReplayError, match="closed"):
            session.replay()
        Session(all_reduces(ranks=1), backend="cpu")
        cluster.assert_clean()


def test_a_session_works_over_ray_client(cluster):
    notebook = f"""
import ray
from rayreplay.api.session import Session, replay
from tests.clusters import all_reduces

assert replay(all_reduces(ranks=1), backend="cpu", address={cluster.client!r}).ok
assert not ray.is_initialized()
ray.init({cluster.client!r})
with Session(all_reduces(), backend="cpu") as session:
    print(len(session.replay().calls), len(session.replay(repeat=2).calls))
print(ray.is_initialized(), ray.util.client.ray.is_connected())
"""
    done = subprocess.run(
        [sys.executable, "-c", notebook],
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        cwd=TRACES.parent.parent,
    )
    assert done.stdout.splitlines()[-2:] == ["3 6", "True True"], done.stderr
    cluster.assert_clean()


def test_a_replay_is_resumed_from_python(cluster, tmp_path):
    load(all_reduces(calls=4)).save(trace := tmp_path / "trace.parquet")
    replay(trace, out=tmp_path / "out", backend="cpu", repeat=2)
    # Leave the folder as a replay does that was cut off after three calls.
    stored = files.load(tmp_path / "out")
    info = dataclasses.replace(stored.info, status="incomplete")
    files.end(
        Folder(tmp_path / "out"), dataclasses.replace(stored, rank_rows=stored.rank_rows[:6], info=info)
    )
    with pytest.raises(InputError, match="--repeat differs"):
        replay(resume=tmp_path / "out", repeat=3)
    results = replay(resume=tmp_path / "out")
    assert results.ok
    assert_each_once(results, calls=4, ranks=2, repeat=2)
    assert results.ranks["time_us"][:6] == stored.ranks["time_us"][:6]
