"""A Ray that lacks the private names that rayreplay uses. None of these tests starts a process."""

import sys
from unittest import mock

import pytest
import ray
from ray._private import ray_constants, services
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
        (ray._raylet, "AuthenticationTokenLoader", "init was reached"),
        (Node, "start_monitor", "init was reached"),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", "init was reached"),
    ],
)
def test_a_head_is_started_only_if_it_will_stay_on_loopback(owner, name, words, monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.delattr(owner, name, raising=False)  # an old Ray lacks some already
    before = dict(vars(Node)), dict(vars(ray_constants))
    with pytest.raises(ReplayError, match=words):
        Connection.acquire("local", workers=1)
    assert (dict(vars(Node)), dict(vars(ray_constants))) == before


def test_if_no_local_cluster_can_be_looked_for_a_private_ray_starts_with_a_note(monkeypatch, caplog):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.delattr(services, "find_bootstrap_address")
    with pytest.raises(ReplayError, match="cannot start Ray: init was reached"):
        Connection.acquire(None, workers=1)
    assert "--address auto" in caplog.text


def test_a_cluster_is_joined_without_any_private_name(monkeypatch, caplog):
    for module in ("accelerators", "node", "ray_constants", "services", "worker"):
        monkeypatch.setitem(sys.modules, f"ray._private.{module}", None)
    monkeypatch.setattr(ray, "init", lambda **_: None)
    monkeypatch.setattr(ray, "get_runtime_context", mock.Mock())
    connection = Connection.acquire("auto", workers=1)
    connection.release()
    assert not connection.alone
    assert "Peer-to-peer transfers may be slow or fail" in caplog.text
    assert internals.node_mask() is None
