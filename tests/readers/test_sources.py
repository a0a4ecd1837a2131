"""Files, folders, archives and pipes, and the errors for those that cannot be used."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import random
import shutil
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayreplay import limits
from rayreplay.errors import InputError
from rayreplay.readers.read import read
from rayreplay.readers.sources import expand
from tests import TRACES
from tests.log_lines import call, column, content, info, init

LOG = TRACES / "ddp" / "logs" / "job.log"
FOLDER = TRACES / "fsdp_tp" / "logs"
PACKERS = {
    "gzip": gzip.compress,
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}
ENCODERS = {
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 big endian": lambda data: ("\ufeff" + data.decode()).encode("utf-16-be"),
    "latin-1 noise": lambda data: b"caf\xe9\n" + data,
    "two gzip members": lambda data: gzip.compress(data[:5000]) + gzip.compress(data[5000:]),
    "two zstd frames": lambda data: PACKERS["zstd"](data[:5000]) + PACKERS["zstd"](data[5000:]),
}


@pytest.mark.parametrize("form", PACKERS | ENCODERS)
def test_archives_and_encodings_are_known_by_their_content(tmp_path, form):
    (tmp_path / "input").write_bytes((PACKERS | ENCODERS)[form](LOG.read_bytes()))
    assert content(read([tmp_path / "input"])) == content(read([LOG]))


@pytest.mark.parametrize("packer", PACKERS)
def test_a_truncated_archive_keeps_what_was_read(tmp_path, packer):
    counts = random.Random(0).choices(range(10**9), k=3000)
    packed = PACKERS[packer]("".join(call(count=count) for count in counts).encode())
    (tmp_path / "input").write_bytes(packed[: len(packed) * 3 // 4])
    logs = read([tmp_path / "input"])
    assert 1000 < len(logs.calls) < 3000
    assert column(logs.calls, "count") == counts[: len(logs.calls)]
    assert logs.findings[0].rule == "broken-archive"
    assert column(logs.losses, "before")[-1] == len(logs.calls)


@pytest.mark.parametrize(
    "inputs",
    [
        ["{0}"],
        ["{0}/**/*.log"],
        ["{0}/*/*"],
        ["{0}/a/b", "{0}/a/b/nccl.vm.1290.log"],
        ["file://{0}"],
        ["file://{0}/a/b/nccl.*.log"],
        [f"file://{{0}}/a/b/nccl.vm.{pid}.log" for pid in range(1290, 1294)],
    ],
)
def test_folders_globs_and_uris(tmp_path, inputs):
    shutil.copytree(FOLDER, tmp_path / "a" / "b")
    shutil.copytree(FOLDER, tmp_path / ".snapshot")
    (tmp_path / "a" / "notes.txt").write_text("lunch at noon")
    (tmp_path / "a" / "core").write_bytes(random.Random(0).randbytes(4000))
    (tmp_path / "a" / "empty.log").touch()
    assert content(read([name.format(tmp_path) for name in inputs])) == content(read([FOLDER]))


def test_a_folder_gives_its_regular_files_and_links_to_files(tmp_path):
    logs = tmp_path / "logs"
    (logs / "node" / ".git").mkdir(parents=True)
    for name in ("node/10.log", "node/9.log", "node/.hidden", "node/.git/x", "caf\udce9.log", "../far.log"):
        (logs / name).touch()
    for link, target in {"link.log": "../far.log", "loop": ".", "dangling": "absent"}.items():
        (logs / link).symlink_to(target)
    os.mkfifo(logs / "pipe")
    expected = [f"{logs}/{name}" for name in ("caf\udce9.log", "link.log", "node/9.log", "node/10.log")]
    for given in (logs, f"{logs}/"):
        assert [source.name for source in expand([given])] == expected


@pytest.mark.parametrize("name", [str(LOG), str(LOG.parent), LOG.as_uri(), LOG.parent.as_uri(), "-"])
def test_a_source_can_be_pickled(monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG.read_bytes())))
    (source,) = expand([name])
    copy = pickle.loads(pickle.dumps(source))
    with copy.open() as stream:
        assert (copy.name, copy.named, stream.read()) == (source.name, source.named, LOG.read_bytes())


def _parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("trace", "data"),
    [
        (FOLDER, pickle.dumps({"model": range(3)})),
        (FOLDER, _parquet(rank=[0], time_us=[1.0])),
        (FOLDER, b'{"entries": []}'),
        (FOLDER, b"note:1"),
        (FOLDER, bytes(100_000)),
        (FOLDER, b"x" * (5 << 20)),
        (TRACES / "ddp" / "flight_recorder", pickle.dumps({"model": range(3)})),
    ],
    ids=[
        "pickle",
        "Parquet",
        "JSON",
        "like a cut record",
        "zeros",
        "long line",
        "checkpoint",
    ],
)
def test_other_files_in_a_folder_change_nothing(tmp_path, monkeypatch, trace, data):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1 << 20)
    shutil.copytree(trace, tmp_path, dirs_exist_ok=True)
    alone = content(read([tmp_path]))
    (tmp_path / "other").write_bytes(data)
    assert content(read([tmp_path])) == alone


def test_a_folder_of_other_tables_is_refused_for_what_it_lacks(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(_parquet(rank=[0], time_us=[1.0]))
    with pytest.raises(InputError, match="has no column 'func'"):
        read([tmp_path])


def test_a_dump_may_have_its_rank_inside_its_name(tmp_path):
    dumps = TRACES / "ddp" / "flight_recorder"
    for dump in dumps.iterdir():
        shutil.copy(dump, tmp_path / f"{dump.name}_dump.pkl")
    assert read([tmp_path]).handles["rank"] == read([dumps]).handles["rank"]


def test_an_archive_that_yields_nothing_is_reported(tmp_path):
    (tmp_path / "a.log").write_text(call())
    (tmp_path / "b.log.bz2").write_bytes(bz2.compress(call().encode())[:-30])
    (finding,) = read([tmp_path]).findings
    assert (finding.rule, finding.locations[0].file) == ("broken-archive", f"{tmp_path}/b.log.bz2")


@pytest.mark.parametrize(
    "names",
    [
        ["a.log.10.gz", "a.log.2", "a.log.1", "a.log"],
        ["0.log.20260105-100000.gz", "0.log.20260106-090000", "0.log"],
        ["a.10.log.gz", "a.2.log", "a.1.log", "a.log"],
        ["part.1", "part.2", "part.10"],
    ],
)
def test_the_parts_of_a_rotated_log_are_read_oldest_first(tmp_path, names):
    for number, name in enumerate(names):
        (tmp_path / name).write_text(call(op_count=number))
    logs = read([tmp_path])
    assert column(logs.calls, "op_count") == list(range(len(names)))
    assert len(logs.handles) == 1


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(LOG.read_bytes()))))
    logs = read(["-"])
    assert content(logs) == content(read([LOG]))
    assert set(column(logs.calls, "file")) == {"<stdin>"}


def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[call()], daemon=True).start()
    assert len(read([tmp_path / "pipe"]).calls) == 1


def test_lines_are_counted_within_each_file(tmp_path):
    (tmp_path / "a.log").write_text("\n" + call())
    (tmp_path / "b.log").touch()
    (tmp_path / "c.log").write_text("\n\n" + call(who="n2:1:1 [0]"))
    rows = read(sorted(tmp_path.iterdir())).calls.to_pylist()
    assert [(row["file"][-5:], row["line"]) for row in rows] == [("a.log", 2), ("c.log", 3)]


def test_a_log_may_start_after_pages_of_other_output(tmp_path):
    (tmp_path / "a.log").write_text("installing\n" * 800_000 + call())
    (tmp_path / "b.log").write_text(call(who="n2:1:1 [0]"))
    assert column(read([tmp_path]).calls, "line") == [800_001, 1]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "input: no such file$"),
        (b"", "input is empty"),
        (random.Random(0).randbytes(5000), "input is a binary file"),
        (bytes(5000), "input is a binary file|no NCCL or RCCL calls"),
        (b"hello\n", "no NCCL or RCCL calls in .*input.*NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL"),
        (b"\x1f\x8b\x08", "truncated or corrupt archive"),
        (b"PK\x03\x04" + call().encode(), "input holds no files .*truncated or corrupt archive"),
    ],
    ids=["missing", "empty", "binary", "zeros", "text", "stub of an archive", "zip"],
)
def test_unusable_files_get_a_short_error(tmp_path, data, words):
    if data is not None:
        (tmp_path / "input").write_bytes(data)
    with pytest.raises(InputError, match=words):
        read([tmp_path / "input"])


@pytest.mark.parametrize(
    ("name", "words"),
    [("{0}", "holds no files"), ("{0}/*.log", "no file matches"), ("file://{0}/x", "no such file")],
)
def test_nothing_to_read(tmp_path, name, words):
    with pytest.raises(InputError, match=words):
        read([name.format(tmp_path)])


def test_inside_a_ray_job_a_missing_file_explains_the_upload(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(InputError, match=r"--working-dir.*\.gitignore.*RAY_RUNTIME_ENV_IGNORE_GITIGNORE=1"):
        read(["absent.log"])


def test_a_log_without_calls_is_read_and_says_why_it_has_none(tmp_path):
    (tmp_path / "input").write_text(info("Using network IB") + init())
    assert "not its COLL lines" in read([tmp_path / "input"]).why_no_calls


@pytest.mark.parametrize("name", ["nccl.vm.1291.log.gz", "nccl.vm.1291.log.bak", "nccl.vm.1291 (1).log", "a"])
@pytest.mark.parametrize("share", [1, 0.5, 0.1])
def test_a_second_copy_of_a_file_is_left_out(tmp_path, name, share):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    data = (FOLDER / "nccl.vm.1291.log").read_bytes()
    data = data[: int(len(data) * share)]
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    logs = read([tmp_path])
    assert len(logs.calls) == len(read([FOLDER]).calls)
    assert (len(logs.processes), logs.findings[0].rule) == (4, "copied-files")


def test_two_ranks_may_print_the_same_text(tmp_path):
    for name in ("rank0.log", "rank1.log"):
        (tmp_path / name).write_text(call())
    assert len(read([tmp_path]).calls) == 2


@pytest.mark.parametrize("path", [LOG, FOLDER / "nccl.vm.1291.log"])
def test_a_log_with_its_newest_line_first_is_refused(tmp_path, path):
    (tmp_path / "export").write_text("".join(reversed(path.read_text().splitlines(keepends=True))))
    with pytest.raises(InputError, match=r"export has its newest line first.*tac"):
        read([tmp_path / "export"])


@pytest.mark.parametrize(
    ("limit", "pack", "words"),
    [
        ("MAX_FILE_BYTES", bytes, "larger than the limit of 1 MiB"),
        ("MAX_FILE_BYTES", gzip.compress, "decompressed, is larger than the limit of 1 MiB"),
        ("SMALL_ARCHIVE_BYTES", bz2.compress, "decompressed, is larger than the limit of 1 MiB"),
        ("MAX_LINE_BYTES", bytes, "a line longer than the limit of 1 MiB"),
    ],
)
def test_limits_on_size(tmp_path, monkeypatch, limit, pack, words):
    (tmp_path / "input").write_bytes(pack(call().encode() + b"x" * (5 << 20) + b"\n"))
    assert len(read([tmp_path / "input"]).calls) == 1
    monkeypatch.setattr(limits, limit, 1 << 20)
    with pytest.raises(InputError, match=words):
        read([tmp_path / "input"])
