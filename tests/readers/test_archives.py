"""A tar or zip archive is read like the folder that it holds."""

import gzip
import io
import random
import shutil
import sys
import tarfile
import tempfile
import zipfile

import pyarrow as pa
import pytest

from rayreplay import limits
from rayreplay.api.trace import load
from rayreplay.errors import InputError
from rayreplay.readers.read import read
from tests import TRACES
from tests.jobs import rules
from tests.log_lines import call, column, content

LOGS = TRACES / "fsdp_tp" / "logs"


def tar(files, mode="w"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


PACKERS = {
    "tar": tar,
    "tar.gz": lambda files: tar(files, "w:gz"),
    "tar.zst": lambda files: zstd(tar(files)),
    "zip": zipped,
    "compressed files in a tar": lambda files: tar({name: zstd(data) for name, data in files.items()}),
    "tars in a zip": lambda files: zipped({f"{n}.tgz": tar({n: data}, "w:gz") for n, data in files.items()}),
    "a zip in a tar": lambda files: tar({"inner.zip": zipped(files)}),
}


def files_of(folder):
    return {f"./job/{file.name}": file.read_bytes() for file in sorted(folder.iterdir(), reverse=True)}


def written(folder, data, name="input"):
    (folder / name).write_bytes(data)
    return folder / name


@pytest.mark.parametrize("form", PACKERS)
def test_it_gives_what_the_folder_gives_and_writes_nothing(tmp_path, monkeypatch, form):
    others = {
        "job/core": random.Random(0).randbytes(99_000),
        "job/empty": b"",
        ".hidden/a.log": call().encode(),
    }
    path = written(tmp_path, PACKERS[form](files_of(LOGS) | others))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    logs = read([path])
    assert content(logs) == content(read([LOGS]))
    assert logs.calls["file"][0].as_py().startswith(f"{path}/")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("form", ["flight_recorder", "kineto"])
def test_dumps_and_profiles_through_a_pipe(monkeypatch, form):
    folder = TRACES / "ddp" / form
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(tar(files_of(folder), "w:gz"))))
    tasks = load("-").tasks
    assert tasks.drop_columns("file").to_pylist() == load(folder).tasks.drop_columns("file").to_pylist()
    assert tasks["file"][0].as_py().startswith("<stdin>/job/rank_0")


def test_the_parts_of_a_rotated_log_are_read_oldest_first(tmp_path):
    files = {
        name: call(op_count=count).encode() for name, count in [("a.log", 2), ("a.log.1", 1), ("a.log.2", 0)]
    }
    assert column(read([written(tmp_path, tar(files))]).calls, "op_count") == [0, 1, 2]


def test_an_archive_in_a_folder_is_read_only_if_nothing_else_shows_a_job(tmp_path):
    written(tmp_path, tar(files_of(LOGS), "w:gz"), "logs.tar.gz")
    written(tmp_path, zipped({"data.pkl": call().encode()}), "checkpoint.pt")
    assert content(read([tmp_path])) == content(read([LOGS]))
    shutil.copytree(LOGS, tmp_path / "job")
    trace = load(tmp_path)
    assert len(trace.tasks) == len(load(LOGS).tasks)
    [note] = [finding.message for finding in trace.findings if finding.rule == "unread-archives"]
    assert "logs.tar.gz" in note and "checkpoint" not in note


def test_links_are_not_followed(tmp_path):
    with tarfile.open(tmp_path / "input", "w") as archive:
        link = tarfile.TarInfo("a.log")
        link.type, link.linkname = tarfile.SYMTYPE, str(written(tmp_path, call().encode(), "outside.log"))
        archive.addfile(link)
    with pytest.raises(InputError, match="input holds no files"):
        read([tmp_path / "input"])


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: data[:1024], id="cut before a header"),
        pytest.param(lambda data: data[:1600], id="cut in a file"),
        pytest.param(lambda data: data[:1100] + b"x" + data[1101:], id="a damaged header"),
        pytest.param(lambda data: gzip.compress(data)[:-6], id="no checksum"),
    ],
)
def test_a_damaged_tar_keeps_what_came_before_and_says_so(tmp_path, damage):
    data = tar({"a.log": call(count=7).encode(), "b.log": call(who="n2:1:1 [0]", count=7).encode()})
    trace = load(written(tmp_path, damage(data)))
    assert trace.tasks["count"][0].as_py() == 7
    assert "broken-archive" in rules(trace)


def test_a_zip_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(InputError, match="truncated or corrupt archive"):
        read([written(tmp_path, zipped(files_of(LOGS))[:-100])])
    with pytest.raises(InputError, match="another method than deflate"):
        read([written(tmp_path, zipped({"a.log": call()}, zipfile.ZIP_BZIP2))])


@pytest.mark.parametrize("form", ["tar.gz", "zip", "compressed files in a tar"])
@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("SMALL_ARCHIVE_BYTES", 1 << 20, "larger than the limit of"),
        ("MAX_ARCHIVE_FILES", 7, "more than the limit of 7 files"),
        ("MAX_KEPT_BYTES", 1024, "in memory, is larger than the limit of 1 KiB"),
    ],
)
def test_the_limits_hold_for_all_files_together(tmp_path, monkeypatch, form, limit, value, words):
    path = written(tmp_path, PACKERS[form]({f"{n}.log": call().encode() + b"x" * 500_000 for n in range(8)}))
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=words):
        read([path])
