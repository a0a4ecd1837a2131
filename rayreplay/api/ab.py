"""`ab`."""

import os
from collections.abc import Mapping
from typing import Any

from rayreplay.api.results import Comparison
from rayreplay.api.trace import Trace, load
from rayreplay.experiments.ab import run_ab, side_options
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import Options
from rayreplay.results.rounds import PRECISION_PCT, REPEAT, ROUNDS

_Path = str | os.PathLike[str]


def ab(
    trace: Any,
    *,
    a_env: Mapping[str, Any] | None = None,
    b_env: Mapping[str, Any] | None = None,
    a_library: _Path | None = None,
    b_library: _Path | None = None,
    fail_over: float = 0.0,
    rounds: int = ROUNDS,
    precision: float = PRECISION_PCT,
    out: _Path | None = None,
    **options: Any,
) -> Comparison:
    """Judge B against the reference A by replaying a trace with each in turn, on the same nodes.

    `trace` is a `Trace`, or anything that `load` takes. The keywords are the flags of `rayreplay ab`, and
    `options` are those of `replay`, which hold for both sides. `fail_over` becomes the default of
    `regressed()`. With `out`, each run's results are stored there.

    A side that hangs, crashes or delivers wrong data is a result: see `regressed()` and `warnings`. After an
    interrupt or a lost node, the finished rounds are returned and the first of `warnings` says so.
    """
    shared = Options(repeat=REPEAT).updated(options)
    a, b = side_options(shared, a_env, a_library), side_options(shared, b_env, b_library)
    plan = apply_options((trace if isinstance(trace, Trace) else load(trace))._plan, shared)
    comparison, _ = run_ab(
        plan, a, b, rounds=rounds, precision_pct=precision, fail_over_pct=fail_over, out=out
    )
    return Comparison(comparison, fail_over)
