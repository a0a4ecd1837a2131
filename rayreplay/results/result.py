"""Everything that one replay produced."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from rayreplay.columns.grouped import group_by
from rayreplay.columns.tables import array, replace, text_in
from rayreplay.findings import Finding
from rayreplay.model.run_info import INTERRUPTED, RankPlacement, RunInfo
from rayreplay.results.schema import FAULTY
from rayreplay.results.tables import call_table, in_order


@dataclass(frozen=True, kw_only=True, eq=False)
class RunResult:
    """A replay's rows, and enough of its plan to describe them without the trace."""

    group_calls: pa.Table
    """Every selected group call, whether or not it ran. The `first_*` columns describe its first task."""
    rank_rows: pa.Table
    """In the schema `STORED_ROWS`, with `start_us` since the Unix epoch."""
    communicators: pa.Table
    traffic: pa.Table
    findings: tuple[Finding, ...]
    info: RunInfo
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
        """Group calls that were left out. Those that `--include-faulty` issued are not among them."""
        calls = self.group_calls
        issued = FAULTY if self.info.options.get("include_faulty") else ()
        return calls.filter((array(calls, "skipped") >= 0) & ~text_in(calls, "skipped", *issued))

    @property
    def skipped(self) -> int:
        return len(self.skipped_calls) + self.info.trace.left_out

    @property
    def failed(self) -> int:
        """Group calls with wrong data on any rank in any repetition."""
        return len(np.unique(array(self.calls, "call")[array(self.calls, "wrong") > 0]))

    @property
    def repetitions(self) -> int:
        return len(np.unique(array(self.calls, "repeat")))

    @property
    def complete(self) -> bool:
        return self.info.status == "complete"

    @property
    def stuck(self) -> bool:
        return any(finding.kind == "stuck" for finding in self.findings)

    @property
    def crashed(self) -> bool:
        """A rank died on a live node, even if others then finished the replay."""
        return any(finding.kind == "crashed" for finding in self.findings)

    @property
    def ended_in_error(self) -> bool:
        """An error of the library or the cluster ended it."""
        return self.info.error not in (None, INTERRUPTED)

    @property
    def ok(self) -> bool:
        """It finished, with no crash, no wrong data and, under `strict`, nothing skipped."""
        refused_skips = self.info.options.get("strict") and self.skipped
        return self.complete and not (self.crashed or self.failed or refused_skips)

    @cached_property
    def hosts(self) -> dict[int, str]:
        """The host on which each rank was replayed."""
        return {place.rank: place.host for place in self.info.placement}

    @cached_property
    def nodes(self) -> list[list[RankPlacement]]:
        """The ranks' placements, a list for each node."""
        return list(group_by(self.info.placement, lambda place: place.node).values())
