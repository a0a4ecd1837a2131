"""Generated jobs, printed in each dialect, read back as the plan or the fault that they were made with."""

import random

import pytest

from rayreplay.api.trace import load
from tests.jobs import (
    DIALECTS,
    FAULTS,
    PREFIXES,
    assert_same_group_calls,
    assert_same_tasks,
    errors,
    generate,
    log_text,
    plant,
    process_logs,
    random_job,
    rules,
)

RANKED = [name for name, dialect in DIALECTS.items() if dialect.shows_ranks]


def read_back(tmp_path, job, dialect, seed):
    rng = random.Random(seed)
    per_process = rng.choice([1, 1, 4]) if dialect.init else 1
    text = log_text(job, dialect, seed=seed, prefix=rng.choice(list(PREFIXES)), ranks_per_process=per_process)
    path = tmp_path / f"{seed}.log"
    path.write_text(text)
    return load(path)


def seeds(*case, count):
    """Other jobs for each case, and the same ones on every run."""
    return random.Random(repr(case)).sample(range(10**6), count)


def check_healthy(tmp_path, name, seed):
    dialect = DIALECTS[name]
    job = random_job(seed, native=dialect.native)
    trace = read_back(tmp_path, job, dialect, seed)
    assert errors(trace) == []
    assert trace.group_calls["skipped"].null_count == len(trace.group_calls)
    assert len(trace.tasks) == job.tasks
    if dialect.shows_ranks:
        assert_same_tasks(trace, job, dialect)
    if dialect.shows_ranks and dialect.shows_groups:
        assert_same_group_calls(trace, job)
    else:
        assert "assumed" in {finding.kind for finding in trace.findings}


def check_fault(tmp_path, name, kind, seed, run_on=False):
    dialect = DIALECTS[name]
    job = plant(random_job(seed, native=dialect.native), kind, seed, run_on=run_on)
    trace = read_back(tmp_path, job, dialect, seed)
    assert errors(trace) == [(kind, (job.fault.culprit,))]
    assert trace.findings[0].severity == "error"


@pytest.mark.parametrize("name", DIALECTS)
def test_a_healthy_job_reads_back_as_its_plan(tmp_path, name):
    for seed in seeds(name, count=2):
        check_healthy(tmp_path, name, seed)


@pytest.mark.parametrize("name", RANKED)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_the_one_error_and_names_its_culprit(tmp_path, name, kind):
    for seed in seeds(name, kind, count=1):
        check_fault(tmp_path, name, kind, seed)


@pytest.mark.parametrize("name", ["nccl-2.28", "nccl-2.32", "rccl-2.22"])
def test_a_mismatch_is_found_although_every_rank_went_on_enqueueing(tmp_path, name):
    for seed in seeds(name, "run on", count=2):
        check_fault(tmp_path, name, "mismatch", seed, run_on=True)


@pytest.mark.parametrize("name", ["nccl-2.24", "nccl-2.32", "rccl-2.22-no-init"])
def test_interleaving_and_prefixes_change_no_number(tmp_path, name):
    job, dialect = generate(3, data=2, tensor=2, pipeline=3, expert=2), DIALECTS[name]
    folder = tmp_path / "apart"
    folder.mkdir()
    for rank, text in enumerate(process_logs(job, dialect)):
        (folder / f"{job.size - rank}.log").write_text(text)
    first, *others = [load(folder), *(read_back(tmp_path, job, dialect, seed) for seed in range(3))]
    for other in others:
        places = ["file", "line"]
        assert other.tasks.drop_columns([*places, "pid"]) == first.tasks.drop_columns([*places, "pid"])
        assert (
            other.group_calls.drop_columns(places).to_pylist()
            == first.group_calls.drop_columns(places).to_pylist()
        )
        assert other.communicators == first.communicators


@pytest.mark.parametrize("name", ["nccl-2.21", "nccl-2.28", "rccl-2.27-acc"])
def test_init_lines_tell_apart_communicators_whose_calls_are_alike(tmp_path, name):
    job = generate(5, data=2, tensor=2, pipeline=2, expert=2, alike=True)
    assert_same_tasks(read_back(tmp_path, job, DIALECTS[name], 5), job, DIALECTS[name])


def check_absent(tmp_path, name, seed):
    dialect, rng = DIALECTS[name], random.Random(seed)
    job = random_job(seed, native=dialect.native)
    logs = process_logs(job, dialect, seed=seed)
    path = tmp_path / f"{seed}.log"
    path.write_text("".join(rng.sample(logs, rng.randrange(1, job.size))))
    trace = load(path)
    assert errors(trace) == []
    assert "absent-ranks" in rules(trace)


def check_torn(tmp_path, name, seed):
    dialect, rng = DIALECTS[name], random.Random(seed)
    job = random_job(seed, native=dialect.native, steps=4)
    lines = log_text(job, dialect, seed=seed).splitlines(keepends=True)
    for row in rng.sample([row for row, line in enumerate(lines) if "opCount" in line], 3):
        lines[row] = lines[row][: rng.randrange(lines[row].index("recvbuff"), lines[row].index("nranks"))]
    path = tmp_path / f"{seed}.log"
    path.write_text("".join(lines))
    trace = load(path)
    assert errors(trace) == []
    assert "torn-lines" in rules(trace)
    assert len(trace.group_calls) - trace.group_calls["skipped"].null_count <= 6


@pytest.mark.parametrize("name", RANKED[::2])
def test_ranks_without_a_log_are_never_blamed(tmp_path, name):
    for seed in seeds(name, "absent", count=1):
        check_absent(tmp_path, name, seed)


@pytest.mark.parametrize("name", RANKED[1::2])
def test_torn_lines_are_never_blamed_on_the_job_and_cost_few_calls(tmp_path, name):
    for seed in seeds(name, "torn", count=1):
        check_torn(tmp_path, name, seed)


@pytest.mark.parametrize("name", ["nccl-2.19-own-ids", "nccl-2.28", "rccl-2.27-acc"])
def test_those_who_wait_for_a_culprit_without_a_log_are_not_blamed(tmp_path, name):
    for seed in seeds(name, "absent culprit", count=2):
        job = plant(random_job(seed, native=DIALECTS[name].native), "missing", seed)
        logs = process_logs(job, DIALECTS[name], seed=seed)
        del logs[job.fault.culprit]
        (tmp_path / "job.log").write_text("".join(logs))
        assert [each.culprits for each in load(tmp_path).findings if each.culprits] == []
