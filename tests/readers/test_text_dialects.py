"""What the libraries print, and what each line is read as."""

import json
from collections import Counter

import pytest

from rayreplay.readers.read import read
from tests import TRACES
from tests.log_lines import call, column, info, init, read_log, traced, warnings

EXPECTED = json.loads((TRACES / "expected.json").read_text())
START, END = traced("ncclGroupStart()"), traced("ncclGroupEnd()")


@pytest.mark.parametrize("case", EXPECTED)
def test_example_traces_have_their_counts(case):
    logs = read([TRACES / case / "logs"])
    functions = {name.replace("Allto", "AllTo"): n for name, n in EXPECTED[case]["functions"].items()}
    assert Counter(column(logs.calls, "func")) == functions
    assert len(logs.processes) == EXPECTED[case]["ranks"]
    assert not logs.findings
    if logs.handles["identity"].null_count == 0:
        assert len(set(column(logs.handles, "identity"))) == EXPECTED[case]["communicators"]


@pytest.mark.parametrize("spacing", [" ", "  ", "\t"])
@pytest.mark.parametrize("acc", ["", " acc (nil)"])
@pytest.mark.parametrize(
    ("tail", "task", "rank"),
    [("", None, None), (" task 5 globalrank 3", 5, 3), (" devRedOp 0 isPtr 0 scaler 3f80", None, None)],
)
def test_every_field_of_a_call(tmp_path, spacing, acc, tail, task, rank):
    line = call(
        "Reduce", "n1:41:47 [2]", op_count=0x1A, recv=f"0x7f00b000{acc}", count=2**33, op=2, root=1, tail=tail
    )
    logs = read_log(tmp_path, "\n", line.replace(" count ", f"{spacing}count{spacing}"))
    assert {key: value for key, value in logs.calls.to_pylist()[0].items() if value is not None} == {
        "handle": 0, "func": "Reduce", "count": 2**33, "datatype": "float32", "op": "max", "root": 1,
        "op_count": 26, "file": str(tmp_path / "job.log"), "line": 2, "sendbuff": 0x7F00A000,
        "recvbuff": 0x7F00B000, "stream": 0x55BB20, "tid": 47, **({"task": task} if task else {}),
    }  # fmt: skip
    handle = logs.handles.to_pylist()[0]
    assert (handle["comm_rank"], handle["nranks"], handle["pointer"], handle["device"]) == (
        rank,
        4,
        0x55AA10,
        2,
    )
    assert not logs.findings


@pytest.mark.parametrize(
    ("name", "func"),
    [
        ("AlltoAll", "AllToAll"),
        ("AllToAllPivot", "AllToAll"),
        ("AlltoAllPivot", "AllToAll"),
        ("AlltoAllGda", "AllToAll"),
        ("HierarchicalAllGather-Inter", "AllGather"),
        ("mscclFuncReduceScatter", "ReduceScatter"),
        ("mscclpp_ncclAllReduce", "AllReduce"),
        ("Scatter", "Scatter"),
    ],
)
def test_other_names_of_functions(tmp_path, name, func):
    assert column(read_log(tmp_path, call(name)).calls, "func") == [func]


@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        (call("mscclFuncSend"), "unsupported", "lacks the peer"),
        (call("AlltoAllvGda"), "unsupported", "count for each peer"),
        (call("PutSignal"), "unsupported", "one-sided"),
        (call("Teleport"), "unsupported", "does not know"),
        (call(datatype=12), "unsupported", "datatype"),
        (info("AllReduce: taking DDA fabric path"), "unsupported", "RCCL_DDA_ENABLE=0"),
        (
            info("opCount 0 sendbuff 0x1 count 1 size 4 datatype 7 comm 0x2 [nranks=2] stream 0x3"),
            "unsupported",
            "2.3.5",
        ),
        (
            info(
                "AllToAllv: opCount 0 sendbuff 0x1 sendcounts 0x2 typesize 4 comm 0x2 [nranks=2] stream 0x3"
            ),
            "unsupported",
            "ROCm 3.10",
        ),
        (call("Broadcast", root=4), "damaged", "root or peer"),
        (call("Send", root=-1), "damaged", "root or peer"),
        (call(nranks=4_000_000_000), "damaged", "limit of 1,048,576"),
        (call(nranks=0), "damaged", "nranks"),
        (call(count=2**64 - 1), "damaged", "16 TiB"),
        (call("AllGather", count=2**41), "damaged", "16 TiB"),
        (call(tail=" task 0 globalrank 4"), "damaged", "globalrank"),
        (init(comm="0x9", nranks=4_000_000_000), "damaged", "creating a communicator"),
    ],
)
def test_what_cannot_be_replayed_is_reported_once(tmp_path, line, kind, words):
    logs = read_log(tmp_path, call(), line, line)
    (finding,) = logs.findings
    assert (finding.kind, len(logs.calls)) == (kind, 1)
    assert words in finding.message
    assert " 2 " in finding.message
    assert [(place.host, place.line) for place in finding.locations] == [("n1", 2), ("n1", 3)]
    assert "job.log, line 1: " in read_log(tmp_path, line).why_no_calls


def test_bias_is_reported_and_the_call_kept(tmp_path):
    logs = read_log(tmp_path, call(recv="0x7f00b000 acc 0x7f00c000"))
    assert len(logs.calls) == 1
    assert [finding.rule for finding in logs.findings] == ["bias-dropped"]


@pytest.mark.parametrize("buffers", [{"send": "(nil)", "recv": "0x100"}, {"send": "0x100", "recv": "(nil)"}])
def test_a_sends_buffer_is_its_sendbuff(tmp_path, buffers):
    row = read_log(tmp_path, call("Send", root=2, **buffers)).calls.to_pylist()[0]
    assert (row["sendbuff"], row["recvbuff"], row["root"], row["op"]) == (0x100, 0, 2, None)


def test_premulsum_handles_and_where_their_scalar_was(tmp_path):
    logs = read_log(
        tmp_path,
        call(op=2**31 - 1),
        traced("ncclRedOpCreatePreMulSum(1234567,0x7ffc10,7,1,0x55aa10)"),
        call(op=1234567),
        traced("ncclRedOpCreatePreMulSum(1234567, 0x7f0010, 7, 0, 0x55aa10)"),
        call(op=1234567),
        call(op=4),
    )
    assert column(logs.calls, "op") == ["premulsum"] * 3 + ["avg"]
    assert column(logs.calls, "scalar_on_device") == [None, False, True, None]


@pytest.mark.parametrize("prefix", ["", "NCCL INFO ", "host:1:1 [0] NCCL INFO "])
def test_hand_written_ranks_differ_only_in_globalrank(tmp_path, prefix):
    lines = [
        f"{prefix}AllReduce: opCount {step} sendbuff a recvbuff {'az'[step]} count 8 datatype 7 op 0 root 0 "
        f"comm world [nranks=12] stream 0 task 0 globalrank {rank}"
        for step in range(2)
        for rank in range(12)
    ]
    logs = read_log(tmp_path, "\n".join(lines))
    assert column(logs.handles, "comm_rank") == list(range(12))
    assert column(logs.calls, "handle") == list(range(12)) * 2
    in_place = [row["sendbuff"] == row["recvbuff"] for row in logs.calls.to_pylist()]
    assert in_place == [True] * 12 + [False] * 12
    assert not logs.findings


def test_lines_without_a_tail_join_the_handle_of_those_with_one(tmp_path):
    logs = read_log(tmp_path, call("mscclFuncAllReduce"), call(tail=" task 0 globalrank 2"))
    assert column(logs.handles, "comm_rank") == [2]


def partition(values):
    seen = {}
    return [None if value is None else seen.setdefault(value, len(seen)) for value in values]


def split(comm, fields, api="ncclCommSplit", **options):
    return "".join(
        init(comm=comm, api=api, fields=fields, end=end, **options) for end in ("START", "COMPLETE")
    )


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("", "commId 0xd{color}"),
        ("ncclCommSplit", "parent {parent} color {color} key 0 commId 0xd{color}"),
        ("ncclCommSplit", "parent {parent} color {color} key 0"),
        ("ncclCommSplit_impl", "parent {parent} splitCount {count} color {color} key 0"),
        ("ncclCommSplit", "commId 0xe{count}{color} parent {parent} childCount {count} color {color} key 0"),
        ("ncclCommShrink", "parent {parent} splitCount 0 color {color} key 0"),
    ],
)
def test_children_are_known_across_processes(tmp_path, api, fields):
    lines = []
    for rank in range(4):
        who, parent = f"n1:{rank}:9 [0]", f"0xa{rank}"
        lines.append(init(who, comm=parent, rank=rank))
        for count in (1, 2):
            text = fields.format(parent=parent, count=count, color=rank // 2)
            lines.append(split(f"0xb{count}", text, api, who=who, rank=rank % 2, nranks=2))
    handles = read_log(tmp_path, *lines, call(who=who, comm=parent)).handles
    assert partition(column(handles, "identity")) == [0, 1, 2, 0, 1, 2, 0, 3, 4, 0, 3, 4]
    assert column(handles, "parent")[3:6] == ([None, 3, 3] if api else [None] * 3)


@pytest.mark.parametrize(
    "fields", ["commId 0xd{0}", "parent 0xa0 color {0} key 0 commId 0xd{0}", "parent 0xa0 color {0} key 0"]
)
def test_uncounted_splits_of_one_colour_with_different_members(tmp_path, fields):
    lines = []
    for rank in range(4):
        who = f"n1:{rank}:9 [0]"
        lines.append(init(who, comm="0xa0", rank=rank))
        for comm, (color, seat) in (("0xb1", divmod(rank, 2)), ("0xb2", divmod(rank, 2)[::-1])):
            lines.append(init(who, comm=comm, rank=seat, nranks=2, fields=fields.format(color)))
    handles = read_log(tmp_path, *lines, call(who=who, comm="0xa0")).handles
    assert partition(column(handles, "identity")) == [0, 1, 2, 0, 1, 3, 0, 4, 2, 0, 4, 3]


def test_halves_of_two_splits_are_not_joined_when_other_ranks_are_absent(tmp_path):
    lines = []
    for rank, seats in ((1, [(0, 1), (1, 0)]), (2, [(1, 1), (0, 0)])):
        who = f"n1:{rank}:9 [0]"
        lines.append(init(who, comm="0xa0", rank=rank))
        for comm, (color, seat) in zip(("0xb1", "0xb2"), seats, strict=True):
            lines.append(init(who, comm=comm, rank=seat, nranks=2, fields=f"parent 0xa0 color {color} key 0"))
    handles = read_log(tmp_path, *lines, call(who=who, comm="0xa0")).handles
    assert partition(column(handles, "identity")) == [0, 1, 2, 0, 3, 4]


def test_ranks_that_sit_out_a_split_do_not_shift_the_others(tmp_path):
    lines = [init(f"n1:{rank}:9 [0]", comm="0xa0", rank=rank, nranks=3) for rank in range(3)]
    for color, pair in enumerate([(0, 1), (1, 2), (2, 0)]):
        for seat, rank in enumerate(pair):
            fields = f"parent 0xa0 color {color} key 0"
            lines.append(init(f"n1:{rank}:9 [0]", comm=f"0xb{color}", rank=seat, nranks=2, fields=fields))
    handles = read_log(tmp_path, *lines, call(who="n1:0:9 [0]", comm="0xa0", nranks=3)).handles
    assert partition(column(handles, "identity")) == [0, 0, 0, 1, 1, 2, 2, 3, 3]


def test_a_grown_communicator_has_the_id_of_its_start_lines(tmp_path):
    grown = {"comm": "0xb0", "nranks": 5, "api": "ncclCommGrow"}
    logs = read_log(
        tmp_path,
        init(),
        init(**grown, fields="commId 0xfe", end="START"),
        init(**grown, fields="parent 0x55aa10 childCount 1 color 0 key 0"),
        split(who="n2:7:7 [0]", rank=4, fields="commId 0xfe", **grown),
        call(),
    )
    assert partition(column(logs.handles, "identity")) == [0, 1, 1]


@pytest.mark.parametrize(
    ("between", "again", "identities"),
    [
        (init(fields="commId 0xdef"), call(op_count=0), [0, 1]),
        (init(), call(op_count=0), [0, 1]),
        (info("comm 0x55aa10 rank 0 nranks 4 cudaDev 0 busId 1b000 - Destroy COMPLETE"), call(), [0, None]),
        ("", call(nranks=2), [0, None]),
    ],
)
def test_a_reused_pointer_is_a_new_handle(tmp_path, between, again, identities):
    logs = read_log(tmp_path, init(), call(), between, again)
    assert column(logs.calls, "handle") == [0, 1]
    assert partition(column(logs.handles, "identity")) == identities


def test_without_init_lines_an_opcount_that_restarts_is_a_new_handle(tmp_path):
    logs = read_log(tmp_path, *(call(op_count=n, count=8 + i) for i, n in enumerate((0, 0, 1, 2, 0, 1))))
    assert column(logs.calls, "handle") == [0, 0, 0, 0, 1, 1]
    apart = read_log(tmp_path, call(op_count=0), call(op_count=1), call("Send", op_count=0), call(op_count=2))
    assert column(apart.calls, "handle") == [0] * 4


@pytest.mark.parametrize(
    ("lines", "groups"),
    [
        ("(c(c)c)c(c)", [0, 0, 0, 1, 2]),
        ("c)c(cc", [0, 1, 2, 2]),
        ("(cxc)x", [0, 1, 0, 2]),
        ("cc", [0, 1]),
    ],
)
@pytest.mark.parametrize("coll", [True, False])
def test_groups_come_from_call_lines_by_thread(tmp_path, lines, groups, coll):
    def made(tid):
        twin = traced("ncclSend(0,7f00b000,64,9,0,2,0x55aa10,(nil))", f"n1:41:{tid}")
        return call("Send", f"n1:41:{tid} [0]", send="(nil)", count=64, root=2) * coll + twin

    text = {"(": START, ")": END, "c": made(41), "x": made(42)}
    created = traced("ncclCommInitRank(0x55aa10, 4, 0xabc, 1, 0)")
    logs = read_log(tmp_path, created, *(text[letter] for letter in lines))
    assert partition(column(logs.calls, "group")) == groups
    assert {(row["count"], row["root"], row["sendbuff"]) for row in logs.calls.to_pylist()} == {
        (64, 2, 0x7F00B000)
    }
    assert (column(logs.handles, "comm_rank"), column(logs.handles, "nranks")) == ([1], [4])


def test_a_simulated_group_never_ran(tmp_path):
    logs = read_log(
        tmp_path, START, call(count=1), traced("ncclGroupSimulateEnd()"), START, call(count=2), END
    )
    assert column(logs.calls, "count") == [2]
    assert logs.findings[0].rule == "simulated-group"


def test_call_lines_alone_need_the_communicators_creation(tmp_path):
    logs = read_log(tmp_path, traced("ncclAllReduce(1,1,64,9,0,0,0x55aa10,(nil))"))
    assert "INIT,COLL,CALL" in logs.why_no_calls


@pytest.mark.parametrize(
    ("announced", "second", "kept"), [(True, "0x1", 1), (False, "0x7f00a040", 1), (False, "0x1", 5)]
)
def test_rccls_direct_reduce_scatter_is_counted_once(tmp_path, announced, second, kept):
    def part(name, task, **fields):
        return call(name, count=16, nranks=2, tail=f" task {task} globalrank 0", **fields)

    logs = read_log(
        tmp_path,
        part("Send", 0, root=1),
        info("RCCL DIRECT REDUCE-SCATTER recvcount=16") * announced,
        part("Send", 0, send="(nil)", recv="0x7f00a000"),
        part("Recv", 1),
        part("Send", 2, send="(nil)", recv=second, root=1),
        part("Recv", 3, root=1),
        part("ReduceScatter", 0),
    )
    assert len(logs.calls) == 1 + kept
    assert column(logs.calls, "func")[-1] == "ReduceScatter"
    assert len(logs.findings) == (kept == 1)


@pytest.mark.parametrize(
    ("gather", "reduce", "algorithms", "protocols"),
    [
        (
            "4096 Bytes -> Algo 1 proto 2 time 7.2",
            "32 Bytes -> Algo 0 proto 0 time 1",
            ["TREE", "RING"],
            ["LL", "SIMPLE"],
        ),
        (
            "AllGather: 4096 Bytes -> Algo 6 proto 1 time 7",
            "AllReduce: 32 Bytes -> Algo 4 proto 2 time 1",
            ["NVLS", "PAT"],
            ["SIMPLE", "LL128"],
        ),
        (
            "AllGather: 1024 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..3}",
            "AllReduce [Symmetric]: 32 Bytes -> Kernel K",
            ["Symmetric", "RING"],
            [None, "LL"],
        ),
    ],
)
def test_tuning_lines_find_their_call(tmp_path, gather, reduce, algorithms, protocols):
    logs = read_log(
        tmp_path,
        init(comm="0xb0", rank=1),
        call(count=8),
        call("AllGather", count=256),
        call(count=8, comm="0xb0"),
        call(count=8, who="n1:42:42 [1]"),
        info(gather),
        info(reduce),
        call(count=8),
    )
    assert column(logs.calls, "algorithm") == algorithms + [None] * 3
    assert column(logs.calls, "protocol") == protocols + [None] * 3


@pytest.mark.parametrize(
    "prefix", ["n1:41:50 [0] misc/socket.cc:49", "[2026-01-05 10:00:00] n1:41:50 [0] init.cc:12 (connect)"]
)
def test_warnings_belong_to_their_process(tmp_path, prefix):
    logs = read_log(tmp_path, call(who="n0:7:7 [0]"), call(), f"\n{prefix} NCCL WARN Connection closed\n")
    assert warnings(logs).select(["process", "text", "line"]).to_pylist() == [
        {"process": 1, "text": "Connection closed", "line": 4}
    ]


def test_a_flood_of_warnings_keeps_its_first_and_last(tmp_path):
    flood = [f"n1:41:50 [0] net.cc:1 NCCL WARN retry {number}\n" for number in range(5000)]
    flood[2500] = "n2:7:7 [0] net.cc:1 NCCL WARN the cause\n"
    kept = warnings(read_log(tmp_path, call(), *flood))
    assert column(kept, "text") == ["retry 0", "retry 1", "retry 2", "retry 3", "the cause", "retry 4999"]
    assert sum(column(kept, "count")) == 5000


@pytest.mark.parametrize(
    ("banner", "library"),
    [
        ("NCCL version 2.30.7+cuda13.0\n", "NCCL 2.30.7"),
        (info("RCCL version : 2.27.7-HEAD:abc1234"), "RCCL 2.27.7"),
        ("RCCL version 2.18.3+hip6.0\n", "RCCL 2.18.3"),
        ("", None),
    ],
)
def test_the_library_version(tmp_path, banner, library):
    logs = read_log(tmp_path, banner, call(), call(who="n2:1:1 [0]"))
    assert column(logs.processes, "library") == [library] * 2


def test_a_host_and_pid_that_start_again_are_a_new_process(tmp_path):
    run = info("cudaDriverVersion 12040") + info("NCCL version 2.28.9+cuda13.0") + init() + call()
    logs = read_log(tmp_path, run, run)
    assert column(logs.handles, "process") == [0, 1]
    assert column(logs.processes, "first_line") == [1, 5]


@pytest.mark.parametrize(
    ("second", "processes"),
    [
        (call(op_count=2), 1),
        (init(rank=1) + call(), 2),
        (call(op_count=0), 2),
        (init(comm="0xb0") + call(comm="0xb0") + call(op_count=2), 1),
    ],
)
def test_equal_names_in_two_files_are_one_process_only_if_it_carries_on(tmp_path, second, processes):
    (tmp_path / "part9.log").write_text(init() + call() + call(op_count=1))
    (tmp_path / "part10.log").write_text(second)
    assert len(read([tmp_path]).processes) == processes
