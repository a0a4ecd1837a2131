"""A later Ray, without the private parts that rayreplay uses. None of these starts a process."""

import sys

import pytest
import ray
from ray._private import ray_constants, services, worker
from ray._private.node import Node

from rayreplay.cluster import internals
from rayreplay.cluster.connection import Connection
from rayreplay.errors import ReplayError


@pytest.fixture(autouse=True)
def _no_ray_starts(monkeypatch):
    def init(**_):
        raise RuntimeError("init was reached")

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda **_: None)


@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [
        (ray_constants, "ENABLE_RAY_CLUSTER", "stays on loopback"),
        (Node, "start_api_server", "stays on loopback"),
        (ray._raylet, "AuthenticationTokenLoader", "stays on loopback"),
        (Node, "start_monitor", "init was reached"),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "init was reached"),
    ],
)
def test_a_head_is_started_only_if_it_will_be_quiet(owner, name, words, monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delattr(owner, name)
    before = dict(vars(Node)), dict(vars(ray_constants))
    with pytest.raises(ReplayError, match=words):
        Connection.acquire("local", workers=1)
    assert (dict(vars(Node)), dict(vars(ray_constants))) == before


def test_the_other_uses_name_a_way_around_or_do_without(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.delattr(services, "find_bootstrap_address")
    with pytest.raises(ReplayError, match="Give --address"):
        Connection.acquire(None, workers=1)
    monkeypatch.setitem(sys.modules, "ray._private.accelerators", None)
    with pytest.raises(ReplayError, match=r"other GPUs with Ray .* upgrade rayreplay"):
        internals.node_mask()
    monkeypatch.delattr(worker, "_global_node")
    assert not internals.started_here()
