"""Calls that RCCL carries out in ways of its own, logged as the format strings in its source would."""

import pytest

import rayreplay
from rayreplay.api.convert import convert
from tests.log_lines import call, column, info, init, traced

RANKS, COUNT, BLOCK = 8, 1024, 4096
INPUT, OUTPUT, STAGING = 0x7F0000000000, 0x7F1000000000, 0x7F2000000000


class Rank:
    def __init__(self, rank):
        self.rank, self.who = rank, f"mi0:{100 + rank}:{100 + rank} [{rank}]"

    def info(self, message):
        return info(message, self.who)

    def call(self, name, task=0, send=INPUT, recv=OUTPUT, **fields):
        tail = f" task {task} globalrank {self.rank}"
        send = hex(send) if send else "(nil)"
        return call(name, self.who, tail=tail, nranks=RANKS, send=send, recv=hex(recv), **fields)

    def exchange(self, source, *, in_place=False):
        """A Send of `source(peer)` and a Recv for each peer."""
        peers = [peer for peer in range(RANKS) if not (in_place and peer == self.rank)]
        return [
            self.call(name, 2 * number + receives, 0, address, root=peer)
            for number, peer in enumerate(peers)
            for receives, (name, address) in enumerate(
                [("Send", source(peer)), ("Recv", OUTPUT + peer * BLOCK)]
            )
        ]

    def all_gather(self, *, announced=True, in_place=False):
        source = OUTPUT + self.rank * BLOCK if in_place else INPUT
        announcement = self.info(f"RCCL DIRECT ALLGATHER count = {COUNT}, msgSize = {RANKS * BLOCK}")
        return [announcement * announced, *self.exchange(lambda peer: source, in_place=in_place)]


def load(folder, lines):
    """The trace of a job in which each rank prints `lines(rank)` and then makes an AllReduce."""
    for rank in map(Rank, range(RANKS)):
        first = init(rank.who, rank=rank.rank, nranks=RANKS)
        (folder / f"{rank.rank}.log").write_text("".join([first, *lines(rank), rank.call("AllReduce")]))
    return rayreplay.load(folder)


def names(trace):
    assert trace.verdict.outcome == "no_fault"
    return column(trace.group_calls, "name")[:-1]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("announced", [False, True])
def test_a_direct_all_gather_is_an_all_gather(tmp_path, announced, in_place):
    trace = load(tmp_path, lambda rank: rank.all_gather(announced=announced, in_place=in_place) * 3)
    assert names(trace) == ["AllGather"] * 3
    gathers = [task for task in trace.tasks.to_pylist() if task["func"] == "AllGather"]
    assert {(task["count"], task["root"], task["in_place"]) for task in gathers} == {(COUNT, None, in_place)}
    assert [finding.rule for finding in trace.findings] == ["direct-all-gather"]


@pytest.mark.parametrize("lost", [0, 1, 6, -1])
def test_a_direct_all_gather_that_lacks_a_line_is_still_one(tmp_path, lost):
    def lines(rank):
        damaged = rank.all_gather()
        if rank.rank == 3:
            del damaged[lost]
        return damaged + rank.all_gather()

    assert names(load(tmp_path, lines)) == ["AllGather"] * 2


def test_an_all_to_all_of_the_same_size_stays_one(tmp_path):
    trace = load(tmp_path, lambda rank: rank.all_gather() + rank.exchange(lambda peer: INPUT + peer * BLOCK))
    assert names(trace) == ["AllGather", "AllToAll"]


def test_only_the_jobs_own_brackets_make_a_call_grouped(tmp_path):
    def lines(rank):
        start, end = (traced(f"ncclGroup{edge}()", rank.who.split()[0]) for edge in ("Start", "End"))
        return [start, rank.call("Broadcast"), end, start, *rank.all_gather(), end]

    trace = load(tmp_path, lines)
    assert column(trace.tasks, "grouped") == [True, False, False] * RANKS


@pytest.mark.parametrize(
    ("announcement", "printed_by", "calls"),
    [
        (f"RCCL DIRECT REDUCE-SCATTER recvcount={COUNT}", range(RANKS), 3),
        ("ReduceScatter impl selected: algo Direct", [0], 3),
        ("", [], 6),
    ],
)
def test_a_direct_reduce_scatter_is_counted_once(tmp_path, announcement, printed_by, calls):
    def lines(rank):
        twice = [rank.call("ReduceScatter", recv=STAGING), rank.call("ReduceScatter")]
        own = [rank.call("ReduceScatter", recv=output, count=7) for output in (STAGING + 512, OUTPUT)]
        return [rank.info(announcement) * (rank.rank in printed_by), *twice] * 3 + own

    trace = load(tmp_path, lines)
    assert names(trace) == ["ReduceScatter"] * (calls + 2)
    assert column(trace.group_calls, "count")[:-1] == [COUNT] * calls + [7, 7]


@pytest.mark.parametrize("name", ["AllToAllGda", "AlltoAllGda"])
def test_an_all_to_all_through_rocshmem_is_an_all_to_all(tmp_path, name):
    trace = load(tmp_path, lambda rank: [rank.call(name)])
    assert (names(trace), trace.findings) == (["AllToAll"], ())


@pytest.mark.parametrize(
    "messages",
    [
        ["AllReduce impl selected: algo DDA-IPC"],
        ["AllGather impl selected: algo DDA", "AllGather: taking DDA fabric LL path: nRanks=8"],
    ],
)
def test_calls_on_the_dda_fast_path_are_counted_in_a_warning(tmp_path, messages):
    others = ["AllGather impl selected: algo Direct"]
    trace = load(tmp_path, lambda rank: list(map(rank.info, messages * 5 + others)) * (rank.rank == 0))
    (finding,) = trace.findings
    assert (finding.rule, finding.severity) == ("dda-fast-path", "warning")
    assert "5 calls" in finding.message and "RCCL_DDA_ENABLE=0" in finding.message


@pytest.mark.parametrize("name", ["trace.log", "trace.parquet"])
def test_a_converted_trace_keeps_a_group_of_one_call(tmp_path, name):
    def lines(rank):
        start, end = (traced(f"ncclGroup{edge}()", rank.who.split()[0]) for edge in ("Start", "End"))
        return [start, rank.call("Broadcast"), end]

    (logs := tmp_path / "logs").mkdir()
    load(logs, lines)
    convert([str(logs)], tmp_path / name, calls=None, anonymize=False, run=None, force=False)
    assert column(rayreplay.load(tmp_path / name).tasks, "grouped") == [True, False] * RANKS
