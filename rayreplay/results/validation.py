"""What the ranks' rows say about the data and the timings, as findings."""

from collections.abc import Iterable
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from rayreplay.columns.tables import array
from rayreplay.findings import Finding, Location, Severity, name_ranks, rank_ranges
from rayreplay.results.result import RunResult
from rayreplay.units import format_size, plural

_MOST_CALLS = 10
_MOST_RANKS = 8
_HOST_BOUND_SHARE = 0.1


def with_validation(record: RunResult, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The findings and those that the rows give: each once, errors first, else in the order given."""
    every = dict.fromkeys((*findings, *_wrong_data(record), *_weak(record), *_host_bound(record)))
    return tuple(sorted(every, key=lambda finding: get_args(Severity).index(finding.severity)))


def _wrong_data(record: RunResult) -> list[Finding]:
    wrong = record.ranks.filter(array(record.ranks, "wrong") > 0)
    numbers = array(wrong, "call")
    calls, first = np.unique(numbers, return_index=True)
    calls = calls[np.argsort(first)]
    findings = [_wrong_call(record, wrong.filter(numbers == call)) for call in calls[:_MOST_CALLS]]
    if len(rest := calls[_MOST_CALLS:]):
        ranks = np.unique(array(wrong, "rank")[np.isin(numbers, rest)]).tolist()
        message = (
            f"Wrong data arrived in {plural(len(rest), 'more group call')} ({rank_ranges(rest.tolist())}), "
            f"on {name_ranks(ranks)}. The `wrong` columns of the results have them all."
        )
        findings.append(Finding(kind="wrong_data", severity="error", message=message, culprits=tuple(ranks)))
    return findings


def _wrong_call(record: RunResult, rows: pa.Table) -> Finding:
    ranks, first = np.unique(array(rows, "rank"), return_index=True)
    shown = rows.take(np.sort(first)[:_MOST_RANKS]).to_pylist()
    runs = record.calls.filter(array(record.calls, "call") == shown[0]["call"])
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
    return Finding(
        kind="wrong_data",
        severity="error",
        message=message,
        culprits=tuple(ranks.tolist()),
        locations=tuple(
            Location(
                rank=row["rank"],
                host=record.hosts.get(row["rank"]),
                file=row["wrong_file"],
                line=row["wrong_line"],
            )
            for row in shown
        ),
        details=tuple(details),
    )


def _element(row: dict[str, Any]) -> str:
    return f"at index {row['wrong_index']}: expected {row['expected']}, got {row['actual']}"


def _weak(record: RunResult) -> list[Finding]:
    calls = np.unique(array(record.calls, "call")[array(record.calls, "weak")]).tolist()
    if not calls:
        return []
    message = (
        f"Weakly checked: {plural(len(calls), 'group call')} ({rank_ranges(calls)}). With so few elements, "
        "or so narrow a type over so many ranks, the result may not show that one rank's data was lost."
    )
    return [Finding(kind="assumed", severity="note", message=message)]


def _host_bound(record: RunResult) -> list[Finding]:
    bound = array(record.calls, "host_bound")
    if record.caveat or not len(bound) or bound.mean() < _HOST_BOUND_SHARE:
        return []
    message = (
        f"{bound.mean():.0%} of the timings may include time that the host took to issue the call, so short "
        "calls may read too long. The `host_bound` column marks them."
    )
    return [Finding(kind="assumed", severity="note", message=message)]
