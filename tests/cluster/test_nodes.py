"""Clusters of several nodes: layout, logical GPUs, lost nodes and the autoscaler."""

import dataclasses
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from ray.autoscaler._private.fake_multi_node import node_provider

from rayreplay.api.session import Session, replay
from rayreplay.api.trace import load
from rayreplay.cluster.engine import Engine
from rayreplay.cluster.nodes import sorted_nodes
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.reservation import Reservation
from rayreplay.errors import InputError, ReplayError
from rayreplay.model.options import Options
from rayreplay.rank.contract import Settings
from tests.clusters import (
    PATIENCE_S,
    LocalCluster,
    ManyNodes,
    all_reduces,
    assert_each_once,
    eventually,
    fault,
)

pytestmark = pytest.mark.ray


def placed(results, key="node"):
    return [getattr(place, key) for place in results._result.info.placement]


def seen_by_ranks(results):
    return [json.loads(text) for text in placed(results, "gpu")]


def measure_on(reservation, table, nodes=None, **options):
    """Replay on fresh ranks. Returns what they ran on, and their rows."""
    with Engine(Options().updated(options), Progress(shown=False), reservation, nodes) as engine:
        rows = engine.measure(load(table)._plan, Settings(warmup=0))
        return engine.describe(), rows


def held_groups():
    return [name for name, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"]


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
        monkeypatch.setenv("NCCL_DEBUG_SUBSYS", "COLL")
        names = [
            "CUDA_VISIBLE_DEVICES",
            "NCCL_IB_HCA",
            "NCCL_ALGO",
            "NCCL_DEBUG",
            "NCCL_DEBUG_SUBSYS",
            "SECRET",
        ]
        env = fault("logical_gpu", report=names) | {"SECRET": "hunter2"}
        results = replay(all_reduces(ranks=4, alone=True), env=env, library="/opt/librccl.so")
        info = results._result.info
        assert (info.backend, placed(results, "device")) == ("gpu", [0, 1, 0, 1])
        assert placed(results, "library") == ["/opt/librccl.so"] * 4
        assert "lacks room for 1 node" in capsys.readouterr().err
        seen = sorted((tuple(variables.values()) for variables in seen_by_ranks(results)), key=str)
        rest = ("Ring", "INFO", "INIT", "hunter2")
        assert seen == [("6,4", None, *rest)] * 2 + [(None, "mlx5", *rest)] * 2
        assert info.environment.items() >= {"NCCL_ALGO": "Ring", "HSA_NO_SCRATCH_RECLAIM": "1"}.items()
        assert "hunter2" not in repr(dataclasses.replace(info, placement=()))

    def test_sharing_gpus(self, capsys):
        names = ["NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE"]
        env = fault("logical_gpu", report=names, free_bytes=5 << 20) | {"NCCL_DEBUG": "INFO"}
        with Session(all_reduces(ranks=5, alone=True), share_gpu=True, env=env) as session:
            results = session.replay()
            with pytest.raises(InputError, match=r"ranks 0-2 take 6(\.\d+)? MiB, and GPU 0 of \S+ has 5 MiB"):
                session.replay(all_reduces(ranks=5, alone=True, count=1 << 18))
        assert results._result.info.shared_gpu and len(set(placed(results))) == 1
        assert placed(results, "device") == [0, 0, 0, 1, 1]
        seen = seen_by_ranks(results)
        assert len({variables.pop("NCCL_HOSTID") for variables in seen}) == 5
        assert seen == [{"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}] * 5
        debug = [line for line in capsys.readouterr().err.splitlines() if "NCCL INFO" in line]
        assert sorted(debug) == [f"NCCL INFO comm {comm} rank 0" for comm in range(5)]

    def test_replays_take_turns_on_one_reservation_with_fresh_ranks(self):
        table = all_reduces(ranks=3, per_host=2)
        with Reservation(Options(backend="cpu"), Progress(shown=False)) as reservation:
            reservation.acquire(((0, 1), (2,)))
            (group,) = held_groups()
            a, wrong = measure_on(reservation, table, env=fault("corrupt", rank=1) | {"NCCL_ALGO": "Ring"})
            b, right = measure_on(reservation, table, env={"NCCL_PROTO": "LL"})
            assert held_groups() == [group]
        assert a.placement == b.placement
        assert a.placement[0].node == a.placement[1].node != a.placement[2].node
        assert (a.environment["NCCL_ALGO"], b.environment["NCCL_PROTO"]) == ("Ring", "LL")
        assert "NCCL_ALGO" not in b.environment
        assert (sum(wrong["wrong"].to_pylist()), right["wrong"].to_pylist()) == (3, [0] * 9)

    def test_another_library_gets_the_same_gpus_in_the_same_order(self):
        table, env = all_reduces(ranks=4, per_host=2, alone=True), fault("logical_gpu")
        with Reservation(Options(backend="gpu"), Progress(shown=False)) as reservation:
            reservation.acquire(((0, 1), (2, 3)))
            a, b = (measure_on(reservation, table, library=path, env=env)[0] for path in ("a.so", "b.so"))
        assert [(place.device, place.library) for place in a.placement] == [(0, "a.so"), (1, "a.so")] * 2
        assert b.placement == tuple(dataclasses.replace(place, library="b.so") for place in a.placement)

    def test_replays_run_side_by_side_on_parts_of_one_reservation(self, tmp_path):
        marker = tmp_path / "pid"
        stalled = fault("delay", rank=0, seconds=PATIENCE_S, marker=marker)
        with (
            Reservation(Options(backend="cpu"), Progress(shown=False)) as reservation,
            ThreadPoolExecutor(1) as pool,
        ):
            reservation.acquire(((0, 1), (2, 3), (4, 5)))
            (group,) = held_groups()
            held = [node.node_id for node in reservation.nodes]
            left = pool.submit(measure_on, reservation, all_reduces(ranks=1), [0], env=stalled)
            eventually(lambda: marker.exists() or left.done(), "the first replay to stall")
            right, rows = measure_on(reservation, all_reduces(ranks=3), [2, 1])
            assert [place.node for place in right.placement] == [held[2], held[2], held[1]]
            assert len(rows) == 9 and not left.done()

            os.kill(int(marker.read_text()), signal.SIGKILL)  # its new rank starts on the same node
            restarted, rows = left.result(PATIENCE_S)
            assert ([place.node for place in restarted.placement], len(rows)) == ([held[0]], 3)
            assert held_groups() == [group]
            with pytest.raises(ReplayError, match="room for 2 ranks, and the replay has 3"):
                measure_on(reservation, all_reduces(ranks=3), [1])

    def test_nodes_can_be_named_or_excluded_and_keep_their_order(self):
        a, b, c = (node.node_id for node in sorted_nodes(ray.nodes()) if node.cpus)
        table = all_reduces(per_host=1, calls=1)
        assert placed(replay(table, backend="cpu", nodes=f"{c},{a}")) == [a, c]
        assert placed(replay(table, backend="cpu", exclude=[a])) == [b, c]
        with pytest.raises(
            InputError, match=r"^--exclude: no live node is called n08, n09\. The cluster has"
        ):
            replay(table, backend="cpu", exclude="n[08-09]")
        with pytest.raises(InputError, match="needs 2 nodes with a CPU, and what --nodes names has 1"):
            replay(table, backend="cpu", nodes=b, gpus_per_node=1)

    def test_the_first_node_always_gets_the_first_ranks(self):
        first, second = (node.node_id for node in sorted_nodes(ray.nodes()) if node.gpus)
        for _ in range(6):
            with Reservation(Options(backend="gpu"), Progress(shown=False)) as reservation:
                reservation.acquire(((0, 1), (2,)))
                assert [(node.node_id, node.gpus) for node in reservation.nodes] == [(first, 2), (second, 1)]

    def test_all_nodes_can_be_held_and_ranks_put_on_chosen_gpus(self):
        options = Options(backend="gpu").updated({"env": fault("logical_gpu")})
        with Reservation(options, Progress(shown=False)) as reservation:
            reservation.acquire_all()
            held = reservation.nodes
            assert [(node.host, node.gpus) for node in held] == [(socket.gethostname(), 2)] * 2
            with Engine(options, Progress(shown=False), reservation, [1], gpus=[1]) as engine:
                engine.measure(load(all_reduces(ranks=1))._plan, Settings())
                assert [(one.node, one.device) for one in engine.describe().placement] == [
                    (held[1].node_id, 1)
                ]
            with pytest.raises(ReplayError, match=r"cannot choose GPUs \[2\]"):
                reservation.place(((0,),), [0], [2])

    def test_tcp_between_nodes_is_recorded_and_warned_of(self, capsys):
        env = fault("logical_gpu", log="n1:7:7 [0] NCCL INFO Using network Socket")
        results = replay(all_reduces(per_host=1, alone=True), env=env)
        assert results.ok and placed(results, "transport") == ["Socket"] * 2
        assert [one.severity for one in results.findings if one.rule == "tcp-sockets"] == ["warning"]
        errors = capsys.readouterr().err
        assert "Warning: The library chose TCP sockets" in errors and "NCCL INFO" not in errors

    def test_a_library_error_comes_with_the_ranks_own_log(self):
        fatal = "n1:7:7 [0] [FATAL ERROR]: HIP failure: 'out of memory'"
        log = f"n1:7:7 [0] init.cc:1 NCCL WARN NUMA auto balancing enabled\n{fatal}"
        with pytest.raises(ReplayError) as raised:
            replay(all_reduces(ranks=1), env=fault("logical_gpu", log=log, error="unhandled cuda error"))
        assert str(raised.value) == f"rank 0 on {socket.gethostname()}: unhandled cuda error\n  {fatal}"

    def test_waiting_for_gpus_has_a_deadline(self, capsys):
        with pytest.raises(ReplayError, match=r"needs 6 GPUs .* has 4 GPUs.*--share-gpu.*--backend cpu"):
            replay(all_reduces(ranks=6), node_timeout=1)
        assert "Waiting up to 1 s for nodes" in capsys.readouterr().err

    def test_a_node_whose_worker_dies_first_is_waited_for_and_is_no_crash(self, nodes, tmp_path):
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
        worker = psutil.Process(int(marker.read_text()))
        raylet = worker.parent()
        worker.kill()
        time.sleep(2)
        nodes.kill_node_of(raylet.children()[0].pid)
        nodes.add_node()
        results = eventually(lambda: done.get("results"), "the replay to end")
        assert results.ok
        assert_each_once(results, calls=120, ranks=3)
        assert 0 < results._result.info.restarts[0].call < 100
        assert len(set(placed(results)) - before) == 1

    def test_ranks_do_not_run_at_rays_low_priority(self, nodes):
        before = {node["NodeID"] for node in ray.nodes()}
        nodes.add_node(gpus=1, env={"RAY_worker_niceness": "15"})
        (added,) = {node["NodeID"] for node in ray.nodes()} - before
        results = replay(all_reduces(ranks=1), nodes=added, env=fault("logical_gpu"))
        assert results._result.info.versions["nice"] == str(os.getpriority(os.PRIO_PROCESS, 0))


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
