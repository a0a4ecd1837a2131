"""What differed between two runs, and what makes comparing them doubtful."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rayreplay.columns.tables import array
from rayreplay.results.result import RunResult
from rayreplay.units import plural

_MOST_VALUES = 4
_BOOKKEEPING = ("address", "strict", "repeat", "timeout", "node_timeout", "setup_timeout", "max_restarts")


class Difference(NamedTuple):
    """A value is None where the run did not have it."""

    what: str
    a: str | None
    b: str | None


def settings(record: RunResult) -> dict[str, str]:
    """What could bear on a run's timings, by name."""
    run, places = record.run, record.run.get("placement", [])
    options = {key: value for key, value in record.options.items() if key not in _BOOKKEEPING}
    if isinstance(calls := options.get("calls"), dict):  # a slice
        ends = ("" if calls.get(key) is None else str(calls[key]) for key in ("start", "stop", "step"))
        options["calls"] = ":".join(ends).removesuffix(":")
    found = {
        **{key: run.get(key) for key in ("backend", "mode", "shared_gpu")},
        **{key: _listed(place.get(key) for place in places) for key in ("library", "gpu")},
        "nodes": len(record.nodes),
        "ranks per node": _listed(len(node) for node in record.nodes),
        **run.get("environment", {}),
        **{f"option {key}": value for key, value in options.items() if key not in run and key != "env"},
        **options.get("env", {}),
        **{f"{key} version": value for key, value in run.get("versions", {}).items()},
    }
    return {key: str(value) for key, value in found.items() if value not in (None, "")}


def _listed(values: Iterable[Any]) -> str:
    distinct = sorted({str(value) for value in values if value is not None})
    more = f" and {len(distinct) - _MOST_VALUES:,} more" if len(distinct) > _MOST_VALUES else ""
    return ", ".join(distinct[:_MOST_VALUES]) + more


def differences(a: RunResult, b: RunResult) -> list[Difference]:
    in_a, in_b = settings(a), settings(b)
    found = [Difference(key, in_a.get(key), in_b.get(key)) for key in in_a | in_b]
    hosts_a, hosts_b = set(a.hosts.values()), set(b.hosts.values())
    found.append(
        Difference("other hosts", _listed(hosts_a - hosts_b) or None, _listed(hosts_b - hosts_a) or None)
    )
    if hosts_a == hosts_b and a.hosts != b.hosts:
        found.append(Difference("placement", "the same hosts", "with the ranks placed otherwise"))
    return [difference for difference in found if difference.a != difference.b]


def doubts(a: RunResult, b: RunResult, same_trace: bool, used_a: np.ndarray, used_b: np.ndarray) -> list[str]:
    """Reasons to read a comparison with care. `used_*` marks the calls that the other run has too."""
    lines = []
    if not same_trace:
        lines.append(
            "A and B replayed DIFFERENT TRACES. Only calls of the same collective, size, type and number of "
            "ranks are compared, weighted as in A's trace."
        )
    lines += [
        f"The {key}s differ ({a.run.get(key)} and {b.run.get(key)}), and so does what their times mean."
        for key in ("backend", "mode")
        if a.run.get(key) != b.run.get(key)
    ]
    for label, record, used in (("A", a, used_a), ("B", b, used_b)):
        time_us = array(record.calls, "time_us")
        if not used.all():
            share = time_us[~used].sum() / (time_us.sum() or 1)
            lines.append(
                f"{share:.1%} of {label}'s time is in calls that the other run lacks, and is left out."
            )
        if record.failed:
            lines.append(f"{label} delivered wrong data in {plural(record.failed, 'group call')}.")
        if not record.complete:
            lines.append(f"{label} {'hung' if record.stuck else 'did not finish'}.")
    lines += dict.fromkeys(record.caveat for record in (a, b) if record.caveat)
    if str(b.run.get("started", "")) < str(a.run.get("started", "")):
        lines.append(
            "B ran before A. To judge the newer run against the older one, give the older one first."
        )
    return lines
