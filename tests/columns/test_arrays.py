import numpy as np
import pyarrow as pa
import pytest

from rayreplay.columns.arrays import distinct, hash_runs, sort_order, starts_within
from rayreplay.columns.grouped import label_rows, number_within
from rayreplay.columns.tables import list_column, list_values


@pytest.mark.parametrize("scale", [1, 2**20, 2**60])
def test_keys_of_any_width_sort_stably(scale):
    keys = np.random.default_rng(0).integers(4, size=100) * scale
    assert sort_order(keys).tolist() == sorted(range(100), key=keys.__getitem__)


@pytest.mark.parametrize("values", [[1, 2, 2, 0, 1], [7, 3] * 40])
def test_distinct_values_are_sorted(values):
    assert distinct(np.array(values)).tolist() == sorted(set(values))


def test_runs_hash_alike_only_with_the_same_values_in_the_same_order():
    starts, lengths, hashes = hash_runs(
        np.repeat([4, 5, 9], 2), np.array([10, 20, 20, 10, 10, 20], np.uint64)
    )
    assert (starts.tolist(), lengths.tolist()) == ([0, 2, 4], [2, 2, 2])
    assert hashes[0] == hashes[2] != hashes[1]


def test_values_are_numbered_by_first_use_under_each_key():
    streams = pa.chunked_array([[9, 5, None], [9, 5]])
    assert number_within(streams, np.array([0, 0, 0, 0, 1])).tolist() == [0, 1, -1, 0, 0]


def test_equal_rows_get_one_label():
    labels, first = label_rows(pa.table({"a": [2, 1, 2, 2], "b": [0, 0, 1, 0]}), ["a", "b"])
    assert (labels.tolist(), first.tolist()) == ([1, 0, 2, 1], [1, 0, 2])


def test_lists_are_taken_apart_and_put_together():
    table = pa.table({"counts": [[4, 2], None, [5, 1]]})
    values, lengths = list_values(table, "counts")
    assert list_column(starts_within(values, lengths), lengths).to_pylist() == [[0, 4], None, [0, 5]]
