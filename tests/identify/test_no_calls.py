"""A job that failed before its first call still has ranks and events."""

from dataclasses import replace

import pyarrow as pa
import pytest

from rayreplay.diagnose.plan import build_plan
from rayreplay.errors import InputError
from rayreplay.findings import UNKNOWN_RULE, Finding
from rayreplay.identify import identify
from rayreplay.model.events import EVENTS, LIBRARY_WARNING, PROCESS_EVENTS
from rayreplay.model.job import TASKS
from rayreplay.model.logs import CALLS, HANDLES, PROCESSES, ParsedLogs


def logs(pids=(), handles=(), events=(), **more):
    return ParsedLogs(
        calls=CALLS.empty_table(),
        processes=pa.Table.from_pylist([{"host": "node", "pid": pid} for pid in pids], PROCESSES),
        handles=pa.Table.from_pylist([{"nranks": 2, **handle} for handle in handles], HANDLES),
        events=pa.Table.from_pylist([{"kind": LIBRARY_WARNING, **event} for event in events], PROCESS_EVENTS),
        **more,
    )


def member(process, comm_rank, identity="0xa"):
    return {"process": process, "comm_rank": comm_rank, "identity": identity, "bus_id": f"bus{comm_rank}"}


def who(job):
    return [(event["rank"], event["host"], event["pid"]) for event in job.events.to_pylist()]


def test_nothing_at_all_is_an_empty_job():
    job = identify(logs())
    assert (job.tasks.schema, job.events.schema) == (TASKS, EVENTS)
    assert (len(job.tasks), len(job.ranks), len(job.communicators), job.findings) == (0, 0, 0, ())
    assert len(build_plan(job).group_calls) == 0
    with pytest.raises(InputError, match="there is no run 2"):
        identify(logs(), run=2)


def test_without_handles_events_keep_their_process_and_the_rank_that_they_state():
    events = [{"process": 1, "text": "out of memory"}, {"process": 0, "rank": 5}, {"host": "login"}]
    job = identify(logs([10, 11], events=events))
    assert who(job) == [(None, "node", 11), (5, "node", 10), (None, "login", None)]
    assert job.events["text"][0].as_py() == "out of memory"
    assert (len(job.tasks), len(job.ranks), job.size_known) == (0, 6, False)


def test_init_lines_alone_give_events_their_ranks():
    events = [{"process": 0}, {"process": 1}, {"process": 2}]
    job = identify(logs([10, 11, 9], [member(0, 1), member(1, 0)], events))
    assert who(job) == [(1, "node", 10), (0, "node", 11), (None, "node", 9)]
    assert job.ranks["pid"].to_pylist() == [11, 10]
    assert (len(job.tasks), job.findings) == (0, ())


def test_handles_that_nothing_joins_are_still_ranks():
    job = identify(logs([10, 11], [{"process": 0}, {"process": 1}], [{"process": 1}]))
    assert who(job) == [(1, "node", 11)]


def test_a_rank_that_never_logged_is_absent():
    job = identify(logs([10], [member(0, 1)]))
    assert job.ranks["logged"].to_pylist() == [False, True]
    assert [finding.rule for finding in job.findings] == ["absent-ranks"]


def test_attempts_without_calls_are_separate_runs():
    handles = [member(0, 0), member(1, 1), member(2, 0, "0xb"), member(3, 1, "0xb")]
    attempts = logs([10, 11, 20, 21], handles, [{"process": 1}, {"process": 2}])
    assert who(identify(attempts, run=1)) == [(1, "node", 11)]
    assert who(identify(attempts)) == [(0, "node", 20)]


def test_a_stored_finding_that_is_made_again_is_kept_once_with_its_rule():
    (fresh,) = identify(logs([10], [member(0, 1)])).findings
    other = Finding(kind="damaged", severity="note", message="A line was torn.")
    stored = logs([10], [member(0, 1)], findings=(replace(fresh, rule=UNKNOWN_RULE), other), guessed=True)
    job = identify(stored)
    assert [finding.rule for finding in job.findings] == ["absent-ranks", UNKNOWN_RULE]
    assert job.guessed
