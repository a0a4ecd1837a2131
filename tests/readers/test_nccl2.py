"""Dumps and profiler traces from `nccl2`, and from the other backends that record as it does."""

import gzip
import json
import pickle

import pytest

from rayreplay.api.trace import load
from tests import TRACES
from tests.jobs import errors, rules
from tests.jobs.nccl2 import as_nccl2, nccl2_dumps

CALLS = ["rank", "func", "count", "datatype", "root", "nranks", "group"]


def loaded(folder, found, keep=lambda rank, entry: True):
    for rank, dump in enumerate(found):
        entries = [entry for entry in dump["entries"] if keep(rank, entry)]
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump | {"entries": entries}))
    return load(folder)


@pytest.mark.parametrize("backend", ["nccl2", "nccl-lazy", "ncclx", "rcclx"])
def test_a_healthy_ring_exchange_is_no_deadlock(tmp_path, backend):
    trace = loaded(tmp_path, nccl2_dumps(backend), lambda rank, entry: entry["retired"])
    assert (trace.verdict.outcome, errors(trace)) == ("no_fault", [])
    assert trace.group_calls.select(["name", "count", "root", "tasks"]).slice(0, 8).to_pydict() == {
        "name": [
            "AllReduce",
            "Send/Recv",
            "Broadcast",
            "AllGather",
            "AllGather",
            "AllToAll",
            "Gather",
            "Scatter",
        ],
        "count": [1, 64, 64, 64, 64, 2, 64, 64],
        "root": [None, None, 0, None, None, None, 1, 2],
        "tasks": [3, 6, 3, 3, 3, 3, 3, 3],
    }


@pytest.mark.parametrize("first", [0, 13, 14, 20])
def test_the_rank_that_stopped_is_named_wherever_the_ring_buffers_begin(tmp_path, first):
    trace = loaded(tmp_path, nccl2_dumps(), lambda rank, entry: entry["record_id"] >= first)
    assert (trace.verdict.cause, trace.verdict.culprits) == ("stalled", (2,))


@pytest.mark.parametrize(("last_enqueued", "culprits"), [(7, (2,)), (8, ())])
def test_pg_status_counts_from_zero(tmp_path, last_enqueued, culprits):
    """Collective 9 is unfinished on ranks 0 and 1. Only `pg_status` says whether rank 2 has made it."""
    found = nccl2_dumps()
    for rank, dump in enumerate(found):
        dump["pg_status"]["0"]["last_enqueued_collective"] = 8 if rank < 2 else last_enqueued
        dump["entries"][-1] |= {"collective_seq_id": 9, "p2p_seq_id": 0, "op_id": 8}
        # One call that all hold, in the group of ranks 0 and 2.
        pair = [entry for entry in dump["entries"] if entry["pg_id"] == 1][-1:]
        dump["entries"] = pair + dump["entries"][-1:] * (rank < 2)
    assert loaded(tmp_path, found).verdict.culprits == culprits


@pytest.mark.parametrize("first", [0, 5])
def test_a_hung_batch_is_found_although_its_entries_say_completed(tmp_path, first):
    """In the last exchange rank 1 receives but does not send. No rank gets past it."""
    found = nccl2_dumps()
    found[1]["entries"] = [one for one in found[1]["entries"] if one["op_id"] != 21]
    for number, entry in enumerate(found[1]["entries"]):
        entry["record_id"] = number

    def keep(rank, entry):
        last = next(one for one in found[rank]["entries"] if one["op_id"] == 22)
        return first <= entry["record_id"] <= last["record_id"]

    trace = loaded(tmp_path, found, keep)
    assert (trace.verdict.outcome, trace.verdict.culprits) == ("failed", (1,))


def test_a_split_is_no_call(tmp_path):
    found = nccl2_dumps()
    for dump in found:
        dump["entries"][0]["profiling_name"] = "nccl2:split"
    trace = loaded(tmp_path, found)
    assert "unsupported-pytorch-call" not in rules(trace)
    assert trace.group_calls["name"][0].as_py() == "Send/Recv"


def profiles(folder, change=lambda rank, event: None):
    for rank, file in enumerate(sorted((TRACES / "pipe_moe/kineto").iterdir())):
        trace = as_nccl2(json.loads(gzip.decompress(file.read_bytes())))
        for event in trace["traceEvents"]:
            change(rank, event)
        (folder / file.stem).write_text(json.dumps(trace))
    return load(folder)


def test_a_batch_op_issue_event_gives_the_messages_of_its_batch(tmp_path):
    new, old = profiles(tmp_path), load(TRACES / "pipe_moe/kineto")
    assert "batch_op_issue" in (tmp_path / "rank_0.json").read_text()
    assert new.tasks.select(CALLS).to_pylist() == old.tasks.select(CALLS).to_pylist()
    assert new.tasks["recorded_us"].to_numpy() == pytest.approx(old.tasks["recorded_us"].to_numpy(), abs=0.01)
    assert set(new.tasks["host"].to_pylist()) == {"node-7"}


def test_a_received_message_has_the_data_type_of_its_sender(tmp_path):
    def send_integers(rank, event):
        if rank == 1 and event["args"].get("Collective name") == "batch_op_issue":
            event["args"]["dtype"] = "Int"

    trace = profiles(tmp_path, send_integers)
    assert errors(trace) == []
    integers = {
        (task["rank"], task["func"]) for task in trace.tasks.to_pylist() if task["datatype"] == "int32"
    }
    assert integers == {(1, "Send"), (2, "Recv")}


def test_without_shapes_the_messages_are_left_out_and_nobody_is_blamed(tmp_path):
    trace = profiles(tmp_path, lambda rank, event: rank == 2 and event["args"].pop("Input Dims", None))
    assert (errors(trace), trace.verdict.outcome) == ([], "no_fault")
    assert "unrecorded-batch" in rules(trace)
    assert {"Send", "Recv"}.isdisjoint(trace.tasks["func"].to_pylist())
