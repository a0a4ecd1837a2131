"""A job written by hand reads back the same, whichever format carries it."""

import pytest

from rayreplay.api.trace import load
from tests.jobs import (
    DIALECTS,
    all_reduce,
    assert_same_tasks,
    call,
    column,
    errors,
    job_dumps,
    job_of,
    job_processes,
    log_text,
    members,
    recv,
    send,
    task_table,
)


def small_job(count_on_rank_2=32):
    def script(rank):
        ring = [send((rank + 1) % 4), recv((rank - 1) % 4)]
        last = call("ReduceScatter", count_on_rank_2 if rank == 2 else 32)
        return [all_reduce(16, 1 + rank // 2, in_place=True), ring, last]

    return job_of([script(rank) for rank in range(4)], [range(4), [0, 1], [2, 3]])


def read_back(job, format, folder):
    if format == "table":
        return load(task_table(job))
    if format == "flight recorder":
        for dump in job_dumps(job, healthy=job):
            dump.write(folder)
    elif format == "rccl recorder":
        for process in job_processes(job):
            process.write(folder, "newer")
    else:
        (folder / "job.log").write_text(log_text(job, DIALECTS[format]))
    return load(folder)


FORMATS = ["table", "flight recorder", "rccl recorder", "nccl-2.28", "rccl-2.22"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_healthy_job(tmp_path, format):
    trace = read_back(small_job(), format, tmp_path)
    assert errors(trace) == []
    assert sorted(members(trace)) == [[0, 1], [0, 1, 2, 3], [2, 3]]
    assert column(trace, "name") == ["AllReduce", "AllReduce", "Send/Recv", "ReduceScatter"]
    assert_same_tasks(trace, small_job())


@pytest.mark.parametrize("format", FORMATS)
def test_a_mismatch(tmp_path, format):
    assert errors(read_back(small_job(count_on_rank_2=24), format, tmp_path)) == [("mismatch", (2,))]
