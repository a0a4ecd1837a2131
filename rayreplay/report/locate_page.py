"""What `locate` found, as an HTML page with a heat map. It has no script and nothing to fetch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rayreplay.experiments.locate.evidence import partner
from rayreplay.report import templating
from rayreplay.report.locate import LocateReport, format_change
from rayreplay.units import plural

_MOST_ON_THE_MAP, _MOST_WITH_NUMBERS, _MOST_GOOD_ROWS = 48, 16, 16
_SHADES = 6
_LABELS = {"wrong_data": "wrong", "hangs": "hang", "crashes": "crash"}


class MapCell(NamedTuple):
    style: str
    """A class of the page's CSS."""
    label: str = ""
    tooltip: str = ""


def render_page(report: LocateReport, inputs: Sequence[str]) -> str:
    shown = _nodes_on_the_map(report)
    template = templating.environment(inputs).get_template("locate.html")
    return template.render(
        report=report,
        node_table=report.node_table(_MOST_GOOD_ROWS),
        shown=shown,
        cells=[[_cell(report, one, other) for other in shown] for one in shown],
        roomy=len(shown) <= _MOST_WITH_NUMBERS,
        shades=range(_SHADES),
    )


def _nodes_on_the_map(report: LocateReport) -> list[int]:
    """All nodes. Of a large cluster, each node that is not good with its partners, while there is room."""
    evidence = report.result.evidence
    wanted = [node for pair, link in evidence.links.items() if link.verdict != "unknown" for node in pair]
    for node in [*evidence.bad_nodes, *evidence.with_verdict("unknown")]:
        wanted += [node, *(partner(one, node) for one in evidence.by_node[node][:3])]
    return sorted(list(dict.fromkeys([*wanted, *range(len(report.names))]))[:_MOST_ON_THE_MAP])


def _cell(report: LocateReport, one: int, other: int) -> MapCell:
    evidence = report.result.evidence
    tries = evidence.pairs.get((min(one, other), max(one, other)))
    if not tries:
        return MapCell("same" if one == other else "unmeasured")
    pair = f"{report.names[one]} + {report.names[other]}"
    for trial in tries:
        if trial.failure:
            return MapCell(trial.failure, _LABELS[trial.failure], f"{pair}: {trial.message}")
    slowdown_pct = report.slowdown_pct(tries)
    if slowdown_pct is None or evidence.baseline is None:
        return MapCell("shade0", "pass", f"{pair}: passed")
    # Shades 0 and 1 are below the limit, and each further one begins at twice the slowdown of the last.
    limits = slowdown_pct / 100 / evidence.baseline.limit
    shade = min(math.ceil(math.log2(max(limits, 0.5))) + 1, _SHADES - 1)
    label = format_change(slowdown_pct)
    return MapCell(f"shade{shade}", label, f"{pair}: {label} in {plural(len(tries), 'trial')}")
