"""Damages real inputs at random. Whatever is done to them, the outcome must be a result or a clear error.

    python -m tests.fuzzing --seconds 120               # for each kind of input
    python -m tests.fuzzing --first-seed 17 --runs 1 --keep folder/ "RAS text"

A run damages one file of a small job, and then does what `check` and `profile` do. A seed repeats it.
"""

import argparse
import base64
import copy
import gzip
import io
import itertools
import json
import pickle
import random
import re
import shutil
import tarfile
import tempfile
import time
import traceback
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
from rich.console import Console

import rayreplay
from rayreplay.api.convert import convert
from rayreplay.errors import InputError
from rayreplay.report.check import check_json, print_check
from rayreplay.report.profile import print_profile, profile_json
from tests import TRACES
from tests.jobs import FORMS, generate, job_processes
from tests.jobs.nccl2 import as_nccl2, nccl2_dumps

FAILURES = TRACES.parent / "failures"
COPIED = {
    "log": [
        "../traces/pipe_moe_call/logs/*",
        "../traces/ddp_timestamps/logs/*",
        "captured/gpu_stuck_a/logs/*",
    ],
    "job output": sorted(
        {
            f"{file.parent.relative_to(FAILURES)}/*"
            for name in ("captured/*/logs/*", "written/*/*")
            for file in FAILURES.glob(name)
        }
    ),
    "RAS text": ["captured/stall_a/ras.txt", "captured/gpu_stuck_a/ras.txt"],
    "RAS JSON": ["captured/stall_a/ras.json", "captured/gpu_stuck_a/ras.json"],
    "dump": ["../traces/pipe_moe/flight_recorder/*"],
}
CONVERTED = {"converted log": "job.log", "Parquet": "job.parquet"}
KINDS = [*COPIED, "JSON dump", "nccl2 dump", "profile", "nccl2 profile", "execution trace", *CONVERTED]
KINDS += ["tar", "zip", *FORMS]
NUMBERS = [-1, 0, 1, 3, 7, 60, 999, 2**31, 2**63 - 1, 2**63, 2**70]
ODD_VALUES = [*NUMBERS, None, True, 1.5, 1e300, "", "x", "[]", "[0, 0]", "\ud800", [], [[]], [1], {}]
_KEPT_EVENTS = re.compile("nccl|record_param|c10d::")


def originals(folder, kind, variant=0):
    """Writes a job's undamaged files, and returns their paths."""
    if kind in FORMS:
        processes = job_processes(generate(0, data=2, tensor=2, steps=1))
        for process in processes:
            process.call("AllToAllv", 0x1000, 0, array=[(1,) * 4, range(4)] * 2)
            process.call("AllReduce", 0x1000, 8)
        return [process.write(folder, kind) for process in processes]
    if kind in CONVERTED:
        logs = str(FAILURES / "captured/gpu_stuck_a/logs")
        convert([logs], folder / CONVERTED[kind], calls=None, anonymize=False, run=None, force=False)
        return [folder / CONVERTED[kind]]
    files = _contents(kind, variant)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


def _contents(kind, variant=0):
    def read(pattern):
        found = {file.name.removesuffix(".gz"): file.read_bytes() for file in sorted(FAILURES.glob(pattern))}
        return {name: gzip.decompress(data) if data[:1] == b"\x1f" else data for name, data in found.items()}

    if kind in COPIED:
        return read(COPIED[kind][variant % len(COPIED[kind])])
    if kind in ("tar", "zip"):
        return {"archive": _archive(kind, _contents("log"))}
    if kind == "JSON dump":
        return {name: json.dumps(pickle.loads(data)).encode() for name, data in _contents("dump").items()}
    if kind == "nccl2 dump":
        return {f"rank_{rank}": pickle.dumps(dump) for rank, dump in enumerate(nccl2_dumps())}
    assert kind in ("profile", "nccl2 profile", "execution trace"), f"no sample of the kind {kind}"
    key = "nodes" if kind == "execution trace" else "traceEvents"
    pattern = (
        "captured/profiled_slow_a/execution_trace/rank[01]*"
        if key == "nodes"
        else "../traces/pipe_moe/kineto/*"
    )
    traces = {name: json.loads(data) for name, data in read(pattern).items()}
    for name, trace in traces.items():
        trace = as_nccl2(trace) if kind == "nccl2 profile" else trace
        events = [event for event in trace[key] if _KEPT_EVENTS.match(event["name"])]
        rest = {field: trace[field] for field in ("schema", "pid", "distributedInfo") if field in trace}
        traces[name] = json.dumps(rest | {key: events}).encode()
    return traces


def _archive(kind, files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") if kind == "zip" else tarfile.open(fileobj=packed, mode="w") as archive:
        for name, data in files.items():
            data = data[:3000]  # so that much of the damage falls on headers
            if kind == "zip":
                archive.writestr(name, data, zipfile.ZIP_DEFLATED)
            else:
                entry = tarfile.TarInfo(name * 9)  # long enough for an extended header
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


def damage(data, rng):
    """Most damage keeps the file's syntax, so that it reaches the code behind the parser."""
    if rng.random() < 0.85:
        if data.startswith(b"PAR1"):
            return _damage_parquet(data, rng)
        if data.startswith(b"\x80"):
            return pickle.dumps(_damage_values(pickle.loads(data), rng))
        with suppress(ValueError):
            return json.dumps(_damage_values(json.loads(data), rng)).encode()
        if b"\0" not in data:
            return _damage_lines(data, rng)
    changed = bytearray(data)
    for _ in range(rng.randrange(1, 6)):
        changed[rng.randrange(len(data))] = rng.choice([0, 1, 2, 255, *b"0179-", rng.randrange(256)])
    return changed[: rng.randrange(len(data))] if rng.random() < 0.1 else changed


def _damage_values(top, rng):
    largest = max(top, key=lambda key: len(str(top[key])))
    for _ in range(rng.randrange(1, 4)):
        holder, key = top, largest if rng.random() < 0.6 else rng.choice(list(top))
        while isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.9:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if rng.random() < 0.15 and holder is not top:
            del holder[key]
        else:
            is_number = isinstance(holder[key], int | float) and rng.random() < 0.7
            holder[key] = copy.deepcopy(rng.choice(NUMBERS if is_number else ODD_VALUES))
    return top


def _damage_parquet(data, rng):
    table = pq.read_table(io.BytesIO(data))
    [(key, stored)] = table.schema.metadata.items()
    metadata = json.loads(stored)
    if (choice := rng.random()) < 0.4:
        tables = _damage_values(json.loads(zlib.decompress(base64.b64decode(metadata["tables"]))), rng)
        metadata["tables"] = base64.b64encode(zlib.compress(json.dumps(tables).encode())).decode()
    elif choice < 0.7:
        metadata = _damage_values(metadata, rng)
    table = table.replace_schema_metadata({key: json.dumps(metadata)})
    if choice >= 0.7:
        table = table.drop_columns(rng.choice(table.column_names)).slice(rng.randrange(3))
    pq.write_table(table, changed := io.BytesIO())
    return changed.getvalue()


def _damage_lines(data, rng):
    lines = data.split(b"\n")
    # Lines that look alike are chosen as one, or nearly all damage would fall on the commonest.
    by_form = {}
    for number, line in enumerate(lines):
        by_form.setdefault(re.sub(rb"\d[\dxa-f]*", b"", line[:150])[:80], []).append(number)
    forms = list(by_form.values())
    for _ in range(rng.choice([1, 3, 10, 40])):
        at, other = rng.choice(rng.choice(forms)), rng.randrange(len(lines))
        line, cut = lines[at], rng.randrange(len(lines[at]) + 1)
        if (numbers := list(re.finditer(rb"\d+", line))) and rng.random() < 0.6:
            found = rng.choice(numbers)
            lines[at] = line[: found.start()] + b"%d" % rng.choice(NUMBERS) + line[found.end() :]
        elif rng.random() < 0.2:
            lines[at], lines[other] = lines[other], line
        else:
            middle = rng.choice([b"", b"\0", b"\xff", b"\r", b"\n", "٣".encode(), lines[other]])
            lines[at] = line[:cut] + middle + rng.choice([b"", line[cut:], line[cut + 3 :]])
    return b"\n".join(lines)


def use(paths):
    """True for a result and False for a refusal. Anything else is raised."""
    console = Console(file=io.StringIO(), markup=False)
    try:
        trace = rayreplay.load(paths)
    except InputError:
        return False
    json.dumps(check_json(trace._plan))
    print_check(console, trace._plan, verbose=False)
    with suppress(InputError):
        found = rayreplay.profile(trace)
        json.dumps(profile_json(found._profile, found.findings), allow_nan=False)
        print_profile(console, found._profile, found.findings, verbose=False)
    return True


def damaged_inputs(folder, kind, seeds):
    """Yields each seed with the paths of its files, which hold its damage until the next is asked for."""
    made = {}
    for seed in seeds:
        rng, variant = random.Random(f"{kind} {seed}"), seed % len(COPIED.get(kind, [0]))
        if variant not in made:
            (folder / str(variant)).mkdir()
            made[variant] = originals(folder / str(variant), kind, variant)
        path = rng.choice(made[variant])
        data = path.read_bytes()
        path.write_bytes(damage(data, rng))
        yield seed, made[variant]
        path.write_bytes(data)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=", ".join(KINDS))
    parser.add_argument("--seconds", type=float, default=120, help="of processor time, for each kind")
    parser.add_argument("--runs", type=int, help="stop each kind after this many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the inputs that fail")
    arguments, places = parser.parse_args(), set()
    for kind in arguments.kinds:
        outcomes, end = [], time.process_time() + arguments.seconds
        seeds = itertools.islice(itertools.count(arguments.first_seed), arguments.runs)
        with tempfile.TemporaryDirectory() as folder:
            for seed, paths in damaged_inputs(Path(folder), kind, seeds):
                start = time.process_time()
                try:
                    outcomes.append(use(paths))
                    if (took := time.process_time() - start) > 20:
                        raise TimeoutError(f"it took {took:.0f} s")
                except Exception as error:
                    outcomes.append(None)
                    frames = traceback.extract_tb(error.__traceback__)
                    place = [
                        f"{one.filename}:{one.lineno}"
                        for one in frames
                        if "site-packages" not in one.filename
                    ]
                    if place[-1] not in places:
                        places.add(place[-1])
                        print(f"{kind}, seed {seed}: {error!r:.200} at {', '.join(place[-3:])}", flush=True)
                        if arguments.keep:
                            shutil.copytree(
                                paths[0].parent, arguments.keep / f"{kind} {seed}", dirs_exist_ok=True
                            )
                if time.process_time() > end:
                    break
        read, refused, failed = map(outcomes.count, (True, False, None))
        print(f"{kind}: {read} read, {refused} refused, {failed} failed", flush=True)
    raise SystemExit(bool(places))


if __name__ == "__main__":
    main()
