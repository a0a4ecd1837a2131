"""Timestamps become `time_us`, on calls and on events."""

import pytest

import rayreplay
from rayreplay.readers.text import lines as chunking
from tests import TRACES
from tests.log_lines import call, column, read_log, warnings

TEN_O_CLOCK_US = 1_767_607_200_000_000  # date -u -d '2026-01-05 10:00:00' +%s
WARNING = "n1:41:60 [0] init.cc:80 (ncclInit) NCCL WARN no\n"


@pytest.mark.parametrize(
    ("prefix", "later_us"),
    [
        ("[2026-01-05 10:00:00] ", 0),
        ("[2026-01-05 10:00:01.250] ", 1_250_000),
        ("[2026-01-05T10:00:00]", 0),
        ("2026-01-05 10:00:00.000042", 42),
        ("2026/01/05 10:00:00,5 ", 500_000),
        ("2026-01-05T11:30:00+01:30 ", 0),
        ("2026-01-05T05:00:00.1-0500 ", 100_000),
        (" 3: [2026-01-05 10:00:00] ", 0),
        ("[1,3]<stdout>:[2026-01-05 10:00:00] ", 0),
        ("\x1b[36m(Worker pid=7, ip=10.0.0.7)\x1b[0m [2026-01-05 10:00:00] ", 0),
        ("[pod/job-0/main] 2026-01-05T10:00:00.123456789Z ", 123_456),
        ("2026-01-05T10:00:09Z [2026-01-05 10:00:02] ", 2_000_000),
        ("1767607200", 0),
        ("1767607200.000007", 7),
        ("1767607200123 ", 123_000),
        ("[1767607201.5] ", 1_500_000),
        ("", None),
        ("[10:00:00] ", None),
        ("[2026-13-45 10:00:00] ", None),
        ("  1610612736     402653184     float     sum", None),
        ("loss=0.1767607200", None),
    ],
)
def test_each_format(tmp_path, prefix, later_us):
    logs = read_log(tmp_path, call(), prefix + call(), prefix + WARNING, call())
    expected = None if later_us is None else TEN_O_CLOCK_US + later_us
    assert column(logs.calls, "time_us") == [None, expected, None]
    assert warnings(logs).select(["time_us", "host", "pid"]).to_pylist() == [
        {"time_us": expected, "host": "n1", "pid": 41}
    ]


def test_times_stay_with_their_calls_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 500)
    lines = [
        f"[2026-01-05 10:00:{second:02}] " * (second % 3 > 0) + call(count=second) for second in range(30)
    ]
    expected = [TEN_O_CLOCK_US + second * 10**6 if second % 3 else None for second in range(30)]
    assert column(read_log(tmp_path, *lines).calls, "time_us") == expected


def test_a_captured_log():
    tasks = rayreplay.load(TRACES / "ddp_timestamps" / "logs").tasks
    assert tasks["time_us"].null_count == 0
    assert min(column(tasks, "time_us")) == 1_798_199_092_370_363  # 2026-12-25 11:44:52.370363
