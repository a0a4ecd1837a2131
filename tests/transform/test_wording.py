"""What each transform says that it changed. The other tests here match findings on `rule`."""

import dataclasses

import numpy as np

from rayreplay.columns.tables import replace
from rayreplay.transform import cap_sizes, fill_absent, resize, select
from tests.jobs import all_reduce, one_f_one_b, plan_of, recv, send, to_plan, wording


def test_a_selection_counts_its_calls():
    chosen = select(plan_of([[all_reduce()] * 5] * 2), np.array([4, 1]))
    assert "Selected 2 of" in wording(chosen, "selected-calls")


def test_a_cap_counts_the_calls_that_it_shrank():
    capped = cap_sizes(plan_of([[all_reduce(1000)] * 3 + [all_reduce(10)]] * 4), 400)
    assert "capped at 400 B in 3 group calls" in wording(capped, "capped-sizes")


def test_filling_in_names_the_ranks():
    filled = fill_absent(plan_of([[all_reduce()] * 4, *[None] * 7]))
    assert "ranks 1-7 in 4 group calls was filled in" in wording(filled, "filled-in")


def test_a_call_that_cannot_be_filled_in_is_named_with_the_reason():
    uneven = [way(peer, peer + 1) for peer in range(4) for way in (send, recv)]
    filled = fill_absent(plan_of([[all_reduce(), uneven], None, None, None]))
    assert "1 group call (1) cannot be filled in: an all-to-all-v" in wording(filled, "cannot-fill-in")


def test_a_communicator_too_large_for_the_absent_ranks_is_given_as_the_reason():
    plan = plan_of([[all_reduce()], [], None])
    unknown = replace(plan.communicators, ranks=[[0, None, None]])
    calls = replace(plan.group_calls, skipped=["partial"])
    filled = fill_absent(dataclasses.replace(plan, communicators=unknown, group_calls=calls))
    assert "more members than" in wording(filled, "cannot-fill-in")


def test_resizing_gives_both_shapes():
    resized = resize(to_plan(one_f_one_b(8, 16, 4, links=False)), 8)
    assert "8 x 16 x 4 ranks (adjacent ranks first) became 2 x 2 x 2" in wording(resized, "resized")


def test_resizing_counts_the_faulty_calls_that_it_leaves_out():
    plan = plan_of([[all_reduce(), all_reduce(4)], [all_reduce(), all_reduce(5)]])
    assert "Left out: 1 group call" in wording(resize(plan, 4), "resized")
