"""The arguments and options that several commands share. Those of a replay are in flags.py."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

from rayreplay.cluster.interrupts import terminate_as_interrupt
from rayreplay.errors import InputError, ReplayError

_PRINTED = "rayreplay.json_printed"

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
run_option = click.option(
    "--run", type=int, metavar="K", help="Which run to read, where the input holds several."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")


def print_json(data: Mapping[str, Any]) -> None:
    """What `--json` prints. A command prints one object, so later calls do nothing."""
    shared = click.get_current_context().meta
    if not shared.get(_PRINTED):
        shared[_PRINTED] = True
        click.echo(json.dumps(data, indent=2))


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """While a command uses Ray: SIGTERM acts like Ctrl-C, and the autoscaler's messages stay off stdout."""
    with terminate_as_interrupt(), contextlib.redirect_stdout(sys.stderr):
        yield


def raise_if_ended_early(failure: BaseException | None) -> None:
    """Call this with `TrialRunner.failure`, after printing what was measured."""
    if failure:
        kind = InputError if isinstance(failure, InputError) else ReplayError
        raise kind(f"{str(failure) or 'interrupted'}\nThe result covers only what had been measured by then.")
