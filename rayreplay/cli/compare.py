"""`rayreplay compare`."""

import click

from rayreplay.cli.common import json_option, print_json
from rayreplay.cli.flags import fail_over_option, percent
from rayreplay.report.comparison import comparison_json, print_comparison
from rayreplay.report.console import console
from rayreplay.results.comparison import GPU_DRIFT_PCT, REHEARSAL_DRIFT_PCT, compare_runs
from rayreplay.results.files import load


@click.command()
@click.argument("a")
@click.argument("b")
@fail_over_option
@click.option(
    "--drift",
    type=percent,
    metavar="PERCENT",
    help=f"How much equal runs may differ. Default: {GPU_DRIFT_PCT:g}, "
    f"or {REHEARSAL_DRIFT_PCT:g} on the cpu backend or a shared GPU.",
)
@json_option
def command(a: str, b: str, fail_over: float, drift: float | None, as_json: bool) -> None:
    """Judge the results B (after) against the reference A (before).

    Exits with status 1 if B is slower, or if only B hung, ended in an error or delivered wrong data.
    A comparison that cannot tell exits with 0, and says so.
    """
    comparison = compare_runs(load(a), load(b), drift)
    if as_json:
        print_json(comparison_json(comparison, fail_over))
    else:
        print_comparison(console(), comparison, fail_over)
    if comparison.regressed(fail_over):
        raise SystemExit(1)
