"""The calls table, statistics, traffic and the findings that rows give."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from rayreplay.api.results import Results
from rayreplay.collectives import Func
from rayreplay.columns.tables import replace
from rayreplay.findings import Finding, Location
from rayreplay.results.traffic import traffic_matrix
from tests.jobs import Call
from tests.replays import make_plan, make_rows
from tests.results.runs import make_result


@pytest.mark.parametrize(
    ("func", "size", "factor"),
    [
        (Func.AllReduce, 4000, 1.5),
        (Func.AllGather, 16000, 0.75),
        (Func.ReduceScatter, 16000, 0.75),
        (Func.Broadcast, 4000, 1),
    ],
)
def test_a_call_takes_as_long_as_its_longest_rank(func, size, factor):
    plan = make_plan([Call(func, 1000)])
    (call,) = make_result(plan, make_rows(plan, time_us=np.array([4.0, 10, 2, 10]))).calls.to_pylist()
    assert (call["time_us"], call["slowest_rank"], call["min_time_us"], call["fastest_rank"]) == (10, 1, 2, 2)
    assert call["size_bytes"] == size
    assert call["algbw_gbps"] == pytest.approx(size / 10e-6 / 1e9)
    assert call["busbw_gbps"] == pytest.approx(call["algbw_gbps"] * factor)


def test_a_time_of_zero_has_no_bandwidth():
    plan = make_plan([Call()])
    assert make_result(plan, make_rows(plan, time_us=0.0)).calls["busbw_gbps"].to_pylist() == [None]


def test_the_order_in_which_rows_arrive_does_not_matter():
    plan = make_plan([Call(), Call(Func.Send, root=3), Call(Func.Reduce)])
    rng = np.random.default_rng(1)
    rows = make_rows(plan, 3, lambda keys: rng.uniform(1, 9, len(keys.call)))
    result, shuffled = make_result(plan, rows), make_result(plan, rows.take(rng.permutation(len(rows))))
    assert shuffled.calls.equals(result.calls) and shuffled.ranks.equals(result.ranks)
    assert result.calls["call"].to_pylist() == [0, 1, 2] * 3
    assert result.ranks["start_us"][0].as_py() == 0


def test_percentiles_are_by_nearest_rank():
    plan = make_plan([Call()])
    times = np.random.default_rng(0).permutation(np.arange(1.0, 41))
    result = make_result(plan, make_rows(plan, 40, lambda keys: times[keys.repeat]))
    (row,) = Results(result).statistics.to_pylist()
    assert [row[f"{key}_us"] for key in ("min", "median", "p95", "p99", "max")] == [1, 20.5, 38, 40, 40]
    assert row["spread_pct"] == pytest.approx(100 * times.std() / times.mean())


def test_counts_are_of_distinct_group_calls():
    plan = make_plan([Call(), Call(skipped="mismatch"), Call()])
    result = make_result(plan, make_rows(plan, 5, wrong=lambda keys: 1 * (keys.call == 2)))
    assert (result.executed, result.skipped, result.failed, result.ok) == (2, 1, 1, False)


def test_a_faulty_call_that_was_issued_is_not_skipped_even_if_it_hung():
    plan = make_plan([Call(), Call(skipped="mismatch"), Call(skipped="missing"), Call(skipped="unsupported")])
    rows = make_rows(plan, include_faulty=True).slice(0, 8)
    issued = make_result(plan, rows, options={"include_faulty": True}, complete=False)
    assert (issued.executed, issued.skipped_calls["call"].to_pylist()) == (2, [3])


def test_ok_follows_the_exit_status():
    plan = make_plan([Call(), Call(skipped="missing")])
    assert make_result(plan).ok
    assert not make_result(plan, options={"strict": True}).ok
    assert not make_result(plan, complete=False).ok


def test_wrong_data_names_the_receiving_task():
    plan = make_plan([Call(), Call(Func.Send, root=2)])
    rows = make_rows(
        plan, 3, wrong=lambda keys: 5 * ((keys.call == 1) & (keys.rank == 2) & (keys.repeat > 0))
    )
    (finding,) = make_result(plan, rows).findings
    assert (finding.kind, finding.severity, finding.culprits) == ("wrong_data", "error", (2,))
    assert finding.locations == (Location(rank=2, host="node0", file="job.log", line=103),)
    for words in (
        "Group call 1",
        "10 wrong elements",
        "2 of 3 repetitions",
        "index 7: expected 3.0, got nan",
    ):
        assert words in finding.message
    assert "may lie with a sender" in finding.details[-1]


def test_wrong_data_everywhere_gives_few_findings():
    plan = make_plan([Call()] * 200, [range(64)])
    findings = make_result(plan, make_rows(plan, wrong=1)).findings
    assert [finding.rule for finding in findings] == ["wrong-data"] * 10 + ["more-wrong-data"]
    assert "190 more group calls (10-199)" in findings[-1].message
    assert max(len(finding.locations) for finding in findings) == 8


def test_findings_come_once_with_errors_first():
    note = Finding(kind="assumed", severity="note", message="a guess")
    stuck = Finding(kind="stuck", severity="error", message="it hung")
    plan = make_plan([Call()] * 3, findings=[note])
    rows = make_rows(plan, weak=lambda keys: keys.call == 1, host_bound=True)
    findings = make_result(plan, rows, findings=[note, stuck]).findings
    assert findings[:2] == (stuck, note)
    assert [finding.rule for finding in findings[2:]] == ["weak-validation", "host-bound-timings"]
    assert "1 group call (1)" in findings[2].message and "100%" in findings[3].message


def _matrix(plan, block=1):
    result = make_result(plan)
    return traffic_matrix(result.traffic, result.communicators, len(plan.ranks), block).tolist()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (Call(Func.AllReduce, 3), [[0, 8, 8], [8, 0, 8], [8, 8, 0]]),
        (Call(Func.AllGather, 1), [[0, 4, 4], [4, 0, 4], [4, 4, 0]]),
        (Call(Func.Broadcast, 1, root=0), [[0, 0, 0], [0, 0, 0], [4, 4, 0]]),
        (Call(Func.Gather, 1, root=1), [[0, 0, 0], [4, 0, 0], [4, 0, 0]]),
        (Call(Func.Send, 2, root=2), [[0, 0, 0], [0, 0, 0], [0, 8, 0]]),
        (Call(skipped="missing"), [[0, 0, 0]] * 3),
    ],
)
def test_traffic_is_between_global_ranks(call, expected):
    assert _matrix(make_plan([call], [(2, 0, 1)])) == expected


def test_traffic_of_uneven_exchanges_and_of_blocks():
    plan = make_plan([Call(Func.AllToAllv, 9)], [(0, 1)])
    counts = pa.array([[1, 2], [3, 4]], pa.list_(pa.int64()))
    assert _matrix(dataclasses.replace(plan, tasks=replace(plan.tasks, send_counts=counts))) == [
        [0, 8],
        [12, 0],
    ]
    assert _matrix(make_plan([Call(Func.AllGather, 1)]), block=2) == [[8, 16], [16, 8]]
