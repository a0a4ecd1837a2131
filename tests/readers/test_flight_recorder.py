"""Flight Recorder dumps: ring buffers, dumps of unfinished calls, assumptions and hostile pickles."""

import json
import os
import pickle
import random
import struct
from collections import OrderedDict

import numpy as np
import pytest

from rayreplay.api.trace import load
from rayreplay.errors import InputError
from tests.jobs import Dump, errors, job_dumps, plant, random_job, rules, wording

WORLD = {"0": range(4)}


def dumps_of(groups=WORLD):
    return [Dump(rank, groups) for rank in groups["0"]]


def loaded(folder, dumps, last=None, **options):
    for dump in dumps:
        dump.write(folder, last=last and last[dump.rank], **options)
    return load(folder)


def column(trace, name, rank):
    return [task[name] for task in trace.tasks.to_pylist() if task["rank"] == rank]


def test_ring_buffers_that_begin_at_different_calls_are_lined_up(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        for count in range(1, 11):
            dump.collective("all_reduce", [count])
    trace = loaded(tmp_path, dumps, last=[10, 7, 4, 5])
    assert [column(trace, "count", rank) for rank in range(4)] == [[7, 8, 9, 10]] * 4
    assert errors(trace) == []
    assert "leaving out 10 calls" in wording(trace, "unshared-calls-dropped")


@pytest.mark.parametrize("seed", range(12))
def test_wrapped_buffers_neither_invent_a_fault_nor_hide_one(tmp_path, seed):
    job, rng = random_job(seed, native=True, steps=4), random.Random(seed)
    for each in (job, plant(job, "missing", seed), plant(job, "deadlock", seed)):
        dumps = job_dumps(each, job)
        whole = errors(loaded(tmp_path, dumps))
        trace = loaded(tmp_path, dumps, last=[rng.randrange(18, 40) for _ in dumps])
        if (seed, each.fault and each.fault.kind) == (11, "deadlock"):
            # Too few steps are left to show whether rank 8 called early or its one partner skipped a call.
            assert (errors(trace), trace.verdict.suspects) == ([("deadlock", ())], (8, 10))
        else:
            assert errors(trace) == whole
        assert whole[:1] == ([(each.fault.kind, (each.fault.culprit,))] if each.fault else [])


@pytest.mark.parametrize("names", [("0", "1", "2", "3", "4"), ("0", "f3", "a1", "c9", "b2")])
def test_a_dump_with_no_entries_is_the_culprit_and_not_an_absent_rank(tmp_path, names):
    world, left, right, even, odd = names
    dumps = dumps_of({world: range(4), left: [0, 1], right: [2, 3], even: [0, 2], odd: [1, 3]})
    for dump in dumps:
        pair, stage = (left, right)[dump.rank // 2], (even, odd)[dump.rank % 2]
        for group in (world, pair, pair, pair, stage):
            dump.collective("all_reduce", [8], group=group)
        if dump.rank != 3:
            # Rank 2 waits for rank 3, and ranks 0 and 1 wait for those two.
            if dump.rank == 2:
                dump.collective("all_reduce", [8], group=pair, done=False)
            dump.collective("all_reduce", [8], group=stage, done=False)
    trace = loaded(tmp_path, dumps, unfinished_only=True)
    assert set(errors(trace)) == {("missing", (3,))}
    assert "partial" not in {finding.kind for finding in trace.findings}
    assert "TEAM_" in trace.findings[0].message


def test_a_rank_that_finished_a_call_is_not_blamed_for_lacking_it(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        dump.collective("all_reduce", [8])
        if dump.rank != 2:
            dump.collective("broadcast", [8], done=dump.rank == 0)
    trace = loaded(tmp_path, dumps, unfinished_only=True)
    assert errors(trace) == [("missing", (2,))]
    assert "Copied 1 call " in wording(trace, "calls-restored")
    assert (column(trace, "state", 0), column(trace, "state", 1)) == ([None], ["enqueued"])


def test_a_rank_whose_gpu_died_is_blamed_although_it_holds_the_most_unfinished_calls(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        for step in range(6 if dump.rank == 1 else 8):
            dump.collective("all_reduce", [step + 1], done=step < (2 if dump.rank == 1 else 6))
    assert errors(loaded(tmp_path, dumps, unfinished_only=True)) == [("missing", (1,))]


def test_a_mismatch_is_reported_though_one_member_no_longer_holds_the_call(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        dump.collective("all_reduce", [8])
        dump.collective("broadcast", [4 if dump.rank == 3 else 8], done=dump.rank == 0)
        dump.collective("all_reduce", [8], done=False)
    assert errors(loaded(tmp_path, dumps, unfinished_only=True)) == [("mismatch", (3,))]


def test_a_dump_written_earlier_than_the_rest_is_no_fault(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        for _ in range(3 if dump.rank == 2 else 5):
            dump.collective("all_reduce", [8])
            dump.exchange(("send", (dump.rank + 1) % 4, 8), ("recv", (dump.rank - 1) % 4, 8))
    trace = loaded(tmp_path, dumps)
    assert errors(trace) == []
    assert "rank 2" in wording(trace, "early-dump")


def test_finished_batches_in_a_dump_of_unfinished_calls_are_no_fault(tmp_path):
    dumps = dumps_of({"0": range(2)})
    for dump in dumps:
        for count in range(1, 6):
            dump.exchange((("send", "recv")[dump.rank], 1 - dump.rank, count))
    trace = loaded(tmp_path, dumps, last=[8, 4], unfinished_only=True)
    assert (errors(trace), column(trace, "count", 0)) == ([], [4, 5])
    assert "guessed-message-pairing" in rules(trace)


def test_an_unfinished_send_stays_so_when_later_messages_to_other_peers_finish(tmp_path):
    dumps = dumps_of({"0": range(3), "1": [1, 2]})
    dumps[0].exchange(("send", 1, 8), batched=False, done=False)
    dumps[0].exchange(("send", 2, 8), batched=False)
    dumps[0].exchange(("recv", 1, 8), batched=False, done=False)
    dumps[1].collective("all_reduce", [8], group="1")
    dumps[2].collective("all_reduce", [8], group="1")
    dumps[2].exchange(("recv", 0, 8), batched=False)
    dumps[1].collective("all_reduce", [8], group="1", done=False)
    dumps[1].exchange(("recv", 0, 8), batched=False, done=False)
    dumps[1].exchange(("send", 0, 8), batched=False, done=False)
    trace = loaded(tmp_path, dumps, unfinished_only=True)
    assert (errors(trace), column(trace, "func", 0)) == ([("missing", (2,))], ["Send", "Recv"])


def test_a_batch_whose_start_was_overwritten_is_no_fault(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        dump.exchange(("send", (dump.rank + 1) % 4, 8), ("recv", (dump.rank - 1) % 4, 8))
        dump.collective("all_reduce", [8])
    assert errors(loaded(tmp_path, dumps, last=[3, 4, 2, 4])) == []


def test_old_sequence_numbers_that_count_batches_are_not_trusted(tmp_path):
    dumps = dumps_of({"0": range(3)})
    for dump in dumps:
        for count in range(1, 6):
            if dump.rank < 2:
                dump.collectives["0"] += 1
                dump.exchange((("send", "recv")[dump.rank], 1 - dump.rank, 8))
            dump.collective("all_reduce", [count])
    assert column(loaded(tmp_path, dumps), "count", 2) == [1, 2, 3, 4, 5]
    trace = loaded(tmp_path, dumps, last=[9, 9, 4])
    assert errors(trace) == []
    assert "unusable-sequence-numbers" in rules(trace)


def test_unbatched_sends_that_the_job_got_past_are_no_deadlock(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        dump.exchange(("send", (dump.rank + 1) % 4, 8), batched=False)
        dump.exchange(("recv", (dump.rank - 1) % 4, 8), batched=False)
        dump.collective("all_reduce", [8])
    assert errors(loaded(tmp_path, dumps)) == []


def test_findings_show_the_culprit_s_frames(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        frames = [{"name": f"step_{dump.rank}", "filename": "train.py", "line": 40}]
        dump.collective("all_reduce", [8 + (dump.rank == 1)], done=False, frames=frames, duration_ms=1.5)
    trace = loaded(tmp_path, dumps)
    assert "step_1 at train.py:40" in " ".join(trace.findings[0].details)
    assert column(trace, "recorded_us", 0) == [1500]


@pytest.mark.parametrize("seed", range(8))
def test_invented_splits_keep_the_totals_and_agree_between_ranks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    true = rng.integers(0, [3, 1000, 2**36][seed % 3], (5, 5)) * rng.integers(0, 2, (5, 1))
    dumps = dumps_of({"0": range(5)})[: 5 - seed % 2 * 2]
    for dump in dumps:
        dump.collective("all_to_all", [int(true[dump.rank].sum())], [int(true[:, dump.rank].sum())])
    trace = loaded(tmp_path, dumps)
    sent, received = (np.array(trace.tasks[name].to_pylist()) for name in ("send_counts", "recv_counts"))
    held = len(dumps)
    assert (sent.sum(axis=1) == true.sum(axis=1)[:held]).all() and sent.min() >= 0
    assert (received.sum(axis=1) == true.sum(axis=0)[:held]).all() and received.min() >= 0
    assert (sent[:, :held] == received[:, :held].T).all()
    assert errors(trace) == []


def test_all_to_all_totals_that_cannot_add_up_are_a_mismatch(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        dump.collective("all_reduce", [8])
        dump.collective("all_to_all", [8], [4 if dump.rank == 2 else 8], done=False)
    assert errors(loaded(tmp_path, dumps)) == [("mismatch", (2,))]


def test_a_gather_whose_root_has_no_dump_is_rooted_there(tmp_path):
    dumps = dumps_of()[:3]
    for dump in dumps:
        dump.collective("gather", [8], [0])
    assert loaded(tmp_path, dumps).tasks["root"].to_pylist() == [3, 3, 3]


def test_other_backends_functions_and_types_are_reported(tmp_path):
    dumps = dumps_of()
    for dump in dumps:
        dump.collective("all_reduce", [8], profiling_name="gloo:all_reduce")
        dump.collective("teleport", [8])
        dump.collective("all_reduce", [8], dtype="QInt8")
        dump.collective("all_reduce", [8], dtype="ComplexFloat")
    trace = loaded(tmp_path, dumps)
    assert (column(trace, "count", 0), column(trace, "datatype", 0)) == ([16], ["float32"])
    assert "gloo" in wording(trace, "other-backend")
    assert all(word in wording(trace, "unsupported-pytorch-call") for word in ("teleport", "QInt8"))


def test_calls_keep_when_they_were_enqueued_and_how_far_they_got(tmp_path):
    [dump] = dumps = dumps_of({"0": [0]})
    dump.collective("all_reduce", [8], time_created_ns=1_700_000_000_000_001_500)
    dump.collective("all_reduce", [8], done=False, state="started")
    dump.collective("all_reduce", [8], done=False)
    # The messages of a batch take the state of its end marker, not their own.
    dump.exchange(("send", 0, 8), ("recv", 0, 8))
    dump.exchange(("send", 0, 8), ("recv", 0, 8), done=False, state="completed")
    dump.entries[-1]["state"] = "completed"  # but not retired: it was never launched
    trace = loaded(tmp_path, dumps)
    assert column(trace, "time_us", 0)[:2] == [pytest.approx(1_700_000_000_000_001.5, abs=0.3), None]
    batches = ["completed"] * 2 + [None] * 2
    assert column(trace, "state", 0) == ["completed", "started", "enqueued", *batches]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"collective_seq_id": -1}, "collective_seq_id"),
        ({"input_sizes": [["many"]]}, "input_sizes"),
        ({"input_dtypes": []}, "differ in length"),
        ({"frames": [{"name": "step"}]}, "filename"),
        ({"duration_ms": float("nan")}, "duration_ms"),
        ({"record_id": 0}, "record_id is repeated"),
        ({"profiling_name": "nccl:send 0->4", "is_p2p": True}, "the peer"),
    ],
)
def test_an_error_names_the_file_the_entry_and_the_cause(tmp_path, fields, cause):
    dump = Dump(0, WORLD)
    dump.collective("all_reduce", [8])
    dump.collective("all_reduce", [8], **fields)
    with pytest.raises(InputError, match=f"trace_0: .*entry 2: .*{cause}"):
        loaded(tmp_path, [dump])


def test_the_default_group_may_list_no_ranks(tmp_path):
    for dump in dumps_of():
        dump.collective("all_reduce", [8])
        data = dump.data()
        data["pg_config"]["0"]["ranks"] = "[]"
        (tmp_path / f"nccl_trace_rank_{dump.rank}.json").write_text(json.dumps(data))
    assert load(tmp_path).communicators["ranks"].to_pylist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("names", "problem"),
    [(["a_1", "b_1"], "both from rank 1"), (["trace"], "does not end with its rank"), (["t_9"], "rank 9")],
)
def test_a_name_that_gives_no_usable_rank_is_refused(tmp_path, names, problem):
    dump = Dump(1, WORLD)
    dump.collective("all_reduce", [8])
    for name in names:
        (tmp_path / name).write_bytes(pickle.dumps(dump.data()))
    with pytest.raises(InputError, match=problem):
        load(tmp_path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_that_names_a_class_or_function_is_refused_and_nothing_runs(tmp_path, protocol):
    proof = tmp_path / "ran"
    for value in (Payload(str(proof)), OrderedDict(), print):
        (tmp_path / "trace_0").write_bytes(pickle.dumps({"version": "2.10", "entries": [value]}, protocol))
        with pytest.raises(InputError, match=r"trace_0.*nothing in it was run"):
            load(tmp_path / "trace_0")
    assert not proof.exists()
    pickle.loads(pickle.dumps(Payload(str(proof)), protocol))
    assert proof.exists(), "the payload is inert, so the test proves nothing"


def _with_entry(**fields):
    dump = Dump(0, WORLD)
    dump.collective("all_reduce", [8], **fields)
    return dump.data()


def _hostile_pickles():
    loop = []
    loop.append(loop)
    yield pickle.dumps(_with_entry(input_sizes=loop))
    yield pickle.dumps(_with_entry(input_sizes=[[1] * 20_000] * 20_000, input_dtypes=["Float"] * 20_000))
    group = {"ranks": "0, " * 9000}
    yield pickle.dumps({"pg_config": {str(name): group for name in range(9000)}})
    yield pickle.dumps(_with_entry(input_sizes=[[2**40, 2**40]]))
    yield pickle.dumps(_with_entry() | {"entries": _with_entry()["entries"] * 10_000})
    yield b"\x80\x02}r" + struct.pack("<I", 2**32 - 1) + b"."  # a memo slot in the billions
    yield b"\x80\x02X" + struct.pack("<I", 2**32 - 1) + b"short"
    yield b"\x80\x05\x96" + struct.pack("<Q", 2**40)  # a bytearray of a terabyte
    yield b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns."  # a key with 2**200 leaves
    yield b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."  # a key deeper than the stack


@pytest.mark.timeout(20)
def test_hostile_sizes_and_structures_are_refused(tmp_path):
    for data in _hostile_pickles():
        (tmp_path / "trace_0").write_bytes(data)
        with pytest.raises(InputError, match="trace_0"):
            load(tmp_path / "trace_0")
