"""What the ranks' rows say about the data and the timings, as findings."""

from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.findings import Finding, Location, Severity, name_ranks, rank_ranges, without_repeats
from rayreplay.results.result import RunResult
from rayreplay.units import format_size, plural

_MAX_CALLS = 10
_MAX_RANKS = 8
_HOST_BOUND_SHARE = 0.1  # fewer host-bound timings than this get no note
_wrong_data_finding = partial(Finding, kind="wrong_data", severity="error")


def with_validation(result: RunResult) -> RunResult:
    """The result with findings about its rows added, without duplicates. Errors come first, notes last."""
    added = (*_wrong_data(result), *_sockets(result), *_weak(result), *_host_bound(result))
    findings = without_repeats((*result.findings, *added))
    ordered = sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))
    return replace(result, findings=tuple(ordered))


def _wrong_data(result: RunResult) -> list[Finding]:
    wrong = result.ranks.filter(array(result.ranks, "wrong") > 0)
    numbers = array(wrong, "call")
    calls, first = np.unique(numbers, return_index=True)
    calls = calls[np.argsort(first)]
    findings = [_wrong_call(result, wrong.filter(numbers == call)) for call in calls[:_MAX_CALLS]]
    if len(rest := calls[_MAX_CALLS:]):
        ranks = np.unique(array(wrong, "rank")[np.isin(numbers, rest)]).tolist()
        message = (
            f"Wrong data arrived in {plural(len(rest), 'more group call')} ({rank_ranges(rest.tolist())}), "
            f"on {name_ranks(ranks)}. The `wrong` columns of the results have them all."
        )
        findings.append(_wrong_data_finding(rule="more-wrong-data", message=message, culprits=tuple(ranks)))
    return findings


def _wrong_call(result: RunResult, rows: pa.Table) -> Finding:
    ranks, first = np.unique(array(rows, "rank"), return_index=True)
    shown = rows.take(np.sort(first)[:_MAX_RANKS]).to_pylist()
    runs = result.calls.filter(array(result.calls, "call") == shown[0]["call"])
    (call,) = runs.slice(0, 1).to_pylist()
    repeats = len(np.unique(array(rows, "repeat")))
    kind = " ".join(filter(None, (call["name"], call["datatype"], call["op"])))
    message = (
        f"Group call {call['call']} ({kind}, {format_size(call['size_bytes'])}) left "
        f"{plural(int(array(rows, 'wrong').sum()), 'wrong element')} on {name_ranks(ranks.tolist())}"
        + (f" in {repeats:,} of {len(runs):,} repetitions" if len(runs) > 1 else "")
        + f". The first is on rank {shown[0]['rank']} {_element(shown[0])}."
    )
    details = [
        f"rank {row['rank']}, repetition {row['repeat']}: {row['wrong']:,} of {row['checked']:,} elements "
        f"wrong, the first {_element(row)}"
        for row in shown
    ]
    details.append(
        "These ranks received the wrong data; the fault may lie with a sender, a link or the library."
    )
    return _wrong_data_finding(
        rule="wrong-data",
        message=message,
        culprits=tuple(ranks.tolist()),
        locations=tuple(
            Location(
                rank=row["rank"],
                host=result.hosts.get(row["rank"]),
                file=row["wrong_file"],
                line=row["wrong_line"],
            )
            for row in shown
        ),
        details=tuple(details),
    )


def _element(row: dict[str, Any]) -> str:
    return f"at index {row['wrong_index']}: expected {row['expected']}, got {row['actual']}"


def _sockets(result: RunResult) -> list[Finding]:
    message = result.info.socket_warning
    return (
        [Finding(rule="tcp-sockets", kind="assumed", severity="warning", message=message)] if message else []
    )


def _weak(result: RunResult) -> list[Finding]:
    calls = np.unique(array(result.calls, "call")[array(result.calls, "weak")]).tolist()
    if not calls:
        return []
    message = (
        f"Weakly checked: {plural(len(calls), 'group call')} ({rank_ranges(calls)}). With so few elements, "
        "or so narrow a type over so many ranks, the result may not show that one rank's data was lost."
    )
    return [Finding(rule="weak-validation", kind="assumed", severity="note", message=message)]


def _host_bound(result: RunResult) -> list[Finding]:
    bound = array(result.calls, "host_bound")
    if result.info.caveat or not len(bound) or bound.mean() < _HOST_BOUND_SHARE:
        return []
    message = (
        f"{bound.mean():.0%} of the timings may include time that the host took to issue the call, so short "
        "calls may read too long. The `host_bound` column marks them."
    )
    return [Finding(rule="host-bound-timings", kind="assumed", severity="note", message=message)]
