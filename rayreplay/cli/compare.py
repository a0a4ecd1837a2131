"""`rayreplay compare`."""

import click

from rayreplay.api.results import compare
from rayreplay.cli.common import json_option, print_json
from rayreplay.cli.flags import fail_over_option, percent
from rayreplay.report import comparison as of_replays
from rayreplay.report import recording_comparison as of_recordings
from rayreplay.report.console import console
from rayreplay.results.comparison import GPU_DRIFT_PCT, REHEARSAL_DRIFT_PCT, RunComparison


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
    """Judge B (after) against the reference A (before).

    Each is a folder of results, or a recording of a job as `profile` takes it. For recordings it also says
    whether the change is in transfers, in waiting, or between the calls.

    Exits with status 1 if B is slower, or if only B hung, ended in an error or delivered wrong data.
    A comparison that cannot tell exits with 0, and says so.
    """
    comparison = compare(a, b, drift=drift)._comparison
    report = of_replays if isinstance(comparison, RunComparison) else of_recordings
    if as_json:
        print_json(report.comparison_json(comparison, fail_over))
    else:
        report.print_comparison(console(), comparison, fail_over)
    if comparison.regressed(fail_over):
        raise SystemExit(1)
