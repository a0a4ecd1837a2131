"""Ranks, communicators and runs from logs and formats that say who is who."""

import json

import numpy as np
import pytest

from rayreplay.collectives import DataType, Func
from rayreplay.columns.tables import make_table
from rayreplay.errors import InputError
from rayreplay.findings import Finding, Location
from rayreplay.identify import identify
from rayreplay.model.events import LIBRARY_WARNING, PROCESS_EVENTS
from rayreplay.model.logs import CALLS, HANDLES, LOSSES, PROCESSES, ParsedLogs
from rayreplay.readers.read import read
from tests import TRACES, log_lines
from tests.jobs import (
    all_reduce,
    call,
    concatenated,
    errors,
    identified,
    interleaved,
    job_of,
    members,
    plain_logs,
    planned,
    rules,
)
from tests.log_lines import column

EXPECTED = json.loads((TRACES / "expected.json").read_text())
MESH = [range(4), (0, 1), (2, 3), (0, 2), (1, 3)]


def mesh_scripts(*, with_world=True):
    return [
        [all_reduce(8, 1 + rank // 2), all_reduce(16, 3 + rank % 2), *[all_reduce(1)] * with_world]
        for rank in range(4)
    ]


def parsed_logs(handles, calls=(), *, pids=None, **more):
    """One AllReduce for each entry of `calls`, which is a handle or a dict of columns."""
    calls = [made if isinstance(made, dict) else {"handle": made} for made in calls]
    pids = pids or range(100, 101 + max(handle["process"] for handle in handles))
    columns = {name: [made.get(name) for made in calls] for name in ("handle", "stream", "group", "in_place")}
    fixed = {"func": Func.AllReduce, "datatype": DataType.float32, "count": 8}
    return ParsedLogs(
        calls=make_table(CALLS, columns | {name: np.full(len(calls), v) for name, v in fixed.items()}),
        processes=make_table(PROCESSES, {"host": ["n"] * len(pids), "pid": list(pids)}),
        handles=make_table(HANDLES, {name: [h.get(name) for h in handles] for name in HANDLES.names}),
        **more,
    )


@pytest.mark.parametrize("case", EXPECTED)
def test_the_example_logs_have_their_ranks_and_communicators(case):
    job = identify(read([TRACES / case / "logs"]))
    counts = {"ranks": len(job.ranks), "communicators": len(job.communicators), "tasks": len(job.tasks)}
    assert counts == {name: EXPECTED[case][name] for name in counts}
    assert "partial" not in {found.kind for found in job.findings}


def test_ranks_come_from_the_world_even_if_it_is_never_called():
    job = identify(read([TRACES / "fsdp_tp" / "logs"]))
    assert column(job.ranks, "pid") == [1291, 1290, 1293, 1292]
    assert job.findings == ()


def test_the_earliest_spanning_communicator_numbers_the_ranks(tmp_path):
    comms = [(2, 3), (3, 2, 1, 0), (0, 1, 2, 3)]
    job = identified(tmp_path, interleaved(plain_logs(job_of([[all_reduce(8, 2)]] * 4, comms), init=True)))
    assert column(job.ranks, "pid") == [103, 102, 101, 100]
    assert members(job) == [[3, 2, 1, 0]]


def test_without_a_world_the_numbers_are_assumed_and_follow_the_comm_ranks(tmp_path):
    scripts = [[all_reduce(8, rank // 2), all_reduce(16, 2 + rank % 2)] for rank in range(4)]
    logs = plain_logs(job_of(scripts, MESH[1:]), init=True, who=lambda rank: f"n{10 - rank}:7:7 [0]")
    for seed in range(3):
        job = identified(tmp_path, interleaved(logs, seed))
        assert [column(job.ranks, "host")[rank] for rank in (0, 3)] == ["n10", "n7"]
        assert members(job) == [[0, 2], [0, 1], [1, 3], [2, 3]]
        assert "assumed-ranks" in rules(job)


def test_init_lines_bind_one_threads_handles_whatever_the_prefix_says(tmp_path):
    logs = plain_logs(job_of(mesh_scripts(), MESH), init=True, who=lambda rank: "n:7:7 [0]")
    job = identified(tmp_path, interleaved(logs))
    assert column(job.ranks, "device") == [0, 1, 2, 3]
    assert sorted(members(job)) == sorted(map(list, MESH))


def test_a_wrong_prefix_does_not_split_a_rank(tmp_path):
    logs = plain_logs(job_of([[all_reduce(8), all_reduce(16, 1)]] * 4, [range(4), range(4)]))
    for rank, lines in enumerate(logs):
        lines[1] = lines[1].replace(f"[{rank}]", "[0]")
    assert members(identified(tmp_path, interleaved(logs))) == [[0, 1, 2, 3]] * 2


def test_in_place_is_read_from_each_ranks_own_offset(tmp_path):
    funcs = ("AllGather", "ReduceScatter", "AllReduce", "AllToAll")
    script = [call(func, in_place=in_place) for func in funcs for in_place in (True, False)]
    job = identified(tmp_path, interleaved(plain_logs(job_of([script] * 3), init=True)))
    assert column(job.tasks, "in_place") == [True, False, True, False, True, False, False, False] * 3


def test_streams_and_groups_are_numbered_on_each_rank_by_first_use():
    handles = [{"process": 0, "nranks": 2, "identity": "a", "rank": r, "comm_rank": r} for r in (0, 1)]
    made = [(1, 9, 70), (0, 2**63, 50), (0, 9, 50), (1, 9, None), (0, 2**63, 20), (1, 4, 71)]
    calls = [{"handle": h, "stream": s, "group": g, "in_place": True} for h, s, g in made]
    tasks = identify(parsed_logs(handles, calls)).tasks
    assert column(tasks, "stream") == [0, 1, 0, 0, 0, 1]
    assert column(tasks, "group") == [0, 0, 1, 0, None, 1]
    assert all(column(tasks, "in_place"))


def test_stated_members_name_absent_ranks_and_a_silent_process_is_logged():
    pair = {"nranks": 3, "members": [5, 2, None], "name": "tp"}
    job = identify(parsed_logs([{"process": 0, "rank": 2, **pair}, {"process": 1, "rank": 5, **pair}], [0]))
    assert column(job.ranks, "logged") == [False, False, True, False, False, True]
    assert job.communicators.to_pylist() == [{"comm": 0, "nranks": 3, "ranks": [5, 2, None], "name": "tp"}]
    assert column(job.tasks, "comm_rank") == [1]
    assert "absent-ranks" in rules(job)


def test_findings_losses_and_warnings_get_their_ranks():
    handles = [{"process": p, "nranks": 2, "identity": "a", "comm_rank": 1 - p} for p in (0, 1)]
    finding = Finding(
        rule="torn-lines",
        kind="damaged",
        severity="warning",
        message="",
        locations=(Location(host="n", pid=100),),
    )
    losses = make_table(LOSSES, {"before": [0, 0, 0], "process": [0, 1, None], "handle": [0, None, None]})
    warnings = make_table(PROCESS_EVENTS, {"kind": [LIBRARY_WARNING], "process": [1], "text": ["no route"]})
    job = identify(parsed_logs(handles, [0, 1], findings=(finding,), losses=losses, events=warnings))
    assert job.findings[0].locations[0].rank == 1
    assert (column(job.losses, "rank"), column(job.losses, "comm")) == ([1, 0, None], [0, None, None])
    assert column(job.events, "rank") == [0]


def test_absent_ranks_are_named_where_known_and_never_blamed(tmp_path):
    logs = plain_logs(job_of(mesh_scripts(), MESH), init=True)
    plan = planned(tmp_path, interleaved([logs[0], logs[1]]))
    assert column(plan.ranks, "logged") == [True, True, False, False]
    assert members(plan) == [[0, 1], [0, None], [0, 1, 2, 3], [1, None]]
    assert "absent-ranks" in rules(plan)
    assert errors(plan) == []


def test_a_rank_whose_init_lines_are_lost_rejoins_its_communicators(tmp_path):
    logs = plain_logs(job_of(mesh_scripts(), MESH), init=True)
    logs[2] = [line for line in logs[2] if "Init" not in line]
    job = identified(tmp_path, interleaved(logs))
    assert sorted(members(job)) == sorted(map(list, MESH))
    assert "inferred-communicators" in rules(job)


@pytest.mark.parametrize(
    ("handle", "words"),
    [
        ({"nranks": 2**31 - 1}, "a.log:3: a communicator of 2,147,483,647 ranks"),
        ({"nranks": 2, "comm_rank": 2}, "outside its communicator"),
        ({"nranks": 2, "rank": 2**30}, "outside the limits"),
        ({"nranks": 2, "rank": 0, "members": [0, 0]}, "does not list that many"),
        ({"nranks": 2, "rank": 0, "members": [0, 2**30]}, "outside the limits"),
    ],
)
def test_absurd_values_are_refused(handle, words):
    with pytest.raises(InputError, match=words):
        identify(parsed_logs([{"process": 0, "file": "a.log", "line": 3} | handle], [0]))


def test_many_huge_communicators_are_refused_before_they_are_listed():
    with pytest.raises(InputError, match="members in all"):
        identify(parsed_logs([{"process": 0, "nranks": 2**20}] * 500, range(500)))


def three_runs(arrange, **options):
    runs = (plain_logs(job_of([[all_reduce(10 + run)] * 6] * 4), run=run, **options) for run in range(3))
    return [line for logs in runs for line in arrange(logs)]


@pytest.mark.parametrize("init", [True, False])
@pytest.mark.parametrize("arrange", [interleaved, concatenated])
def test_runs_are_listed_and_the_last_is_the_default(tmp_path, arrange, init):
    lines = three_runs(arrange, init=init)
    job = identified(tmp_path, lines)
    assert (len(job.ranks), set(column(job.tasks, "count"))) == (4, {12})
    assert "several-runs" in rules(job)
    assert set(column(identified(tmp_path, lines, run=2).tasks, "count")) == {11}


def test_runs_with_one_comm_id_are_still_apart(tmp_path):
    lines = three_runs(interleaved, init=True, seed=0)
    assert set(column(identified(tmp_path, lines, run=2).tasks, "count")) == {11}


def test_runs_in_per_process_files_are_told_apart(tmp_path):
    for run in range(2):
        for rank, lines in enumerate(plain_logs(job_of([[all_reduce(10 + run)]] * 16), run=run, init=True)):
            (tmp_path / f"node{rank // 8}.{run}{rank}.log").write_text("".join(lines))
    job = identify(read([tmp_path]), run=1)
    assert (len(job.ranks), set(column(job.tasks, "count"))) == (16, {10})


@pytest.mark.parametrize("who", [None, lambda rank: f"n:{rank}:1 [0]", lambda rank: f"n{rank}:1:1 [0]"])
@pytest.mark.parametrize("init", [True, False])
def test_one_runs_files_laid_end_to_end_are_one_run(tmp_path, init, who):
    job = identified(
        tmp_path, concatenated(plain_logs(job_of(mesh_scripts(with_world=False), MESH), init=init, who=who))
    )
    assert len(job.ranks) == 4
    assert {"several-runs", "unconnected-ranks"}.isdisjoint(rules(job))


def test_damage_in_another_run_is_not_reported(tmp_path):
    lines = three_runs(interleaved, init=True)
    lines.insert(10, log_lines.call(who="node0:100:1 [0]")[:70] + "\n")
    assert "torn-lines" in rules(identified(tmp_path, lines, run=1))
    job = identified(tmp_path, lines)
    assert rules(job) == ["several-runs"]
    assert not len(job.losses)


@pytest.mark.parametrize("run", [0, 4, -1])
def test_a_run_that_is_not_there_is_refused(tmp_path, run):
    with pytest.raises(InputError, match=f"no run {run}: the input holds 3 runs"):
        identified(tmp_path, three_runs(interleaved), run=run)
