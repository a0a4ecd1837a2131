import numpy as np
import pyarrow as pa
import pytest

from rayreplay.columns.tables import array, make_table, take_rows
from rayreplay.model.logs import CALLS, HANDLES


@pytest.mark.parametrize("rows", [3, 100_000])
@pytest.mark.parametrize("schema", [CALLS, HANDLES], ids=["calls", "handles"])
def test_columns_that_are_left_out_are_sound_nulls(schema, rows):
    required = {field.name: np.arange(rows) % 2 for field in schema if not field.nullable}
    table = make_table(schema, required)
    table.validate(full=True)
    assert {name for name in schema.names if table[name].null_count < rows} == required.keys()
    assert set(array(pa.concat_tables([table, table]), "line")) == {-1}
    for picked in (np.array([2, 1]), np.ones(rows + 1, int)):
        assert take_rows(table, picked)[-2:].to_pylist() == table.take(picked)[-2:].to_pylist()
