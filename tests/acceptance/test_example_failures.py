"""Every job in examples/failures gets its expected verdict."""

import pytest

from tests.examples import CASES, FAILURES
from tests.jobs.scoring import Truth, check, mark


def truth_of(case, names):
    expected = CASES[case]
    ranks, hosts = frozenset(expected.get("ranks", ())), frozenset(expected.get("hosts", ()))
    shows_outcome = expected.get("shows_outcome", True)
    return Truth(expected["outcome"], ranks=ranks, hosts=hosts, names=names, shows_outcome=shows_outcome)


def test_every_folder_has_an_expected_verdict():
    assert set(CASES) == {path for path in FAILURES.glob("*/*") if path.is_dir()}


@pytest.mark.parametrize(
    ("case", "inputs"),
    [
        pytest.param(case, inputs, id=f"{case.parent.name}/{case.name} {inputs}")
        for case in CASES
        for inputs in CASES[case]["inputs"]
    ],
)
def test_the_verdict_is_the_expected_one(case, inputs):
    truth = truth_of(case, CASES[case]["inputs"][inputs])
    answer = check(*(case / part for part in inputs.split()))
    assert mark(truth, answer) == ("right", ""), answer
    if truth.names == "rank" and inputs == "logs flight_recorder":
        assert answer.cause == CASES[case]["cause"]
