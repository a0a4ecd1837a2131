"""A dump, a trace or a recording that is cut short or foreign gives a clear error."""

import pickle

import pytest

from rayreplay.api.trace import load
from rayreplay.errors import InputError
from rayreplay.readers.fragments import merge
from rayreplay.readers.read import FORMATS, read
from rayreplay.readers.sources import expand
from tests import TRACES
from tests.fuzzing import originals
from tests.jobs import FORMS

KINDS = ("dump", "JSON dump", "profile", "execution trace", *FORMS)


@pytest.mark.parametrize("kind", KINDS)
def test_files_can_be_parsed_in_other_processes(tmp_path, kind):
    sources = expand(paths := originals(tmp_path, kind))
    format = next(format for format in FORMATS if format.recognises(sources[0].head()))
    merged = merge([pickle.loads(pickle.dumps(format.parse(source))) for source in sources])
    assert merged == read(paths)


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_named(tmp_path, kind):
    path = originals(tmp_path, kind)[1]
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
