"""Result folders: written as the run goes, readable after a kill, resumed, never overwritten."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from rayreplay.api.results import Results, compare, load_results
from rayreplay.collectives import DataType, Func, Op
from rayreplay.errors import InputError, ReplayError
from rayreplay.findings import Finding
from rayreplay.results.files import load, read_run
from rayreplay.results.folder import Folder
from rayreplay.results.writer import ResultWriter, default_folder
from tests.replays import Call, make_plan, make_record, make_rows, make_run

PLAN = make_plan([Call(), Call(Func.AllGather), Call(Func.Reduce, root=1)])
ROWS = make_rows(PLAN, 2, lambda keys: 10.0 + keys.call + keys.rank, wrong=lambda keys: 1 * (keys.call == 1))
WHOLE = make_record(PLAN, ROWS)


def calls(first, last):
    return ROWS.slice(4 * first, 4 * (last - first))


def assert_whole(result):
    assert result.complete and result.findings == WHOLE.findings
    assert result.calls.to_pylist() == WHOLE.calls.to_pylist()
    assert result.ranks.to_pylist() == WHOLE.ranks.to_pylist()


@pytest.mark.parametrize("name", [str, Path.as_uri])
def test_a_folder_holds_the_whole_result(tmp_path, name):
    out = name(tmp_path / "new" / "out")
    make_record(PLAN, ROWS, out=out)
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
    ResultWriter(PLAN, make_run(PLAN), out=uri).append(calls(0, 2))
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
    make_record(plan, make_rows(plan, 3, lambda keys: 10.0**keys.repeat * 5), out=tmp_path)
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
writer = here["ResultWriter"](here["PLAN"], here["make_run"](here["PLAN"]), out={str(tmp_path)!r})
writer.append(here["calls"](0, 1))
writer.append(here["calls"](1, 4))
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], timeout=120)
    assert done.returncode == -signal.SIGKILL
    (tmp_path / "parts" / "000000000016.parquet.tmp").write_bytes(b"PAR1 torn")
    results = load_results(tmp_path)
    assert len(results.calls) == 4 and not results.ok
    assert [finding.kind for finding in results.findings] == ["wrong_data"]

    writer = ResultWriter.resume(PLAN, tmp_path)
    assert writer.finished().to_pydict() == {"repeat": [0, 0, 0, 1], "call": [0, 1, 2, 0]}
    writer.append(calls(2, 6))
    assert_whole(writer.finish([], complete=True))
    assert_whole(load(tmp_path))


@pytest.mark.parametrize("writes", range(9))
def test_each_call_is_kept_once_wherever_the_disk_fails(tmp_path, monkeypatch, writes):
    writer = ResultWriter(PLAN, make_run(PLAN), out=tmp_path)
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
    make_record(PLAN, calls(0, 1), out=tmp_path, complete=False)
    with pytest.raises(InputError, match="other calls"):
        ResultWriter.resume(make_plan([Call(), Call(Func.AllGather), Call(Func.Reduce, root=2)]), tmp_path)
    moved = make_plan([Call(), Call(Func.AllGather), Call(Func.Reduce, root=1)], file="moved.log")
    ResultWriter.resume(moved, tmp_path).note(setup_s=9)
    assert read_run(tmp_path)["setup_s"] == 9 and read_run(tmp_path)["backend"] == "gpu"


def test_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = Results(WHOLE).save(), Results(WHOLE).save()
    assert len({first, second, default_folder()}) == 3
    assert_whole(load(second))
    for write in (lambda: Results(WHOLE).save(first), lambda: ResultWriter(PLAN, {}, out=first)):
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
    make_record(PLAN, calls(0, 1), out=tmp_path, findings=[hung], complete=False)
    ResultWriter.resume(PLAN, tmp_path)
    assert load(tmp_path).stuck and read_run(tmp_path)["status"] == "incomplete"


def test_tiny_batches_take_little_more_memory_than_their_rows():
    plan = make_plan([Call()], [(0,)])
    rows = make_rows(plan, 640)
    writer = ResultWriter(plan, {}, out=None)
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
        (_edit_run(findings=[{"kind": "stuck"}]), "run.json is damaged"),
        (_edit_run(placement=[3]), "run.json is damaged"),
        (_edit_run(restarts=[3]), "run.json is damaged"),
        (_edit_run(options=[]), r"`\$.options`"),
        (_edit_run(trace={}), "run.json is damaged"),
        (lambda out: (out / "ranks.parquet").unlink(), "cannot read .*ranks.parquet"),
        (lambda out: (out / "ranks.parquet").write_bytes(b"PAR1"), "cannot read .*ranks.parquet"),
        (lambda out: shutil.copy(out / "calls.parquet", out / "ranks.parquet"), "lacks the columns rank"),
        (lambda out: pq.write_table(WHOLE.ranks, out / "ranks.parquet"), "not written by rayreplay"),
        (lambda out: shutil.copy(VERSION_1 / "ranks.parquet", out), "not come from one replay"),
    ],
)
def test_a_damaged_or_foreign_folder_gets_a_clear_error(tmp_path, damage, words):
    make_record(PLAN, ROWS, out=tmp_path / "out")
    damage(tmp_path / "out")
    with pytest.raises(InputError, match=words):
        load_results(tmp_path / "out")


def test_a_lost_part_or_a_wrong_location_gets_a_clear_error(tmp_path):
    writer = ResultWriter(PLAN, {}, out=tmp_path)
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


def test_the_fingerprint_of_version_1_still_holds(tmp_path):
    plan = make_plan([Call(), Call(skipped="missing"), Call(Func.Send, root=2), Call(Func.AllGather)])
    assert len(ResultWriter.resume(plan, shutil.copytree(VERSION_1, tmp_path / "copy")).finished()) == 6
