"""A log replays on a private Ray and on a joined one. .ci/oldest runs these on the oldest versions too."""

import json

import pytest
import ray

from tests import TRACES
from tests.clusters import rayreplay

pytestmark = pytest.mark.ray


def replay_log(out, *flags):
    """Replay the log of a real job, and return the ids of the nodes that it ran on."""
    done = rayreplay("run", TRACES / "ddp" / "logs", "--backend", "cpu", "--json", "--out", out, *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["ranks"], report["failed"], report["skipped"]) == (4, 0, 0)
    assert report["executed"] == report["group_calls"] > 0
    assert "note: cannot" not in done.stderr  # this Ray has every private name that rayreplay uses
    assert "Traceback" not in done.stderr
    return {rank["node"] for rank in json.loads((out / "run.json").read_text())["placement"]}


def test_a_log_replays_on_a_private_ray(tmp_path):
    assert len(replay_log(tmp_path / "out", "--address", "local")) == 1


def test_a_log_replays_on_a_joined_ray(cluster, tmp_path):
    nodes = replay_log(tmp_path / "out", "--address", cluster.address)
    with cluster.joined():
        assert nodes == {node["NodeID"] for node in ray.nodes()}
