"""A call's time and state belong to the job: tasks that it never made have neither."""

import dataclasses

import pytest

from rayreplay.api.trace import load
from rayreplay.columns.tables import replace
from rayreplay.transform import cap_sizes, fill_absent, resize
from tests import TRACES


@pytest.fixture(scope="module")
def rank_0():
    plan = load(TRACES / "ddp/flight_recorder/rank_0")._plan
    rows = len(plan.tasks)
    tasks = replace(plan.tasks, time_us=[5.0] * rows, state=["completed"] * rows, recorded_us=[2.0] * rows)
    return dataclasses.replace(plan, tasks=tasks)


def observed(plan):
    return {(t["rank"] == 0, t["time_us"], t["state"], t["recorded_us"]) for t in plan.tasks.to_pylist()}


def test_only_logged_ranks_have_them_after_filling_in(rank_0):
    assert observed(fill_absent(rank_0)) == {(True, 5.0, "completed", 2.0), (False, None, None, None)}


def test_no_rank_has_them_after_resizing(rank_0):
    assert observed(resize(fill_absent(rank_0), 3)) == {(True, None, None, None), (False, None, None, None)}


def test_a_capped_call_loses_only_its_duration(rank_0):
    capped = observed(cap_sizes(rank_0, 64))
    assert capped - observed(rank_0) == {(True, 5.0, "completed", None)}
