"""Replays across Ray nodes that are separate hosts, whose links can be slowed and cut."""

import json

import pyarrow.parquet as pq
import pytest

from rayreplay.api.results import load_results
from rayreplay.results.files import read_info
from tests.clusters import PATIENCE_S, RAYREPLAY, all_reduces, assert_each_once, eventually
from tests.gpu import needs_gpu
from tests.namespaces import NamespaceCluster

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def _two_nodes():
    with NamespaceCluster(["alpha", "beta"], cpus=2) as cluster:
        yield cluster


@pytest.fixture
def hosts(_two_nodes):
    yield _two_nodes
    _two_nodes.restore()


def run_command(folder, tasks, *flags):
    pq.write_table(tasks, folder / "trace.parquet")
    return [*RAYREPLAY, "run", folder / "trace.parquet", "--out", folder / "out", "--json", *flags]


def long_replay(hosts, folder, *flags):
    """A replay that has stored some calls and is far from its end, and the rows of those calls."""
    command = run_command(
        folder, all_reduces(calls=10, per_host=1), "--backend=cpu", "--repeat=100000", *flags
    )
    replay = hosts.popen("head", *command)
    eventually(
        lambda: replay.poll() is not None or list(folder.glob("out/parts/*.parquet")), "the first rows"
    )
    assert replay.poll() is None, replay.communicate()
    return replay, load_results(folder / "out").ranks.to_pylist()


def assert_rows_kept(folder, earlier):
    rows = load_results(folder / "out").ranks.to_pylist()
    assert earlier
    assert rows[: len(earlier)] == earlier
    calls = [(row["repeat"], row["call"], row["rank"]) for row in rows]
    assert calls == [(*divmod(number // 2, 10), number % 2) for number in range(len(rows))]


def test_the_data_crosses_the_link_between_the_nodes_and_not_the_head(hosts, tmp_path):
    size_bytes, calls = 2 << 20, 4
    before = {host: hosts.received_bytes(host) for host in hosts.addresses}
    hosts.limit("beta", "160mbit")
    tasks = all_reduces(ranks=3, calls=calls, count=size_bytes // 4, per_host=2)
    done = hosts.run("head", *run_command(tmp_path, tasks, "--backend=cpu"))
    assert done.returncode == 0, done.stderr
    assert "through Ray" not in done.stderr
    results = load_results(tmp_path / "out")
    assert_each_once(results, calls=calls, ranks=3)
    assert {place.host for place in read_info(tmp_path / "out").placement} == {"alpha", "beta"}
    received = {host: hosts.received_bytes(host) - before[host] for host in before}
    assert received["head"] < size_bytes
    assert min(received["alpha"], received["beta"]) > calls * size_bytes
    assert min(results.calls["time_us"].to_pylist()) > size_bytes * 8 / 160 * 0.9
    assert hosts.attempts_to_leave() == 0


def test_a_cut_link_is_named_and_no_finished_row_is_lost(hosts, tmp_path):
    replay, earlier = long_replay(hosts, tmp_path, "--timeout=4")
    hosts.cut("alpha", "beta")
    stdout, stderr = replay.communicate(timeout=PATIENCE_S)
    assert replay.returncode == 3, stderr
    (finding,) = json.loads(stdout)["findings"]
    assert (finding["kind"], finding["culprits"]) == ("stuck", [])
    assert all(words in finding["message"] for words in ("4 s", "the network is down", "alpha", "beta"))
    assert_rows_kept(tmp_path, earlier)


def test_a_killed_node_is_named_and_no_finished_row_is_lost(hosts, tmp_path):
    """This comes last, since it leaves the cluster a node short."""
    replay, earlier = long_replay(hosts, tmp_path, "--timeout=60", "--max-restarts=0")
    hosts.kill("beta")
    _, stderr = replay.communicate(timeout=60)
    assert replay.returncode == 3, stderr
    assert "beta" in stderr.partition("rayreplay: ")[2]
    assert "alpha" not in stderr.partition("rayreplay: ")[2]
    assert_rows_kept(tmp_path, earlier)


@needs_gpu
@pytest.mark.parametrize("barrier", ["shared", "ray"])
def test_the_real_library_across_two_nodes(barrier, tmp_path):
    """The nodes have different host names, so the library lets them share a GPU and connects them by TCP."""
    with NamespaceCluster(["alpha", "beta"], gpus=1) as cluster:
        tasks = all_reduces(calls=5, count=1 << 20, per_host=1)
        flags = (
            "--backend=gpu",
            f"--barrier={barrier}",
            "--env=NCCL_SOCKET_IFNAME=eth0",
            "--env=NCCL_IB_DISABLE=1",
        )
        done = cluster.run("head", *run_command(tmp_path, tasks, *flags))
        assert done.returncode == 0, done.stderr
        assert cluster.received_bytes("beta") > 5 * (4 << 20)
    results = load_results(tmp_path / "out")
    assert_each_once(results, calls=5, ranks=2)
    assert {place.host for place in read_info(tmp_path / "out").placement} == {"alpha", "beta"}
    assert set(results.ranks["checked"].to_pylist()) == {1 << 20}
    assert "through Ray" not in done.stderr
