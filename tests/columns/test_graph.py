"""The graph algorithms, against reachability worked out by brute force."""

import numpy as np
import pytest

from rayreplay.columns.arrays import sort_order
from rayreplay.columns.graph import components, condense, cycles, reachable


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


@pytest.mark.parametrize("scale", [1, 2**20, 2**60])
def test_keys_of_any_width_sort_stably(scale):
    keys = np.random.default_rng(0).integers(4, size=100) * scale
    assert sort_order(keys).tolist() == sorted(range(100), key=keys.__getitem__)
