"""Everything that one replay produced."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.columns.tables import array, replace
from rayreplay.findings import Finding
from rayreplay.results.schema import FAULTY
from rayreplay.results.tables import call_table, in_order

INTERRUPTED = "interrupted"
"""The `error` of a run that the user stopped."""


def caveat(run: Mapping[str, Any]) -> str | None:
    """Why the timings must not be taken for those of GPUs, if so."""
    if run.get("backend") == "cpu":
        return "The cpu backend is a rehearsal: its timings say nothing about GPUs or their network."
    if run.get("shared_gpu"):
        return (
            "Ranks shared a GPU and took turns on it: the run proves correctness only, "
            "and its timings say nothing about real GPUs or their network."
        )
    return None


@dataclass(frozen=True, kw_only=True, eq=False)
class RunResult:
    """A replay's rows, and enough of its plan to describe them without the trace."""

    group_calls: pa.Table
    """The calls selected, run or not, with their first task in the `first_*` columns."""
    rank_rows: pa.Table
    """`KEPT_ROWS`."""
    communicators: pa.Table
    traffic: pa.Table
    findings: tuple[Finding, ...]
    run: dict[str, Any]
    """What run.json holds besides the findings."""
    folder: str | None = None
    """Where it is stored, if anywhere."""

    @cached_property
    def origin_us(self) -> float:
        """When the first call started, since the Unix epoch."""
        return float(array(self.rank_rows, "start_us").min()) if len(self.rank_rows) else 0.0

    @cached_property
    def ranks(self) -> pa.Table:
        """A row per repetition, call and rank, in that order, with `start_us` counted from the first call."""
        rows = in_order(self.rank_rows)
        return replace(rows, start_us=array(rows, "start_us") - self.origin_us)

    @cached_property
    def calls(self) -> pa.Table:
        """A row per repetition and group call."""
        return call_table(self.group_calls, self.ranks)

    @property
    def executed(self) -> int:
        """Group calls that ran at least once."""
        return len(np.unique(array(self.calls, "call")))

    @property
    def skipped_calls(self) -> pa.Table:
        """Group calls that were left out. One that was meant to be issued is not, even if it hung."""
        reasons = self.group_calls["skipped"].cast(pa.string())
        issued = pa.array(FAULTY if self.options.get("include_faulty") else (), pa.string())
        return self.group_calls.filter(pc.and_not(reasons.is_valid(), pc.is_in(reasons, issued)))

    @property
    def skipped(self) -> int:
        return len(self.skipped_calls) + int(self.run["trace"].get("left_out", 0))

    @property
    def failed(self) -> int:
        """Group calls with wrong data on any rank in any repetition."""
        return len(np.unique(array(self.calls, "call")[array(self.calls, "wrong") > 0]))

    @property
    def repetitions(self) -> int:
        return len(np.unique(array(self.calls, "repeat")))

    @property
    def complete(self) -> bool:
        return self.run["status"] == "complete"

    @property
    def stuck(self) -> bool:
        return any(finding.kind == "stuck" for finding in self.findings)

    @property
    def crashed(self) -> bool:
        """An error of the library or the cluster ended it."""
        return self.run.get("error") not in (None, INTERRUPTED)

    @property
    def options(self) -> dict[str, Any]:
        return self.run.get("options", {})

    @property
    def ok(self) -> bool:
        """It finished, with no wrong data and, under `strict`, nothing skipped."""
        return self.complete and not self.failed and not (self.options.get("strict") and self.skipped)

    @property
    def caveat(self) -> str | None:
        return caveat(self.run)

    @cached_property
    def hosts(self) -> dict[int, str]:
        """The host on which each rank was replayed."""
        return {place["rank"]: str(place.get("host")) for place in self.run.get("placement", ())}

    @cached_property
    def nodes(self) -> list[list[dict[str, Any]]]:
        """The ranks' placements, a list for each node."""
        nodes: dict[Any, list[dict[str, Any]]] = {}
        for place in self.run.get("placement", ()):
            nodes.setdefault((place.get("node"), place.get("host")), []).append(place)
        return list(nodes.values())
