"""Keeps every Ray that the tests start on loopback and out of the home folder, and shares one of them."""

import gc
import os
import signal

import pytest

# Ray reads this when it is imported. Despite the name it means loopback only, on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Never join a cluster that the developer happens to have.
os.environ["RAY_ADDRESS"] = "local"


def pytest_collection_finish():
    gc.freeze()  # or every full collection searches all the modules and tests again


@pytest.fixture(scope="session")
def _shared_cluster():
    from tests.clusters import LocalCluster

    with LocalCluster(dashboard=True) as started:
        yield started


@pytest.fixture
def cluster(_shared_cluster, monkeypatch):
    """A running Ray with one node and no GPU, which replays in this process and in its children join."""
    _shared_cluster.point_at(monkeypatch)
    return _shared_cluster


@pytest.fixture
def ctrl_c():
    """Make SIGINT work here and in children: a shell has it ignored in whatever it runs in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
