"""`rayreplay shrink`."""

from typing import Any

import click

from rayreplay.api.shrink import TRIES, shrink
from rayreplay.api.trace import load
from rayreplay.cli.common import (
    inputs_argument,
    json_option,
    print_json,
    raise_if_ended_early,
    replaying,
    run_option,
)
from rayreplay.cli.flags import flag, trial_flags
from rayreplay.report.shrink import summary
from rayreplay.results.writer import default_folder


@click.command("shrink")
@inputs_argument
@click.option(
    "--out", "-o", metavar="DIR", help="A new folder for the result.  [default: a time-stamped one]"
)
@click.option("--replay", is_flag=True, help="Keep a hang, a crash or wrong data that shows in a replay.")
@click.option(
    "--tries", default=TRIES, metavar="N", show_default=True, help="How often to replay each candidate."
)
@click.option(
    "--anonymize", is_flag=True, help="Give hosts aliases; remove paths, stacks and private values."
)
@json_option
@run_option
@flag("mode")
@flag("gaps")
@flag("graph")
@trial_flags
def command(inputs: tuple[str, ...], out: str | None, as_json: bool, run: int | None, **values: Any) -> None:
    """Cut a failure down to a few ranks and calls, and write a folder that reproduces it.

    It keeps the finding of `check`, which needs no GPU. With --replay it keeps what goes wrong in a replay
    instead. --tries and the flags from --mode on apply only then.

    Exits with 0 once the folder is written, 2 if there is no fault to keep, and 3 if the search was ended
    early. The folder then holds the smallest trace that had failed.
    """
    folder = default_folder() if out is None else out
    with replaying():
        shrunk = shrink(load(inputs, run=run), out=folder, **values)
    if as_json:
        print_json(shrunk.to_dict())
    else:
        click.echo(summary(shrunk._found, folder))
    raise_if_ended_early(shrunk._failure)
