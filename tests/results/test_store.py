"""Result folders: written as the run goes, readable after a kill, resumed, never overwritten."""

import dataclasses
import io
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from rich.console import Console

from rayreplay.api.results import Results, compare, load_results
from rayreplay.collectives import DataType, Func, Op
from rayreplay.columns.tables import replace
from rayreplay.errors import InputError, ReplayError
from rayreplay.findings import Finding
from rayreplay.model.run_info import RankSetup, Restart
from rayreplay.report.summary import print_summary
from rayreplay.results.files import load, read_info
from rayreplay.results.folder import Folder
from rayreplay.results.writer import ResultWriter, default_folder
from tests.jobs import Call
from tests.replays import make_plan, make_rows
from tests.results.runs import make_info, make_result

PLAN = make_plan([Call(), Call(Func.AllGather), Call(Func.Reduce, root=1)])
ROWS = make_rows(PLAN, 2, lambda keys: 10.0 + keys.call + keys.rank, wrong=lambda keys: 1 * (keys.call == 1))
WHOLE = make_result(PLAN, ROWS)


def calls(first, last):
    return ROWS.slice(4 * first, 4 * (last - first))


def assert_whole(result):
    assert result.complete and result.findings == WHOLE.findings
    assert result.calls.to_pylist() == WHOLE.calls.to_pylist()
    assert result.ranks.to_pylist() == WHOLE.ranks.to_pylist()


@pytest.mark.parametrize("name", [str, Path.as_uri])
def test_a_folder_holds_the_whole_result(tmp_path, name):
    out = name(tmp_path / "new" / "out")
    make_result(PLAN, ROWS, out=out)
    assert_whole(load(out))
    assert load(out).traffic.equals(WHOLE.traffic) and load(out).info == WHOLE.info
    folder = tmp_path / "new" / "out"
    names = ["calls.parquet", "plan", "ranks.parquet", "replayer_data.csv", "run.json"]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert pq.read_table(folder / "calls.parquet").to_pylist() == WHOLE.calls.to_pylist()
    for path in folder.rglob("*.parquet"):
        assert json.loads(pq.read_schema(path).metadata[b"rayreplay.results"])["format_version"] == 1


def test_a_store_without_renames_works_too(tmp_path, monkeypatch):
    class Store(pyarrow.fs.SubTreeFileSystem):
        def move(self, source, destination):
            raise OSError("this store cannot rename")

    class Stores:
        @staticmethod
        def from_uri(uri):
            return Store(str(tmp_path), pyarrow.fs.LocalFileSystem()), "out"

    monkeypatch.setattr(pyarrow.fs, "FileSystem", Stores)
    uri = (tmp_path / "out").as_uri()
    ResultWriter(PLAN, make_info(PLAN), out=uri).append(calls(0, 2))
    writer = ResultWriter.resume(PLAN, uri)
    writer.append(calls(2, 6))
    writer.finish([], complete=True)
    assert_whole(load(tmp_path / "out"))


def test_the_csv_has_the_old_header_and_spellings(tmp_path):
    plan = make_plan(
        [
            Call(Func.AllReduce, 1000, datatype=DataType.bfloat16, op=Op.avg),
            Call(skipped="missing"),
            Call(Func.Send, 500, root=3, datatype=DataType.fp8_e4m3),
        ],
        op_count=[26, 27, None],
        file="=cmd|' /C calc'!A0",
    )
    make_result(plan, make_rows(plan, 3, lambda keys: 10.0**keys.repeat * 5), out=tmp_path)
    assert (tmp_path / "replayer_data.csv").read_text().splitlines() == [
        "callNumber, functionName, inPlace, count(numElements), datatype, op, root, time(msec), "
        "groupCallBusBandwidth(GB/s)",
        "26, AllReduce, 0, 1000, Bfloat16, Average, 0, 0.05, 0.06",
        "2, Send/Recv, 0, 500, Fp8E4M3, Sum, 3, 0.05, 0.01",
    ]


def test_a_killed_writer_leaves_what_finished_and_is_resumed(tmp_path):
    script = f"""
import os, runpy, signal
here = runpy.run_path({__file__!r})
writer = here["ResultWriter"](here["PLAN"], here["make_info"](here["PLAN"]), out={str(tmp_path)!r})
writer.append(here["calls"](0, 1))
writer.append(here["calls"](1, 4))
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], timeout=120)
    assert done.returncode == -signal.SIGKILL
    (tmp_path / "parts" / "000000000016.parquet.tmp").write_bytes(b"PAR1 torn")
    results = load_results(tmp_path)
    assert len(results.calls) == 4 and not results.ok
    assert [finding.rule for finding in results.findings] == ["wrong-data"]

    writer = ResultWriter.resume(PLAN, tmp_path)
    assert writer.finished().to_pydict() == {"repeat": [0, 0, 0, 1], "call": [0, 1, 2, 0]}
    writer.append(calls(2, 6))
    assert_whole(writer.finish([], complete=True))
    assert_whole(load(tmp_path))


@pytest.mark.parametrize("writes", range(9))
def test_each_call_is_kept_once_wherever_the_disk_fails(tmp_path, monkeypatch, writes):
    writer = ResultWriter(PLAN, make_info(PLAN), out=tmp_path)
    writer.append(calls(0, 2))
    allowed, real = iter(range(writes)), Folder.write

    def write(self, name, data):
        if next(allowed, None) is None:
            raise InputError("the disk is full")
        real(self, name, data)

    with monkeypatch.context() as patch, pytest.raises(ReplayError, match="disk is full"):
        patch.setattr(Folder, "write", write)
        writer.finish([], complete=False)
        writer = ResultWriter.resume(PLAN, tmp_path)
        writer.append(calls(2, 4))
        writer.finish([], complete=False)
    assert len(load(tmp_path).calls) == (2 if writes < 6 else 4)
    writer = ResultWriter.resume(PLAN, tmp_path)
    writer.append(ROWS)
    writer.finish([], complete=True)
    assert_whole(load(tmp_path))


def test_resume_refuses_other_calls_but_not_a_moved_log(tmp_path):
    make_result(PLAN, calls(0, 1), out=tmp_path, complete=False)
    with pytest.raises(InputError, match="other calls"):
        ResultWriter.resume(make_plan([Call(), Call(Func.AllGather), Call(Func.Reduce, root=2)]), tmp_path)
    moved = make_plan([Call(), Call(Func.AllGather), Call(Func.Reduce, root=1)], file="moved.log")
    writer = ResultWriter.resume(moved, tmp_path)
    writer.update(dataclasses.replace(writer.info, setup_s=9))
    assert read_info(tmp_path) == make_info(PLAN, setup_s=9)


def test_run_json_keeps_every_field_and_each_findings_rule(tmp_path):
    hung = Finding(rule="some-rule", kind="stuck", severity="error", message="hung", culprits=(np.int64(2),))
    written = make_result(
        PLAN,
        ROWS,
        out=tmp_path,
        findings=[hung],
        complete=False,
        inputs=("caf\udce9.log",),  # as Python gives a name that is not UTF-8
        run=2,
        read={"ranks": 4},
        options={"env": {"TOKEN": None}, "calls": [1, 2]},
        restarts=(Restart(repeat=1, call=2, reason="resumed"),),
        error="interrupted",
    )
    stored = load(tmp_path)
    assert stored.info == written.info and stored.findings == written.findings
    assert [finding.rule for finding in stored.findings] == ["some-rule", "wrong-data"]


def test_a_resumed_replay_keeps_its_placement_until_new_ranks_start():
    info, elsewhere = make_info(PLAN), make_info(PLAN, host="other").placement
    assert info.with_setup(RankSetup(backend="gpu", shared_gpu=False)) == info
    assert (
        info.with_setup(RankSetup(backend="gpu", shared_gpu=False, placement=elsewhere)).placement
        == elsewhere
    )


def test_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = Results(WHOLE).save(), Results(WHOLE).save()
    assert len({first, second, default_folder()}) == 3
    assert_whole(load(second))
    for write in (lambda: Results(WHOLE).save(first), lambda: ResultWriter(PLAN, make_info(PLAN), out=first)):
        with pytest.raises(InputError, match="would be overwritten"):
            write()
    assert_whole(load(first))
    Path("replayer_data.csv").write_text("the old tool's")
    with pytest.raises(InputError, match=r"replayer_data\.csv"):
        Results(WHOLE).save(".")


def test_a_folder_has_one_writer_and_an_unused_claim_leaves_nothing(tmp_path):
    out = tmp_path / "new" / "out"
    with Folder(out).claimed(), pytest.raises(InputError, match="another replay is writing"):
        Results(WHOLE).save(out)
    assert list(tmp_path.iterdir()) == []
    assert_whole(load(Results(WHOLE).save(out)))


def test_resuming_changes_nothing_until_there_is_news(tmp_path):
    hung = Finding(kind="stuck", severity="error", message="hung")
    make_result(PLAN, calls(0, 1), out=tmp_path, findings=[hung], complete=False)
    ResultWriter.resume(PLAN, tmp_path)
    assert load(tmp_path).stuck and read_info(tmp_path).status == "incomplete"


def test_tiny_batches_take_little_more_memory_than_their_rows():
    plan = make_plan([Call()], [(0,)])
    rows = make_rows(plan, 640)
    writer = ResultWriter(plan, make_info(plan), out=None)
    before = pa.total_allocated_bytes()
    for row in range(len(rows)):
        writer.append(rows.take([row]))
    assert pa.total_allocated_bytes() - before < 200 * len(rows)
    assert len(writer.finish([], complete=True).calls) == 640


def _edit_run(**keys):
    return lambda out: (out / "run.json").write_text(
        json.dumps(json.loads((out / "run.json").read_text()) | keys)
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda out: (out / "run.json").unlink(), "has no run.json"),
        (lambda out: (out / "run.json").write_text('{"epochs": 3}'), "not written by rayreplay"),
        (lambda out: (out / "run.json").write_text('{"format_v'), "cannot read .*run.json"),
        (_edit_run(format_version=2), "format version 2.*upgrade"),
        (_edit_run(findings=[{"kind": "stuck"}]), r"run.json is damaged: .*`severity`.*findings\[0\]"),
        (_edit_run(findings=None), "run.json is damaged: .*findings"),
        (_edit_run(status="done"), "run.json is damaged: .*status"),
        (_edit_run(placement=[3]), r"run.json is damaged: .*placement\[0\]"),
        (_edit_run(restarts=[{"repeat": 0, "call": "x"}]), r"run.json is damaged: .*restarts\[0\].call"),
        (_edit_run(options=[]), "run.json is damaged: .*options"),
        (_edit_run(options={"env": 3}), "run.json is damaged: .*options.env"),
        (_edit_run(setup_s="soon"), "run.json is damaged: .*setup_s"),
        (_edit_run(trace={}), "run.json is damaged: .*`fingerprint`.*trace"),
        (_edit_run(trace={"world": 0}), "run.json is damaged: .*trace.world"),
        (lambda out: (out / "ranks.parquet").unlink(), "cannot read .*ranks.parquet"),
        (lambda out: (out / "ranks.parquet").write_bytes(b"PAR1"), "cannot read .*ranks.parquet"),
        (lambda out: shutil.copy(out / "calls.parquet", out / "ranks.parquet"), "lacks the columns rank"),
        (lambda out: pq.write_table(WHOLE.ranks, out / "ranks.parquet"), "not written by rayreplay"),
        (lambda out: shutil.copy(VERSION_1 / "ranks.parquet", out), "not come from one replay"),
    ],
)
def test_a_damaged_or_foreign_folder_gets_a_clear_error(tmp_path, damage, words):
    make_result(PLAN, ROWS, out=tmp_path / "out")
    damage(tmp_path / "out")
    with pytest.raises(InputError, match=words):
        load_results(tmp_path / "out")


def test_a_lost_part_or_a_wrong_location_gets_a_clear_error(tmp_path):
    writer = ResultWriter(PLAN, make_info(PLAN), out=tmp_path)
    writer.append(calls(0, 1))
    writer.append(calls(1, 2))
    (tmp_path / "parts" / "000000000000.parquet").unlink()
    for location, words in [
        (tmp_path, "rows before 000000000004.parquet are missing"),
        (tmp_path / "run.json", "it is a file"),
        ("nonsense://out", "cannot open nonsense://out"),
        (3, "not int"),
        ("", "not ''"),
    ]:
        with pytest.raises(InputError, match=words):
            load_results(location)


VERSION_1 = Path(__file__).parent / "version_1"
"""Written by the first release. It must stay readable, so it is never written again."""


def test_version_1_stays_readable():
    results = load_results(VERSION_1)
    stored = pq.read_table(VERSION_1 / "calls.parquet")
    assert results.calls.select(stored.column_names).to_pylist() == stored.to_pylist()
    assert results.calls["name"].to_pylist() == ["AllReduce", "Send/Recv", "AllGather"] * 2
    assert [finding.kind for finding in results.findings] == ["wrong_data"]
    assert compare(results, VERSION_1).change_pct == 0


@pytest.mark.parametrize("status", ["running", "incomplete", "complete"])
def test_version_1_opens_without_a_placement(tmp_path, status):
    """The first release left these keys out if it started no rank."""
    out = shutil.copytree(VERSION_1, tmp_path / "copy")
    run = json.loads((out / "run.json").read_text()) | {"status": status, "run": None, "error": None}
    kept = {key: value for key, value in run.items() if key not in ("placement", "versions", "environment")}
    (out / "run.json").write_text(json.dumps(kept))
    result = load(out)
    assert (result.info.status, result.nodes, len(result.calls)) == (status, [], 6)


def test_the_fingerprint_of_version_1_still_holds(tmp_path):
    plan = make_plan([Call(), Call(skipped="missing"), Call(Func.Send, root=2), Call(Func.AllGather)])
    assert len(ResultWriter.resume(plan, shutil.copytree(VERSION_1, tmp_path / "copy")).finished()) == 6


@pytest.mark.parametrize(("stored_s", "printed"), [(0.0, "2.500000"), (1.25, "1.250000")])
def test_a_killed_run_reports_the_span_of_its_rows_unless_it_stored_a_time(tmp_path, stored_s, printed):
    writer = ResultWriter(PLAN, make_info(PLAN, execution_s=stored_s), out=tmp_path)
    assert load(tmp_path).info.execution_s == stored_s
    # The first call starts at 0 s. The second starts at 2 s, and its slowest rank takes 0.5 s.
    start_us = 1.8e15 + np.repeat([0, 2e6], 4)
    writer.append(replace(calls(0, 2), start_us=start_us, time_us=[10.0] * 5 + [5e5, 10.0, 10.0]))
    terminal = Console(file=io.StringIO())
    print_summary(terminal, load(tmp_path))
    assert f"Execution Time: {printed} seconds" in terminal.file.getvalue()
