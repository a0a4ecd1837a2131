"""A short run of tests/fuzzing.py for each kind of input."""

import pytest

from tests.fuzzing import KINDS, damaged_inputs, use


@pytest.mark.parametrize("kind", KINDS)
def test_damage_gives_a_result_or_a_clear_error(tmp_path, kind):
    read = 0
    for _, paths in damaged_inputs(tmp_path, kind, range(60)):
        if (read := read + use(paths)) == 4:
            break
    assert read == 4  # so that the damage reaches the code behind the parser
