"""`rayreplay check`."""

import gc
from pathlib import Path

import click

from rayreplay.cli.common import inputs_argument, json_option, print_json, run_option
from rayreplay.columns.allocator import reuse_freed_memory
from rayreplay.columns.no_pandas import leave_pandas_unloaded


@click.command("check")
@inputs_argument
@json_option
@run_option
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write the verdict as one self-contained page.",
)
@click.option(
    "--address",
    help="Parse on this Ray cluster, whose nodes must see INPUT: HOST:PORT, ray://HOST:PORT or auto.",
)
@click.option("--verbose", "-v", is_flag=True, help="List each group call's tasks, and cut no list short.")
def command(
    inputs: tuple[str, ...],
    as_json: bool,
    run: int | None,
    strict: bool,
    html: Path | None,
    address: str | None,
    verbose: bool,
) -> None:
    """Say why a job failed, which rank and host are at fault, and what to do. Needs no GPU.

    INPUT is files, folders, globs, or - for standard input: the job's output, such as slurm-123.out, and
    any NCCL logs, Flight Recorder dumps, RAS reports or dmesg output. Formats are recognised by content.

    Exits with 1 if the job failed, 2 if the input cannot be used, and otherwise 0.
    """
    leave_pandas_unloaded()
    reuse_freed_memory()
    # A large job has millions of objects that live to the end. Searching them for cycles frees nothing.
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    # Imported after those two, since importing the readers and the model creates arrays.
    from rayreplay.api.outputs import check_not_an_input
    from rayreplay.api.trace import load
    from rayreplay.report.check import check_json, print_check
    from rayreplay.report.console import console

    if html:
        check_not_an_input(html, inputs)
    trace = load(inputs, run=run, address=address)
    plan = trace._plan if verbose else trace._summary
    if html:
        # Imported here because Jinja is slow to import.
        from rayreplay.report.check_page import render_page
        from rayreplay.report.templating import write_html

        write_html(html, render_page(plan, inputs))
    if as_json:
        print_json(check_json(plan))
    else:
        print_check(console(), plan, verbose=verbose)
    warned = any(finding.severity != "note" for finding in plan.findings)
    if plan.verdict.outcome == "failed" or (strict and warned):
        raise SystemExit(1)
