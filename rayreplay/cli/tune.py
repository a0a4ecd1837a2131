"""`rayreplay tune`."""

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
from rayreplay.cli.flags import flag, repeat_option, trial_flags
from rayreplay.experiments.selection import apply_options
from rayreplay.experiments.tune import BUDGET_S
from rayreplay.model.options import Options
from rayreplay.report.console import console
from rayreplay.report.tuning import print_tuning
from rayreplay.results.writer import default_folder


@click.command("tune")
@inputs_argument
@click.option("-o", "--out", metavar="DIR", help="Folder for the files.  [default: a new, time-stamped one]")
@click.option(
    "--budget",
    type=float,
    default=BUDGET_S,
    metavar="SECONDS",
    help=f"How long to use the nodes, for the search and its confirmation.  [default: {BUDGET_S:g}]",
)
@json_option
@run_option
@flag("mode")
@flag("gaps")
@repeat_option
@flag("warmup")
@flag("graph")
@trial_flags
def command(
    inputs: tuple[str, ...], out: str | None, budget: float, as_json: bool, run: int | None, **values: Any
) -> None:
    """Find faster algorithms, protocols and channel counts for a trace's calls.

    Writes a tuner file and a set of variables, each only if its gain over the library's defaults is shown.
    Exits with 0 also if the defaults are best, and with 3 if the trace fails with them or after Ctrl-C.
    """
    options = Options().updated({name: value for name, value in values.items() if value is not None})
    with replaying():
        plan = apply_options(load(inputs, run=run)._plan, options)
        # Imported here so that --help and a bad input do not wait for Ray.
        from rayreplay.experiments.tune.tuning import run_tune

        result, failure = run_tune(
            plan, options, budget_s=budget, out=default_folder() if out is None else out
        )

    if as_json:
        print_json(result.to_json())
    else:
        print_tuning(console(), result)
    raise_if_ended_early(failure)
