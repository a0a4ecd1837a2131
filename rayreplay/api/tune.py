"""`tune`, and the `Tuning` that it returns."""

import os
from typing import Any

import pyarrow as pa

from rayreplay.api.trace import Trace, load
from rayreplay.experiments.selection import apply_options
from rayreplay.experiments.tune import BUDGET_S
from rayreplay.experiments.tune.result import TuneResult
from rayreplay.experiments.tune.tuning import run_tune
from rayreplay.model.options import Options
from rayreplay.report.tuning import status_line, tuning_html
from rayreplay.results.rounds import REPEAT

_RULES = pa.schema(
    [
        ("collective", pa.string()),
        *((name, pa.int64()) for name in ("min_bytes", "max_bytes", "nodes", "nranks")),
        *((name, pa.string()) for name in ("algorithm", "protocol")),
        *((name, pa.int64()) for name in ("channels", "calls")),
        *((name, pa.float64()) for name in ("share_pct", "change_pct", "low_pct", "high_pct")),
    ]
)


class Tuning:
    """What `tune` found. A negative percentage means less time than with the library's defaults."""

    def __init__(self, result: TuneResult) -> None:
        self._result = result
        self._json = result.to_json()

    @property
    def verdict(self) -> str:
        """`tuned`, `defaults` (they are best), or `inconclusive` (`warnings` says why)."""
        return self._result.verdict

    @property
    def rules(self) -> pa.Table:
        """The rules whose gain was shown, each with the change for its own calls."""
        return pa.Table.from_pylist(self._json["rules"], _RULES)

    @property
    def change_pct(self) -> float:
        """How the time of the whole trace changes with the rules. 0 if there are none."""
        return self._json["change_pct"]

    @property
    def interval_pct(self) -> tuple[float, float]:
        """The 95% confidence interval of `change_pct`."""
        return self._json["low_pct"], self._json["high_pct"]

    @property
    def env(self) -> dict[str, str]:
        """The variables that make a job use the rules in `out`. Empty without rules or without `out`."""
        return self._result.tuner_variables

    @property
    def variables(self) -> dict[str, str]:
        """The best single set of variables, for use instead of the rules. Empty if none was faster."""
        return dict(self._result.variables)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Candidates that went wrong, and whatever limited the search."""
        return tuple(self._result.warnings)

    def __repr__(self) -> str:
        return f"<Tuning. {status_line(self._result)}>"

    def _repr_html_(self) -> str:
        return tuning_html(self._result)


def tune(
    trace: Any, *, out: str | os.PathLike[str] | None = None, budget: float = BUDGET_S, **options: Any
) -> Tuning:
    """Search for faster algorithms, protocols and channel counts, for at most about `budget` seconds.

    `trace` is a `Trace`, or anything that `load` takes, and `options` are those of `replay`. The tuner file
    and its plugin are written only if `out` names a folder.

    Raises `InputError` if there is nothing to tune, and `ReplayError` if the trace fails with the defaults.
    After an interrupt or a lost node, what was measured is returned and the first of `warnings` says so.
    """
    checked = Options(repeat=REPEAT).updated(options)
    plan = apply_options((trace if isinstance(trace, Trace) else load(trace))._plan, checked)
    return Tuning(run_tune(plan, checked, budget_s=budget, out=out)[0])
