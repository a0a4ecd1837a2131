"""Who is blamed for a crash, and what of a library's log explains an error. No Ray is started."""

import os
import socket
import time
from unittest import mock

import pytest

from rayreplay.api.trace import load
from rayreplay.cluster.crash import Crash, DeadRank
from rayreplay.cluster.rank_files import PostMortem
from rayreplay.rank.contract import Position
from rayreplay.rank.library_log import LibraryLog
from tests.clusters import all_reduces

STACK = "*** SIGABRT received at time=1 on cpu 0 ***\n" + "    @ 0x7f00 (unknown)\n" * 50


def dead(rank, died_ms, stderr=""):
    return DeadRank(
        rank, f"id{rank}", f"n{rank}", "gone", died_ms, PostMortem(Position("replay", 2, 1, True), stderr, [])
    )


def crash(*ranks):
    return Crash.of(load(all_reduces(ranks=4))._plan, ranks)


def memory_fault(gpu):
    return f"Memory access fault by GPU node-{gpu} on address 0x7f{gpu}a0. Reason: Unknown.\n{STACK}"


@pytest.mark.parametrize(
    ("ranks", "culprits"),
    [
        ([dead(0, 20), dead(3, 10)], (3,)),
        ([dead(0, 10, f"Connection closed by remote peer n3<41>\n{STACK}"), dead(3, 20)], (3,)),
        ([dead(0, 30, memory_fault(2)), dead(1, 20), dead(2, 10, memory_fault(4))], (0, 2)),
        ([dead(2, None), dead(1, None)], (2,)),
    ],
)
def test_only_the_first_to_crash_and_those_that_died_alike_are_blamed(ranks, culprits):
    assert crash(*ranks).finding.culprits == culprits


def test_ranks_that_died_later_are_mentioned_and_not_blamed():
    finding = crash(dead(0, 20), dead(1, 10, memory_fault(2)), dead(3, 30)).finding
    assert (finding.culprits, finding.details[-1]) == ((1,), "ranks 0, 3 died too, perhaps as a result")


def test_the_stack_dump_does_not_push_out_the_ranks_last_words():
    finding = crash(dead(1, 5, "".join(f"line {n}\x1b\n" for n in range(20)) + STACK)).finding
    assert finding.message == (
        "Rank 1 on n1 crashed with SIGABRT in group call 1 (AllReduce on communicator 0) in repetition 2."
    )
    assert finding.details == tuple(f"stderr: line {n}\\x1b" for n in range(12, 20))
    assert [(place.rank, place.host) for place in finding.locations] == [(1, "n1")]


def test_a_rank_that_was_killed_just_before_its_node_went_did_not_crash():
    killed = crash(dead(1, 5))
    assert killed.was_shutdown({"id1"})
    assert not killed.was_shutdown({"id2"})
    assert not killed._replace(noticed=time.monotonic() - 3600).was_shutdown({"id1"})
    assert not crash(dead(1, 5, memory_fault(2))).was_shutdown({"id1"})


def test_the_library_log_is_read_where_the_user_sends_it(tmp_path):
    with mock.patch.dict(os.environ, {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{tmp_path}/%h.%p.log"}):
        log = LibraryLog("unused")
    assert (log.transport(), log.errors()) == (None, [])
    path = tmp_path / f"{socket.gethostname().split('.')[0]}.{os.getpid()}.log"
    path.write_text("n:1:1 [0] NCCL INFO Using network AWS Libfabric\nn:1:1 [0] a.cc:1 NCCL WARN old\n")
    log.skip_old_errors()
    with path.open("a") as file:
        file.write("\nn:1:1 [0] b.cc:2 NCCL WARN new\nn:1:1 [0] NCCL INFO b.cc:9 -> 2\n")
    assert (log.transport(), log.errors()) == ("AWS Libfabric", ["n:1:1 [0] b.cc:2 NCCL WARN new"])
    assert log.lines_to_relay() == ""
