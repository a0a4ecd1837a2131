"""The simulator and the marking behind benchmarks/accuracy.py, and a slice of its jobs."""

import random

import pytest

from tests.jobs.inputs import write_input
from tests.jobs.scenarios import scenario, shape_of
from tests.jobs.scoring import Answer, Truth, check, mark
from tests.jobs.simulation import Program, Shape, altered, simulate

SMALL_JOBS = [seed for seed in range(40) if shape_of(seed).size <= 32]
ONCE_MISSED = [
    223, 239, 950, 1083, 1191, 1628, 1632, 1703, 2379, 2646, 2212, 3056, 3275, 3414, 3416, 3769, 3810, 3979,
    4343, 4372, 4589, 4681, 5056, 5370, 6711, 6861, 7019, 7316, 7694, 8077, 8331, 8702, 8982, 10103, 10674,
    10804, 30052, 31032, 31045, 31142, 31228, 40003, 40320, 40323, 40343, 40543, 40703, 50214, 50323, 50452,
    50853, 52350,
]  # fmt: skip
FAILED = Truth("failed", ranks=frozenset([2]), hosts=frozenset(["node1"]), names="rank")


@pytest.mark.parametrize("stages", [1, 2, 5, 16])
@pytest.mark.parametrize("microbatches", [1, 3, 20])
def test_a_job_without_a_fault_runs_to_its_end(stages, microbatches):
    program = Program(Shape(2, 2, stages, expert=2, microbatches=microbatches))
    progress = simulate(program, program.steps, 0, random.Random(0))
    assert [each.finished for each in progress] == [len(step) for step in program.steps]


@pytest.mark.parametrize(("ahead", "enqueued"), [(0, [3, 3, 1, 0]), (2, [4, 4, 3, 0])])
def test_a_stopped_rank_holds_up_its_pair_at_once_and_the_others_later(ahead, enqueued):
    # A step is two AllReduces within the pairs 0-1 and 2-3, one across the pairs, and one of the world.
    program = Program(Shape(tensor=2, data=2, stages=1, microbatches=1))
    scripts = [*program.steps[:3], altered(program.steps[3], 0, "stop", None)]
    progress = simulate(program, scripts, ahead, random.Random(0))
    assert [each.finished for each in progress] == [2, 2, 0, 0]
    assert [len(each.enqueued) for each in progress] == enqueued


@pytest.mark.parametrize(
    ("truth", "answer", "expected"),
    [
        (FAILED, Answer("failed", ranks={2}, hosts={"node1"}), "right"),
        (FAILED, Answer("failed", ranks={2, 3}), "wrong"),
        (FAILED, Answer("failed", ranks={2}, hosts={"node2"}), "wrong"),
        (FAILED, Answer("failed", suspects={0, 1}), "wrong"),
        (FAILED, Answer("stopped"), "wrong"),
        (FAILED, Answer("failed", suspects={1, 2}), "silent"),
        (FAILED, Answer(None), "silent"),
        (FAILED._replace(names="nobody"), Answer("failed", suspects={1, 2}), "right"),
        (FAILED._replace(names="nobody", shows_outcome=False), Answer("no_fault"), "right"),
        (Truth("stopped"), Answer("failed"), "wrong"),
        (Truth("stopped"), Answer("no_fault"), "silent"),
    ],
)
def test_marks(truth, answer, expected):
    assert mark(truth, answer)[0] == expected


@pytest.mark.parametrize("seed", [*SMALL_JOBS, *ONCE_MISSED])
def test_a_seeded_job_gets_the_right_verdict(tmp_path, seed):
    made = scenario(seed)
    truth, answer = write_input(made, tmp_path), check(tmp_path)
    given, reason = mark(truth, answer)
    assert given == "right" or (given == "silent" and not truth.suffices), f"{reason}: {made}: {answer}"
