"""Clusters of several nodes: layout, logical GPUs, lost nodes and the autoscaler."""

import json
import threading

import pytest
import ray
from ray.autoscaler._private.fake_multi_node import node_provider

from rayreplay.api.session import Session, replay
from rayreplay.errors import InputError, ReplayError
from tests.clusters import LocalCluster, ManyNodes, all_reduces, assert_each_once, eventually, fault

pytestmark = pytest.mark.ray


def placed(results, key="node"):
    return [place[key] for place in results._record.run["placement"]]


def seen_by_ranks(results):
    return [json.loads(text) for text in placed(results, "gpu")]


@pytest.fixture(scope="class")
def started():
    with ManyNodes() as cluster, pytest.MonkeyPatch.context() as monkeypatch:
        cluster.add_node(cpus=2, gpus=2, env={"NCCL_IB_HCA": "mlx5", "NCCL_DEBUG": "TRACE"})
        cluster.add_node(cpus=2, gpus=2, env={"CUDA_VISIBLE_DEVICES": "6,4"})
        cluster.add_node(cpus=2)
        cluster.point_at(monkeypatch)
        with cluster.joined():
            yield cluster


class TestThreeNodes:
    """A head without CPUs, a node with two GPUs, one with two under a mask, and one with none."""

    @pytest.fixture(autouse=True)
    def nodes(self, started):
        yield started
        started.assert_clean()

    def test_the_logged_layout_is_kept(self, capsys):
        table = all_reduces(ranks=5, per_host=2, count=100_000)
        results = replay(table, backend="cpu", repeat=2)
        assert results.ok
        assert_each_once(results, calls=3, ranks=5, repeat=2)
        a, b, c, d, e = placed(results)
        assert a == b and c == d and len({a, c, e}) == 3
        assert "on 3 nodes: ranks 0-1 on " in capsys.readouterr().err

    def test_gpus_per_node_overrides_it_with_the_ray_barrier(self):
        results = replay(all_reduces(ranks=3), backend="cpu", gpus_per_node=2, barrier="ray")
        a, b, c = placed(results)
        assert results.ok and a == b != c

    def test_ranks_take_their_gpus_in_order_and_see_the_others(self, monkeypatch, capsys):
        monkeypatch.setenv("NCCL_ALGO", "Ring")
        monkeypatch.setenv("NCCL_DEBUG_FILE", "/captured.log")
        names = [
            "CUDA_VISIBLE_DEVICES",
            "NCCL_IB_HCA",
            "NCCL_ALGO",
            "NCCL_DEBUG",
            "NCCL_DEBUG_FILE",
            "SECRET",
        ]
        env = fault("logical_gpu", report=names) | {"SECRET": "hunter2"}
        results = replay(all_reduces(ranks=4, alone=True), env=env, library="/opt/librccl.so")
        run = results._record.run
        assert (run["backend"], placed(results, "device")) == ("gpu", [0, 1, 0, 1])
        assert placed(results, "library") == ["/opt/librccl.so"] * 4
        assert "lacks room for 1 node" in capsys.readouterr().err
        seen = sorted((tuple(variables.values()) for variables in seen_by_ranks(results)), key=str)
        rest = ("Ring", None, None, "hunter2")
        assert seen == [("6,4", None, *rest)] * 2 + [(None, "mlx5", *rest)] * 2
        assert run["environment"].items() >= {"NCCL_ALGO": "Ring", "HSA_NO_SCRATCH_RECLAIM": "1"}.items()
        assert "hunter2" not in json.dumps({**run, "placement": None})

    def test_sharing_gpus(self, capsys):
        names = ["NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE"]
        env = fault("logical_gpu", report=names, free_bytes=5 << 20) | {"NCCL_DEBUG": "INFO"}
        with Session(all_reduces(ranks=5, alone=True), share_gpu=True, env=env) as session:
            results = session.replay()
            with pytest.raises(InputError, match=r"ranks 0-2 take 6(\.\d+)? MiB, and GPU 0 of \S+ has 5 MiB"):
                session.replay(all_reduces(ranks=5, alone=True, count=1 << 18))
        assert results._record.run["shared_gpu"] and len(set(placed(results))) == 1
        assert placed(results, "device") == [0, 0, 0, 1, 1]
        seen = seen_by_ranks(results)
        assert len({variables.pop("NCCL_HOSTID") for variables in seen}) == 5
        assert seen == [{"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}] * 5
        debug = [line for line in capsys.readouterr().err.splitlines() if "NCCL INFO" in line]
        assert sorted(debug) == [f"NCCL INFO comm {comm} rank 0" for comm in range(5)]

    def test_waiting_for_gpus_has_a_deadline(self, capsys):
        with pytest.raises(ReplayError, match=r"needs 6 GPUs .* has 4 GPUs.*--share-gpu.*--backend cpu"):
            replay(all_reduces(ranks=6), node_timeout=1)
        assert "Waiting up to 1 s for nodes" in capsys.readouterr().err

    def test_a_killed_node_is_waited_for_and_every_call_recorded_once(self, nodes, tmp_path):
        marker = tmp_path / "pid"
        stalled = fault("delay", rank=2, after=100, seconds=600, marker=marker)
        done = {}
        options = {"backend": "cpu", "gpus_per_node": 1, "env": stalled}
        driver = threading.Thread(
            target=lambda: done.update(results=replay(all_reduces(ranks=3, calls=120), **options)),
            daemon=True,
        )
        driver.start()
        eventually(marker.exists, "the replay to be under way")
        before = {node["NodeID"] for node in ray.nodes()}
        nodes.kill_node_of(int(marker.read_text()))
        nodes.add_node()
        results = eventually(lambda: done.get("results"), "the replay to end")
        assert results.ok
        assert_each_once(results, calls=120, ranks=3)
        assert 0 < results._record.run["restarts"][0]["call"] < 100
        assert len(set(placed(results)) - before) == 1


def autoscaling(cluster):
    worker = {"resources": {"CPU": 1, "object_store_memory": 200 << 20}, "node_config": {}, "max_workers": 3}
    switches = (
        "use_node_id_as_ip",
        "disable_node_updaters",
        "disable_launch_config_check",
        "launch_multiple",
    )
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {
        "cluster_name": "test",
        "max_workers": 3,
        "idle_timeout_minutes": 0.05,
        "provider": {
            "type": "external",
            "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
            "gcs_address": cluster.address,
            **dict.fromkeys(switches, True),
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {**worker, "min_workers": 0},
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }
    path = cluster.scratch / "autoscaling.yaml"
    path.write_text(json.dumps(config))
    return [f"--autoscaling-config={path}"]


def test_the_autoscaler_grows_from_zero_and_shrinks_again(monkeypatch):
    env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    head_ids = ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")
    env |= dict.fromkeys(head_ids, node_provider.FAKE_HEAD_NODE_ID)

    def workers():
        return sum(node["Alive"] for node in ray.nodes()) - 1

    with LocalCluster(cpus=0, arguments=autoscaling, env=env) as cluster:
        cluster.point_at(monkeypatch)
        with cluster.joined():
            assert workers() == 0
            with Session(all_reduces(per_host=1), backend="cpu", node_timeout=180) as session:
                results = session.replay()
                assert results.ok and len(set(placed(results))) == workers() == 2
            eventually(lambda: workers() == 0, "the workers to be released")
            cluster.assert_clean()
