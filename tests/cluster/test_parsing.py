"""`check --address`: the nodes of a cluster parse the input."""

import pytest

from rayreplay.cluster.parsing import RayWorkers
from rayreplay.readers import fragments
from rayreplay.readers.read import read
from rayreplay.readers.text import lines
from tests import TRACES
from tests.clusters import NOTICES_LOST_NODES, ManyNodes

pytestmark = pytest.mark.ray


def test_a_cluster_reads_the_same_although_a_node_is_lost(monkeypatch, capsys):
    inputs = [TRACES.parent / "failures" / "captured" / "gpu_stuck_a"]
    alone = read(inputs)
    monkeypatch.setattr(lines, "PART_BYTES", 20_011)
    monkeypatch.setattr(fragments, "_BATCH_FILES", 3)
    parts_left = []
    with ManyNodes(NOTICES_LOST_NODES) as cluster:
        cluster.add_node()
        cluster.add_node()
        cluster.point_at(monkeypatch)

        def kill_once(stage, done, total):
            if stage == "Reading logs" and done and not parts_left and cluster.kill_parsing_node():
                parts_left.append(total - done)

        assert read(inputs, RayWorkers(cluster.address, kill_once)) == alone
    assert parts_left[0] > 0
    assert capsys.readouterr().out == ""
