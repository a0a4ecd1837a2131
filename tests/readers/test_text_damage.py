"""Damage is found, placed, and never misread."""

import random

import pytest

from rayreplay.errors import InputError
from rayreplay.readers.read import read
from tests.jobs import DIALECTS, generate, log_text
from tests.log_lines import call, column, init, read_log, traced


def rccl(rank, step):
    tail = f" task 0 globalrank {rank}"
    own = {"comm": f"0x55aa{rank}0", "stream": f"0x55bb{rank}0"}
    return call(who=f"n1:{rank}:{rank} [0]", op_count=step, count=100 + step, nranks=16, tail=tail, **own)


def only_damage(logs):
    (finding,) = logs.findings
    assert (finding.rule, finding.kind, finding.severity) == ("torn-lines", "damaged", "warning")
    return finding


def counts_of(logs, handle):
    return [row["count"] for row in logs.calls.to_pylist() if row["handle"] == handle]


def test_a_last_line_cut_at_any_byte_is_lost_not_misread(tmp_path):
    last = rccl(12, 1)
    for length in range(len("n1:1"), len(last) - 1):
        logs = read_log(tmp_path, rccl(12, 0), rccl(1, 0), last[:length])
        assert column(logs.calls, "count") == [100, 100], last[:length]
        assert only_damage(logs).locations[0].line == 3
        assert {0, 1} <= set(column(logs.losses, "process"))
        assert set(column(logs.losses, "before")) <= {1, 2}


def test_a_first_record_cut_inside_its_rank_is_not_another_ranks(tmp_path):
    logs = read_log(tmp_path, rccl(1, 0), rccl(12, 0)[:-2])
    assert column(logs.handles, "comm_rank") == [1]
    only_damage(logs)


def test_a_line_torn_at_any_byte_is_recovered_or_reported(tmp_path):
    before = [rccl(rank, step) for step in range(3) for rank in (12, 3)]
    torn = rccl(12, 3)
    for at in range(1, len(torn) - 1):
        logs = read_log(tmp_path, *before, torn[:at], rccl(3, 3), torn[at:], rccl(12, 4))
        assert column(logs.handles, "comm_rank") == [12, 3], torn[:at]
        assert counts_of(logs, 1) == [100, 101, 102, 103], torn[:at]
        if counts_of(logs, 0) != [100, 101, 102, 103, 104]:
            assert counts_of(logs, 0) == [100, 101, 102, 104], torn[:at]
            assert logs.losses.select(["process", "records"]).to_pylist() == [{"process": 0, "records": 1}], (
                torn[:at]
            )
            assert column(logs.losses, "before")[0] in (6, 7)
            only_damage(logs)


def test_a_record_under_another_processs_prefix_goes_to_the_owner_of_its_pointer(tmp_path):
    whole = [rccl(rank, step) for step in range(10) for rank in (12, 3)]
    swapped = rccl(12, 10).replace("n1:12:12", "n1:3:3")
    logs = read_log(tmp_path, *whole, rccl(3, 10)[:60], swapped)
    assert counts_of(logs, 0) == list(range(100, 111))
    assert len(logs.handles) == 2


def test_a_record_interrupted_by_one_without_a_prefix(tmp_path):
    whole = [rccl(rank, step) for step in range(10) for rank in (12, 3)]
    start, rest = rccl(3, 16).split(" sendbuff")
    logs = read_log(tmp_path, *whole, start, rccl(12, 10).split("INFO ")[1], f" sendbuff{rest}")
    assert (len(counts_of(logs, 0)), len(counts_of(logs, 1))) == (11, 10)
    assert column(logs.losses, "process") == [1]


def test_a_hole_in_an_overwritten_file(tmp_path):
    logs = read_log(tmp_path, rccl(12, 0), "\0" * 200_000, rccl(3, 5), rccl(3, 6))
    assert column(logs.calls, "count") == [100, 105, 106]
    assert column(logs.losses, "before") == [1]
    assert "NCCL_DEBUG_FILE" in only_damage(logs).message


def test_a_file_may_start_with_a_hole(tmp_path):
    assert len(read_log(tmp_path, "\0" * 200_000, rccl(3, 5)).losses) == 1


def test_rays_folded_repeats(tmp_path):
    folded = rccl(3, 0)[:-1] + "\x1b[32m [repeated 7x across cluster]\x1b[0m\n"
    logs = read_log(tmp_path, rccl(12, 0), folded, "epoch 1 [repeated 3x across cluster]\n")
    assert len(logs.calls) == 2
    assert logs.losses.select(["process", "records"]).to_pylist() == [{"process": None, "records": 6}]
    assert "RAY_DEDUP_LOGS=0" in only_damage(logs).message


@pytest.mark.parametrize("end", ["ncclGroupEnd()\n", "ncclGroupEn" + call(who="n2:1:1 [0]") + "d()\n"])
def test_groups_are_not_trusted_after_a_lost_bracket(tmp_path, end):
    start = traced("ncclGroupStart()")
    logs = read_log(
        tmp_path, init(), start, call(), traced(end)[:-1], start, call(), traced("ncclGroupEnd()")
    )
    groups = {row["group"] for row in logs.calls.to_pylist() if row["handle"] == 0}
    assert (groups == {None}) if "n2" in end else (len(groups) == 2)


def mutate(data, rng):
    at, span = rng.randrange(len(data)), rng.choice([1, 3, 20, 300])
    other = rng.randrange(len(data))
    digits = rng.choice(
        [b"9" * 25, b"-1", b"0", b"4294967296", b"f" * 17, b"\xff\xfe", "٣²".encode(), b"{x}"]
    )
    word = max(data.find(b" ", at), 0) + 1
    return rng.choice(
        [
            data[:at] + data[at + span :],
            data[:at] + rng.randbytes(span) + data[at:],
            data[:at] + bytes(span) + data[at + span :],
            data[:at] + data[other : other + span] + data[at:],
            data[:word] + digits + data[max(data.find(b" ", word), word) :],
            data[:at] + digits + data[at:],
        ]
    )


def fuzz(folder, seed):
    rng = random.Random(seed)
    text = log_text(generate(seed, data=2, tensor=1, pipeline=2), rng.choice(list(DIALECTS.values())))
    text += "n1:1:1 [0] NCCL INFO AllReduce: 4 Bytes -> Algo RING proto LL\nn1:1:1 [0] a.cc:1 NCCL WARN no\n"
    data = text.encode()[: rng.choice([300, 3000, None])]
    for _ in range(rng.choice([1, 10, 100])):
        data = mutate(data, rng) or b"x"
    (folder / "job.log").write_bytes(data)
    try:
        return read([folder / "job.log"])
    except InputError:
        return None


def test_fuzzed_logs_yield_a_sound_result_or_a_clean_error(tmp_path):
    results = [logs for seed in range(120) if (logs := fuzz(tmp_path, seed))]
    assert len(results) > 40
    for logs in results:
        for table in (
            logs.calls,
            logs.handles,
            logs.processes,
            logs.losses,
            logs.events,
        ):
            table.validate(full=True)
        handles = logs.handles.to_pylist()
        assert all(0 <= handle["process"] < len(logs.processes) for handle in handles)
        assert all((handle["comm_rank"] or 0) < handle["nranks"] for handle in handles)
        rows = logs.calls.select(["handle", "root", "count"]).to_pylist()
        assert all(
            row["count"] >= 0 and (row["root"] or 0) < handles[row["handle"]]["nranks"] for row in rows
        )


def test_a_line_that_ends_anywhere_after_its_pid_begins_is_a_loss(tmp_path):
    cut = rccl(12, 1)
    for length in range(len("n1:1"), len(cut) - len(" task 0 globalrank 12") - 20):
        logs = read_log(tmp_path, rccl(12, 0), rccl(3, 0), cut[:length] + "\n", rccl(3, 1), rccl(12, 2))
        assert column(logs.losses, "records") == [1], cut[:length]
