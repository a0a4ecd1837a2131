"""The flags of the commands that replay, made from the declarations in model/options.py."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import click

from rayreplay.errors import InputError
from rayreplay.model import options
from rayreplay.results.rounds import REPEAT
from rayreplay.units import parse_size

_Decorator = Callable[[Any], Any]


def _call_range(text: str) -> slice:
    """Group calls as in a Python slice (`10:20`, `-5:`), or a single one."""
    if re.fullmatch(r"-?\d{1,18}", text):
        return slice(int(text), int(text) + 1 or None)
    found = re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?", text)
    if not found:
        raise click.BadParameter(f"{text!r} is not a range of calls: write one like 10:20, 10:, :20 or 7")
    return slice(*(None if end is None else int(end) for end in found.groups()))


def size(text: str) -> int:
    """Bytes, such as `4096` or `64M`. click puts the flag's name in the error."""
    try:
        return parse_size(text)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def percent(text: str) -> float:
    value = float(text.removesuffix("%"))
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a percentage of 0 or more")
    return value


fail_over_option = click.option(
    "--fail-over",
    type=percent,
    default="0",
    metavar="PERCENT",
    help="Exit 1 only if B is slower by more than this. By default any detectable slowdown does.",
)


repeat_option = click.option(
    "--repeat", type=int, default=REPEAT, metavar="N", help=f"Repetitions in each run.  [default: {REPEAT}]"
)
"""For the commands that compare runs, where one repetition would be too noisy."""


def variables(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str] | None:
    for pair in pairs:
        if "=" not in pair[1:]:
            raise click.BadParameter(f"{pair!r} is not like NCCL_ALGO=Ring")
    return dict(pair.split("=", 1) for pair in pairs) or None


# How click parses each type of option. The bounds are checked later, by `Options.updated`.
_PARSING: dict[Any, dict[str, Any]] = {
    options.FromZero: {"type": int, "metavar": "N"},
    options.FromOne: {"type": int, "metavar": "N"},
    options.Seconds: {"type": float, "metavar": "S"},
    options.PositiveSize: {"type": size, "metavar": "SIZE"},
    options.Text: {},
    options.Calls: {"type": _call_range, "metavar": "A:B"},
    options.Hosts: {"multiple": True, "callback": lambda ctx, param, lists: lists or None, "metavar": "LIST"},
    options.Variables: {"multiple": True, "callback": variables, "metavar": "K=V"},
}


def flag(name: str) -> _Decorator:
    """The flag of one option. It is None when absent, so that a command knows what the user gave."""
    option = options.OPTIONS[name]
    default, help = option.default, option.help
    if option.type is options.Switch:
        return click.option(option.flag, name, is_flag=True, flag_value=not default, default=None, help=help)
    if default:
        help += f"  [default: {default:g}]" if isinstance(default, float) else f"  [default: {default}]"
    parsing = {"type": click.Choice(option.choices)} if option.choices else _PARSING[option.type]
    return click.option(option.flag, name, help=help, **{"metavar": option.metavar, **parsing})


def flags(*groups: options.FlagGroup) -> _Decorator:
    """The flags of all options in these groups."""

    def decorate(command: Any) -> Any:
        for option in reversed(options.OPTIONS.values()):
            if option.group in groups:
                command = flag(option.name)(command)
        return command

    return decorate


def trial_flags(command: Any) -> Any:
    """For the commands that run trials: `run`'s flags for choosing calls and for ranks.

    A trial is never restarted, so `--help` leaves out `--max-restarts`. It is accepted, so that a script can
    pass the same flags to every command.
    """
    for option in reversed(options.OPTIONS.values()):
        if option.group in ("calls", "ranks") and option.name != "max_restarts":
            command = flag(option.name)(command)
    return click.option("--max-restarts", type=int, hidden=True, expose_value=False)(command)


def shown_defaults(defaults: Mapping[str, float]) -> _Decorator:
    """For a command whose defaults differ from `run`'s: makes its `--help` show them."""

    def decorate(command: Any) -> Any:
        for param in command.params:
            if param.name in defaults:
                param.help = f"{options.OPTIONS[param.name].help}  [default: {defaults[param.name]:g}]"
        return command

    return decorate
