"""PyTorch's execution traces give the tasks of the same run's profiler traces."""

import gzip
import json

import pytest

import rayreplay
from rayreplay.errors import InputError
from tests.examples import CAPTURED, example
from tests.jobs import errors, rules

OWN_COLUMNS = ["time_us", "recorded_us", "start_us", "overlapped_us", "file", "line"]


def tasks(trace):
    return trace.tasks.drop_columns(OWN_COLUMNS).to_pylist()


def rewritten(folder, change, name=lambda rank: f"et_{'hgfedcba'[rank]}.json"):
    """The traces of a real job of tensor parallel 2 by data parallel 4, after `change(rank, nodes)`."""
    for rank, file in enumerate(sorted((CAPTURED / "profiled_slow_a/execution_trace").iterdir())):
        trace = json.loads(gzip.decompress(file.read_bytes()))
        nodes = [node for node in trace["nodes"] if node["name"] == "record_param_comms"]
        (folder / name(rank)).write_text(json.dumps(trace | {"nodes": change(rank, nodes)}))
    return rayreplay.load(folder)


def attribute(node, name):
    return next(one for one in node["attrs"] if one["name"] == name)


@pytest.mark.parametrize("case", ["profiled_slow_a", "profiled_healthy_a"])
def test_the_tasks_are_those_of_the_profile(case):
    trace, profiled = (example(CAPTURED / case / form) for form in ("execution_trace", "kineto"))
    assert tasks(trace) == tasks(profiled)
    assert trace.communicators == profiled.communicators


def test_the_rank_comes_from_the_calls_even_without_the_default_group(tmp_path):
    trace = rewritten(tmp_path, lambda _, nodes: [n for n in nodes if attribute(n, "pg_size")["value"] < 8])
    assert trace.tasks["file"][0].as_py().endswith("et_h.json")
    assert sorted(trace.communicators["ranks"].to_pylist())[:3] == [[0, 1], [0, 2, 4, 6], [1, 3, 5, 7]]
    assert (errors(trace), trace.group_calls["skipped"].null_count) == ([], 72)


def test_traces_that_start_at_different_calls_are_lined_up_by_their_numbers(tmp_path):
    trace = rewritten(tmp_path, lambda rank, nodes: nodes[-20:] if rank == 3 else nodes)
    assert errors(trace) == [] and "unshared-calls-dropped" in rules(trace)
    lines = {task["rank"]: task["line"] for task in trace.tasks.to_pylist()}
    assert (lines[2], lines[3]) == (43, 20)  # both ranks keep their last call


def test_listed_groups_and_batches_of_messages_are_read(tmp_path):
    """A ring among ranks 0, 1 and 3, which are not evenly spaced, from the older backend and from `nccl2`."""

    def node(name, values=(), shapes=(), **attrs):
        attrs = [{"name": key, "value": value} for key, value in attrs.items()]
        return {"name": name, "inputs": {"values": values, "shapes": shapes}, "attrs": attrs}

    def call(name, rank):
        values = [[1, False], ["7", ""], rank, name, [], [], -1, -1, 3]
        sizes = {"in_msg_nelems": 6, "out_msg_nelems": 6, "pg_size": 3}
        return node("record_param_comms", values, collective_name=name, dtype="Half", pg_name="7", **sizes)

    groups = [
        {"pg_name": "0", "ranks": [], "group_size": 4},
        {"pg_name": "7", "ranks": [0, 1, 3], "group_size": 3},
    ]
    found = []
    for newer in (False, True):
        for own, rank in enumerate([0, 1, 3]):
            nodes = [node("## process_group:init ##", [json.dumps(groups)])]
            for name, peer in (("send", (own + 1) % 3), ("recv_", (own - 1) % 3)):
                nodes.append(node(f"c10d::{name}", [[], "<Object>", peer, 0], [[[2, 3]], [], [], []]))
                nodes += [] if newer else [call(name[:4], peer)]
            nodes.append(call("batch_op_issue", own) if newer else node("nccl:coalesced"))
            nodes = [one | {"id": number} for number, one in enumerate(nodes)]
            (tmp_path / f"et_{rank}.json").write_text(
                json.dumps({"schema": "1.1.1", "pid": 1, "nodes": nodes})
            )
        trace = rayreplay.load(tmp_path)
        assert trace.communicators["ranks"].to_pylist() == [[0, 1, 3]]
        assert "inferred-groups" not in rules(trace)
        found.append(trace.group_calls.select(["name", "tasks", "count", "datatype", "skipped"]).to_pylist())
    assert (
        found == [[{"name": "Send/Recv", "tasks": 6, "count": 6, "datatype": "float16", "skipped": None}]] * 2
    )


def test_a_trace_without_metadata_is_said_to_be_too_old(tmp_path):
    with pytest.raises(InputError, match=r"et_a.json: cannot be read as an execution trace.*2\.4 or later"):
        rewritten(tmp_path, lambda _, nodes: [node | {"attrs": []} for node in nodes])


def test_profile_says_that_it_has_no_times():
    with pytest.raises(InputError, match="no timestamps"):
        rayreplay.profile(CAPTURED / "profiled_slow_a/execution_trace")


@pytest.mark.ray
def test_it_replays_clean(cluster):
    results = rayreplay.replay(CAPTURED / "profiled_slow_a/execution_trace", backend="cpu", calls=slice(0, 8))
    assert results.ok and len(results.calls) == 8
