"""The arguments and options that several commands share."""

import json
import re
from collections.abc import Mapping
from typing import Any

import click

from rayreplay.errors import InputError
from rayreplay.units import parse_size

_PRINTED = "rayreplay.json_printed"


class _Calls(click.ParamType):
    name = "A:B"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> slice:
        if isinstance(value, slice):
            return value
        if re.fullmatch(r"-?\d{1,18}", value):
            return slice(int(value), int(value) + 1 or None)
        found = re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?", value)
        if not found:
            self.fail(f"{value!r} is not a range of calls: write one like 10:20, 10:, :20 or 7", param, ctx)
        return slice(*(None if end is None else int(end) for end in found.groups()))


class _Size(click.ParamType):
    name = "SIZE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except InputError as error:
            self.fail(str(error), param, ctx)


CALLS = _Calls()
"""Group calls as in a Python slice (`10:20`, `-5:`), or a single one. Gives a `slice`."""
SIZE = _Size()
"""Bytes, such as `4096` or `64M`. Gives an `int`."""

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
run_option = click.option(
    "--run", type=int, metavar="K", help="Which run to read, where the input holds several."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
calls_option = click.option(
    "--calls", type=CALLS, help="Only group calls A to B-1, counted from 0. Either end may be left out."
)


def print_json(data: Mapping[str, Any]) -> None:
    """What `--json` prints. A command prints one object, so later calls do nothing."""
    shared = click.get_current_context().meta
    if not shared.get(_PRINTED):
        shared[_PRINTED] = True
        click.echo(json.dumps(data, indent=2))
