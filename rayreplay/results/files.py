"""A `RunResult` as the files of a result folder, and back.

While a replay runs its rows go to `parts/`, each part named by the number of rows before it. So
whenever the writer dies, the rows are those of ranks.parquet and of the parts that follow on from it.
"""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array, replace
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.job import COMMUNICATORS
from rayreplay.model.plan import GROUP_CALLS
from rayreplay.results.folder import Folder
from rayreplay.results.legacy import FIRST_FIELDS, legacy_csv
from rayreplay.results.result import RunResult
from rayreplay.results.schema import KEPT_ROWS, TRAFFIC
from rayreplay.results.validation import with_validation

PARTS = "parts"
_RUN, _CALLS, _RANKS, _CSV = "run.json", "calls.parquet", "ranks.parquet", "replayer_data.csv"
_PLAN = "plan"
_PLAN_TABLES = {
    "group_calls": pa.schema([*GROUP_CALLS, *FIRST_FIELDS]),
    "communicators": COMMUNICATORS,
    "traffic": TRAFFIC,
}
_PART = re.compile(r"(\d{12})\.parquet")
_RUN_TYPES = {
    "status": str,
    "trace": dict,
    "read": dict,
    "findings": list,
    "options": dict,
    "environment": dict,
    "versions": dict,
    "placement": list,
    "restarts": list,
    "inputs": list,
    "setup_s": float | int,
    "execution_s": float | int,
}


def check_unused(out: str | os.PathLike[str]) -> None:
    """Raise `InputError` if writing results there would overwrite anything."""
    folder = Folder(out)
    if taken := [name for name in folder.names() if name in (_RUN, _CALLS, _RANKS, _CSV, _PLAN, PARTS)]:
        raise InputError(
            f"{folder.location} already holds {', '.join(taken)}, which would be overwritten: name a new "
            "folder, or complete an unfinished run with --resume"
        )


def begin(folder: Folder, record: RunResult) -> None:
    """Store what is known before the first row."""
    check_unused(folder.location)
    folder.create(_PLAN)
    for name in _PLAN_TABLES:
        folder.write_table(f"{_PLAN}/{name}.parquet", getattr(record, name))
    write_run(folder, {**record.run, "status": "running"}, record.findings)


def write_run(folder: Folder, run: dict[str, Any], findings: Iterable[Finding]) -> None:
    folder.write_json(_RUN, {**run, "findings": [finding.to_dict() for finding in findings]})


def write_part(folder: Folder, rows_before: int, rows: pa.Table) -> None:
    folder.write_table(f"{PARTS}/{rows_before:012}.parquet", rows)


def end(folder: Folder, record: RunResult) -> None:
    """Store the rows. run.json comes last, so that it never promises files that are not there."""
    folder.write_table(_RANKS, record.ranks, origin_us=record.origin_us)
    folder.write_table(_CALLS, record.calls)
    folder.write(_CSV, legacy_csv(record).encode())
    write_run(folder, record.run, record.findings)


def read_run(out: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of a result folder's run.json."""
    folder = Folder(out)
    names = folder.names()
    if _RUN not in names:
        cause = f"it has no {_RUN}" if names else "the folder is empty or does not exist"
        raise InputError(
            f"{folder.location} holds no results: {cause}. Name a folder that `rayreplay run` wrote"
        )
    run = {key: value for key, value in folder.read_json(_RUN).items() if value is not None}
    for key, kind in _RUN_TYPES.items():
        if (key in run or key in ("status", "trace", "findings")) and not isinstance(run.get(key), kind):
            raise InputError(f"{folder.describe(_RUN)} is damaged: `{key}` is missing or of the wrong type")
    if not all(isinstance(one, dict) for key in ("placement", "restarts") for one in run.get(key, ())):
        raise InputError(f"{folder.describe(_RUN)} is damaged: `placement` and `restarts` must list objects")
    return run


def load(out: str | os.PathLike[str]) -> RunResult:
    """The record in a folder, whether its replay finished, was killed or is still running."""
    folder = Folder(out)
    run = read_run(out)
    try:
        findings = tuple(Finding.from_dict(finding) for finding in run.pop("findings"))
        ranks = [int(place["rank"]) for place in run.get("placement", ())]
        counts = [int(run["trace"][key]) for key in ("world", "ranks", "communicators", "tasks")]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder.describe(_RUN)} is damaged: {error!r}") from error
    tables = {
        name: folder.read_table(f"{_PLAN}/{name}.parquet", schema)[0] for name, schema in _PLAN_TABLES.items()
    }
    rows = _read_rows(folder, finished=run["status"] != "running")
    if (
        not np.isin(array(rows, "call"), array(tables["group_calls"], "call")).all()
        or max(array(rows, "rank").max(initial=-1), *ranks, -1) >= counts[0]
    ):
        raise InputError(f"{folder.location} is damaged: its files do not come from one replay")
    record = RunResult(**tables, rank_rows=rows, findings=findings, run=run, folder=folder.location)
    if run["status"] == "running":
        return dataclasses.replace(record, findings=with_validation(record, findings))
    return record


def _read_rows(folder: Folder, *, finished: bool) -> pa.Table:
    tables = [KEPT_ROWS.empty_table()]
    if finished or _RANKS in folder.names():
        ranks, notes = folder.read_table(_RANKS, KEPT_ROWS)
        tables.append(replace(ranks, start_us=array(ranks, "start_us") + notes.get("origin_us", 0)))
    rows = sum(len(table) for table in tables)
    for name in () if finished else folder.names(PARTS):
        if not (part := _PART.fullmatch(name)) or int(part[1]) < rows:
            continue
        if int(part[1]) > rows:
            raise InputError(f"{folder.describe(PARTS)} is damaged: the rows before {name} are missing")
        tables.append(folder.read_table(f"{PARTS}/{name}", KEPT_ROWS)[0])
        rows += len(tables[-1])
    return pa.concat_tables(tables).combine_chunks()
