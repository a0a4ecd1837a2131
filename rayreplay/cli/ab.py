"""`rayreplay ab`."""

from typing import Any

import click

from rayreplay.api.trace import load
from rayreplay.cli.common import (
    inputs_argument,
    json_option,
    print_json,
    raise_if_ended_early,
    replaying,
    run_option,
)
from rayreplay.cli.flags import fail_over_option, flag, percent, repeat_option, trial_flags, variables
from rayreplay.errors import ReplayError
from rayreplay.experiments.selection import apply_options
from rayreplay.model.options import Options
from rayreplay.report.comparison import comparison_json, print_comparison
from rayreplay.report.console import console
from rayreplay.results.rounds import PRECISION_PCT, ROUNDS

_VARIABLES: dict[str, Any] = {"multiple": True, "callback": variables, "metavar": "K=V"}


@click.command("ab")
@inputs_argument
@click.option("--a-env", help="Set a variable for A, the reference.", **_VARIABLES)
@click.option("--b-env", help="Set a variable for B, which is judged.", **_VARIABLES)
@click.option("--a-library", metavar="PATH", help="A's build of NCCL or RCCL, as the nodes see it.")
@click.option("--b-library", metavar="PATH", help="B's build.")
@fail_over_option
@click.option(
    "--rounds",
    type=click.IntRange(min=2),
    default=ROUNDS,
    metavar="N",
    help=f"Run each side at most this often.  [default: {ROUNDS}]",
)
@click.option(
    "--precision",
    type=percent,
    default=str(PRECISION_PCT),
    metavar="PERCENT",
    help=f"Stop when the interval reaches no further than this to each side.  [default: {PRECISION_PCT:g}]",
)
@click.option("--out", metavar="DIR", help="Keep each run's results, in DIR/a-01, DIR/b-01 and so on.")
@json_option
@run_option
@flag("mode")
@flag("gaps")
@repeat_option
@flag("warmup")
@flag("graph")
@flag("validate")
@trial_flags
def command(
    inputs: tuple[str, ...],
    a_env: dict[str, str] | None,
    b_env: dict[str, str] | None,
    a_library: str | None,
    b_library: str | None,
    fail_over: float,
    rounds: int,
    precision: float,
    out: str | None,
    as_json: bool,
    run: int | None,
    **values: Any,
) -> None:
    """Compare two builds or settings on a trace, in turn and on the same nodes.

    Exits with 1 if B is slower than the reference A, or if only B hung, crashed, ended in an error or
    delivered wrong data. Exits with 3 if both failed, or if the comparison was cut short.
    """
    options = Options().updated({name: value for name, value in values.items() if value is not None})
    with replaying():
        plan = apply_options(load(inputs, run=run)._plan, options)
        # Imported here so that --help and a bad input do not wait for Ray.
        from rayreplay.experiments.ab import run_ab, side_options

        a, b = side_options(options, a_env, a_library), side_options(options, b_env, b_library)
        comparison, failure = run_ab(
            plan, a, b, rounds=rounds, precision_pct=precision, fail_over_pct=fail_over, out=out
        )

    if as_json:
        print_json(comparison_json(comparison, fail_over))
    else:
        print_comparison(console(), comparison, fail_over)
    raise_if_ended_early(failure)
    if comparison.regressed(fail_over):
        raise SystemExit(1)
    if comparison.failed_sides == "AB":
        raise ReplayError(
            "A and B both failed: `rayreplay run` shows more, and `rayreplay locate` tests the nodes"
        )
