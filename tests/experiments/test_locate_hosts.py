"""`locate` on Ray nodes that are separate hosts. benchmarks/locate.py plants more kinds of fault."""

import json
import signal

import psutil
import pytest

import rayreplay
from tests.clusters import PATIENCE_S, RAYREPLAY, ManyNodes, env_flags, fault
from tests.gpu import needs_gpu
from tests.namespaces import NamespaceCluster

pytestmark = pytest.mark.ray

LOCATE = [*RAYREPLAY, "locate", "--json", "--repeat=3"]


@pytest.fixture(scope="module")
def _three_nodes():
    with NamespaceCluster(["node1", "node2", "node3"], gpus=2) as cluster:  # the GPUs are only Ray's count
        yield cluster


@pytest.fixture
def hosts(_three_nodes):
    yield _three_nodes
    _three_nodes.restore()


def verdicts(stdout):
    return {node["host"]: node["verdict"] for node in json.loads(stdout)["nodes"]}


def test_a_node_with_a_limited_link_is_named(hosts, tmp_path):
    hosts.limit("node1", "20mbit")
    before = hosts.received_bytes("head")
    done = hosts.run(
        "head", *LOCATE, "--backend=cpu", "--calls=0", "--max-bytes=1M", "--html", tmp_path / "map"
    )
    assert done.returncode == 1, done.stderr
    assert verdicts(done.stdout) == {"node1": "slow", "node2": "good", "node3": "good"}
    assert json.loads(done.stdout)["exclude"] == "node1"
    assert "node1 is slow" in (tmp_path / "map").read_text()
    assert hosts.received_bytes("head") - before < 8 << 20  # the pairs exchanged 24 MiB
    assert hosts.attempts_to_leave() == 0


def test_the_gpu_that_corrupts_is_named(hosts):
    planted = env_flags(fault("by_host", hosts={"node2": {"kind": "corrupt", "device": 1}}))
    flags = ("--backend=gpu", "--exclude=node3", "--max-bytes=4K", "--calls=0")
    flags += ("--barrier=ray",)  # it starts the actor through which the stand-in for GPUs exchanges data
    done = hosts.run("head", *LOCATE, *flags, *planted)
    assert done.returncode == 1, done.stderr
    assert verdicts(done.stdout) == {"node1": "unknown", "node2": "wrong_data"}
    assert [node["gpus"] for node in json.loads(done.stdout)["nodes"]] == [[], [1]]


def test_ctrl_c_keeps_the_finished_trials(hosts, ctrl_c):
    planted = env_flags(fault("by_host", hosts={"node3": {"kind": "delay", "seconds": 3600}}))
    locate = hosts.popen("head", *LOCATE, "--backend=cpu", "--max-bytes=4K", "--timeout=600", *planted)
    assert any(line.startswith("Round 2") for line in locate.stderr)
    (driver,) = psutil.Process(locate.pid).children()
    driver.send_signal(signal.SIGINT)
    stdout, stderr = locate.communicate(timeout=PATIENCE_S)
    assert locate.returncode == 3, stderr
    report = json.loads(stdout)
    assert not report["complete"]
    assert [(trial["hosts"], trial["result"]) for trial in report["trials"]] == [
        (["node1", "node2"], "passed")
    ]


def test_one_node_is_refused(cluster):
    with pytest.raises(rayreplay.InputError, match="at least 2 nodes"):
        rayreplay.locate(backend="cpu")


@needs_gpu
def test_the_real_library_passes_on_two_nodes_that_share_a_gpu(monkeypatch):
    with ManyNodes() as cluster:
        for _ in range(2):
            cluster.add_node(gpus=1)
        cluster.point_at(monkeypatch)
        found = rayreplay.locate(share_gpu=True, max_bytes="1M", repeat=2)
    assert found.ok, found.trials.to_pylist()
    assert found.nodes["verdict"].to_pylist() == ["good", "good"]
    assert set(found.trials["result"].to_pylist()) == {"passed"}
