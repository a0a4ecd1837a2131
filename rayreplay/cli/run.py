"""`rayreplay run`."""

import contextlib
import os
import shlex
import sys
from typing import Any

import click

from rayreplay.api.trace import load
from rayreplay.cli.common import json_option, print_json, run_option
from rayreplay.cli.flags import flags
from rayreplay.cluster.interrupts import terminate_as_interrupt
from rayreplay.cluster.progress import Progress
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.needs import needs
from rayreplay.experiments.resume import resumed_inputs, resumed_options
from rayreplay.experiments.selection import apply_options, input_counts
from rayreplay.findings import name_ranks
from rayreplay.model.options import Options
from rayreplay.model.plan import Plan
from rayreplay.report import diagnosis, summary
from rayreplay.report.console import console
from rayreplay.report.findings import print_findings
from rayreplay.results.files import read_info
from rayreplay.results.writer import default_folder
from rayreplay.units import format_size, plural

_MOST_NODES_LISTED = 16


@click.command("run")
@click.argument("inputs", metavar="INPUT...", nargs=-1)
@click.option(
    "--out", metavar="DIR", help="Folder or URI for the results.  [default: a new, time-stamped one]"
)
@json_option
@click.option("--verbose", "-v", is_flag=True, help="List each group call's tasks by rank.")
@click.option("--dry-run", is_flag=True, help="Say how many GPUs and nodes, and how much memory, it takes.")
@click.option(
    "--resume", metavar="DIR", help="Complete the unfinished run in DIR, with its input and options."
)
@run_option
@flags("calls", "run", "ranks")
def command(
    inputs: tuple[str, ...],
    out: str | None,
    as_json: bool,
    verbose: bool,
    dry_run: bool,
    resume: str | None,
    run: int | None,
    **values: Any,
) -> None:
    """Replay a log's calls on Ray, timed and checked.

    INPUT is files, folders, globs, URIs, or - for standard input. The format is recognised from the content.

    Exits with 0 if all is well, 1 on wrong data or a crashed rank (with --strict, also on skipped calls),
    2 on unusable input, and 3 if the replay could not finish. Whatever had finished by then is kept.
    """
    given = {name: value for name, value in values.items() if value is not None}
    if resume is None:
        options = Options().updated(given)
    elif out is not None and out != resume:
        raise click.UsageError("--resume writes to the folder that it completes: leave out --out")
    else:
        earlier, out = read_info(resume), resume
        options = resumed_options(earlier, given)
        inputs, run = inputs or resumed_inputs(earlier), earlier.run if run is None else run
    if not inputs:
        raise click.UsageError("name the log to replay, or a run to complete with --resume")

    with terminate_as_interrupt():
        trace = load(inputs, run=run)
        plan = apply_options(trace._plan, options)
        if verbose:
            diagnosis.print_tasks(console(stderr=as_json), plan)
        if dry_run and as_json:
            chosen = {"replayed_ranks": len(plan.ranks), "selected": len(plan.group_calls)}
            counts = diagnosis.summary_json(plan) | input_counts(trace._plan) | chosen
            print_json(counts | needs(plan, options))
            return
        if dry_run:
            _print_needs(plan, options, verbose)
            return

        # Imported here so that --help, a dry run and a bad input do not wait for Ray.
        from rayreplay.experiments.run import RunInput, run_replay

        read, out = RunInput(trace._plan, trace._inputs, run), default_folder() if out is None else out
        _announce(plan, out)
        # Ray prints the autoscaler's messages on stdout, which belongs to the result.
        with contextlib.redirect_stdout(sys.stderr):
            result, failure = run_replay(read, plan, options, out=out, resume=resume is not None)

    if as_json:
        print_json(summary.summary_json(result))
    else:
        summary.print_summary(console(), result, verbose=verbose)
    if failure:
        kind = InputError if isinstance(failure, InputError) else ReplayError
        message = str(failure) or "interrupted"
        if result.executed:
            folder = shlex.quote(result.folder or "")
            message += f"\nWhat had finished is kept: `rayreplay run --resume {folder}` goes on from there."
        raise kind(message)
    if result.stuck:
        raise SystemExit(3)
    if not result.ok:
        raise SystemExit(1)


def _announce(plan: Plan, out: str) -> None:
    say = Progress().say
    say(f"Replaying {diagnosis.headline(plan)}")
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "://" not in out and not os.path.isabs(out):
        say(
            f"This is a Ray job: {os.path.abspath(out)} stays on the cluster, and may be deleted with the "
            "job. To keep the results, give --out a URI or an absolute path."
        )


def _print_needs(plan: Plan, options: Options, verbose: bool) -> None:
    needed = needs(plan, options)
    terminal = console()
    terminal.print(f"{diagnosis.headline(plan)}\n")
    print_findings(terminal, plan.findings, verbose=verbose)
    terminal.print(f"The replay needs {plural(needed['gpus'], 'GPU')} on {plural(needed['nodes'], 'node')}:")
    listed = needed["layout"] if verbose else needed["layout"][:_MOST_NODES_LISTED]
    for number, node in enumerate(listed):
        each = (
            f", up to {format_size(node['gpu_memory_bytes'])} on one GPU" if node["gpu_memory_bytes"] else ""
        )
        terminal.print(
            f"  node {number}: {name_ranks(node['ranks'])}, {plural(node['gpus'], 'GPU')}, "
            f"{format_size(node['memory_bytes'])} of buffer memory{each}"
        )
    if hidden := needed["nodes"] - len(listed):
        terminal.print(f"  and {plural(hidden, 'more node')} (--verbose)")
    terminal.print("The runtime and the library need memory of their own on top. Nothing was started.")
