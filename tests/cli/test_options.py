"""The options of a replay: what Python may pass, what run.json stores, and what `--resume` may change."""

import enum
import json
import re
from collections import Counter
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from rayreplay.api.session import replay
from rayreplay.errors import InputError
from rayreplay.experiments.resume import resumed_options, stored_options
from rayreplay.model.options import OPTIONS, CallRange, Options


class Choice(str, enum.Enum):
    OVERLAP = "overlap"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("repeat", np.int16(3), 3),
        ("repeat", enum.IntEnum("Number", "ONE TWO").TWO, 2),
        ("repeat", None, 1),
        ("validate", 0, False),
        ("graph", np.int64(1), True),
        ("timeout", 5, 5.0),
        ("timeout", np.float32(0.5), 0.5),
        ("timeout", Fraction(1, 4), 0.25),
        ("mode", np.str_("overlap"), "overlap"),
        ("mode", Choice.OVERLAP, "overlap"),
        ("library", Path("/opt/librccl.so"), "/opt/librccl.so"),
        ("max_bytes", "64M", 64 << 20),
        ("min_size", np.uint64(0), 0),
        ("calls", np.int64(-1), (-1,)),
        ("calls", np.array([3, 1]), (3, 1)),
        ("calls", [np.int32(3), 1], (3, 1)),
        ("calls", pa.chunked_array([[3], [1]]), (3, 1)),
        ("calls", range(2), (0, 1)),
        ("calls", Counter([4, 4]), (4,)),
        ("calls", slice(np.int64(2), None), CallRange(2, None, None)),
        ("communicator", {2}, (2,)),
        ("collective", "AllReduce", ("AllReduce",)),
        ("collective", pa.array(["Send", "Recv"]).dictionary_encode(), ("Send", "Recv")),
        ("env", {"NCCL_MIN_NCHANNELS": 4}, {"NCCL_MIN_NCHANNELS": "4"}),
    ],
)
def test_python_values_become_plain_ones(name, value, expected):
    held = getattr(Options(repeat=7).updated({name: value}), name)
    assert (held, type(held)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"repeats": 2}, "did you mean 'repeat'"),
        ({"run": 2}, "pass it to rayreplay.load"),
        ({"burst": 2}, "there is no option 'burst'"),
        ({"repeat": 2.5}, "repeat must be a whole number from 1 to 2,147,483,647, not 2.5"),
        ({"repeat": True}, "whole number"),
        ({"ranks": 2**31}, "whole number"),
        ({"warmup": -1}, "whole number from 0"),
        ({"timeout": float("inf")}, "seconds above 0"),
        ({"timeout": 0}, "seconds above 0"),
        ({"mode": "fast"}, "one of lockstep, overlap"),
        ({"validate": "no"}, "True or False"),
        ({"validate": np.array([1, 0])}, "True or False"),
        ({"library": ""}, "not empty"),
        ({"max_size": "large"}, "is not a size"),
        ({"calls": "1:2"}, "whole number"),
        ({"calls": np.array([True, False])}, "whole number"),
        ({"calls": pa.array([1, None])}, "whole number"),
        ({"calls": slice(5, 0, -1)}, "runs forwards"),
        ({"env": ["A=1"]}, "a dict"),
        ({"env": {"A=B": 1}}, "cannot be set"),
    ],
)
def test_python_options_are_checked(given, message):
    with pytest.raises(InputError, match=message):
        Options().updated(given)


def test_the_docstring_of_replay_names_every_option_and_those_that_are_fixed():
    free, fixed = (
        set(re.findall(r"`(\w+)`", part)) & set(OPTIONS) for part in replay.__doc__.split("on what")
    )
    assert fixed == {name for name, option in OPTIONS.items() if option.fixed}
    assert free == set(OPTIONS) - fixed


def earlier_run(**given):
    stored = stored_options(Options().updated(given))
    assert json.loads(json.dumps(stored)) == stored
    return SimpleNamespace(options=stored, backend="cpu")


@pytest.mark.parametrize(
    ("calls", "stored"), [(slice(2, None), {"start": 2, "stop": None, "step": None}), ((1, 5), [1, 5])]
)
def test_options_come_back_from_a_stored_run(calls, stored):
    given = {"calls": calls, "collective": "AllReduce", "max_bytes": "1M", "env": {"NCCL_ALGO": "Ring"}}
    given |= {"barrier": "ray", "validate": False}
    earlier = earlier_run(**given, address="head:6379")
    assert earlier.options["calls"] == stored
    assert resumed_options(earlier, {}) == Options(backend="cpu").updated(given)


def test_resuming_changes_only_what_does_not_affect_the_measurement():
    earlier = earlier_run(repeat=2, env={"NCCL_ALGO": "Ring"})
    options = resumed_options(earlier, {"repeat": 2, "backend": "auto", "timeout": 9, "strict": True})
    assert (options.repeat, options.backend, options.timeout, options.strict) == (2, "cpu", 9, True)
    for given, flag in [
        ({"repeat": 3}, "--repeat"),
        ({"validate": False}, "--no-validate"),
        ({"backend": "gpu"}, "--backend"),
        ({"env": {"NCCL_ALGO": "Tree"}}, "--env"),
        ({"env": {"NCCL_PROTO": "LL"}}, "--env"),
    ]:
        with pytest.raises(InputError, match=f"{flag} differs"):
            resumed_options(earlier, given)


def test_a_secret_variable_is_not_stored_and_must_be_given_again():
    earlier = earlier_run(env={"TOKEN": "hunter2", "NCCL_ALGO": "Ring"})
    assert earlier.options["env"] == {"TOKEN": None, "NCCL_ALGO": "Ring"}
    with pytest.raises(InputError, match="the run set TOKEN"):
        resumed_options(earlier, {})
    assert resumed_options(earlier, {"env": {"TOKEN": "new"}}).env == {"TOKEN": "new", "NCCL_ALGO": "Ring"}
