"""`rayreplay convert`: both formats read back as the same plan, and nothing is overwritten or leaked."""

import base64
import gzip
import json
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from rayreplay.api.trace import load
from rayreplay.cli import main
from rayreplay.errors import InputError
from rayreplay.identify import identify
from rayreplay.readers.read import read
from tests import TRACES
from tests.examples import CAPTURED, CASES, example
from tests.jobs import DIALECTS, generate, log_text, plant, process_logs
from tests.log_lines import call

DDP = TRACES / "ddp" / "logs" / "job.log"
VERSION_1 = Path(__file__).parent.parent / "data" / "trace_v1.parquet"
IN_TEXT = ["rank", "comm", "comm_rank", "func", "count", "datatype", "op", "root", "in_place", "stream"]
IN_TEXT += ["group", "operation", "call"]
both_formats = pytest.mark.parametrize("suffix", [".parquet", ".log"])


def convert(*arguments):
    return CliRunner().invoke(main, ["convert", *map(str, arguments)], catch_exceptions=False)


def converted(tmp_path, source, suffix, *options):
    output = tmp_path / f"converted{suffix}"
    result = convert(source, "-o", output, *options)
    assert result.exit_code == 0, result.stderr
    return output


def verdicts(trace):
    return [(each.rule, each.kind, each.severity, each.culprits, each.waiting) for each in trace.findings]


def assert_round_trip(tmp_path, source, suffix, *options):
    before = example(source) if TRACES in source.parents else load(source)
    after = load(converted(tmp_path, source, suffix, *options))
    assert after.tasks.select(IN_TEXT).to_pylist() == before.tasks.select(IN_TEXT).to_pylist()
    assert after.communicators["ranks"] == before.communicators["ranks"]
    columns = ["name", "step", "size_bytes", "skipped"]
    assert after.group_calls.select(columns).to_pylist() == before.group_calls.select(columns).to_pylist()
    assert verdicts(after) == verdicts(before)
    if suffix == ".parquet" and not options:
        assert after.tasks.to_pylist() == before.tasks.to_pylist()
        assert (after.communicators, after.findings) == (before.communicators, before.findings)
    return after


@both_formats
@pytest.mark.parametrize(
    "source",
    [
        *(f"{case}/logs" for case in ("all_ops", "fsdp_tp_coll_only", "pipeline_1f1b", "rccl_8_ranks")),
        *(f"fault_{case}/logs" for case in ("missing", "count", "order", "send")),
        "fault_order/flight_recorder",
        "ddp/kineto",
        "fsdp_tp/logs/*[01].log",
    ],
)
def test_examples_read_back_the_same(tmp_path, source, suffix):
    assert_round_trip(tmp_path, TRACES / source, suffix)


@both_formats
@pytest.mark.parametrize("name", ["nccl-2.12", "nccl-2.32", "nccl-2.22-call", "rccl-2.31"])
def test_generated_hangs_read_back_the_same(tmp_path, name, suffix):
    job = plant(generate(2, data=2, tensor=3, pipeline=2, native=DIALECTS[name].native), "missing", 2)
    (tmp_path / "job.log").write_text(log_text(job, DIALECTS[name], ranks_per_process=4))
    assert_round_trip(tmp_path, tmp_path / "job.log", suffix)


@both_formats
def test_a_guess_at_who_is_who_stays_a_guess(tmp_path, suffix):
    logs = process_logs(generate(1, data=3, pipeline=2), DIALECTS["nccl-2.26-no-init"])
    (tmp_path / "job.log").write_text("".join(logs[1:5]))
    assert identify(read([tmp_path / "job.log"])).guessed
    assert identify(read([converted(tmp_path, tmp_path / "job.log", suffix)])).guessed
    assert not identify(read([converted(tmp_path, DDP, suffix, "--force")])).guessed


def damaged_log(tmp_path):
    """A log with a torn record, a warning and a call that cannot be replayed, all with private names."""
    lines = log_text(generate(4, data=2, tensor=2), DIALECTS["nccl-2.28"]).splitlines()
    torn = [row for row, line in enumerate(lines) if "ReduceScatter:" in line][3]
    who = lines[torn].partition(" NCCL")[0]
    lines.append(lines[torn].replace("ReduceScatter", "PutSignal"))
    lines.append(f"{who} /home/secret/net.cc:9 NCCL WARN peer secretpeer at 10.1.2.3 is gone")
    lines[torn] = lines[torn][:-60]
    path = tmp_path / "secret project" / "secret.log"
    path.parent.mkdir()
    path.write_text("\n".join(lines).replace("node1", "secrethost") + "\n")
    return path


@both_formats
def test_damage_stays_damage(tmp_path, suffix):
    after = assert_round_trip(tmp_path, damaged_log(tmp_path), suffix)
    assert {"damaged", "unsupported"} <= {finding.kind for finding in after.findings}
    assert "error" not in {finding.severity for finding in after.findings}


def test_a_loss_stays_before_the_record_that_shares_its_line(tmp_path):
    lines = "".join(process_logs(generate(4, data=2, tensor=2), DIALECTS["nccl-2.28"])).splitlines(True)
    torn = next(row for row, line in enumerate(lines) if "Reduce:" in line)
    lines[torn] = lines[torn][:-90]
    (tmp_path / "job.log").write_text("".join(lines))
    after = assert_round_trip(tmp_path, tmp_path / "job.log", ".log")
    assert {finding.kind for finding in after.findings} == {"damaged"}


@both_formats
def test_a_converted_file_converts_again_and_may_be_compressed(tmp_path, suffix):
    packed = tmp_path / "packed.gz"
    packed.write_bytes(gzip.compress(converted(tmp_path, damaged_log(tmp_path), suffix).read_bytes()))
    assert_round_trip(tmp_path, packed, ".log" if suffix == ".parquet" else ".parquet", "--force")


def everything_in(path):
    if path.suffix == ".log":
        return path.read_text()
    table = pq.read_table(path)
    dictionaries = [c.dictionary.to_pylist() for col in table for c in col.chunks if hasattr(c, "dictionary")]
    metadata = json.loads(table.schema.metadata[b"rayreplay.trace"])
    metadata["tables"] = zlib.decompress(base64.b64decode(metadata["tables"]))
    return repr([table.to_pylist(), dictionaries, metadata, list(pq.read_metadata(path).metadata)])


@both_formats
def test_anonymize_leaves_no_name_pid_or_address(tmp_path, suffix):
    source = damaged_log(tmp_path)
    after = assert_round_trip(tmp_path, source, suffix, "--anonymize")
    content = everything_in(tmp_path / f"converted{suffix}")
    pids = {str(pid) for pid in load(source).tasks["pid"].to_pylist()}
    private = ["secret", "10.1.2.3", "0x55aa", "0x7f", tmp_path.name]
    assert [
        word
        for word in private + [f"{lead}{pid}" for pid in pids for lead in ('pid": ', ":")]
        if word in content
    ] == []
    assert set(after.tasks["host"].to_pylist()) == {"host1"}
    assert pids.isdisjoint(map(str, after.tasks["pid"].to_pylist()))


@both_formats
def test_anonymize_drops_the_name_of_an_unknown_function(tmp_path, suffix):
    (source := tmp_path / "job.log").write_text(call(nranks=1) + call("secretSum", nranks=1))
    assert "secretSum" in everything_in(converted(tmp_path, source, suffix))
    assert "secret" not in everything_in(converted(tmp_path, source, suffix, "--anonymize", "--force"))


def test_anonymize_drops_stacks_and_other_free_text(tmp_path):
    columns = {"rank": [0], "func": ["AllReduce"], "count": [8], "datatype": ["int8"]}
    private = {name: [f"secret {name}"] for name in ("stack", "algorithm", "file", "host", "note")}
    source = tmp_path / "by_hand.parquet"
    pq.write_table(pa.table(columns | private, metadata={"owner": "secret"}), source)
    assert "secret stack" in everything_in(converted(tmp_path, source, ".parquet"))
    assert "secret" not in everything_in(converted(tmp_path, source, ".parquet", "--anonymize", "--force"))


@both_formats
@pytest.mark.parametrize("calls", ["10:20", "-3:", "7"])
def test_a_window_holds_those_calls_with_their_groups(tmp_path, calls, suffix):
    source = TRACES / "pipe_moe" / "logs"
    window = load(converted(tmp_path, source, suffix, "--calls", calls))
    rows = {"10:20": slice(10, 20), "-3:": slice(-3, None), "7": slice(7, 8)}[calls]
    columns = ["name", "tasks", "size_bytes"]
    expected = example(source).group_calls.select(columns).to_pylist()[rows]
    assert sorted(map(str, window.group_calls.select(columns).to_pylist())) == sorted(map(str, expected))
    assert [each.rule for each in window.findings] == ["call-window"]
    assert "of a trace of 34" in window.findings[0].message


def test_a_window_never_blames_another_rank(tmp_path):
    source = TRACES / "fault_order" / "logs"
    total = len(load(source).group_calls)
    for number in range(total - 3, total):
        window = load(converted(tmp_path, source, ".parquet", "--calls", number, "--force"))
        assert {rank for each in window.findings for rank in each.culprits} <= {3}
    assert load(converted(tmp_path, source, ".log", "--calls", "-3:")).findings[0].culprits == (3,)


def test_a_window_at_the_end_is_widened_until_it_gives_the_verdict(tmp_path):
    counts = [[8] * 20, [8] * 20, [8] * 14 + [4] + [8] * 5]
    calls = [{"rank": rank, "count": count} for rank, own in enumerate(counts) for count in own]
    table = pa.Table.from_pylist([row | {"func": "AllReduce", "datatype": "int8"} for row in calls])
    pq.write_table(table, tmp_path / "job.parquet")
    result = convert(tmp_path / "job.parquet", "-o", tmp_path / "end.parquet", "--calls", "-2:")
    assert (result.exit_code, "so the file has calls 12:20" in result.stderr) == (0, True)
    assert load(tmp_path / "end.parquet").verdict.culprits == (2,)


def test_a_log_says_what_it_cannot_hold(tmp_path):
    counts = {"send_counts": [[1, 2], [3, 4]], "recv_counts": [[1, 3], [2, 4]], "recv_displs": [[9, 2], None]}
    columns = {"rank": [0, 1], "func": ["AllToAllv"] * 2, "count": [0, 0], "datatype": ["int8"] * 2}
    source = tmp_path / "by_hand.parquet"
    pq.write_table(pa.table(columns | counts | {"recorded_us": [5.0, 6.0]}), source)
    assert assert_round_trip(tmp_path, source, ".parquet").tasks["recv_displs"][0].as_py() == [9, 2]
    result = convert(source, "-o", tmp_path / "out.log")
    assert "without displacements" in " ".join(result.stderr.split())
    after = load(tmp_path / "out.log")
    assert after.tasks["recorded_us"].to_pylist() == [5.0] * 4 + [6.0] * 4
    assert after.group_calls["name"].to_pylist() == ["AllToAllv"]
    assert after.tasks["count"].to_pylist() == [1, 1, 2, 3, 3, 2, 4, 4]


def test_nothing_is_overwritten_unasked_and_never_the_input(tmp_path):
    source, link, other = tmp_path / "in" / "job.log", tmp_path / "link.log", tmp_path / "other.log"
    source.parent.mkdir()
    source.write_bytes(DDP.read_bytes())
    link.symlink_to(source)
    other.write_text("keep")
    for given, output in [(source, source), (source.parent, source), (source, link)]:
        result = convert(given, "-o", output, "--force")
        assert (result.exit_code, "is one of the inputs" in result.stderr) == (2, True)
    assert (convert(source, "-o", other).exit_code, other.read_text()) == (2, "keep")
    assert convert(source, "-o", other, "--force").exit_code == 0
    assert (len(load(other).tasks), source.read_bytes()) == (60, DDP.read_bytes())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "link.log", "other.log"]


def test_a_pipe_may_replace_a_file_but_a_redirected_file_may_not_replace_itself(tmp_path):
    output = tmp_path / "out.log"
    output.write_bytes(DDP.read_bytes())
    command = [sys.executable, "-m", "rayreplay", "convert", "-", "-o", output, "--force"]
    with output.open() as itself:
        assert subprocess.run(command, stdin=itself, timeout=120).returncode == 2
    faulty = (TRACES / "fault_count" / "logs" / "job.log").read_bytes()
    result = subprocess.run(command, input=faulty, capture_output=True, timeout=120)
    assert (result.returncode, len(load(output).tasks)) == (0, 52)
    assert b"[mismatch]" in result.stderr and b"draft" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["out.csv"], "end it in .parquet or .log"),
        (["no/such/folder.log"], "cannot write"),
        (["out.log", "--calls", "90:"], "has calls 0 to 14"),
        (["out.log", "--calls", "a:b"], "not a range of calls"),
    ],
)
def test_bad_usage_writes_nothing(tmp_path, arguments, error):
    result = convert(DDP, "-o", tmp_path / arguments[0], *arguments[1:])
    assert (result.exit_code, error in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_version_1_file_stays_readable():
    trace = load(VERSION_1)
    assert trace.communicators["ranks"].to_pylist()[0] == [0, 1, 2, 3]
    assert (len(trace.tasks), trace.findings[0].kind, trace.findings[0].culprits) == (52, "mismatch", (1,))
    assert trace.tasks.select(IN_TEXT) == load(TRACES / "fault_count" / "logs").tasks.select(IN_TEXT)


@both_formats
@pytest.mark.parametrize(
    ("name", "tasks", "kinds", "losses", "warnings"),
    [
        ("log", 123, "missing damaged damaged unsupported partial", 1, 1),
        ("dumps", 41, "missing partial assumed assumed assumed", 0, 0),
    ],
)
def test_files_from_before_rules_and_times_open_whole(name, tasks, kinds, losses, warnings, suffix):
    # The log had a hang, a torn line, a warning and an absent rank. The dumps had a hang and an absent rank.
    path = VERSION_1.with_name(f"{name}_v1{suffix}")
    trace, job = load(path), identify(read([path]))
    assert [finding.kind for finding in trace.findings] == kinds.split()
    assert len(trace.tasks) == trace.tasks["time_us"].null_count == tasks
    assert len(job.losses) == losses
    assert job.events["text"].to_pylist() == ["Connection closed by remote peer node2"] * warnings


def test_parquet_keeps_times_and_states_and_anonymize_hides_the_date(tmp_path):
    source = TRACES / "fault_send" / "flight_recorder"
    before, after = load(source).tasks, load(converted(tmp_path, source, ".parquet")).tasks
    assert after["state"].equals(before["state"])
    assert {"enqueued", "completed"} <= set(after["state"].to_pylist())
    times = before["time_us"].to_numpy()
    assert (after["time_us"].to_numpy() == times).all()
    hidden = load(converted(tmp_path, source, ".parquet", "--anonymize", "--force")).tasks
    assert (hidden["time_us"].to_numpy() == times - times.min()).all()
    assert "cannot hold call states" in " ".join(convert(source, "-o", tmp_path / "x.log").stderr.split())


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"format_version": 2}, "format version 2.*upgrade"),
        ({"ranks": []}, "is damaged"),
        ({"communicators": [{"comm": 0, "nranks": 2, "ranks": [0, 1]}]}, "is damaged"),
        ({"findings": [{"kind": "assumed"}]}, r"is damaged: .*severity.*findings\[0\]"),
        ({"losses": 3}, "is damaged"),
        ({"tables": "AAAA"}, "is damaged"),
    ],
)
def test_newer_or_broken_parquet_is_refused(tmp_path, change, error):
    table = pq.read_table(VERSION_1)
    notes = json.loads(table.schema.metadata[b"rayreplay.trace"]) | change
    pq.write_table(table.replace_schema_metadata({"rayreplay.trace": json.dumps(notes)}), tmp_path / "x")
    with pytest.raises(InputError, match=error):
        load(tmp_path / "x")


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [("version 1\n", "version 2\n", "format version 2.*upgrade"), ("\n", "\n# finding {\n", ":2 is damaged")],
)
def test_a_newer_or_broken_log_is_refused(tmp_path, old, new, error):
    path = converted(tmp_path, DDP, ".log")
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=error):
        load(path)


def test_two_converted_files_are_not_joined(tmp_path):
    for rank, text in enumerate(process_logs(generate(0, data=2), DIALECTS["nccl-2.28"])):
        (tmp_path / "part").write_text(text)
        convert(tmp_path / "part", "-o", tmp_path / f"{rank}.parquet")
    with pytest.raises(InputError, match="one at a time"):
        load(tmp_path / "*.parquet")


def test_a_changed_byte_is_noticed(tmp_path):
    path = converted(tmp_path, DDP, ".parquet")
    column = pq.read_metadata(path).row_group(0).column(pq.read_schema(path).get_field_index("count"))
    content = bytearray(path.read_bytes())
    content[column.dictionary_page_offset + column.total_compressed_size - 1] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        load(path)


def gist(verdict):
    return verdict.outcome, verdict.cause, verdict.culprits, verdict.suspects, verdict.waiting, verdict.action


def failure_cases():
    for case, truth in CASES.items():
        if case.parent.name in ("captured", "written"):
            inputs = [case / part for part in list(truth["inputs"])[-1].split()]
            yield pytest.param(inputs, truth.get("hosts", []), id=case.name)


@pytest.mark.parametrize(("inputs", "hosts"), list(failure_cases()))
def test_an_anonymized_failure_keeps_its_verdict_and_nothing_private(tmp_path, inputs, hosts):
    output = tmp_path / "out.parquet"
    assert convert(*inputs, "-o", output, "--anonymize").exit_code == 0
    before, after = example(*inputs), load(output)
    assert gist(after.verdict) == gist(before.verdict)
    assert after.events["kind"].to_pylist() == before.events["kind"].to_pylist()
    content = everything_in(output) + json.dumps(after.verdict.to_dict())
    private = {
        *hosts,
        *filter(None, before.events["host"].to_pylist()),
        "train.py",
        "/workspace",
        "examples/",
    }
    assert [word for word in private if re.search(rf"\b{re.escape(word)}\b", content)] == []
    assert re.findall(r"\b(?:10\.77|192\.0)\.\d+\.\d+", content) == []


@both_formats
@pytest.mark.parametrize("case", ["oom_a", "gpu_stuck_a", "node_lost_a", "init_stall_a"])
def test_a_converted_failure_keeps_its_events_and_its_whole_verdict(tmp_path, case, suffix):
    source = CAPTURED / case / "logs"
    before, after = example(source), load(converted(tmp_path, source, suffix))
    assert after.events.to_pylist() == before.events.to_pylist()
    assert after.verdict == before.verdict


@both_formats
def test_anonymize_scrubs_messages_settings_and_labels(tmp_path, suffix):
    prefix = "[pod/secretpod/main] secrethost:424242:424242 [0] NCCL INFO"
    (source := tmp_path / "secret.out").write_text(
        f"{prefix} NCCL_TOPO_FILE set by environment to /home/secretuser/topo.xml\n"
        f"{prefix} NCCL_PROTO set by environment to Simple\n"
        f"{prefix} comm 0x55aa10 rank 0 nranks 1 cudaDev 0 busId 1000 commId 0xabcdef - Init COMPLETE\n"
        "[rank0]: Traceback (most recent call last):\n"
        '[rank0]:   File "/home/secretuser/secret.py", line 8, in secret_step\n'
        "[rank0]: secretlib.SecretError: no key secretkey for secretuser at 10.9.8.7\n"
    )
    output = converted(tmp_path, source, suffix, "--anonymize")
    content = everything_in(output).lower()
    assert [word for word in ("secret", "424242", "10.9.8.7", "0x55aa", "abcdef") if word in content] == []
    trace = load(output)
    assert (trace.verdict.cause, trace.verdict.culprits, trace.verdict.hosts) == (
        "exception",
        (0,),
        ("host1",),
    )
    assert {"name": "NCCL_PROTO", "value": "Simple"} in [
        dict(each) for each in trace.events["fields"].to_pylist()
    ]


def test_a_stored_event_of_a_rank_that_the_job_lacks_is_refused(tmp_path):
    path = converted(tmp_path, DDP, ".log")
    path.write_text(path.read_text() + '# events {"kind": "timeout", "rank": 4}\n')
    with pytest.raises(InputError, match=r"is damaged.*a job of 4"):
        load(path)
