"""Tracebacks, and the other messages that take several lines."""

from itertools import chain

import pytest

from rayreplay.readers.text import lines as chunking
from tests.event_lines import read_events, values

TIMED_OUT = "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 1."
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"


def traceback(raised, outermost="<module>", file="data.py"):
    return (
        "Traceback (most recent call last):\n"
        f'  File "train.py", line 88, in {outermost}\n    main()\n'
        f'  File "{file}", line 28, in load\n    return batch[name]\n           ~~~~~^^^^^^\n{raised}\n'
    )


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def alternating(*texts):
    return "".join(chain(*zip(*(text.splitlines(keepends=True) for text in texts), strict=True)))


def summary(host, rank, code, heading="Root Cause (first observed failure):"):
    return (
        f"{heading}\n[0]:\n  time      : 2026-03-14_09:41:19\n  host      : {host}\n"
        f"  rank      : {rank} (local_rank: 1)\n  exitcode  : {code} (pid: 7{rank})\n  error_file: <N/A>\n"
    )


@pytest.mark.parametrize("raised", ["KeyError: 'tokens'", "StopIteration", "BadShard: 7", "_queue.Empty"])
@pytest.mark.parametrize(
    "prefix", ["", "[rank3]: ", "1: [rank3]: ", "[trainer-a] ", "ERROR 03-14 09:41:07 a.py:5] "]
)
def test_a_traceback_is_one_event(tmp_path, prefix, raised):
    events = read_events(tmp_path, "Epoch: 3\n" * 9 + prefixed(prefix, traceback(raised)) + "Epoch: 4\n")
    assert values(events, "kind", "text", "type", "frame", "line") == [
        ("exception", raised, raised.partition(":")[0], "data.py:28 in load", 16)
    ]


@pytest.mark.parametrize(
    ("text", "fatal"),
    [
        (prefixed("[rank3]: ", traceback("KeyError: 1")), "yes"),
        ("[rank3]: KeyError: 1\n", "yes"),
        (traceback("KeyError: 1"), None),
        (traceback("KeyError: 1", outermost="evaluate"), "no"),
        ("Exception ignored in: <function __del__>\n" + traceback("KeyError: 1"), "no"),
        ("Exception in thread Thread-2:\n" + traceback("KeyError: 1", outermost="_bootstrap"), "no"),
        (prefixed("[rank3]:W0314 09:41:07.123000 77 torch/_dynamo/a.py:9] ", traceback("KeyError: 1")), "no"),
        (prefixed("[rank3]:W0314 09:41:07.123000 77 a.py:9] [0/0] ", traceback("KeyError: 1")), "no"),
    ],
)
def test_whether_it_was_fatal(tmp_path, text, fatal):
    assert values(read_events(tmp_path, text), "type", "fatal") == [("KeyError", fatal)]


@pytest.mark.parametrize(
    ("first", "link", "second", "expected"),
    [
        ("KeyError: 1", BECAUSE, "ValueError: 2", ("exception", "ValueError", "KeyError: 1")),
        ("KeyError: 1", DURING, TIMED_OUT, ("exception", "KeyError", None)),
        (TIMED_OUT, BECAUSE, "ValueError: 2", ("comm_error", "torch.distributed.DistBackendError", None)),
        ("MemoryError", DURING, TIMED_OUT, ("out_of_memory", "MemoryError", None)),
        ("KeyError: 1", DURING, "MemoryError", ("out_of_memory", "MemoryError", "KeyError: 1")),
        ("_queue.Empty", DURING, "KeyboardInterrupt", ("stop", "KeyboardInterrupt", "_queue.Empty")),
    ],
)
def test_a_chain_is_one_event_that_says_what_went_wrong(tmp_path, first, link, second, expected):
    text = prefixed("[rank3]: ", traceback(first, outermost="step") + link + traceback(second))
    assert values(read_events(tmp_path, text), "kind", "type", "cause", "fatal") == [(*expected, "yes")]


def test_a_data_loader_workers_traceback_belongs_to_the_one_before(tmp_path):
    text = traceback("KeyError: Caught KeyError in DataLoader worker process 0.", file="_utils.py")
    text += "Original " + traceback("KeyError: 'tokens'", outermost="_worker_loop")
    events = read_events(tmp_path, prefixed("[rank3]: ", text))
    assert values(events, "text", "frame", "fatal") == [("KeyError: 'tokens'", "data.py:28 in load", "yes")]


def test_ranks_may_alternate(tmp_path):
    one, other = traceback("KeyError: 1", file="a.py"), traceback(TIMED_OUT, file="b.py")
    tagged = alternating(prefixed("[rank1]: ", one), prefixed("[rank2]: ", other))
    assert values(read_events(tmp_path, tagged), "rank", "kind", "frame") == [
        (1, "exception", "a.py:28 in load"),
        (2, "comm_error", "b.py:28 in load"),
    ]
    untagged = read_events(tmp_path, alternating(one, other))
    assert values(untagged, "kind", "frame") == [("exception", None), ("comm_error", None)]


def test_a_launchers_traceback_is_no_workers_exception(tmp_path):
    launcher = "torch/distributed/launcher/api.py"
    failed = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", file=launcher)
    lost = traceback("torch.distributed.DistNetworkError: Failed to recv", file=launcher)
    assert values(read_events(tmp_path, failed + lost), "kind", "source") == [
        ("rendezvous_error", "torchrun")
    ]


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (
            traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
            + "\n-- Process 1 terminated with the following error:\nTraceback (most recent call last):\n",
            (None, None, "1"),
        ),
        (
            traceback("ray.exceptions.RayTaskError(KeyError): ray::Worker.run() (pid=77, ip=192.0.2.1)"),
            (77, "192.0.2.1", None),
        ),
    ],
)
def test_a_parent_reports_its_workers_exception(tmp_path, before, expected):
    events = read_events(tmp_path, before + '  File "data.py", line 2, in load\n    load()\nKeyError: 1\n')
    assert values(events, "pid", "address", "local_rank", "fatal") == [(*expected, "yes")]


def test_a_cpp_exception(tmp_path):
    text = "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: ECC\n"
    events = read_events(tmp_path, text + "terminate called after throwing an instance of 'std::bad_alloc'\n")
    assert values(events, "kind", "type", "fault", "fatal") == [
        ("gpu_error", "c10::Error", "hardware", "yes"),
        ("out_of_memory", "std::bad_alloc", None, "yes"),
    ]


def test_a_quoted_warning_has_the_rank_of_its_error_only_if_it_follows_directly(tmp_path):
    error = "[rank3]:[E314 09:41:07.1 a.cpp:1] NCCL error: remote process exited, NCCL version 2.28.9\n"
    rest = "ncclRemoteError: A call failed\nLast error:\nConnection closed by remote peer n2<5>\n"
    events = read_events(tmp_path, error + rest + rest)
    assert values(events, "rank", "peer", "quoted") == [
        (3, None, None),
        (3, "n2", "yes"),
        (None, "n2", "yes"),
    ]


def test_torchruns_summary(tmp_path):
    recorded = "  traceback : " + prefixed("  ", traceback("KeyError: 1", outermost="wrapper")).lstrip()
    events = read_events(tmp_path, summary("n1", 3, -15, "Failures:") + summary("n1", 2, 1) + recorded)
    assert values(events, "kind", "host", "rank", "pid", "signal", "summary", "fatal") == [
        ("worker_exit", "n1", 3, 73, "SIGTERM", "other", None),
        ("worker_exit", "n1", 2, 72, None, "root_cause", None),
        ("exception", "n1", 2, 72, None, None, "yes"),
    ]


def test_summaries_that_alternate_are_read_only_if_labels_tell_them_apart(tmp_path):
    one, other = summary("n1", 1, -9), summary("n2", 9, -6)
    assert read_events(tmp_path, alternating(one, other)) == []
    events = read_events(tmp_path, alternating(prefixed("0: ", one), prefixed("1: ", other)))
    assert values(events, "host", "rank", "signal") == [("n1", 1, "SIGKILL"), ("n2", 9, "SIGABRT")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[default] Rendezvous complete for workers. Result:\n  restart_count=1\n  master_addr=n1\n"
            "  master_port=1\n  group_rank=1\n  global_ranks=[2, 3]\n  global_world_sizes=[8, 8]\n",
            {"restart_count": "1", "node_rank": "1", "ranks": "2,3", "world_size": "8"},
        ),
        ("  Process name: [[4711,1],3]\n  Exit code:    2\n", {"tasks": "3", "exit_code": "2"}),
        (
            "prterun noticed that process rank 3 with PID 0 on node n2 exited on\nsignal 9 (Killed).\n",
            {"tasks": "3", "pid": None, "host": "n2", "signal": "SIGKILL"},
        ),
        ("=   PID 77 RUNNING AT n2\n=   EXIT CODE: 139\n", {"pid": 77, "host": "n2", "exit_code": "139"}),
        (
            traceback(
                "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task."
            )
            + "\tclass_name: Worker\n\tpid: 77\n\tip: 192.0.2.1\n",
            {"kind": "worker_exit", "pid": 77, "address": "192.0.2.1"},
        ),
    ],
)
def test_launchers_messages_of_several_lines(tmp_path, text, expected):
    assert values(read_events(tmp_path, text), *expected) == [tuple(expected.values())]


def test_chunk_boundaries_change_nothing(tmp_path, monkeypatch):
    text = prefixed("[rank3]: ", traceback("BadShard") + DURING + traceback("Odd: 2")) + summary("n1", 3, 1)
    whole = read_events(tmp_path, text)
    assert len(whole) == 2
    for size in (1, 100, 333):
        monkeypatch.setattr(chunking, "CHUNK_BYTES", size)
        assert read_events(tmp_path, text) == whole
