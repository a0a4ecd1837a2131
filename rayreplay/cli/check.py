"""`rayreplay check`."""

import click

from rayreplay.cli.allocator import reuse_freed_memory
from rayreplay.cli.common import inputs_argument, json_option, print_json, run_option
from rayreplay.columns.no_pandas import leave_pandas_unloaded
from rayreplay.report.console import console
from rayreplay.report.diagnosis import print_overview, print_tasks, print_verdict, summary_json
from rayreplay.report.findings import print_findings


@click.command("check")
@inputs_argument
@json_option
@run_option
@click.option("--verbose", "-v", is_flag=True, help="List each group call's tasks, and cut no list short.")
def command(inputs: tuple[str, ...], as_json: bool, run: int | None, verbose: bool) -> None:
    """Find the rank and the call that hung a job. Needs no GPU.

    INPUT is files, folders, globs, or - for standard input. The format is recognised from the content.

    Exits with 0 if no fault is found, 1 if one is, and 2 if the input cannot be used.
    """
    leave_pandas_unloaded()
    reuse_freed_memory()
    from rayreplay.api.trace import load  # after those two, since importing the readers creates arrays

    plan = load(inputs, run=run)._plan
    if as_json:
        print_json(summary_json(plan))
    else:
        terminal = console()
        print_overview(terminal, plan, verbose=verbose)
        if verbose:
            print_tasks(terminal, plan)
        print_findings(terminal, plan.findings, verbose=verbose)
        print_verdict(terminal, plan)
    if any(finding.severity == "error" for finding in plan.findings):
        raise SystemExit(1)
