"""The tables of a `Job` that its calls cannot show, as rows of JSON. Both converted formats store them."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.limits import MAX_RANKS
from rayreplay.model.events import EVENTS, WARN_SOURCE, EventKind
from rayreplay.model.job import HOSTS, PROCESS_GROUPS, RANK_OUTPUTS, RANKS, SETUPS, Job

Rows = list[dict[str, Any]]

SCHEMAS = {
    "ranks": RANKS,
    "hosts": HOSTS,
    "outputs": RANK_OUTPUTS,
    "process_groups": PROCESS_GROUPS,
    "setups": SETUPS,
    "events": EVENTS,
}
"""By the name of the field in `Job`."""

OLD_WARNING = {"kind": EventKind.LIBRARY_WARNING.value, "source": WARN_SOURCE}
"""What a stored warning is, in a file that was written before `convert` kept all events."""

_RANK_COLUMNS = ("rank", "ranks", "started", "completed")


def to_rows(job: Job) -> dict[str, Rows]:
    """Each table's rows, without their nulls."""
    tables = {name: getattr(job, name).to_pylist() for name in SCHEMAS}
    for event in tables["events"]:
        event["fields"] = event["fields"] and dict(event["fields"])
    return {
        name: [{key: value for key, value in row.items() if value is not None} for row in rows]
        for name, rows in tables.items()
    }


def from_rows(rows: Mapping[str, Rows], *, size_known: bool, no_calls_in: str | None) -> dict[str, Any]:
    """The value of `ParsedLogs.stored`. Raises `ValueError` if the rows cannot be those of one job."""
    for event in rows.get("events", []):
        event["fields"] = list(dict(event.get("fields") or ()).items())
    tables = {name: pa.Table.from_pylist(rows.get(name, []), schema) for name, schema in SCHEMAS.items()}
    size = len(tables["ranks"])
    if size > MAX_RANKS or tables["ranks"]["rank"].to_pylist() != list(range(size)):
        raise ValueError("the ranks are not numbered from 0")
    for name, table in tables.items():
        _check_columns(name, table, size)
    why_no_calls = (
        f"{no_calls_in} was converted from a job that logged no NCCL or RCCL calls. To capture them, run the "
        "job with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL"
    )
    return tables | {"size_known": size_known, "why_no_calls": why_no_calls if no_calls_in else ""}


def _check_columns(name: str, table: pa.Table, size: int) -> None:
    for field, column in zip(table.schema, table.columns, strict=True):
        if column.null_count and not field.nullable:
            raise ValueError(f"a row of the {name} has no {field.name}")
        if field.name in _RANK_COLUMNS:
            ranks = pc.list_flatten(column) if pa.types.is_list(field.type) else column
            if pc.any(pc.or_(pc.less(ranks, 0), pc.greater_equal(ranks, size))).as_py():
                raise ValueError(f"the {name} name a rank that a job of {size:,} does not have")
