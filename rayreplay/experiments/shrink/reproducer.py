"""Writes the smallest job as trace.parquet, and works out all that the vendor's folder says about it."""

import dataclasses
import re
import shlex
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

from rayreplay.cluster.environment import library_settings
from rayreplay.columns.tables import text_in
from rayreplay.diagnose.plan import build_plan
from rayreplay.experiments.shrink.by_check import first_error
from rayreplay.experiments.shrink.candidates import TraceSize, size_of
from rayreplay.experiments.shrink.nccl_tests import nearest_command
from rayreplay.experiments.shrink.outcome import ReplayFault, Smallest
from rayreplay.findings import Finding
from rayreplay.identify import identify
from rayreplay.model.events import EVENTS, EventKind
from rayreplay.model.options import OPTIONS, Options
from rayreplay.model.plan import Plan
from rayreplay.readers.read import read
from rayreplay.readers.stored import parquet
from rayreplay.transform.anonymize import anonymize as anonymized
from rayreplay.transform.anonymize_events import is_public

TRACE = "trace.parquet"
_NOTE = "shrunk-trace"
_REPEATED_OPTIONS = (
    *("include_faulty", "mode", "gaps", "repeat", "warmup", "graph", "validate", "backend", "memory"),
    *("library", "share_gpu", "gpus_per_node", "barrier", "timeout", "setup_timeout"),
)
"""The options that the written command repeats. Others name the user's cluster, or have changed the trace."""


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    """The content of shrink.json. docs/shrink.md describes each key."""

    fault: str
    message: str
    origin: str
    before: TraceSize
    after: TraceSize
    original_ranks: tuple[int, ...]
    command: str
    nccl_tests: str
    reproduced: bool | None
    complete: bool
    settings: dict[str, list[str]]
    versions: dict[str, list[str]]
    replay: dict[str, Any] | None
    rayreplay: str

    def to_dict(self) -> dict[str, Any]:
        sizes = {"before": self.before._asdict(), "after": self.after._asdict()}
        return vars(self) | sizes | {"original_ranks": list(self.original_ranks)}


def write_trace(whole: Plan, smallest: Smallest, folder: Path, *, anonymize: bool) -> tuple[Plan, Reproducer]:
    """The plan that the written file holds, and its description.

    The description is made from the file as it reads back, so it has nothing that `anonymize` removed.
    """
    fault, before = smallest.fault, size_of(whole)
    origin = f"This was shrunk from a trace of {before}, and its ranks and calls are numbered anew."
    if smallest.original:
        origin += f" The finding there was: {smallest.original.message}"
    note = Finding(rule=_NOTE, kind="assumed", severity="note", message=origin)
    names = [*whole.ranks["host"].to_pylist(), *whole.communicators["name"].to_pylist()]
    job = dataclasses.replace(smallest.job, events=_settings_and_versions(whole.events), findings=(note,))
    with (folder / TRACE).open("wb") as file:
        parquet.write(anonymized(job, names) if anonymize else job, file)
    plan = build_plan(identify(read([folder / TRACE])))

    replay, variables, call, reproduced = None, {}, None, smallest.reproduced
    if isinstance(fault, Finding):
        again = first_error(plan)
        reproduced = again is not None and (again.rule, again.culprits) == (fault.rule, fault.culprits)
        name, message = str(fault.kind), (again or plan.verdict).message
        command = ["rayreplay", "check", TRACE]
    else:
        variables = _variables(fault, anonymize)
        name, message, call = fault.status, _message(fault, anonymize), fault.call
        command = ["rayreplay", "run", TRACE, *_flags(fault, variables, anonymize)]
        replay = {
            "backend": fault.info.backend,
            "nodes": len({place.node for place in fault.info.placement}),
            "gpus": sorted({place.gpu for place in fault.info.placement if place.gpu}),
            "versions": fault.info.versions,
            "variables": variables,
            "variables_left_out": sorted(set(fault.info.options["env"]) - set(variables)),
        }
    libraries = [name.partition(" ") for name in plan.ranks["library"].drop_null().unique().to_pylist()]
    versions = {name: [version] for name, _, version in libraries if version}
    return plan, Reproducer(
        fault=name,
        message=message,
        origin=next(finding.message for finding in plan.findings if finding.rule == _NOTE),
        before=before,
        after=size_of(plan),
        original_ranks=smallest.ranks,
        command=shlex.join(command),
        nccl_tests=shlex.join(nearest_command(plan, call, variables)),
        reproduced=reproduced,
        complete=smallest.failure is None,
        settings=_values(plan.events, EventKind.SETTING, "value"),
        versions=versions | _values(plan.events, EventKind.VERSION, "version"),
        replay=replay,
        rayreplay=metadata.version("rayreplay"),
    )


def _settings_and_versions(events: pa.Table) -> pa.Table:
    """Each once, and of no rank in particular: the rank that printed it may be gone."""
    rows = events.filter(text_in(events, "kind", EventKind.SETTING.value, EventKind.VERSION.value))
    listed = rows.select(["kind", "fields", "source"]).to_pylist()
    distinct = {(row["kind"], tuple(row["fields"] or ())): row for row in listed}
    return pa.Table.from_pylist(list(distinct.values()), EVENTS)


def _values(events: pa.Table, kind: EventKind, key: str) -> dict[str, list[str]]:
    """By name. There are several values where ranks differed."""
    values: dict[str, list[str]] = {}
    for pairs in events.filter(text_in(events, "kind", kind.value))["fields"].to_pylist():
        fields = dict(pairs or ())
        if "name" in fields and key in fields:
            values.setdefault(fields["name"], []).append(fields[key])
    return dict(sorted(values.items()))


def _variables(fault: ReplayFault, anonymize: bool) -> dict[str, str]:
    """The library's variables that the ranks were given. Others may hold secrets."""
    variables = library_settings(fault.info.options["env"])
    return {name: value for name, value in variables.items() if not anonymize or is_public("value", value)}


def _flags(fault: ReplayFault, variables: dict[str, str], anonymize: bool) -> list[str]:
    options = dataclasses.replace(fault.options, backend=fault.info.backend)
    if anonymize:
        options = dataclasses.replace(options, library=None)
    flags = []
    for name in _REPEATED_OPTIONS:
        if (value := getattr(options, name)) != getattr(Options(), name):
            text = f"{value:g}" if isinstance(value, float) else str(value)
            flags += [OPTIONS[name].flag, *[text] * (not isinstance(value, bool))]
    for name, value in variables.items():
        flags += ["--env", f"{name}={value}"]
    return [*flags, *["--max-restarts", "0"] * (fault.status == "crashed")]


def _message(fault: ReplayFault, anonymize: bool) -> str:
    if not anonymize:
        return fault.message
    # A failure in set-up quotes the library, whose words can hold anything.
    if fault.call is None:
        return f"The replay {fault.status} outside its calls."
    hosts = sorted({place.host for place in fault.info.placement}, key=len, reverse=True)
    return re.sub(rf" on ({'|'.join(map(re.escape, hosts))}) ", " ", fault.message)
