"""The graph algorithms, against reachability worked out by brute force."""

import subprocess
import sys

import numpy as np
import pytest

from rayreplay.columns.graph import components, condense, cycles, reachable
from tests import TRACES


def random_graph(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 25))
    return size, *rng.integers(size, size=(2, rng.integers(0, 2 * size)))


def paths(size, before, after):
    found = np.zeros((size, size), bool)
    found[before, after] = True
    for middle in range(size):
        found |= found[:, [middle]] & found[[middle]]
    return found


def together(labels):
    return labels[:, None] == labels


@pytest.mark.parametrize("seed", range(40))
def test_components_cycles_and_levels(seed):
    size, before, after = random_graph(seed)
    path, itself = paths(size, before, after), np.eye(size, dtype=bool)
    mutual = (path & path.T) | itself
    linked = paths(size, np.append(before, after), np.append(after, before)) | itself
    assert (together(components(size, before, after)) == linked).all()
    assert (reachable(size, before, after, np.array([0])) == (path | itself)[0]).all()

    component, level = condense(size, before, after)
    assert (together(component) == mutual).all()
    for node in range(size):
        assert level[node] == 1 + level[path[:, node] & ~mutual[node]].max(initial=-1)

    cycle = cycles(size, before, after)
    assert ((cycle >= 0) == path.diagonal()).all()
    assert (together(cycle) == mutual)[cycle >= 0].all()


def test_a_chain_deeper_than_the_interpreters_stack():
    later = np.arange(1, 20_000)
    assert condense(20_000, later, later - 1)[1][0] == 19_999


@pytest.mark.parametrize("seed", range(5))
def test_a_graph_that_is_large_enough_for_scipy(seed):
    size = 400
    # Rings of four, so that no node can be dropped as a dead end, and some edges between them.
    nodes = np.arange(size)
    extra = np.random.default_rng(seed).integers(size, size=(2, 110))
    before, after = np.append(nodes, extra[0]), np.append(nodes // 4 * 4 + (nodes + 1) % 4, extra[1])
    path = paths(size, before, after)
    lowest = (path & path.T).argmax(axis=1)
    assert (cycles(size, before, after) == lowest).all()
    assert (condense(size, before, after)[0] == lowest).all()


def test_the_examples_are_checked_without_importing_scipy():
    script = (
        "import sys, rayreplay\nfor path in sys.argv[1:]: rayreplay.load(path)\nprint('scipy' in sys.modules)"
    )
    logs = [TRACES / "ddp/logs", TRACES / "fsdp_tp/logs", *TRACES.glob("fault_*/logs")]
    assert subprocess.check_output([sys.executable, "-c", script, *logs], text=True, timeout=120) == "False\n"
