"""Profiler traces: each call once, in the order of time, from windows that may differ."""

import json

import pytest

from rayreplay.api.trace import load
from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.identify import identify
from rayreplay.readers.read import read
from rayreplay.transform import fill_absent
from tests.jobs import errors, rules, wording


def events(name, at, count=8, *, size=4, thread=1, kernels=(5,), **more):
    """A call's CPU event, and a kernel of each given duration."""
    args = {"External id": at, "Collective name": name, "dtype": "Float", "Group size": size}
    args |= {"In msg nelems": count, "Out msg nelems": count, "Process Group Name": "0", "Rank": 0}
    args |= {key.replace("_", " "): value for key, value in more.items()}
    found = [{"cat": "cpu_op", "name": "record_param_comms", "tid": thread, "ts": at, "dur": 1, "args": args}]
    for duration in kernels:
        start = found[-1]["ts"] + found[-1]["dur"]
        found.append({"cat": "kernel", "name": "ncclDevKernel", "ts": start, "dur": duration, "args": args})
    return found


def write(folder, rank, found, *, size=4, end=10**6):
    config = [{"pg_name": "0", "pg_desc": "default_pg", "ranks": list(range(size))}]
    trace = {
        "distributedInfo": {"rank": rank, "world_size": size, "pg_config": config},
        "traceEvents": [*found, {"name": "Record Window End", "ph": "i", "ts": end}],
    }
    path = folder / f"worker{rank}.pt.trace.json"
    path.write_text(json.dumps(trace))
    return path


def counts(trace, rank=0):
    return [task["count"] for task in trace.tasks.to_pylist() if task["rank"] == rank]


def test_one_rank_of_eight_is_partial_and_can_be_filled_in(tmp_path):
    # Events are listed thread by thread, and a kernel may be left over from before the profiler began.
    found = events("allreduce", 200, 30, size=8, thread=2, kernels=(4, 2.5))
    found += events("broadcast", 100, 20, size=8, Rank=3) + events("wait", 300, 0, size=8, kernels=())
    found += [{"cat": "kernel", "name": "ncclDevKernel_Generic", "ts": 1, "dur": 9, "args": {}}]
    path = write(tmp_path, 0, found, size=8)
    trace = load(path)
    assert trace.tasks.select(["func", "count", "root", "recorded_us"]).to_pydict() == {
        "func": ["Broadcast", "AllReduce"],
        "count": [20, 30],
        "root": [3, None],
        "recorded_us": [5, 6.5],
    }
    assert errors(trace) == [] and "1-7" in wording(trace, "absent-ranks")
    filled = fill_absent(build_plan(identify(read([path]))))
    assert (len(filled.tasks), filled.group_calls["skipped"].null_count) == (16, 2)


def test_a_call_with_metadata_only_on_its_kernels_counts_once(tmp_path):
    path = write(tmp_path, 0, events("allreduce", 10, size=1, kernels=(3, 3))[1:], size=1)
    assert load(path).tasks["recorded_us"].to_pylist() == [6]


def test_times_count_from_the_base_time_wherever_the_trace_states_it(tmp_path):
    # The second call has only a kernel, which does not show when it was enqueued.
    path = write(tmp_path, 0, events("allreduce", 10, size=1) + events("allreduce", 50, size=1)[1:], size=1)
    trace, base = json.loads(path.read_text()), {"baseTimeNanoseconds": 17 * 10**17}
    for content, first in [(base | trace, 17e14 + 10), (trace | base, 17e14 + 10), (trace, None)]:
        path.write_text(json.dumps(content))
        assert load(path).tasks["time_us"].to_pylist() == [first, None]


def test_profilers_that_start_and_stop_at_different_calls_are_lined_up(tmp_path):
    for rank, (first, last) in enumerate([(1, 8), (2, 9), (3, 7), (1, 7)]):
        found = [event for step in range(first, last + 1) for event in events("allreduce", 100 * step, step)]
        write(tmp_path, rank, found, end=100 * last + 50)
    trace = load(tmp_path)
    assert [counts(trace, rank) for rank in range(4)] == [[3, 4, 5, 6, 7]] * 4
    assert errors(trace) == []


@pytest.mark.parametrize(("own", "kind"), [([1, 2], "missing"), ([1, 9, 3], "mismatch"), ([], "missing")])
def test_a_fault_inside_the_window_is_found(tmp_path, own, kind):
    for rank in range(4):
        sizes = own if rank == 2 else [1, 2, 3]
        write(
            tmp_path,
            rank,
            [e for at, count in enumerate(sizes, 1) for e in events("allreduce", 100 * at, count)],
        )
    assert errors(load(tmp_path)) == [(kind, (2,))]


def test_a_rank_field_that_is_the_caller_s_own_rank_is_not_taken_for_the_root(tmp_path):
    for rank in range(4):
        write(tmp_path, rank, events("broadcast", 10, Rank=rank))
    trace = load(tmp_path)
    assert errors(trace) == [] and "assumed-root" in rules(trace)


def test_unequal_shares_of_an_all_gather_are_no_mismatch(tmp_path):
    for rank in range(4):
        write(tmp_path, rank, events("all_gather", 10, rank + 1, Out_msg_nelems=10))
    trace = load(tmp_path)
    assert (errors(trace), counts(trace)) == ([], [3])
    assert "assumed-even-call" in rules(trace)


def test_lists_that_were_cut_short_are_rebuilt(tmp_path):
    cut = {"Process_Group_Ranks": "[1, 3, ..., 79]", "In_split_size": "[1, 2, ...]", "Out_split_size": "[]"}
    group = {"Process_Group_Name": "5", "Global_rank_start": 1, "Global_rank_stride": 2}
    found = events("all_to_allv", 10, 90, size=40, Out_msg_nelems=80, **cut, **group)
    trace = load(write(tmp_path, 3, found, size=80))
    [task] = trace.tasks.to_pylist()
    assert trace.communicators["ranks"].to_pylist() == [list(range(1, 80, 2))]
    assert (task["comm_rank"], sum(task["send_counts"]), sum(task["recv_counts"])) == (1, 90, 80)
    assert "assumed-splits" in rules(trace)


def test_odd_bytes_and_huge_numbers_elsewhere_in_the_trace_do_no_harm(tmp_path):
    path = write(
        tmp_path, 0, [{"name": "ODD", "args": {"id": 2**64 - 1}}, *events("allreduce", 9, size=1)], size=1
    )
    path.write_bytes(path.read_bytes().replace(b"ODD", b"\xff\xfe"))
    assert counts(load(path)) == [8]


def test_a_trace_without_metadata_is_said_to_be_too_old(tmp_path):
    old = [{"cat": "kernel", "name": "ncclKernel_AllReduce_RING_LL_Sum_float", "ts": 1, "dur": 2, "args": {}}]
    with pytest.raises(InputError, match=r"worker0.*too old.*record_shapes"):
        load(write(tmp_path, 0, old))
    (tmp_path / "plain.json").write_text('{"traceEvents": []}')
    with pytest.raises(InputError, match=r"plain.*no distributedInfo"):
        load(tmp_path / "plain.json")


def test_depth_is_limited_and_brackets_in_names_do_not_count(tmp_path):
    names = [{"name": '[{\\"' * 30_000}, {"name": "\\"}, {"name": "]" * 1000}]
    path = write(tmp_path, 0, [*names, *events("allreduce", 9, size=1), {"name": "DEEP"}], size=1)
    assert counts(load(path)) == [8]
    path.write_text(path.read_text().replace('"DEEP"', "[" * 100 + "]" * 100))
    with pytest.raises(InputError, match="nested"):
        load(path)
