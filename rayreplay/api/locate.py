"""`locate`, and the `NodeReport` that it returns."""

import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from rayreplay.api.trace import Trace, load
from rayreplay.errors import InputError
from rayreplay.experiments.locate.result import LocateResult
from rayreplay.model.options import Options
from rayreplay.report.locate import LocateReport
from rayreplay.report.notebook import paragraph_html, text_table_html

DEFAULTS = {"repeat": 10, "timeout": 30.0, "setup_timeout": 120.0}
"""Those that differ from `replay`'s. A round waits for its hung pairs, so the timeouts are shorter."""

_MOST_GOOD_ROWS = 10
_TEXTS, _NUMBER = pa.list_(pa.string()), pa.float64()
_IDENTITY = {"node_ids": _TEXTS, "hosts": _TEXTS}
_NODES = pa.schema(
    dict.fromkeys(("node_id", "host", "verdict"), pa.string())
    | {"gpus": pa.list_(pa.int32()), "slowdown_pct": _NUMBER, "busbw_gbps": _NUMBER, "reason": pa.string()}
)
_LINKS = pa.schema(_IDENTITY | {"verdict": pa.string(), "slowdown_pct": _NUMBER, "reason": pa.string()})
_TRIALS = pa.schema(
    {"round": pa.int32(), **_IDENTITY, "gpu": pa.int32()}
    | {"result": pa.string(), "time_us": _NUMBER, "message": pa.string()}
)


class NodeReport:
    """What `locate` found. The tables have the columns of `rayreplay locate --json`."""

    def __init__(self, result: LocateResult, inputs: tuple[str, ...] = ()) -> None:
        self._report = LocateReport(result)
        self._inputs = inputs

    @property
    def nodes(self) -> pa.Table:
        """A row for each node. `verdict` is good, slow, wrong_data, hangs, crashes or unknown."""
        return pa.Table.from_pylist(self._report.nodes, _NODES)

    @property
    def links(self) -> pa.Table:
        """A row for each pair that was bad although both of its nodes passed with others."""
        return pa.Table.from_pylist(self._report.links, _LINKS)

    @property
    def trials(self) -> pa.Table:
        """A row for each replay that was made."""
        return pa.Table.from_pylist(self._report.trials, _TRIALS)

    @property
    def exclude(self) -> str:
        """The bad nodes, as the option `exclude` takes them. Empty if there are none."""
        return self._report.exclude

    @property
    def notes(self) -> tuple[str, ...]:
        """What cannot be told, and what was assumed."""
        return tuple(self._report.notes)

    @property
    def complete(self) -> bool:
        """False if the search was interrupted. The tables then hold what had been measured."""
        return self._report.result.failure is None

    @property
    def ok(self) -> bool:
        """The search ran to its end and saw no fault."""
        return self.complete and not self._report.result.evidence.found_fault

    def save_html(self, file: str | os.PathLike[str]) -> None:
        """Write the page of `rayreplay locate --html`, with its heat map."""
        # Imported here because Jinja is slow to import.
        from rayreplay.report.locate_page import render_page
        from rayreplay.report.templating import write_html

        write_html(file, render_page(self._report, self._inputs))

    def __repr__(self) -> str:
        return f"<NodeReport: {self._report.status}>"

    def _repr_html_(self) -> str:
        report = self._report
        level, title, sentence = report.status
        parts = [
            paragraph_html(f"{sentence} {report.headline}", f"{title}:", level),
            text_table_html(report.node_table(_MOST_GOOD_ROWS)),
            text_table_html(report.link_table()),
            *map(paragraph_html, [*report.errors, *report.notes]),
        ]
        return f"<div>{''.join(parts)}</div>"


def locate(
    trace: Any = None, *, links: bool = False, slower_than: float | None = None, **options: Any
) -> NodeReport:
    """Find the nodes that are slow, give wrong data, hang or crash, by replaying on pairs of nodes.

    `trace` is a `Trace`, or anything that `load` takes. Its costliest calls are replayed, or without one a
    standard mix. `links` measures every pair. A pair is slow if it takes `slower_than` percent longer than a
    typical one: by default 10, or 100 on the cpu backend. The other options are those of `replay`.

    Bad nodes are results. Raises `InputError` for an unusable trace or option, or fewer than two nodes.
    """
    checked = _checked(options)
    if slower_than is not None and not (isinstance(slower_than, int | float) and 0 < slower_than < 1e6):
        raise InputError(f"slower_than must be a percentage above 0, not {slower_than!r:.80}")
    loaded = trace if trace is None or isinstance(trace, Trace) else load(trace)

    # Imported here so that --help and a bad input do not wait for Ray.
    from rayreplay.experiments.locate.run import locate_faults

    plan, inputs = (None, ()) if loaded is None else (loaded._plan, loaded._inputs)
    return NodeReport(locate_faults(plan, checked, links=links, slower_than_pct=slower_than), inputs)


def _checked(options: Mapping[str, Any]) -> Options:
    return Options().updated(DEFAULTS | {name: value for name, value in options.items() if value is not None})
