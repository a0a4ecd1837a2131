"""`rayreplay run`."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any, get_args

import click

from rayreplay.api.trace import Trace, load
from rayreplay.cli.common import SIZE, calls_option, json_option, print_json, run_option
from rayreplay.cli.ranks import rank_options
from rayreplay.cluster.interrupts import terminate_as_interrupt
from rayreplay.cluster.progress import Progress
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.needs import needs
from rayreplay.experiments.options import Options
from rayreplay.experiments.selection import reshaped
from rayreplay.findings import name_ranks
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import Mode
from rayreplay.report import diagnosis, summary
from rayreplay.report.console import console
from rayreplay.report.findings import print_findings
from rayreplay.results.files import read_run
from rayreplay.results.result import RunResult
from rayreplay.results.writer import default_folder
from rayreplay.units import format_size, plural

_FREE_ON_RESUME = ("address", "timeout", "node_timeout", "setup_timeout", "max_restarts", "strict")
"""These do not change what is measured."""
_MOST_NODES_LISTED = 16


def _flag(*names: str, help: str, value: bool = True) -> Callable[[Any], Any]:
    """A switch that is None when absent, so that it is known whether the user gave it."""
    return click.option(*names, is_flag=True, flag_value=value, default=None, help=help)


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
@calls_option
@click.option("--max-bytes", type=SIZE, help="Cap each message at this size.")
@click.option("--ranks", type=int, metavar="N", help="Replay on N ranks instead of the log's number.")
@_flag(
    "--native-patterns", help="Run Send/Recv groups that form a collective through the library's own call."
)
@_flag("--include-faulty", help="Issue the faulty calls too, to reproduce a hang under the watchdog.")
@click.option(
    "--mode",
    type=click.Choice(get_args(Mode)),
    help="Each call behind a barrier, or back to back on the logged streams.  [default: lockstep]",
)
@click.option("--repeat", type=int, metavar="N", help="Repetitions, each with fresh data.  [default: 1]")
@click.option("--warmup", type=int, metavar="N", help="Untimed runs of each distinct call.  [default: 1]")
@_flag("--graph", help="Capture the calls as CUDA or HIP graphs, and launch those.")
@_flag("--no-validate", "validate", value=False, help="Do not check the results.")
@_flag("--strict", help="Exit with 1 if any call is skipped.")
@rank_options
def command(
    inputs: tuple[str, ...],
    out: str | None,
    as_json: bool,
    verbose: bool,
    dry_run: bool,
    resume: str | None,
    run: int | None,
    **flags: Any,
) -> None:
    """Replay a log's calls on Ray, timed and checked.

    INPUT is files, folders, globs, URIs, or - for standard input. The format is recognised from the content.

    Exits with 0 if all is well, 1 on wrong data (with --strict, also on skipped calls), 2 on unusable
    input, and 3 if the replay could not finish. Whatever had finished by then is kept.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    earlier = None
    if resume is None:
        options = Options().updated(given)
    elif out is not None and out != resume:
        raise click.UsageError("--resume writes to the folder that it completes: leave out --out")
    else:
        earlier, out = read_run(resume), resume
        options = _resumed_options(earlier, given)
        inputs, run = inputs or _resumed_inputs(earlier), earlier.get("run") if run is None else run
    if not inputs:
        raise click.UsageError("name the log to replay, or a run to complete with --resume")

    with terminate_as_interrupt():
        trace = load(inputs, run=run)
        plan = reshaped(trace._plan, options)
        if verbose:
            diagnosis.print_tasks(console(stderr=as_json), plan)
        if dry_run and as_json:
            chosen = {"replayed_ranks": len(plan.ranks), "selected": len(plan.group_calls)}
            counts = diagnosis.summary_json(plan) | summary.input_counts(trace._plan) | chosen
            print_json(counts | needs(plan, options))
            return
        if dry_run:
            _print_needs(plan, options, verbose)
            return
        record, failure = _replay(trace, plan, options, run, out, earlier)

    if as_json:
        print_json(summary.summary_json(record))
    else:
        summary.print_summary(console(), record, verbose=verbose)
    if failure:
        kind = InputError if isinstance(failure, InputError) else ReplayError
        message = str(failure) or "interrupted"
        if record.executed:
            folder = shlex.quote(record.folder or "")
            message += f"\nWhat had finished is kept: `rayreplay run --resume {folder}` goes on from there."
        raise kind(message)
    if record.stuck:
        raise SystemExit(3)
    if not record.ok:
        raise SystemExit(1)


def _replay(
    trace: Trace,
    plan: Plan,
    options: Options,
    run: int | None,
    out: str | None,
    earlier: Mapping[str, Any] | None,
) -> tuple[RunResult, BaseException | None]:
    # Imported here so that --help, a dry run and a bad input do not wait for Ray.
    from rayreplay.cluster.engine import Engine
    from rayreplay.experiments.run import describe_source, record_replay

    progress = Progress()
    progress.say(f"Replaying {diagnosis.headline(plan)}")
    source, out = describe_source(trace, run), default_folder() if out is None else out
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "://" not in out and not os.path.isabs(out):
        progress.say(
            f"This is a Ray job: {os.path.abspath(out)} stays on the cluster, and may be deleted with the "
            "job. To keep the results, give --out a URI or an absolute path."
        )
    # Ray prints the autoscaler's messages on stdout, which belongs to the result.
    with contextlib.redirect_stdout(sys.stderr), Engine(options.request, progress) as engine:
        if earlier is not None:
            engine.variables = dict(options.request.env)  # the first run's, whatever this shell has
        outcome = record_replay(engine, plan, options, source=source, out=out, earlier=earlier)
    return outcome.record, outcome.failure


def _resumed_options(earlier: Mapping[str, Any], given: dict[str, Any]) -> Options:
    stored = earlier.get("options", {})
    options = Options.from_json({**stored, "backend": earlier.get("backend"), "address": None})
    variables = given.pop("env", {})
    unkept = set(stored.get("env", {})) - set(options.request.env)
    if missing := unkept - set(variables):
        raise InputError(
            f"the run set {', '.join(sorted(missing))}, whose value is not stored: repeat its --env"
        )
    for name, value in [*given.items(), ("env", {**options.request.env, **_without(variables, unkept)})]:
        same = options.updated({name: value}) == options or (name, value) == ("backend", "auto")
        if not same and name not in _FREE_ON_RESUME:
            flag = "no-validate" if name == "validate" else name.replace("_", "-")
            raise InputError(
                f"--{flag} differs from the run that is being resumed: leave it out, or start anew"
            )
    free = {name: given[name] for name in _FREE_ON_RESUME if name in given}
    return options.updated({**free, "env": {**options.request.env, **variables}})


def _without(variables: Mapping[str, str], names: set[str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in names}


def _resumed_inputs(earlier: Mapping[str, Any]) -> tuple[str, ...]:
    inputs = tuple(map(str, earlier.get("inputs", ())))
    if not inputs or "-" in inputs:
        raise InputError("the run read a table or standard input: give its INPUT again beside --resume")
    return inputs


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
