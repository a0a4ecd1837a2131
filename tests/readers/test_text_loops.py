"""An abridged log gives the same answer as the whole one, or else is read whole."""

import io
import random

import pytest
from rich.console import Console

from rayreplay import load
from rayreplay.readers.text import lines, loops, packing
from rayreplay.report.check import check_json, print_check
from tests.jobs import DIALECTS, FAULTS, all_reduce, generate, job_of, log_text, plant


@pytest.fixture(autouse=True)
def small_logs_count(monkeypatch):
    monkeypatch.setattr(loops, "FEWEST_CALLS", 0)
    monkeypatch.setattr(lines, "CHUNK_BYTES", 300_000)
    monkeypatch.setattr(packing, "_FEWEST_MERGED", 50)


def answer(plan):
    console = Console(file=io.StringIO(), width=120)
    print_check(console, plan)
    return check_json(plan), console.file.getvalue(), plan.events, plan.communicators


def is_abridged(tmp_path, text):
    """Also asserts that this makes no difference."""
    (tmp_path / "job.log").write_text(text)
    trace = load(tmp_path / "job.log")
    summary = trace._summary
    assert len(trace.tasks) == check_json(summary)["tasks"]
    assert trace._plan.weights is None
    assert answer(summary) == answer(trace._plan)
    return len(summary.tasks) < len(trace.tasks) / 2


def seeded_log(seed):
    rng = random.Random(seed)
    shape = {"data": 2, rng.choice(["tensor", "pipeline"]): 2}
    job = generate(seed, **shape, steps=rng.randrange(30, 45))
    if fault := rng.choice([None, *FAULTS]):
        job = plant(job, fault, seed)
    return log_text(job, rng.choice(list(DIALECTS.values())))


def test_seeded_jobs_get_the_same_answer(tmp_path):
    assert sum(is_abridged(tmp_path, seeded_log(seed)) for seed in range(8)) >= 2


def steps(number, odd=None):
    return [all_reduce(count=odd if odd and step == 1 else 8 + step) for step in range(3)] * number


def test_a_fault_after_the_loop_has_its_true_number(tmp_path):
    calls = [steps(100) + steps(1), steps(100) + steps(1), steps(100) + steps(1, odd=5)]
    assert is_abridged(tmp_path, log_text(job_of(calls), DIALECTS["nccl-2.28"]))
    verdict = load(tmp_path / "job.log").verdict
    assert verdict.culprits == (2,)
    assert "collective 302 " in verdict.message


@pytest.mark.parametrize(
    "third",
    [steps(100, odd=5), steps(1, odd=5) + steps(99), steps(10) + steps(1, odd=5) + steps(89), steps(60)],
    ids=["in every step", "before the loop", "within the others' loop", "stops in the others' loop"],
)
def test_a_fault_is_never_left_out(tmp_path, third):
    is_abridged(tmp_path, log_text(job_of([steps(100), steps(100), third]), DIALECTS["nccl-2.28"]))
    assert load(tmp_path / "job.log").verdict.culprits == (2,)
