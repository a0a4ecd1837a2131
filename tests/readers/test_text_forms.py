"""A log reads the same however it arrives."""

import itertools
import json

import pytest

from rayreplay.readers.text import lines as chunking
from tests.jobs import DIALECTS, generate, log_text
from tests.log_lines import call, column, content, init, read_log


def every(nth, change):
    return lambda lines: [
        change(line) if index % nth == nth - 1 else line for index, line in enumerate(lines)
    ]


def prefixed(text):
    return every(1, lambda line: text + line)


def stamped(pattern):
    return lambda lines: [pattern.format(index * 7919 % 10**6) + line for index, line in enumerate(lines)]


FORMS = {
    "slurm": prefixed(" 3: "),
    "mpirun": prefixed("[1,3]<stdout>:"),
    "torchrun": prefixed("[rank3]:"),
    "pdsh": prefixed("node1: "),
    "kubectl": prefixed("[pod/job-0/main] 2026-01-05T10:00:00.123456789Z "),
    "ray": prefixed("\x1b[36m(Worker pid=7, ip=10.0.0.7)\x1b[0m "),
    "coloured": every(1, lambda line: line.replace("NCCL INFO", "\x1b[01;31m\x1b[KNCCL INFO\x1b[m\x1b[K")),
    "grep": prefixed("logs/job.log:12:"),
    "timestamp": prefixed("[2026-01-05 10:00:00] "),
    "glued seconds": stamped("1798{:06}"),
    "glued fraction": stamped("1798198809.{:06}"),
    "glued clock": stamped("2026-01-05 10:00:00.{:06}"),
    "glued word": every(7, lambda line: "    64    float     sum" + line),
    "glued number": every(2, lambda line: "    64    -1" + line),
    "glued at the margin": every(3, lambda line: "Loading..." + line),
    "glued loss": every(5, lambda line: "step 7 loss=0.5312" + line),
    "progress bar before": every(3, lambda line: "\r 50%|█████     | 5/10 [00:01<00:01,  4.9it/s]" + line),
    "progress bar after": every(3, lambda line: line[:-1] + "\r 50%|█████     | 5/10\n"),
    "word after": every(3, lambda line: line[:-1] + "epoch 3 done\n"),
    "words after": every(3, lambda line: line[:-1] + " training step 3\n"),
    "number after": every(3, lambda line: line[:-1] + "100%|██████████|\n"),
    "noise between": every(2, lambda line: line + "AllReduce: took 3 ms on stream 0x7 (NCCL backend)\n\n"),
    "two on a line": every(2, lambda line: line[:-1]),
    "two with a space": every(2, lambda line: line[:-1] + " "),
    "quoted": prefixed("> > "),
    "backticks": every(1, lambda line: f"`{line[:-1]}`\n"),
    "json": every(1, lambda line: json.dumps({"log": line, "stream": "stdout"}) + "\n"),
    "patched": every(1, lambda line: line.replace("] NCCL", "] ncclEnqueueCheck, 2306 NCCL")),
    "trailing spaces": every(1, lambda line: line[:-1] + "  \n"),
    "crlf": every(1, lambda line: line[:-1] + "\r\n"),
    "cr": every(1, lambda line: line[:-1] + "\r"),
    "bom": lambda lines: ["\ufeff", *lines],
    "no last line break": lambda lines: [*lines[:-1], lines[-1][:-1]],
}


@pytest.fixture(scope="module", params=["nccl-2.29-call", "nccl-2.26-no-init", "rccl-2.27-no-init"])
def clean(request, tmp_path_factory):
    # Hosts that begin with a hexadecimal digit, and whose pids and pointers are equal.
    text = log_text(generate(1, data=3, tensor=2, pipeline=2), DIALECTS[request.param]).replace("node", "dgx")
    return text.splitlines(keepends=True), content(read_log(tmp_path_factory.mktemp("clean"), text))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_log(tmp_path, clean, form):
    lines, expected = clean
    assert content(read_log(tmp_path, *FORMS[form](lines))) == expected


@pytest.mark.parametrize("size", [4999, 20_011])
def test_chunk_boundaries_change_nothing(tmp_path, monkeypatch, clean, size):
    lines = FORMS["progress bar before"](FORMS["crlf"](clean[0]))
    whole = read_log(tmp_path, *lines)
    monkeypatch.setattr(chunking, "CHUNK_BYTES", size)
    assert read_log(tmp_path, *lines) == whole


def test_a_boundary_may_fall_on_any_byte(tmp_path, monkeypatch):
    lines = ["é\r\n", init(), call(tail=" task 0 globalrank 0")[:-1] + "\r\n", call(count=5)]
    whole = read_log(tmp_path, *lines)
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 1)
    assert read_log(tmp_path, *lines) == whole


@pytest.mark.parametrize("hosts", [("node1", "gpunode1"), ("1a", "11a"), ("n1", "n2")])
@pytest.mark.parametrize("evidence", ["init", "globalrank", "none"])
def test_equal_pids_on_different_hosts_stay_apart(tmp_path, hosts, evidence):
    lines = [init(f"{host}:7:9 [0]", rank=rank) for rank, host in enumerate(hosts) if evidence == "init"]
    for _, (rank, host) in itertools.product(range(3), enumerate(hosts)):
        lines.append(
            call(who=f"{host}:7:7 [0]", tail=f" task 0 globalrank {rank}" * (evidence == "globalrank"))
        )
    assert column(read_log(tmp_path, *lines).processes, "host") == list(hosts)


def test_a_host_that_is_only_ever_glued_is_known_from_its_other_processes(tmp_path):
    logs = read_log(tmp_path, call(who="n-27:7:7 [0]"), call(who="   float   sumn-27:8:8 [1]"))
    assert column(logs.processes, "host") == ["n-27"] * 2


def test_a_timestamp_glued_to_a_host_that_starts_with_digits(tmp_path):
    logs = read_log(tmp_path, init("3f2a:7:9 [0]"), call(who="1798198809.1825103f2a:7:7 [0]"))
    assert column(logs.processes, "host") == ["3f2a"]
