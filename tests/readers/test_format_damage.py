"""Whatever is done to a dump, a trace or a recording, the outcome is a result or a clear error."""

import copy
import gzip
import json
import pickle
import random
import re

import pytest

from rayreplay.api.trace import load
from rayreplay.errors import InputError
from rayreplay.readers.fragments import merge
from rayreplay.readers.read import FORMATS, read
from rayreplay.readers.sources import expand
from tests import TRACES
from tests.jobs import FORMS, generate, job_processes

KINDS = ("pickle", "json", "kineto", *FORMS)
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    7,
    2**31,
    2**70,
    1.5,
    "",
    "x",
    "[]",
    "[0, 0]",
    "\ud800",
    [],
    [[]],
    [1],
    {},
]


def originals(folder, kind):
    """Writes a healthy job's files, and returns their paths."""
    if kind in FORMS:
        processes = job_processes(generate(0, data=2, tensor=2, steps=1))
        for process in processes:
            process.call("AllToAllv", 0x1000, 0, array=[(1,) * 4, range(4)] * 2)
            process.call("AllReduce", 0x1000, 8)
        return [process.write(folder, kind) for process in processes]
    paths = [folder / f"rank_{rank}" for rank in range(4)]
    for path in paths:
        if kind == "kineto":
            trace = json.loads(
                gzip.decompress((TRACES / f"pipe_moe/kineto/{path.name}.json.gz").read_bytes())
            )
            events = [event for event in trace["traceEvents"] if re.match("nccl|record_param", event["name"])]
            path.write_text(json.dumps({"distributedInfo": trace["distributedInfo"], "traceEvents": events}))
        else:
            data = (TRACES / "pipe_moe" / "flight_recorder" / path.name).read_bytes()
            path.write_bytes(data if kind == "pickle" else json.dumps(pickle.loads(data)).encode())
    return paths


def damage(data, kind, rng):
    if kind in ("json", "kineto") and rng.random() < 0.8:
        top = json.loads(data)
        for _ in range(rng.randrange(1, 4)):
            holder, key = top, rng.choice([*top, list(top)[-1]])
            while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9:
                holder = holder[key]
                key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
        return json.dumps(top).encode()
    changed = bytearray(data)
    for _ in range(rng.randrange(1, 6)):
        changed[rng.randrange(len(data))] = rng.choice([0, 1, 2, 255, *b"0179-", rng.randrange(256)])
    return changed


@pytest.mark.parametrize("kind", KINDS)
def test_fuzzing_yields_only_results_or_clean_errors(tmp_path, kind):
    rng, paths, outcomes = random.Random(kind), originals(tmp_path, kind), set()
    for _ in range(40):
        path = rng.choice(paths)
        data = path.read_bytes()
        path.write_bytes(damage(data, kind, rng))
        try:
            outcomes.add(len(load(paths).tasks) > 0)
        except InputError as error:
            assert str(tmp_path) in str(error)
            outcomes.add("refused")
        path.write_bytes(data)
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("kind", KINDS)
def test_files_can_be_parsed_in_other_processes(tmp_path, kind):
    sources = expand(paths := originals(tmp_path, kind))
    format = next(format for format in FORMATS if format.recognises(sources[0].head()))
    merged = merge([pickle.loads(pickle.dumps(format.parse(source))) for source in sources])
    assert merged == read(paths)


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_named(tmp_path, kind):
    path = originals(tmp_path, kind)[2]
    data = path.read_bytes()
    for lost in (30, 170, len(data) // 2 + 1):
        path.write_bytes(data[:-lost])
        with pytest.raises(InputError, match=rf"{path.name}.*cut short"):
            load(tmp_path)


@pytest.mark.parametrize(
    "content",
    [pickle.dumps([1, 2]), pickle.dumps({"weights": [1.0]}), b'{"entries": ' + b"[" * 100_000],
    ids=["list", "checkpoint", "nested"],
)
def test_a_foreign_file_is_named(tmp_path, content):
    (tmp_path / "thing_0").write_bytes(content)
    with pytest.raises(InputError, match="thing_0: cannot be read as"):
        load(tmp_path / "thing_0")


def test_calls_that_two_formats_hold_are_taken_once():
    both = load(TRACES / "ddp" / "kineto", TRACES / "ddp" / "flight_recorder")
    assert len(both.tasks) == len(load(TRACES / "ddp" / "kineto").tasks)
    assert "source-of-calls" in {finding.rule for finding in both.findings}
