"""Sources are parsed one by one, and one merge joins them, whatever their formats."""

import dataclasses
import gzip
import pickle

import pytest

from rayreplay.columns.tables import make_table, replace
from rayreplay.model.events import EVENTS
from rayreplay.readers import read as reading
from rayreplay.readers import text
from rayreplay.readers.fragments import Format, Fragment, events_only, merge, parse
from rayreplay.readers.sources import expand
from rayreplay.readers.workers import Workers
from tests.jobs import DIALECTS, generate, log_text
from tests.log_lines import call, column, init, traced, warnings


def parse_kernel_log(source):
    with source.open() as stream:
        lines = stream.read().decode().splitlines()
    columns = {"kind": ["xid"] * len(lines), "text": lines, "file": [source.name] * len(lines)}
    return Fragment(format=KERNEL_LOG, calls=None, events=make_table(EVENTS, columns))


KERNEL_LOG = Format(
    name="kernel log", recognises=lambda head: b"NVRM" in head, parse=parse_kernel_log, combine=events_only
)


def write(folder, **files):
    for name, content in files.items():
        (folder / name).write_text(content)
    return expand([folder / name for name in files])


def warning(words, who="n1:41:41 [0]"):
    return f"[2026-01-05 10:00:00] {who} init.cc:80 NCCL WARN {words}\n"


@pytest.mark.parametrize("dialect", ["nccl-2.29-call", "rccl-2.27-no-init"])
def test_files_parsed_apart_and_pickled_read_as_they_do_together(tmp_path, dialect):
    lines = log_text(generate(1, data=2, tensor=2, pipeline=2), DIALECTS[dialect]).splitlines(keepends=True)
    files = {f"part{n}": "".join(lines[n * 100 : n * 100 + 100]) + warning(n) for n in range(4)}
    sources = write(tmp_path, noise="epoch 1\n", **files, cut=call()[:90])
    merged = merge([pickle.loads(pickle.dumps(text.FORMAT.parse(source))) for source in sources])
    assert merged == reading.read([source.name for source in sources])
    assert len(merged.calls) > 100
    assert column(warnings(merged), "text") == ["0", "1", "2", "3"]


def combine_with_ranks(fragments):
    """Like a dump, this format states its ranks, so its calls are kept beside those of a log."""
    logs = text.combine(fragments)
    return dataclasses.replace(logs, handles=replace(logs.handles, rank=[0] * len(logs.handles)))


def test_row_numbers_move_with_their_rows_when_formats_are_joined(tmp_path):
    split = init(comm="0x77", nranks=2, api="ncclCommSplit", fields="parent 0x55aa10 color 0 key 0")
    grouped = [traced("ncclGroupStart()"), call(), call(comm="0x77", nranks=2), traced("ncclGroupEnd()")]
    log = "".join([init(), split, *grouped, call()[:-30] + "\n", warning("no")])
    first, second = (
        text.FORMAT.parse(source) for source in write(tmp_path, a=log, b=log.replace("n1", "n2"))
    )
    other_format = dataclasses.replace(text.FORMAT, name="another", combine=combine_with_ranks)
    logs = merge([first, dataclasses.replace(second, format=other_format)])
    assert column(logs.processes, "host") == ["n1", "n2"]
    assert column(logs.handles, "process") == [0, 0, 1, 1]
    assert column(logs.handles, "parent") == [None, 0, None, 2]
    assert column(logs.calls, "handle") == [0, 1, 2, 3]
    assert column(logs.calls, "file") == [str(tmp_path / name) for name in "aabb"]
    one, also_one, two, also_two = column(logs.calls, "group")
    assert one == also_one != two == also_two
    assert (column(logs.losses, "before"), column(logs.losses, "process")) == ([2, 4], [0, 1])
    assert column(warnings(logs), "process") == [0, 1]
    assert [finding.rule for finding in logs.findings] == ["torn-lines"] * 2


def test_events_of_several_formats_are_in_the_order_of_the_input(tmp_path):
    a, b, c = write(tmp_path, a=call() + warning("one"), b="NVRM: Xid 79\n", c=warning("two"))
    logs = merge([text.FORMAT.parse(a), KERNEL_LOG.parse(b), text.FORMAT.parse(c)])
    said = logs.events.filter(logs.events["text"].is_valid())
    assert column(said, "text") == ["one", "NVRM: Xid 79", "two"]
    assert column(said, "process") == [0, None, 0]
    assert len(logs.calls) == 1


def test_a_log_without_calls_keeps_its_events_and_handles(tmp_path):
    (source,) = write(tmp_path, log=init() + warning("no route"))
    logs = reading.read([source.name])
    assert (len(logs.calls), len(logs.handles), column(warnings(logs), "text")) == (0, 1, ["no route"])
    assert "but not its COLL lines" in logs.why_no_calls


def test_a_broken_archive_is_known_from_its_fragment(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(call().encode())[:-4])
    elsewhere = pickle.loads(pickle.dumps(expand([tmp_path / "log.gz"])))
    (fragment,) = pickle.loads(pickle.dumps(parse(text.FORMAT, elsewhere, Workers())))
    assert list(fragment.broken) == [str(tmp_path / "log.gz")]


def test_a_format_needs_only_to_be_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "FORMATS", [KERNEL_LOG, *reading.FORMATS])
    kernel, log = write(tmp_path, kernel="NVRM: Xid 79\n", log=call())
    logs = reading.read([kernel.name, log.name])
    assert len(logs.calls) == 1
    assert "xid" in column(logs.events, "kind")
