"""RAS reports, as text and as JSON."""

import json

import pytest

from rayreplay.errors import InputError
from rayreplay.readers import ras
from rayreplay.readers.sources import expand
from tests.event_lines import read_events, values

TEXT = """NCCL version 2.28.9 compiled with CUDA 13.0
Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    0         1         4       7-8        32        32   RUNNING  INCOMPLETE

DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 70 on node 192.0.2.13 managing GPU 3

#0-0 (00174e544b6ef981) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 19 -- GPU 3 managed by process 70 on node 192.0.2.13

#0-0 (00174e544b6ef981) ERROR
  Asynchronous error on 1 rank
  Rank 2 reported unhandled system error -- GPU 2 managed by process 52 on node 192.0.2.11

#0-0 (00174e544b6ef981) MISMATCH
  Communicator ranks have different status
  Rank 2 has status ABORT -- GPU 2 managed by process 52 on node 192.0.2.11
  Communicator ranks have different AllGather operation counts
  28 ranks have launched up to operation 1180
  2 ranks have launched up to operation 1181
  Rank 4 -- GPU 4 managed by process 54 on node 192.0.2.11
  Rank 5 -- GPU 5 managed by process 55 on node 192.0.2.11
  Rank 6 has not launched any operations -- GPU 6 managed by process 56 on node 192.0.2.11
"""


def member(rank, **status):
    return {"rank": rank, "host": "192.0.2.11", "pid": 50 + rank, "cuda_dev": rank, "status": status}


def report():
    status = {"init_state": 0, "finalize_called": False, "destroy_flag": False, "abort_flag": False}
    counts = {"collective_counts": {"Broadcast": 1, "AllReduce": 5}}
    communicator = {
        "hash": "0x00ab",
        "size": 3,
        "ranks": [member(0, async_error=0, **status) | counts, member(1, async_error=6, **status) | counts],
        "missing_ranks": [member(2, unresponsive=True, considered_dead=False)],
    }
    whole = {"nccl_version": "2.28.9", "timestamp": "2026-03-14 09:41:07", "communicators_count": 1}
    return json.dumps(whole | {"communicators": [communicator]}, indent=2) + "\n"


def read_json(folder, content):
    (folder / "ras.json").write_text(content)
    (source,) = expand([folder / "ras.json"])
    assert ras.recognises(source.head())
    return [row | {"fields": dict(row["fields"])} for row in ras.parse(source).events.to_pylist()]


def test_text(tmp_path):
    events = read_events(tmp_path, TEXT)
    assert values(events, "kind", "comm_rank", "pid", "counts", "members") == [
        ("ras_report", None, None, None, None),
        ("ras_missing", None, 70, None, None),
        ("ras_missing", "19", 70, None, None),
        ("ras_error", "2", 52, None, None),
        ("ras_progress", "2", 52, None, None),
        ("ras_progress", None, None, "AllGather=1180", "28"),
        ("ras_progress", "4", 54, "AllGather=1181", None),
        ("ras_progress", "5", 55, "AllGather=1181", None),
        ("ras_progress", "6", 56, "AllGather=0", None),
    ]
    assert set(values(events[2:], "comm_id", "nranks")) == {("0x174e544b6ef981", "32")}
    assert values(events[1:5], "dead", "error", "state") == [
        ("yes", None, None),
        (None, None, None),
        (None, "unhandled system error", None),
        (None, None, "abort"),
    ]


def test_json_with_two_snapshots(tmp_path):
    events = read_json(tmp_path, report() * 2)
    assert values(events, "kind", "comm_id", "comm_rank", "pid", "counts", "dead") == 2 * [
        ("ras_report", None, None, None, None, None),
        ("ras_progress", "0xab", "0", 50, "Broadcast=1,AllReduce=5", None),
        ("ras_progress", "0xab", "1", 51, "Broadcast=1,AllReduce=5", None),
        ("ras_error", "0xab", "1", 51, None, None),
        ("ras_missing", "0xab", "2", 52, None, "no"),
    ]
    assert set(values(events, "line", "time_us")) == {
        (1, 1773481267e6),
        (report().count("\n") + 1, 1773481267e6),
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (report()[:300], r"line \d+: this RAS report is cut short"),
        (report().replace("hash", "x"), "lacks 'hash'"),
    ],
)
def test_a_damaged_report_is_an_error_that_names_the_place(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"ras\.json, .*{cause}"):
        read_json(tmp_path, content)
