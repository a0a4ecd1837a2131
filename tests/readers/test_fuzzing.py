"""A short run of tests/fuzzing.py for each kind of input."""

import re

import pytest

from rayreplay.api.trace import load
from rayreplay.errors import InputError
from tests.fuzzing import KINDS, damaged_inputs, originals, use


@pytest.mark.parametrize("kind", KINDS)
def test_damage_gives_a_result_or_a_clear_error(tmp_path, kind):
    read = 0
    for _, paths in damaged_inputs(tmp_path, kind, range(60)):
        if (read := read + use(paths)) == 4:
            break
    assert read == 4  # so that the damage reaches the code behind the parser


def test_a_converted_log_whose_lines_show_more_ranks_than_it_lists_is_refused(tmp_path):
    [path] = originals(tmp_path, "converted log")
    path.write_text(re.sub(r":\d+:\d+( \[0\] NCCL INFO AllReduce)", r":9:9\1", path.read_text(), count=1))
    with pytest.raises(InputError, match=r"job\.log is damaged"):
        load(path)
