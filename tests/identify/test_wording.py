"""What `identify` says about its assumptions. The other tests here match findings on `rule`."""

from rayreplay.identify import identify
from rayreplay.readers.read import read
from tests import TRACES
from tests.jobs import all_reduce, concatenated, identified, interleaved, job_of, plain_logs, wording


def world_logs(size, **options):
    return plain_logs(job_of([[all_reduce()] * 6] * size), init=True, **options)


def test_inference_says_that_it_chose_and_how_to_log_more():
    text = wording(identify(read([TRACES / "fsdp_tp_coll_only" / "logs"])), "inferred-communicators")
    assert "several pairings fit" in text
    assert "NCCL_DEBUG_SUBSYS=INIT,COLL" in text


def test_ranks_without_init_lines_are_counted(tmp_path):
    logs = world_logs(4)
    del logs[2][0]
    assert "missing for 1 rank" in wording(identified(tmp_path, interleaved(logs)), "inferred-communicators")


def test_assumed_rank_numbers_come_with_the_reason(tmp_path):
    scripts = [[all_reduce(8, rank // 2), all_reduce(16, 2 + rank % 2)] for rank in range(4)]
    logs = plain_logs(job_of(scripts, [(0, 1), (2, 3), (0, 2), (1, 3)]), init=True)
    assert "spans every rank" in wording(identified(tmp_path, interleaved(logs)), "assumed-ranks")


def test_unconnected_sets_of_ranks_are_counted(tmp_path):
    job = job_of([[all_reduce(8 + rank // 2, rank // 2)] for rank in range(4)], [(0, 1), (2, 3)])
    lines = concatenated(plain_logs(job, who=lambda rank: f"n:{rank + 1}:1 [0]"))
    assert "2 sets that share no communicator" in wording(identified(tmp_path, lines), "unconnected-ranks")


def test_absent_ranks_are_counted_and_listed(tmp_path):
    logs = world_logs(6)
    text = wording(identified(tmp_path, logs[2] + logs[5]), "absent-ranks")
    assert "2 of 6 ranks" in text
    assert "ranks 0-1, 3-4" in text


def test_runs_are_listed_with_the_one_in_use(tmp_path):
    lines = concatenated(interleaved(world_logs(4, run=run)) for run in range(3))
    text = wording(identified(tmp_path, lines), "several-runs")
    assert "3 runs. This is run 3, the last" in text
    assert "run 1: 4 ranks, 24 tasks" in text
