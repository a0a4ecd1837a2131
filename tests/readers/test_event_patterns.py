"""The table of messages: every entry reads its own sample, under every prefix, and in linear time."""

import re

import pytest

from rayreplay.model.events import EventKind
from rayreplay.readers.events import patterns
from rayreplay.readers.events.patterns import pytorch
from rayreplay.readers.events.patterns.entry import Continuation
from tests.event_lines import read_events, values

TABLES = {
    "n1:41:50 [0] NCCL INFO ": (patterns.INFO, patterns.INFO),
    "n1:41:50 [0] net.cc:1 NCCL WARN ": (patterns.WARN, patterns.WARN),
    "": (patterns.OTHER, patterns.OTHER),
    'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n': (
        pytorch.EXCEPTIONS,
        patterns.EXCEPTION,
    ),
}
ENTRIES = [(entry, table) for entries, table in TABLES.values() for entry in entries]
PREFIXES = {
    "{}\n": None,
    "{}\r\n": None,
    "\x1b[31m{}\x1b[0m\n": None,
    " 3: {}\n": "task:3",
    "[3] {}\n": "mpi:3",
    "[1,6]<stderr>:{}\n": "mpi:6",
    "[prterun-n1-77@1,6]<stderr>: {}\n": "mpi:6",
    "\x1b[36m(Worker pid=41, ip=192.0.2.1)\x1b[0m {}\n": "ray:192.0.2.1",
    "(Worker pid=41) {}\n": "ray:",
    "[pod/job-0/main] 2026-01-05T10:00:00.123456789Z {}\n": "pod:job-0",
    "2026-01-05T10:00:00.123456789Z stderr F {}\n": None,
    "node1: {}\n": "host:node1",
    "3: [default1]:{}\n": "task:3",
}


def test_each_sample_is_read_by_its_own_entry():
    for entry, table in ENTRIES:
        assert patterns.classify(entry.sample, table)[0] is entry, entry.sample


def test_signs_are_long_enough_to_be_rare():
    assert [entry.sign for entry in (*patterns.INFO, *patterns.OTHER) if len(entry.sign) < 5] == []


def test_every_kind_has_an_entry_or_its_own_reader():
    others = {EventKind.OUTPUT, EventKind.RAS_REPORT, EventKind.RAS_PROGRESS, EventKind.RAS_ERROR}
    others.add(EventKind.UNFINISHED_TRACEBACK)
    assert {entry.kind for entry, _ in ENTRIES} - {None} == set(EventKind) - others


@pytest.mark.parametrize(("form", "label"), PREFIXES.items())
def test_each_sample_is_found_in_a_file_under_each_prefix(tmp_path, form, label):
    lines, expected = ["ordinary output"] * 5, []
    for before, (entries, _) in TABLES.items():
        for entry in entries:
            if not isinstance(entry, Continuation) and entry.kind and "summary" not in entry.fields:
                lines += (before + entry.sample).splitlines()
                names_its_subject = entry.source == "ray" or entry.kind == EventKind.RAS_MISSING
                expected.append((len(lines), entry.kind, None if names_its_subject else label))
                lines += ["ordinary output"] * 5
    events = read_events(tmp_path, "".join(map(form.format, lines)))
    assert values(events, "line", "kind", "label") == expected


def test_no_pattern_nests_unbounded_repeats():
    """`(a+)+` takes exponential time on a line that almost matches."""
    nested = re.compile(r"[*+][^()]*(?<!\\)\)[*+]")
    assert nested.search(r"(?:\w+ )+")
    assert [entry.regex for entry, _ in ENTRIES if nested.search(entry.regex)] == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "[rank5]:[E ProcessGroupNCCL.cpp:523] [Rank 1] Watchdog caught collective operation timeout: "
            "WorkNCCL(SeqNum=7, OpType=_ALLGATHER_BASE, NumelIn=8, NumelOut=64, Timeout(ms)=600000) ran for "
            "600031 milliseconds before timing out.",
            {"rank": 5, "group_rank": "1", "seq": "7", "op": "_ALLGATHER_BASE", "ran_ms": "600031"},
        ),
        (
            "[rank5]:[E314 09:41:07.1 ProcessGroupNCCL.cpp:1664] [PG 2 (tp) Rank 1] Exception (either an "
            "error or timeout) detected by watchdog at work: 7, last enqueued NCCL work: 9, last "
            "completed NCCL work: -1.",
            {"kind": "progress", "group_id": "2", "group": None, "enqueued": "9", "completed": "-1"},
        ),
        (
            "[rank5]:[E314 09:41:07.1 ProcessGroupNCCL.cpp:1] [PG ID 2 PG GUID 6(mesh_dp) Rank 3]  failure "
            "detected by watchdog at work sequence id: 7 PG status: last enqueued work: 9, last completed "
            "work: 6",
            {"group": "6", "group_name": "mesh_dp", "group_rank": "3", "seq": "7", "completed": "6"},
        ),
        (
            "[rank5]:[W314 09:41:07.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=45, "
            "addr=[n2]:48024, remote=[::ffff:192.0.2.1]:29500): Failed to recv, got 0 bytes.",
            {"kind": "store_lost", "peer": "192.0.2.1", "peer_port": "29500", "fatal": "no"},
        ),
        (
            "n1:41:50 [0] ib.cc:1 NCCL WARN NET/IB: Got completion from peer 192.0.2.3<5> with status=12 "
            "opcode=0 len=0 vendor err 129 (Recv) localGid ::1 remoteGids::2 hca mlx5_3",
            {"kind": "peer_unreachable", "peer": "192.0.2.3", "nic": "mlx5_3", "host": "n1", "pid": 41},
        ),
        (
            "n1:41:50 [0] NCCL INFO ncclCommSplit comm 0x2 rank 1 nranks 4 cudaDev 3 nvmlDev 3 busId 1b000 "
            "parent 0x1 splitCount 2 color -7 key 1- Init START",
            {"comm": "0x2", "parent": "0x1", "split_count": "2", "color": "-7", "comm_id": None},
        ),
        (
            "mi0:1005:1005 [5] [FATAL ERROR]: HIP failure: 'an illegal memory access was encountered'",
            {"kind": "gpu_error", "host": "mi0", "fault": "software", "fatal": "yes"},
        ),
        (
            "[2026-03-14 09:41:07,123] torch.distributed.elastic.multiprocessing.api: [ERROR] failed "
            "(exitcode: -7) local_rank: 1 (pid: 24) of binary: python",
            {"pid": 24, "signal": "SIGBUS", "time_us": 1773481267123000},
        ),
        (
            "W0314 09:41:07.123000 140234567890752 torch/distributed/elastic/multiprocessing/api.py:858] "
            "Sending process 24 closing signal SIGTERM",
            {"pid": 24, "launcher_pid": None},  # 2.4 prints a thread's id there
        ),
        ("srun: error: n2: tasks 8-11,13: Killed", {"host": "n2", "tasks": "8-11,13", "signal": "SIGKILL"}),
        (
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-14T09:41:07 DUE TO TIME LIMIT ***",
            {"host": None, "reporter": "n1", "reason": "time_limit", "time_us": 1773481267000000},
        ),
        (
            "Mar 14 09:41:07 n2 kernel: [ 1234.567890] NVRM: Xid (PCI:0000:1b:00): 79, pid='<unknown>', GPU",
            {"host": "n2", "pid": None, "bus_id": "0000:1b:00", "fault": "hardware", "uptime": "1234.567890"},
        ),
        (
            "n2: [Sat Mar 14 09:41:07 2026] NVRM: Xid (PCI:0000:1b:00): 31, pid=77, name=python, MMU Fault",
            {"label": "host:n2", "pid": 77, "fault": "software", "time_us": 1773481267000000},
        ),
        (
            "WARNING: CUDA out of memory, retrying with a smaller batch",
            {"kind": "out_of_memory", "fatal": "no"},
        ),
        (
            " 50%|██| 5/10\r 60%|██| 6/10[rank3]:[E314 09:41:07.1 a.cpp:1] Heartbeat monitor timed out!",
            {"kind": "watchdog_stuck", "rank": 3},
        ),
        (
            "(Worker pid=7) RuntimeError: NCCL error: internal error [repeated 6x across cluster]",
            {"kind": "comm_error", "folded": "6", "pid": 7},
        ),
    ],
)
def test_values(tmp_path, line, expected):
    assert values(read_events(tmp_path, line + "\n"), *expected) == [tuple(expected.values())]


@pytest.mark.parametrize(
    "line",
    [
        'if "CUDA out of memory" in str(error):',
        "ModuleNotFoundError: No module named 'apex'",
        "Mean Absolute Error: 0.25",
        "[FATAL ERROR]: the config has no seed",
        "NCCL version 2.28.9, and more, was found by the build",
        "  time      : 12.5",
        "n1:41:50 [0] NCCL INFO [Service thread] Connection closed by localRank 0",
        "[rank0]:[W314 09:41:07.1 a.cpp:1] Warning: using GPU 0 to perform barrier",
    ],
)
def test_lines_that_are_no_event(tmp_path, line):
    assert read_events(tmp_path, line + "\n") == []
