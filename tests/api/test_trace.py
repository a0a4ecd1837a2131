"""`load` and `Trace`."""

import pyarrow.compute as pc
import pytest

import rayreplay
from rayreplay.api.trace import load
from rayreplay.errors import InputError
from tests import TRACES

LOGS = TRACES / "fsdp_tp" / "logs"


def test_a_folder_a_glob_a_list_and_several_arguments_are_the_same():
    files = sorted(LOGS.iterdir())
    first, *others = load(LOGS), load(f"{LOGS}/*.log"), load(files), load(*files), load(iter(files))
    assert all(other.tasks == first.tasks for other in others)


@pytest.mark.parametrize("source", [[], 3, None, b"job.log", {"rank": [0]}, [LOGS, 3]])
def test_anything_else_is_an_input_error(source):
    with pytest.raises(InputError, match="load"):
        load(source)


def test_a_table_is_loaded_alone():
    with pytest.raises(InputError, match="together with other inputs"):
        load(load(LOGS).tasks, LOGS)


def test_a_trace_shows_its_size_and_has_few_public_names():
    trace = load(LOGS)
    assert repr(trace) == "<Trace: 4 ranks, 5 communicators, 228 tasks, 111 group calls; 0 findings>"
    public = {name for name in dir(trace) if not name.startswith("_")}
    assert public == {
        "tasks",
        "communicators",
        "group_calls",
        "findings",
        "verdict",
        "runs",
        "events",
        "save",
    }


def test_a_notebook_shows_findings_with_names_as_text(tmp_path):
    path = tmp_path / "<img src=x>.log"
    path.write_bytes((TRACES / "fault_count" / "logs" / "job.log").read_bytes())
    page = load(path)._repr_html_()
    assert "mismatch" in page and "AllReduce" in page
    assert "&lt;img src=x&gt;" in page and "<img" not in page


def test_a_finding_survives_to_dict_and_from_dict_with_or_without_its_rule():
    finding = load(TRACES / "fault_count" / "logs").findings[0]
    stored = finding.to_dict()
    assert type(finding).from_dict(stored).to_dict() == stored
    del stored["rule"]
    assert type(finding).from_dict(stored).to_dict() == stored | {"rule": "unknown"}


@pytest.mark.parametrize("name", ["edited.parquet", "edited.log"])
def test_an_edited_trace_is_saved_and_replaces_a_file_only_on_request(tmp_path, name):
    tasks = rayreplay.load(TRACES / "ddp" / "logs").tasks
    edited = rayreplay.load(tasks.filter(pc.equal(tasks["func"].cast("string"), "AllReduce")))
    edited.save(tmp_path / name)
    columns = ["rank", "func", "count", "call"]
    assert 0 < len(edited.tasks) < len(tasks)
    assert rayreplay.load(tmp_path / name).tasks.select(columns) == edited.tasks.select(columns)
    with pytest.raises(rayreplay.InputError, match="exists"):
        edited.save(tmp_path / name)
    edited.save(tmp_path / name, force=True)
