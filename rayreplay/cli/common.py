"""The arguments and options that several commands share. Those of a replay are in flags.py."""

import json
from collections.abc import Mapping
from typing import Any

import click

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
