"""What differed between two runs, and what makes comparing them doubtful."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rayreplay.columns.tables import array
from rayreplay.results.result import RunResult
from rayreplay.units import first_few, plural

_MAX_VALUES = 4
# These options do not change how long a call takes.
_NOT_COMPARED = (
    "address",
    "nodes",
    "exclude",
    "strict",
    "repeat",
    "timeout",
    "node_timeout",
    "setup_timeout",
    "max_restarts",
)


class Difference(NamedTuple):
    """Such as `("NCCL_ALGO", None, "Tree")`: only B had that variable."""

    what: str
    a: str | None
    b: str | None


def settings(result: RunResult) -> dict[str, str]:
    """Everything about a run that could affect its timings, by name."""
    info = result.info
    options = {key: value for key, value in info.options.items() if key not in _NOT_COMPARED}
    if isinstance(calls := options.get("calls"), dict):  # a slice
        ends = ("" if calls.get(key) is None else str(calls[key]) for key in ("start", "stop", "step"))
        options["calls"] = ":".join(ends).removesuffix(":")
    if info.mode != "paced":
        options.pop("gaps", None)
    found = {
        "backend": info.backend,
        "mode": info.mode,
        "shared_gpu": info.shared_gpu,
        "library": _listed(place.library for place in info.placement),
        "gpu": _listed(place.gpu for place in info.placement),
        "transport": _listed(place.transport for place in info.placement),
        "nodes": len(result.nodes),
        "ranks per node": _listed(len(node) for node in result.nodes),
        **info.environment,
        **{f"option {key}": value for key, value in options.items() if key not in ("backend", "mode", "env")},
        **options.get("env", {}),
        **{f"{key} version": value for key, value in info.versions.items()},
    }
    return {key: str(value) for key, value in found.items() if value not in (None, "")}


def _listed(values: Iterable[Any]) -> str:
    return first_few(sorted({str(value) for value in values if value is not None}), _MAX_VALUES)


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


def warnings(
    a: RunResult, b: RunResult, same_trace: bool, used_a: np.ndarray, used_b: np.ndarray
) -> list[str]:
    """Reasons to read a comparison with care. `used_*` marks the calls that the other run has too."""
    lines = []
    if not same_trace:
        lines.append(
            "A and B replayed DIFFERENT TRACES. Only calls of the same collective, size, type and number of "
            "ranks are compared, weighted as in A's trace."
        )
    pairs = {"backends": (a.info.backend, b.info.backend), "modes": (a.info.mode, b.info.mode)}
    for what, (in_a, in_b) in pairs.items():
        if in_a != in_b:
            lines.append(f"The {what} differ ({in_a} and {in_b}), and so does what their times mean.")
    for label, result, used in (("A", a, used_a), ("B", b, used_b)):
        time_us = array(result.calls, "time_us")
        if not used.all():
            share = time_us[~used].sum() / (time_us.sum() or 1)
            lines.append(
                f"{share:.1%} of {label}'s time is in calls that the other run lacks, and is left out."
            )
        if result.failed:
            lines.append(f"{label} delivered wrong data in {plural(result.failed, 'group call')}.")
        if result.crashed:
            lines.append(f"A rank crashed in {label}.")
        if not result.complete:
            lines.append(f"{label} {'hung' if result.stuck else 'did not finish'}.")
    lines += dict.fromkeys(result.info.caveat for result in (a, b) if result.info.caveat)
    if b.info.started < a.info.started:
        lines.append(
            "B ran before A. To judge the newer run against the older one, give the older one first."
        )
    return lines
