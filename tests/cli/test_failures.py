"""Running out of room is said plainly, and no error exits with 1, which means that a fault was found."""

import gzip
import json
import os
import re
import resource
import subprocess
import sys

import click
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from rayreplay import limits
from rayreplay.cli import main
from rayreplay.readers.flight_recorder import plain_pickle
from tests import TRACES
from tests.log_lines import call

DUMP = b'{"version": "2.10", "entries": ['
PROFILE = b'{"distributedInfo": {"rank": 0, "world_size": 1}, "traceEvents": ['
EVENT = b'{"name": "nccl:all_reduce", "args": {}},'


def failure(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    assert result.stderr.count("\n") == 1
    return result.exit_code, json.loads(result.stdout)["error"]


def raising(error):
    def function(*arguments, **options):
        raise error

    return function


@pytest.mark.parametrize(
    ("start", "repeated", "lowered", "words"),
    [
        (DUMP, b"{},", {}, "limit of 4,194,304 lists and objects"),
        (b"\x80\x02]", b")", {}, "limit of 4,194,304 lists and objects"),
        (b'{"nccl_version": 1, "communicators_count": [', b"[],", {}, "limit of 4,194,304 lists and objects"),
        (DUMP, b"1.5,", {"MAX_DUMP_BYTES": 1 << 20}, "limit of 1 MiB"),
        (PROFILE + b'{"name": "', b"x]}", {"MAX_EVENT_BYTES": 1 << 20}, "one event .* limit of 1 MiB"),
        (PROFILE + b'{"args": [', b"[],", {"MAX_EVENT_BYTES": 1 << 20}, "one event .* limit of 1 MiB"),
        (PROFILE, EVENT, {"MAX_TRACE_EVENTS": 99, "MAX_EVENT_BYTES": 1 << 20}, "limit of 99 communication"),
        (b"\x80\x02", b"N", {"SMALL_JSON_BYTES": 1 << 20, "MAX_EXPANSION": 5}, "over 5 times its"),
        (PROFILE, b"{},", {"SMALL_JSON_BYTES": 1 << 18, "MAX_EXPANSION": 1}, "over 1 times its"),
        (b"", call().encode(), {"SMALL_ARCHIVE_BYTES": 1 << 20, "MAX_EXPANSION": 5}, "over 5 times its"),
    ],
    ids=[
        "entries",
        "pickle",
        "RAS",
        "numbers",
        "string",
        "event",
        "events",
        "nones",
        "other events",
        "calls",
    ],
)
def test_an_endless_input_is_refused_by_a_named_limit(tmp_path, monkeypatch, start, repeated, lowered, words):
    block = gzip.compress(repeated * ((1 << 20) // len(repeated)), 1)
    (tmp_path / "rank_0").write_bytes(gzip.compress(start) + block * (6 if lowered else 20))
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)
    status, message = failure("check", tmp_path / "rank_0")
    assert status == 2 and re.search(f"rank_0.*{words}", message)


def test_a_lack_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    pq.write_table(
        pa.table({"rank": [0], "func": ["AllReduce"], "count": [1], "datatype": [7]}), tmp_path / "t"
    )
    monkeypatch.setattr(pq.ParquetFile, "read", raising(pa.ArrowMemoryError("malloc failed")))
    monkeypatch.setattr(plain_pickle, "_checked_copy", raising(MemoryError()))
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (2 << 30 if kind == resource.RLIMIT_AS else -1, -1)
    )
    for path in (tmp_path / "t", TRACES / "ddp" / "flight_recorder"):
        status, message = failure("check", path)
        assert status == 2 and "needs more than this process's limit of 2 GiB (ulimit -v)" in message


@pytest.mark.parametrize("name", main.list_commands(None))
@pytest.mark.parametrize("error", [KeyError("x"), EOFError(), BrokenPipeError(), click.Abort()], ids=repr)
def test_an_unexpected_error_exits_with_3(monkeypatch, name, error):
    monkeypatch.setattr(main.get_command(None, name), "make_context", raising(error))
    status, message = failure(name)
    assert status == 3 and message.startswith("unexpected error in ") and type(error).__name__ in message


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_no_fault(flags):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rayreplay", "check", TRACES / "ddp" / "logs", *flags]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
