"""`rayreplay locate`."""

from pathlib import Path
from typing import Any

import click

from rayreplay.api.locate import DEFAULTS, locate
from rayreplay.api.outputs import check_not_an_input
from rayreplay.api.trace import load
from rayreplay.cli.common import json_option, print_json, raise_if_ended_early, replaying, run_option
from rayreplay.cli.flags import flag, percent, shown_defaults, trial_flags
from rayreplay.errors import InputError
from rayreplay.report.console import console


@shown_defaults(DEFAULTS)
@click.command("locate")
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option("--links", is_flag=True, help="Measure every pair of nodes. N nodes take about N rounds.")
@click.option(
    "--slower-than",
    type=percent,
    metavar="PERCENT",
    help="A pair is slow if it takes this much longer than a typical one.  [default: 10; cpu backend: 100]",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write one self-contained page, with a heat map of the pairs.",
)
@json_option
@run_option
@flag("repeat")
@trial_flags
def command(
    inputs: tuple[str, ...], html: Path | None, as_json: bool, run: int | None, **options: Any
) -> None:
    """Find the nodes, links and GPUs that are slow, give wrong data, hang or crash.

    Pairs of nodes replay the costliest calls of INPUT side by side, or a standard mix if there is no INPUT.
    Suspects are then paired with good nodes. It uses every node that --nodes and --exclude allow.

    Exits with 1 if it saw a fault, 2 on unusable input or too few nodes, and 3 if it could not finish.
    """
    if html:
        check_not_an_input(html, inputs)
        if not html.parent.is_dir():
            raise InputError(f"cannot write {html}: there is no folder {html.parent}")
    with replaying():
        found = locate(load(inputs, run=run) if inputs else None, **options)
    report = found._report
    if as_json:
        print_json(report.to_json())
    else:
        report.print(console())
    if html:
        found.save_html(html)
    raise_if_ended_early(report.result.failure)
    if not found.ok:
        raise SystemExit(1)
