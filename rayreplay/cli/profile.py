"""`rayreplay profile`."""

from pathlib import Path

import click

from rayreplay.cli.common import inputs_argument, json_option, print_json, run_option
from rayreplay.columns.allocator import reuse_freed_memory
from rayreplay.columns.no_pandas import leave_pandas_unloaded


@click.command("profile")
@inputs_argument
@json_option
@run_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write the profile as one self-contained page, with plots.",
)
@click.option("--verbose", "-v", is_flag=True, help="Cut no list short.")
def command(
    inputs: tuple[str, ...], as_json: bool, run: int | None, html: Path | None, verbose: bool
) -> None:
    """Say why a job is slow: its step, what its calls cost, and who is late. Needs no GPU.

    INPUT is PyTorch's profiler traces, Flight Recorder dumps, or NCCL logs with timestamps, given as for
    `check`. Exits with 2 if the input has no times finer than a second, and otherwise with 0.
    """
    leave_pandas_unloaded()
    reuse_freed_memory()
    # Imported after those two, since importing the readers and the model creates arrays.
    from rayreplay.api.outputs import check_not_an_input
    from rayreplay.api.profile import profile
    from rayreplay.report.console import console
    from rayreplay.report.profile import print_profile, profile_json

    if html:
        check_not_an_input(html, inputs)
    found = profile(inputs, run=run)
    if html:
        found.save_html(html)
    if as_json:
        print_json(profile_json(found._profile, found.findings))
    else:
        print_profile(console(), found._profile, found.findings, verbose=verbose)
