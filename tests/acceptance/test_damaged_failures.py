"""However a real failure's output is cut, no innocent rank or host is blamed."""

import os
import random
import re

import pyarrow.compute as pc
import pytest

from rayreplay.model.routine import is_routine
from tests.examples import CASES, example
from tests.jobs.scoring import check

FAILED = [case for case, expected in CASES.items() if expected["outcome"] == "failed"]
SEEDS = range(int(os.environ.get("RAYREPLAY_TEST_SEEDS", "1")))


def output_of(case):
    """The lines of each file, with the events and ranks that the whole output shows."""
    folder = case / "logs" if (case / "logs").is_dir() else case
    files = {path: path.read_bytes().split(b"\n") for path in sorted(folder.rglob("*")) if path.is_file()}
    return files, example(folder)


def without_a_host(files, trace, rng):
    """A line is the host's if it has its label, its name or one of its ranks, or is in its own file."""
    ranks = trace._plan.ranks.to_pylist()
    host = rng.choice(sorted({row["host"] for row in ranks if row["host"]}) or ["none"])
    events = [event for event in trace.events.to_pylist() if event["source"] not in ("slurm", "mpi", "ras")]
    own = [event for event in events if event["host"] == host]
    marks = [rf"{re.escape(host)}:\d+:", *(rf"\[rank{row['rank']}\]" for row in ranks if row["host"] == host)]
    marks += {rf"^ *{event['label'][5:]}: " for event in own if (event["label"] or "").startswith("task:")}
    mark = re.compile("|".join(marks).encode())
    places = {(event["file"], event["line"]) for event in own}
    return {
        path: [
            line
            for number, line in enumerate(lines, 1)
            if not mark.search(line) and (str(path), number) not in places
        ]
        for path, lines in files.items()
        if {event["host"] for event in events if event["file"] == str(path)} - {None} != {host}
    }


def without_the_beginning(files, trace, rng):
    share = rng.random()
    return {path: lines[int(share * len(lines)) :] for path, lines in files.items()}


def cut_after_the_first_error(files, trace, rng):
    """Each file ends somewhere after the first error, or after its own first one."""
    first = trace.verdict.first_error
    errors = trace.events.filter(pc.invert(is_routine(trace.events))).to_pylist() if first else []
    cut = {}
    for path, lines in files.items():
        own = [event["line"] for event in errors if event["file"] == str(path)]
        start = first.line if first and first.file == str(path) else min(own, default=len(lines))
        cut[path] = lines[: start + int(rng.random() ** 2 * (len(lines) - start))]
    return cut


@pytest.mark.parametrize("damage", [without_a_host, without_the_beginning, cut_after_the_first_error])
@pytest.mark.parametrize("case", FAILED, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_no_innocent_is_blamed(tmp_path, case, damage):
    files, trace = output_of(case)
    expected, wrong = CASES[case], {}
    # With the line that gives its name cut off, a host at fault goes by its address.
    fields = [dict(own) for own in trace.events["fields"].to_pylist()]
    hosts = {
        *expected["hosts"],
        *(own["peer"] for own in fields if own.get("peer_host") in expected["hosts"]),
    }
    for seed in SEEDS:
        folder = tmp_path / str(seed)
        folder.mkdir()
        for path, lines in damage(files, trace, random.Random(f"{case.name} {seed}")).items():
            (folder / path.name).write_bytes(b"\n".join([*lines, b""]))
        answer = check(folder)
        assert answer.outcome or answer.message.startswith("rayreplay: "), answer.message
        if answer.ranks - set(expected["ranks"]) or answer.hosts - hosts:
            wrong[seed] = answer.message
    assert not wrong, "\n".join(f"seed {seed}: {message}" for seed, message in wrong.items())
