"""What the diagnosis says. The other tests here match findings on `rule`, so that a sentence can change."""

import pytest

from tests.jobs import all_reduce, call, lost, plan_of, wording

PAIRS = [range(4), [0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("odd", "field"),
    [
        ({"count": 4}, "count"),
        ({"datatype": "int32"}, "type"),
        ({"op": "max"}, "operator"),
        ({"root": 1}, "root"),
        ({"func": "Broadcast"}, "function"),
    ],
)
def test_a_mismatch_names_the_field_and_marks_its_column(odd, field):
    [found] = plan_of([[call(**{"func": "Reduce"} | odd)], *[[call("Reduce")]] * 3]).findings
    assert f"differs in {field} from ranks 1-3" in found.message
    assert [name for name in found.details[0].split() if name.endswith("*")] == [f"{field}*"]


def test_a_tie_says_so():
    plan = plan_of([[all_reduce(8 + rank // 2)] for rank in range(4)])
    assert "no majority" in wording(plan, "collective-mismatch")


def test_a_tie_names_the_side_that_departs_from_the_other_pair():
    scripts = [[all_reduce(128, 1 + rank // 2), all_reduce(1)] * 3 for rank in range(4)]
    scripts[3][2] = all_reduce(5, 2)
    assert "rank 3 departs from the job's pattern" in wording(plan_of(scripts, PAIRS), "collective-mismatch")


def test_an_all_to_all_v_mismatch_names_the_pair():
    scripts = [[call("AllToAllv", send_counts=[sent] * 3, recv_counts=[2] * 3)] for sent in (2, 2, 3)]
    assert "rank 2 sends 3 to rank 0, which expects 2" in plan_of(scripts).findings[0].details


def test_a_log_that_ends_may_have_been_cut_short():
    assert "cut short" in wording(plan_of([[all_reduce()] * 2] * 3 + [[all_reduce()]]), "stopped-rank")


def test_one_rank_ahead_of_all_others_may_have_a_call_too_many():
    plan = plan_of([[all_reduce()] * (3 + (rank == 2)) for rank in range(4)])
    assert "too many on rank 2" in wording(plan, "stopped-rank")


def test_other_logs_that_end_early_are_listed():
    pairs = [[rank, rank + 1] for rank in range(0, 10, 2)]
    plan = plan_of([[all_reduce(8, rank // 2)] * (3 + rank % 2) for rank in range(10)], pairs)
    assert "Ranks 2, 4, 6, 8 (hosts node0, node1) lack other calls" in wording(plan, "stopped-rank")


@pytest.mark.parametrize("counts", [[1, 2, 3], [8]], ids=["distinct calls", "identical calls"])
def test_a_skipped_call_is_numbered_on_its_communicator(counts):
    scripts = [
        [made for count in counts * 300 for made in (all_reduce(count), all_reduce(comm=1 + rank // 2))]
        for rank in range(4)
    ]
    del scripts[2][40]
    assert "collective 21 " in wording(plan_of(scripts, PAIRS), "skipped-call")


def test_a_wait_for_a_rank_with_no_log_says_whose_log_to_get():
    scripts = [[all_reduce()] * 2, [all_reduce()] * 2, [all_reduce(), all_reduce(comm=1)], None]
    assert "logs of rank 3" in wording(plan_of(scripts, [range(4), [2, 3]]), "unseen-wait")


def test_a_wait_in_a_torn_call_says_whose_log_to_look_at():
    pair = all_reduce(4, 1)
    scripts = [[all_reduce(), lost(pair, comm=None)], [all_reduce(), pair], *[[all_reduce()] * 2] * 2]
    assert "look at the logs of rank 0" in wording(plan_of(scripts, PAIRS[:2]), "unseen-wait")


@pytest.mark.parametrize("run_on", [False, True])
def test_a_deadlock_lists_its_cycle_from_the_culprit(run_on):
    scripts = [[all_reduce(1), all_reduce(), all_reduce(comm=1 + rank // 2)] for rank in range(4)]
    scripts[3][1:] = scripts[3][:0:-1]
    [found] = plan_of([script[: 2 + run_on] for script in scripts], PAIRS).findings
    assert [line.split(" waits in")[0] for line in found.details] == ["rank 3", "rank 2"]


def test_a_deadlock_says_when_a_group_that_the_log_cannot_show_would_resolve_it():
    scripts = [[[all_reduce(), all_reduce(4, 1)][:: 1 if rank else -1]] for rank in range(3)]
    plan = plan_of(scripts, [range(3)] * 2, groups="task")
    assert "in one group, they do not deadlock" in wording(plan, "deadlock")


def test_a_finding_carries_names_warnings_and_the_culprits_stack():
    scripts = [
        [all_reduce(4, stack="step (train.py:9)\nmain (train.py:30)")],
        [all_reduce()],
        [all_reduce()],
        [],
    ]
    warnings = [
        {"rank": rank, "text": text} for rank, text in [(1, "peer closed"), (0, "bad count"), (3, "other")]
    ]
    [found] = plan_of(scripts, [range(3)], names=["tensor"], warnings=warnings).findings
    assert '"tensor"' in found.message
    assert "host node0" in found.message
    assert [line for line in found.details if "WARN" in line] == [
        "WARN from rank 0: bad count",
        "WARN from rank 1: peer closed",
    ]
    assert "  step (train.py:9)" in found.details


def test_findings_stay_short_at_4096_ranks():
    comms = [range(4096), *(range(first, first + 8) for first in range(0, 4096, 8))]
    scripts = [[all_reduce(), all_reduce(comm=1 + rank // 8), all_reduce()] for rank in range(4096)]
    scripts[808:816] = [[all_reduce()]] * 8
    [found] = plan_of(scripts, comms).findings
    assert found.message.startswith("Ranks 808-815 (host node101) never make")
    assert (len(found.waiting), len(found.locations)) == (4088, 8)
    assert max(map(len, [found.message, *found.details])) < 250

    scripts = [[all_reduce(4 if rank % 8 == 3 else 8, 1 + rank // 8)] for rank in range(4096)]
    findings = plan_of(scripts, comms).findings
    assert len(findings) == 32
    assert [rank for found in findings for rank in found.culprits] == list(range(3, 4096, 8))
