"""The parts of the cluster package that need no Ray."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import types
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from rayreplay.api.trace import load
from rayreplay.cluster import environment
from rayreplay.cluster.barrier import NodeBarrier
from rayreplay.cluster.finished import FinishedCalls
from rayreplay.cluster.interrupts import deferred, terminate_as_interrupt
from rayreplay.cluster.layout import assign_nodes, fits, repack, wanted_layout
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.watchdog import WatchdogTimeout, hang_findings
from rayreplay.columns.tables import make_table
from rayreplay.rank.contract import Position, Stopped
from rayreplay.results.schema import RANK_ROWS
from tests.clusters import all_reduces


def layout_of(hosts, per_node=None, share_gpu=False):
    ranks = pa.table({"host": pa.array([None if host == "?" else host for host in hosts], pa.string())})
    return wanted_layout(ranks, per_node=per_node, share_gpu=share_gpu)


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("aabb", [[0, 1], [2, 3]]),
        ("abab", [[0, 2], [1, 3]]),
        ("bbba", [[0, 1, 2], [3]]),
        ("a???", [[0, 1, 2, 3]]),
        ("aa??b?", [[0, 1], [2, 3], [4, 5]]),
        ("?" * 12, [range(8), range(8, 12)]),
        ("a" + "?" * 15, [range(8), range(8, 16)]),
        ("aba?", [[0, 2], [1], [3]]),
    ],
)
def test_layout_follows_the_logged_hosts(hosts, expected):
    assert layout_of(hosts) == tuple(map(tuple, expected))


def test_options_override_the_layout():
    assert layout_of("aaaaa", per_node=2) == ((0, 1), (2, 3), (4,))
    assert layout_of("aabb", share_gpu=True) == ((0, 1, 2, 3),)


def test_repacking_keeps_hosts_together_where_it_can():
    layout = layout_of("abcdabcd")
    assert repack(layout, [2, 2, 2, 2, 8]) == layout
    assert repack(layout, [5, 5]) == ((0, 4, 1, 5), (2, 6, 3, 7))
    assert repack(layout, [3, 5]) == ((0, 4, 1, 5, 2), (6, 3, 7))
    assert repack(layout, [3, 4]) is None


def test_any_repacking_fits_and_holds_each_rank_once():
    rng = random.Random(1)
    for _ in range(500):
        hosts = rng.choices("abcd?", k=rng.randint(1, 24))
        capacities = [rng.randint(1, 8) for _ in range(rng.randint(0, 6))]
        packed = repack(layout_of(hosts), capacities)
        assert (packed is None) == (sum(capacities) < len(hosts))
        assert packed is None or (
            fits(packed, capacities) and sorted(sum(packed, ())) == list(range(len(hosts)))
        )
        if packed:
            nodes = assign_nodes(packed, dict(enumerate(capacities)))
            assert len(set(nodes)) == len(packed)
            assert all(len(ranks) <= capacities[node] for ranks, node in zip(packed, nodes, strict=True))
            # On the very nodes that were reserved for it, a layout comes out the same and in order.
            reserved = dict(enumerate(map(len, packed)))
            assert repack(layout_of(hosts), list(reserved.values())) == packed
            assert assign_nodes(packed, reserved) == list(reserved)


def test_equal_nodes_are_used_in_the_order_given():
    assert assign_nodes(layout_of("aabb"), {5: 2, 1: 2, 3: 2}) == [5, 1]


@pytest.mark.parametrize(
    ("assigned", "variables", "ordinal"),
    [
        (3, {}, 3),
        ("6", {"CUDA_VISIBLE_DEVICES": "4,6"}, 1),
        ("0", {"HIP_VISIBLE_DEVICES": "3,2,0"}, 2),
        ("3", {"ROCR_VISIBLE_DEVICES": "2,3"}, 1),
        ("GPU-b2", {"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-b2"}, 1),
        (1, {"CUDA_VISIBLE_DEVICES": "1,0"}, 1),  # HIP obeys this mask, but Ray on AMD does not read it
    ],
)
def test_device_is_its_place_in_the_mask(assigned, variables, ordinal):
    assert environment.device_ordinal(assigned, variables) == ordinal


def test_a_rank_starts_without_the_slow_imports():
    script = "import sys, rayreplay.cluster.worker, rayreplay.rank.cpu; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    ).stdout.split()
    assert "rayreplay.rank.data" in loaded and not {"ml_dtypes", "pandas"} & set(loaded)


def test_only_harmless_library_settings_are_forwarded_unasked(monkeypatch):
    kept = {"NCCL_ALGO": "Ring", "RCCL_MSCCL_ENABLE": "0", "HSA_XNACK": "1", "NCCL_SOCKET_IFNAME": "ib0"}
    dropped = ["NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_COMM_ID", "NCCL_HOSTID", "RCCL_REPLAY_FILE", "TOKEN"]
    monkeypatch.setattr(os, "environ", kept | dict.fromkeys(dropped, "x"))
    assert environment.forwarded({}, share_gpu=False) == kept
    shared = environment.forwarded({"NCCL_DEBUG": "INFO", "NCCL_ALGO": "Tree"}, share_gpu=True)
    changed = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "INFO", "NCCL_ALGO": "Tree"}
    assert shared == kept | changed


def test_each_finished_call_is_passed_on_once_through_any_restarts():
    rng = random.Random(2)
    calls, participants = np.array([2, 3, 7, 9]), np.array([3, 1, 2, 3])
    sizes = list(zip(calls.tolist(), participants.tolist(), strict=True))
    every = [(turn, call, rank) for turn in range(3) for call, size in sizes for rank in range(size)]
    for _ in range(30):
        finished, passed = FinishedCalls(calls, participants, 3), []
        while finished.left:
            start = finished.rewind()
            assert start == min(set(every) - set(passed))[:2]
            rows = sorted((row for row in every if row[:2] >= start), key=lambda _: rng.random())
            rows = rows[: rng.randint(1, len(rows) + 3)]
            for batch in filter(None, (rows[::2], rows[1::2])):
                columns = dict(
                    zip(("repeat", "call", "rank"), map(list, zip(*batch, strict=True)), strict=True)
                )
                whole = finished.add([make_table(RANK_ROWS, columns)])
                passed += [(row["repeat"], row["call"], row["rank"]) for row in whole.to_pylist()]
        assert sorted(passed) == every


def _count_in_step(name, index, parties, counts, spin):
    barrier = NodeBarrier(name, index, parties, threading.Event(), spin=spin)
    for step in range(1, 201):
        counts[index] = step
        barrier.wait()
        assert all(step <= count <= step + 1 for count in counts)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("parties", "spin"), [(2, True), (16, False)])
def test_nobody_leaves_the_barrier_early(parties, spin):
    context, name = multiprocessing.get_context("fork"), f"rayreplay-{uuid.uuid4().hex}"
    counts = context.RawArray("q", parties)
    processes = [
        context.Process(target=_count_in_step, args=(name, index, parties, counts, spin), daemon=True)
        for index in range(parties)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * parties
    assert not Path("/dev/shm", name).exists()


def test_a_stopped_rank_leaves_the_barrier_and_no_file():
    stop, name = threading.Event(), f"rayreplay-{uuid.uuid4().hex}"
    threading.Timer(0.05, stop.set).start()
    with pytest.raises(Stopped):
        NodeBarrier(name, 0, 2, stop, spin=True)
    assert not Path("/dev/shm", name).exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_waits_for_the_end_of_a_deferred_block(number, ctrl_c):
    before, reached = signal.getsignal(number), False
    with pytest.raises(KeyboardInterrupt), terminate_as_interrupt(), deferred() as interrupt:
        signal.raise_signal(number)
        reached = interrupt.pending
    assert reached
    assert signal.getsignal(number) == before


def test_progress_is_plain_lines_where_nobody_watches(capsys, monkeypatch):
    clock = iter([0, 1, 6, 6, 7, 8, 9, 9])
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    with Progress().bar(2000) as update:
        for done in (10, 1000, 1500, 2000, 2000):
            update(done)
    monkeypatch.undo()
    lines = ["Replayed 1,000 of 2,000 group calls (50%)", "Replayed 2,000 of 2,000 group calls (100%)"]
    assert capsys.readouterr() == ("", "\n".join(lines) + "\n")


def test_progress_is_a_bar_in_a_notebook(monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/html"]))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr(pytest.importorskip("IPython.display"), "display", lambda *_, **__: handle)
    with Progress().bar(8) as update:
        update(2)
    assert shown == ['<progress value="2" max="8"></progress> 2 of 8 group calls (25%)']


def stuck_findings(table, positions, *, arrivals=None):
    ranks = len(positions)
    timeout = WatchdogTimeout(
        waited_s=5,
        positions=positions,
        arrivals=arrivals or [1] * ranks,
        busy=frozenset(range(ranks)),
        unresponsive=frozenset(),
        hosts=["n"] * ranks,
    )
    return hang_findings(load(table)._plan, timeout)


def inside(call):
    return Position("replay", 0, call, True)


def test_a_rank_that_has_passed_a_call_is_not_blamed_for_it():
    (finding,) = stuck_findings(
        all_reduces(ranks=4), [inside(1), inside(2), Position("replay", 0, 1), inside(1)]
    )
    assert (finding.rule, finding.culprits, finding.waiting) == ("stuck-call", (2,), (0, 3))
    assert "Group call 1 " in finding.message
    assert "ranks 0-1, 3 entered it, rank 2 did not" in finding.message


def test_nobody_is_blamed_when_all_have_entered():
    (finding,) = stuck_findings(all_reduces(), [inside(0), inside(0)])
    assert (finding.culprits, finding.waiting) == ((), (0, 1))


def test_unrelated_hangs_get_a_finding_each():
    found = stuck_findings(all_reduces(calls=1, alone=True), [inside(0), inside(1)])
    assert [finding.waiting for finding in found] == [(0,), (1,)]


def test_a_rank_that_never_reaches_the_barrier_is_named():
    (finding,) = stuck_findings(all_reduces(ranks=3), [Position("replay", 0, 1)] * 3, arrivals=[3, 2, 3])
    assert (finding.rule, finding.culprits, finding.waiting) == ("stuck-barrier", (1,), (0, 2))
