"""The barrier between nodes, on loopback with a thread for each rank and no Ray."""

import errno
import itertools
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayreplay.api.trace import load
from rayreplay.cluster import links
from rayreplay.cluster.barrier import BarrierInfo, ClusterBarrier, barrier_members, fallback_note
from rayreplay.cluster.watchdog import WatchdogTimeout, hang_findings
from rayreplay.rank.contract import Position, Post, Stopped
from tests.clusters import all_reduces, eventually
from tests.threads import Network


class StandInForRay(Network):
    """Notes each use. `meddle` sees the nodes' addresses before they connect, and may change them."""

    def __init__(self, meddle=lambda node, addresses: addresses):
        super().__init__(1, tight=False)
        self.keys, self.meddle = set(), meddle

    def node_address(self):
        return "127.0.0.1"

    def all_gather(self, key, party, parties, value):
        self.keys.add(key)
        (values,) = self.exchange([Post(key, None, parties, party, value)])
        return self.meddle(party, values) if key == "addresses" else values


def on_threads(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items, timeout=60))


def make_barriers(layout, ray, stop=None, *, through_ray=False, spin=False):
    members = barrier_members(layout, f"test-{uuid.uuid4().hex}", through_ray=through_ray)
    stop = stop or threading.Event()
    return on_threads(lambda rank: ClusterBarrier(members[rank], ray, stop, spin=spin), sorted(members))


def assert_nobody_leaves_early(barriers, steps=20):
    reached = [0] * len(barriers)

    def run(rank):
        lags = []
        for step in range(1, steps + 1):
            time.sleep(0.002 * (step % len(barriers) == rank))
            reached[rank] = step
            barriers[rank].wait()
            lags.append(step - min(reached))
        return max(lags)

    assert on_threads(run, range(len(barriers))) == [0] * len(barriers)


@pytest.mark.parametrize(("nodes", "expected"), [(2, 1), (3, 2), (8, 3), (9, 4), (100, 7), (512, 9)])
def test_every_node_hears_of_all_in_logarithmically_many_rounds(nodes, expected):
    plans = [links.rounds(node, nodes) for node in range(nodes)]
    heard = [{node} for node in range(nodes)]
    for pairs in zip(*plans, strict=True):
        assert [pairs[sender][0] for _, sender in pairs] == list(range(nodes))
        heard = [heard[node] | heard[sender] for node, (_, sender) in enumerate(pairs)]
    assert len(plans[0]) == expected
    assert heard == [set(range(nodes))] * nodes


@pytest.mark.parametrize("layout", [((0, 2), (1,)), ((0,), (1, 2), (3,)), tuple((n,) for n in range(8))])
def test_nodes_meet_without_ray_once_they_are_connected(layout):
    ray = StandInForRay()
    barriers = make_barriers(layout, ray)
    assert_nobody_leaves_early(barriers)
    assert ray.keys == {"addresses", "missing"}
    assert {barrier.info for barrier in barriers} == {BarrierInfo(tight=True, unreachable=None)}
    assert {barrier.silent_peers() for barrier in barriers} == {()}


def test_barrier_ray_sends_every_step_through_ray():
    ray = StandInForRay()
    barriers = make_barriers(((0, 1), (2,)), ray, through_ray=True)
    assert_nobody_leaves_early(barriers, steps=3)
    assert ray.keys == {("barrier", step) for step in (1, 2, 3)}
    assert {barrier.info for barrier in barriers} == {BarrierInfo(tight=False, unreachable=None)}


def test_stray_connections_disturb_nothing_and_the_port_closes():
    strays, ports = [], []

    def call_first(node, addresses):
        if node == 1:
            ports.append(addresses[0][1])
            for text in [b"GET / HTTP/1.1\r\n\r\n" * 9, bytes(32), b"x", *[b""] * 100]:
                strays.append(socket.create_connection(ports[0], 10))
                strays[-1].sendall(text)
            socket.create_connection(ports[0], 10).close()
        return addresses

    barriers = make_barriers(((0,), (1,)), StandInForRay(call_first))
    assert barriers[0].tight
    assert_nobody_leaves_early(barriers)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(ports[0], 10)
    for stray in strays:
        stray.close()


def test_a_node_without_the_secret_cannot_join(monkeypatch):
    monkeypatch.setattr(links, "_CONNECT_TIMEOUT_S", 0.3)
    with links.listen("127.0.0.1") as first, links.listen("127.0.0.1") as second:
        addresses = [first.getsockname(), second.getsockname()]
        assert [host for host, _ in addresses] == ["127.0.0.1"] * 2
        nodes = [(0, first, addresses, b"ours"), (1, second, addresses, b"another replay's")]
        assert on_threads(lambda node: links.connect_peers(*node), nodes) == [{}, {}]


def test_nodes_that_cannot_connect_all_fall_back_to_ray(monkeypatch):
    monkeypatch.setattr(links, "_CONNECT_TIMEOUT_S", 1.0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))

        def misdirect(node, addresses):
            return [addresses[0], (2, closed.getsockname()), addresses[2]] if node == 2 else addresses

        barriers = make_barriers(((0, 1), (2, 3), (4,)), StandInForRay(misdirect))
    assert {barrier.info for barrier in barriers} == {BarrierInfo(tight=False, unreachable=(2, 4))}
    assert_nobody_leaves_early(barriers)
    assert "b (rank 2) and c (rank 4) cannot connect" in fallback_note(barriers[0].info, "aabbc")
    assert fallback_note(BarrierInfo(tight=True, unreachable=None), "aabbc") is None


def test_a_node_that_cannot_listen_on_its_address_makes_all_fall_back(monkeypatch):
    def refuse_once(host):
        if next(attempts) == 0:
            raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        return listen(host)

    attempts, listen = itertools.count(), links.listen
    monkeypatch.setattr(links, "listen", refuse_once)
    barriers = make_barriers(((0,), (1, 2)), StandInForRay())
    assert [(barrier.tight, sorted(barrier.info.unreachable)) for barrier in barriers] == [
        (False, [0, 1])
    ] * 3
    assert_nobody_leaves_early(barriers)


@pytest.mark.parametrize("spin", [False, True])
@pytest.mark.parametrize("peer_dies", [False, True])
def test_a_wait_for_a_missing_node_ends_when_the_rank_is_stopped(spin, peer_dies):
    stop = threading.Event()
    waiting, missing = make_barriers(((0,), (1,)), StandInForRay(), stop, spin=spin)
    if peer_dies:
        missing._links._connections[0].close()
        eventually(lambda: waiting.silent_peers() == (1,), "the closed connection to show", 10)
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(Stopped):
        waiting.wait()
    assert (waiting.arrivals, missing.arrivals) == (1, 0)


def test_the_last_node_stays_until_its_byte_has_had_time_to_arrive():
    early, last = make_barriers(((0,), (1,)), StandInForRay(), spin=True)
    (only_round,) = last._links._rounds
    assert only_round._latency_s > 0
    only_round._latency_s = 0.05
    early._links._connections[1].send(b"\0")
    began = time.perf_counter()
    last.wait()
    assert time.perf_counter() - began >= 0.05


@pytest.mark.parametrize(("unresponsive", "waiting"), [((), (0, 1, 2, 3)), ((2, 3), (0, 1))])
def test_the_watchdog_blames_a_cut_link_and_not_the_ranks_behind_it(unresponsive, waiting):
    timeout = WatchdogTimeout(
        waited_s=5,
        positions=[Position("replay", 0, 1, entered=rank < 2) for rank in range(4)],
        arrivals=[4, 4, 3, 3],
        busy=frozenset(range(4)),
        unresponsive=frozenset(unresponsive),
        hosts=list("aabb"),
        silent_peers=[(2,), (), (0,), ()],
    )
    (finding,) = hang_findings(load(all_reduces(ranks=4))._plan, timeout)
    assert finding.message == (
        "The replay made no progress for 5 s: the network is down between a (rank 0) and b (rank 2)."
    )
    assert (finding.kind, finding.culprits, finding.waiting) == ("stuck", unresponsive, waiting)
