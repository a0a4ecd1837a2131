"""Choosing nodes, GPUs and calls. No Ray is started."""

import random

import pytest

from rayreplay.api.session import Session, replay
from rayreplay.api.trace import load
from rayreplay.cluster.environment import device_ordinal
from rayreplay.cluster.nodes import allowed_nodes, check_names, sorted_nodes
from rayreplay.errors import InputError
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import Options
from tests import TRACES

HIP, CUDA, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("HIP", "CUDA", "ROCR"))


def listed(number, alive=True):
    names = {"NodeManagerHostname": f"gpu{number}.example.org", "NodeManagerAddress": f"10.0.0.{number}"}
    return {"NodeID": f"id{100 - number}", "Alive": alive, "Resources": {"GPU": 8.0}, **names}


NODES = sorted_nodes([listed(10), listed(2), listed(3, alive=False), listed(1)])


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("node[08-10,3],login", "node08 node09 node10 node3 login"),
        (["r[1-2]n[1,3]-ib", "10.0.0.[9-10] x"], "r1n1-ib r1n3-ib r2n1-ib r2n3-ib 10.0.0.9 10.0.0.10 x"),
    ],
)
def test_slurms_lists_are_expanded(given, names):
    assert Options().updated({"nodes": given}).nodes == tuple(names.split())


@pytest.mark.parametrize(
    "bad", ["n[1-", "n]", "n[a-b]", "n[]", "n[4-1]", "n[0-999999999]", "[0-999]" * 2, "", 7]
)
def test_a_bad_list_is_refused(bad):
    with pytest.raises(InputError, match="node"):
        Options().updated({"nodes": bad})


def test_the_order_of_nodes_does_not_depend_on_rays():
    entries = [listed(number) for number in range(1, 13)]
    random.Random(1).shuffle(entries)
    assert [node.address for node in sorted_nodes(entries)] == [f"10.0.0.{number}" for number in range(1, 13)]


@pytest.mark.parametrize(
    ("wanted", "excluded", "numbers"),
    [
        ([], [], [1, 2, 10]),
        (["gpu10", "10.0.0.1"], [], [1, 10]),
        (["id98", "GPU1.example.org"], ["gpu1"], [2]),
        ([], ["gpu1", "gpu3"], [2, 10]),
    ],
)
def test_nodes_go_by_name_address_or_id(wanted, excluded, numbers):
    check_names(NODES, wanted, excluded)
    assert [node.address for node in allowed_nodes(NODES, wanted, excluded)] == [
        f"10.0.0.{n}" for n in numbers
    ]


@pytest.mark.parametrize("name", ["gpu3", "gpu", "10.0.0.7"])
def test_an_unknown_or_dead_node_is_refused(name):
    with pytest.raises(InputError, match=f"^--nodes: no live node is called {name}. The cluster has gpu1.ex"):
        check_names(NODES, [name], [])


def test_on_amd_a_mask_that_ray_ignores_still_decides_the_ordinal():
    assert device_ordinal(6, {CUDA: "4,6"}, HIP) == 1
    assert device_ordinal("6", {HIP: "6,7", CUDA: "0"}, HIP) == 0
    assert device_ordinal("6", {ROCR: "4,6", CUDA: "0,1"}, ROCR) == 1
    with pytest.raises(InputError, match=f"GPU 0, which {CUDA}=4,6 hides .* start Ray with {HIP}=4,6"):
        device_ordinal(0, {CUDA: "4,6"}, HIP)


def test_resizing_does_not_drop_the_faulty_calls_that_were_asked_for():
    faulty, sound = (load(TRACES / name / "logs")._plan for name in ("fault_missing", "ddp"))
    options = Options(include_faulty=True, ranks=2)
    with pytest.raises(InputError, match="--ranks would drop the faulty calls"):
        apply_options(faulty, options)
    assert len(apply_options(sound, options).ranks) == 2
    assert apply_options(faulty, options.updated({"ranks": 4})).group_calls == faulty.group_calls


@pytest.mark.parametrize("start", [replay, Session])
def test_a_log_without_calls_is_refused(start):
    with pytest.raises(InputError, match="NCCL_DEBUG"):
        start(TRACES.parent / "failures/captured/oom_a/logs")
