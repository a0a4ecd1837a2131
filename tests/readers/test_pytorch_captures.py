"""The captured dumps and traces, held against the debug logs of the same runs."""

import json
from collections import defaultdict
from itertools import groupby

import numpy as np
import pytest

from rayreplay.api.session import replay
from rayreplay.collectives import ITEM_BYTES, DataType
from tests import TRACES
from tests.examples import example
from tests.jobs import errors, rules

EXPECTED = json.loads((TRACES / "expected.json").read_text())
CAPTURES = sorted(
    f"{path.parent.name}/{path.name}"
    for pattern in ("flight_recorder*", "kineto")
    for path in TRACES.glob(f"*/{pattern}")
)


def calls_by_rank(trace, *, splits):
    """Each rank's groups of (function, bytes, members), in terms that both kinds of input share."""
    members = {row["comm"]: tuple(row["ranks"]) for row in trace.communicators.to_pylist()}
    group_calls = trace.group_calls.to_pylist()
    found = defaultdict(list)
    for (rank, _), grouped in groupby(trace.tasks.to_pylist(), lambda task: (task["rank"], task["group"])):
        tasks = list(grouped)
        first, call = tasks[0], group_calls[tasks[0]["call"]]
        ranks, item = members[first["comm"]], int(ITEM_BYTES[DataType[first["datatype"]]])
        if call["name"] == "AllToAllv":
            # PyTorch issues it as Sends and Recvs, some of which it skips if they are empty.
            sides = []
            for func in ("Send", "Recv"):
                by_peer = {task["root"]: task["count"] for task in tasks if task["func"] == func}
                counts = first[f"{func.lower()}_counts"] or [
                    by_peer.get(peer, 0) for peer in range(len(ranks))
                ]
                sides.append(tuple(count * item for count in counts) if splits else sum(counts) * item)
            found[rank].append([("AllToAllv", tuple(sides), ranks)])
        elif call["name"] == "AllToAll" and not splits:
            # From totals alone, an even all-to-all is an uneven one whose totals agree.
            found[rank].append([("AllToAllv", (first["count"] * item * len(ranks),) * 2, ranks)])
        elif call["name"] == "Scatter" and len(ranks) == 2:
            # Between two ranks, the log shows a Scatter as the one message that it is.
            func = "Send" if first["comm_rank"] == call["root"] else "Recv"
            found[rank].append([(func, first["count"] * item, ranks[1 - first["comm_rank"]])])
        elif call["name"] in ("Gather", "Scatter"):
            # These too are Sends and Recvs in the log, and one call in PyTorch's records.
            found[rank].append([(call["name"], first["count"] * item, ranks, call["root"])])
        else:
            # An unbatched Send or Recv runs on a hidden communicator of two ranks, where PyTorch's
            # records name the process group. Both have the same two ends.
            found[rank].append(
                [
                    (
                        task["func"],
                        task["count"] * item,
                        ranks[task["root"]] if task["func"] in ("Send", "Recv") else ranks,
                    )
                    for task in tasks
                ]
            )
    return found


@pytest.mark.parametrize("capture", CAPTURES)
def test_it_yields_the_calls_of_the_debug_log(capture):
    # The Flight Recorder has only the totals of an uneven all-to-all. The profiler has the splits. It has
    # no size for a barrier, and batched Sends only on the CPU event: the reader makes up for both.
    splits = capture.endswith("kineto")
    trace, log = example(TRACES / capture), example((TRACES / capture).parent / "logs")
    assert calls_by_rank(trace, splits=splits) == calls_by_rank(log, splits=splits)
    assert len(trace.group_calls) == len(log.group_calls)


@pytest.mark.parametrize("capture", CAPTURES)
def test_the_verdict_needs_no_log(capture):
    trace, fault = example(TRACES / capture), EXPECTED[capture.split("/")[0]].get("fault")
    if fault:
        assert errors(trace) == [(fault["kind"], tuple(fault["culprits"]))]
        assert trace.findings[0].severity == "error"
    else:
        assert {(finding.kind, finding.severity) for finding in trace.findings} == {("assumed", "note")}
        assert trace.group_calls["skipped"].null_count == len(trace.group_calls)


def test_what_is_not_recorded_is_said_to_be_assumed():
    dumps, traces = (
        set(rules(example(TRACES / "pipe_moe" / form))) for form in ("flight_recorder", "kineto")
    )
    assert "assumed-operator" in dumps & traces
    assert "assumed-splits" in dumps - traces and "assumed-barrier-size" in traces - dumps
    assert "assumed-root" in rules(example(TRACES / "ddp" / "flight_recorder"))
    assert "assumed-root" not in rules(example(TRACES / "ddp" / "kineto"))


def test_the_dump_and_the_profile_of_one_run_agree_on_when_calls_were_enqueued():
    dumped, profiled = (example(TRACES / "ddp" / form).tasks for form in ("flight_recorder", "kineto"))
    gaps_us = dumped["time_us"].to_numpy() - profiled["time_us"].to_numpy()
    # PyTorch makes the dump's entry just after the profiler's event begins.
    assert gaps_us.min() > 0 and np.median(gaps_us) < 500
    assert set(dumped["state"].to_pylist()) == {"completed"}


def test_the_profiler_keeps_how_long_each_call_took_on_the_gpu():
    tasks = example(TRACES / "pipe_moe" / "kineto").tasks.to_pylist()
    durations = [int(task["recorded_us"]) for task in tasks if task["rank"] == 1]
    # A barrier, four unbatched messages, and a batch whose one kernel has no metadata.
    assert durations[:7] == [9520, 3238, 4931, 12, 38, 11, 11]


@pytest.mark.ray
def test_the_healthy_ones_replay_clean(cluster):
    for capture in ("all_ops/flight_recorder", "pipe_moe/flight_recorder", "pipe_moe/kineto"):
        results = replay(TRACES / capture, backend="cpu", max_bytes="64K")
        assert results.ok
        assert len(results.calls) == EXPECTED[capture.split("/")[0]]["group_calls"]
