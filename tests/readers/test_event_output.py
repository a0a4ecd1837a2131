"""Events in bulk: who printed when, floods, times, junk, and telling a job's output from other text."""

import random
from datetime import datetime, timezone

import pyarrow as pa
import pytest

from rayreplay.columns.tables import CODE
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers import text
from rayreplay.readers.events import patterns
from rayreplay.readers.sources import expand
from rayreplay.readers.text import lines as chunking
from tests.event_lines import read_all_events, read_events, values
from tests.log_lines import call, column, init, read_log

STUCK = "a.cpp:1] Heartbeat monitor timed out!\n"


def test_where_each_printers_output_begins_and_ends(tmp_path):
    lines = ["0: start\n", "0: [rank1]: a\n", "0: " + init(), "10: [rank12]: b\n", "0: " + call(), "0: end\n"]
    events = [event for event in read_all_events(tmp_path, "".join(lines)) if event["kind"] == "output"]
    assert sorted(values(events, "line", "edge", "label", "rank", "pid"), key=str) == [
        (1, "first", "task:0", None, None),
        (2, "first", "task:0", 1, None),
        (2, "last", "task:0", 1, None),
        (3, "first", "task:0", None, 41),
        (4, "first", "task:10", 12, None),
        (4, "last", "task:10", 12, None),
        (5, "last", "task:0", None, 41),
        (6, "last", "task:0", None, None),
    ]


def test_numbered_output_has_no_labels(tmp_path):
    assert read_all_events(tmp_path, "1: apples\n1: pears\nlayer2: frozen\n[3] done\n") == []


def test_a_process_without_a_communicator_is_listed_and_an_unfinished_init_is_marked(tmp_path):
    started = init("n2:7:7 [0]").replace("COMPLETE", "START")
    logs = read_log(
        tmp_path, "0: " + init(), "1: " + started, "2: n3:9:9 [0] NCCL INFO cudaDriverVersion 1\n"
    )
    assert column(logs.processes, "label") == ["task:0", "task:1", "task:2"]
    assert column(logs.handles, "ready") == [True, False]


@pytest.mark.parametrize("chunk_bytes", [50_000, chunking.CHUNK_BYTES])
@pytest.mark.parametrize(
    "warning",
    [
        "n1:{who}:9 [0] ib.cc:1 NCCL WARN retry {number}\n",
        "[rank{who}]:[W314 09:41:07.{number} a.cpp:1] [c10d] sendBytes failed on fd {number}\n",
        "[rank{who}]: RuntimeError: NCCL error: try {number}\n",
    ],
)
def test_a_flood_keeps_its_count_and_each_processs_first_and_last(
    tmp_path, monkeypatch, chunk_bytes, warning
):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", chunk_bytes)
    lines = [
        warning.format(who=4 if number == 1500 else 1 + number % 2, number=number) for number in range(3000)
    ]
    events = read_events(tmp_path, "".join(lines))
    assert len(events) <= 2 * 26 + 1
    assert sum(event["count"] for event in events) == 3000
    assert {1, 2, 1501, 2999, 3000} <= {event["line"] for event in events}


def test_a_flood_hides_no_other_peer(tmp_path):
    peers = ["192.0.2.1"] * 1500 + ["192.0.2.12"] + ["192.0.2.1"] * 1500
    lines = [f"n1:4:9 [0] a.cc:1 NCCL WARN Connection closed by remote peer {peer}<5>\n" for peer in peers]
    assert ("192.0.2.12", 1) in values(read_events(tmp_path, "".join(lines)), "peer", "count")


def test_many_attempts_are_no_flood(tmp_path):
    attempt = f"[rank0]:[E314 09:41:07.1 {STUCK}"
    attempt += "[default] Worker group FAILED. 2/3 attempts left; will restart worker group\n"
    assert values(read_events(tmp_path, attempt * 40), "count") == [(1,)] * 80


def test_an_event_at_the_end_of_a_very_long_line(tmp_path):
    events = read_events(tmp_path, "3: " + " 50%|██|\r" * 5000 + f"[rank7]:[E314 09:41:07.1 {STUCK}")
    assert values(events, "kind", "label", "rank") == [("watchdog_stuck", "task:3", 7)]


def test_times_without_a_year_keep_their_order_over_new_year(tmp_path):
    lines = f"[E1231 23:59:58.999999999 {STUCK}W0101 00:00:02.250000 77 api.py:1] Received 15 death signal\n"
    (before,), (after,) = values(read_events(tmp_path, lines), "time_us")
    assert after - before == 4.25e6
    dated = "[2027-01-01 00:00:01] n1:4:9 [0] a.cc:1 NCCL WARN x\n"
    first = datetime(2026, 12, 31, 23, 59, 58, tzinfo=timezone.utc).timestamp() * 1e6
    assert values(read_events(tmp_path, lines + dated), "time_us", "clock") == [
        (first, "no_year"),
        (first + 4.25e6, "no_year"),
        (first + 3e6, None),
    ]


@pytest.mark.parametrize(
    ("content", "holds_records", "shows_a_job"),
    [
        ("To train, run the script.\n1: first\n", False, False),
        (
            'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 1\n',
            True,
            False,
        ),
        ("Segmentation fault (core dumped)\n", False, False),
        ("[rank3]: step 1\n", True, True),
        ("srun: error: n2: task 1: Killed\n", True, True),
        ("[ 12.000000] NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.\n", True, True),
    ],
)
def test_telling_a_jobs_output_from_other_text(tmp_path, content, holds_records, shows_a_job):
    (tmp_path / "out").write_text(content)
    (source,) = expand([tmp_path])
    assert text.holds_records(source) == holds_records
    assert text.shows_a_job(text.parse(source).events) == shows_a_job


@pytest.mark.parametrize("seed", range(3))
def test_torn_lines_and_huge_numbers_are_read_without_error(tmp_path, seed):
    rng = random.Random(seed)
    samples = [entry.sample for entry in (*patterns.INFO, *patterns.WARN, *patterns.EXCEPTION)]
    samples += [
        "Last error:",
        "Traceback (most recent call last):",
        '  File "a", line 1',
        "  what():",
        "\x00",
    ]
    prefixes = [
        "",
        "3: ",
        "[rank1]: ",
        "n1:4:4 [0] NCCL WARN ",
        "n1:4:4 [0] NCCL INFO ",
        "[E1399 99:99:99.1 a.b:1] ",
    ]
    lines = []
    for _ in range(1500):
        line = rng.choice(prefixes) + rng.choice(samples).replace("7", rng.choice(["7", "9" * 30, "\u0667"]))
        lines.append(line[: rng.choice([len(line), rng.randrange(len(line))])] + rng.choice("\n\n\n \r"))
    events = read_events(tmp_path, "".join(lines))
    assert len(events) > 100
    assert values(events, "line") == sorted(values(events, "line"))


def test_a_column_of_codes_must_have_the_whole_enum(tmp_path):
    calls = read_log(tmp_path, call()).calls
    partial = pa.array(["AllReduce"]).dictionary_encode().cast(CODE)
    with pytest.raises(TypeError, match="`func` must be all of Func"):
        ParsedLogs(calls=calls.set_column(calls.schema.get_field_index("func"), "func", partial))
