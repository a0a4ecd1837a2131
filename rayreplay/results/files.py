"""A `RunResult` as the files of a result folder, and back.

While a replay runs, its rows go to `parts/`. Each part is named by the number of rows before it: if
000000000000.parquet has 16 rows, the next is 000000000016.parquet. When the replay ends, ranks.parquet
replaces the parts. A reader takes ranks.parquet, if there is one, and then the parts that follow on from
its last row, so it sees each row once wherever the writer was killed.
"""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import TypedDict

import msgspec
import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array, replace
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.job import COMMUNICATORS
from rayreplay.model.plan import GROUP_CALLS
from rayreplay.model.run_info import RunInfo
from rayreplay.results.folder import Folder
from rayreplay.results.legacy import FIRST_FIELDS, legacy_csv
from rayreplay.results.result import RunResult
from rayreplay.results.schema import STORED_ROWS, TRAFFIC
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


class _StoredFindings(TypedDict):
    """The one key of run.json that is not in `RunInfo`."""

    findings: tuple[Finding, ...]


def check_unused(out: str | os.PathLike[str]) -> None:
    """Raise `InputError` if writing results there would overwrite anything."""
    folder = Folder(out)
    if taken := [name for name in folder.names() if name in (_RUN, _CALLS, _RANKS, _CSV, _PLAN, PARTS)]:
        raise InputError(
            f"{folder.location} already holds {', '.join(taken)}, which would be overwritten: name a new "
            "folder, or complete an unfinished run with --resume"
        )


def begin(folder: Folder, result: RunResult) -> None:
    """Store what is known before the first row."""
    check_unused(folder.location)
    folder.create(_PLAN)
    for name in _PLAN_TABLES:
        folder.write_table(f"{_PLAN}/{name}.parquet", getattr(result, name))
    write_run(folder, dataclasses.replace(result.info, status="running"), result.findings)


def write_run(folder: Folder, info: RunInfo, findings: Iterable[Finding]) -> None:
    folder.write_json(_RUN, {**dataclasses.asdict(info), "findings": [one.to_dict() for one in findings]})


def write_part(folder: Folder, rows_before: int, rows: pa.Table) -> None:
    folder.write_table(f"{PARTS}/{rows_before:012}.parquet", rows)


def end(folder: Folder, result: RunResult) -> None:
    """Store the rows. run.json is written last, so it says `running` until the other files are there."""
    folder.write_table(_RANKS, result.ranks, origin_us=result.origin_us)
    folder.write_table(_CALLS, result.calls)
    folder.write(_CSV, legacy_csv(result).encode())
    write_run(folder, result.info, result.findings)


def holds_results(out: str | os.PathLike[str]) -> bool:
    """Whether this is a folder that a replay wrote, even if it is damaged."""
    try:
        return bool({_RUN, _RANKS, _CSV} & set(Folder(out).names()))
    except InputError:
        return False


def read_info(out: str | os.PathLike[str]) -> RunInfo:
    """A result folder's run.json, without reading its tables."""
    return _read_run(Folder(out))[0]


def _read_run(folder: Folder) -> tuple[RunInfo, tuple[Finding, ...]]:
    names = folder.names()
    if _RUN not in names:
        cause = f"it has no {_RUN}" if names else "the folder is empty or does not exist"
        raise InputError(
            f"{folder.location} holds no results: {cause}. Name a folder that `rayreplay run` wrote"
        )
    content = folder.read_json(_RUN)
    try:
        # `strict=False` accepts "3" for 3, which is how `write_json` stores a NumPy integer.
        info = msgspec.convert(content, RunInfo, strict=False)
        return info, msgspec.convert(content, _StoredFindings, strict=False)["findings"]
    except msgspec.ValidationError as error:
        raise InputError(f"{folder.describe(_RUN)} is damaged: {error}") from error


def load(out: str | os.PathLike[str]) -> RunResult:
    """The result in a folder, whether its replay finished, was killed or is still running."""
    folder = Folder(out)
    info, findings = _read_run(folder)
    tables = {
        name: folder.read_table(f"{_PLAN}/{name}.parquet", schema)[0] for name, schema in _PLAN_TABLES.items()
    }
    rows = _read_rows(folder, finished=info.status != "running")
    ranks = [place.rank for place in info.placement]
    if (
        not np.isin(array(rows, "call"), array(tables["group_calls"], "call")).all()
        or max(array(rows, "rank").max(initial=-1), *ranks, -1) >= info.trace.world
    ):
        raise InputError(f"{folder.location} is damaged: its files do not come from one replay")
    if info.status == "running" and not info.execution_s and len(rows):
        # The driver was killed before it stored a time, or is still at work. A time that it did store is
        # kept, because the rows of a resumed replay also span the pause before `--resume`.
        start_us = array(rows, "start_us") - array(rows, "start_us").min()
        info = dataclasses.replace(info, execution_s=float((start_us + array(rows, "time_us")).max()) / 1e6)
    result = RunResult(**tables, rank_rows=rows, findings=findings, info=info, folder=folder.location)
    return with_validation(result) if info.status == "running" else result


def _read_rows(folder: Folder, *, finished: bool) -> pa.Table:
    tables = [STORED_ROWS.empty_table()]
    if finished or _RANKS in folder.names():
        ranks, metadata = folder.read_table(_RANKS, STORED_ROWS)
        tables.append(replace(ranks, start_us=array(ranks, "start_us") + metadata.get("origin_us", 0)))
    rows = sum(len(table) for table in tables)
    for name in () if finished else folder.names(PARTS):
        if not (part := _PART.fullmatch(name)) or int(part[1]) < rows:
            continue
        if int(part[1]) > rows:
            raise InputError(f"{folder.describe(PARTS)} is damaged: the rows before {name} are missing")
        tables.append(folder.read_table(f"{PARTS}/{name}", STORED_ROWS)[0])
        rows += len(tables[-1])
    return pa.concat_tables(tables).combine_chunks()
