"""The flags that say where and how ranks run. Each is None when absent, and `Options` has the defaults."""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from rayreplay.experiments.options import Options
from rayreplay.rank.contract import Memory

_Command = TypeVar("_Command", bound=Callable[..., Any])
_DEFAULTS = Options().to_json()


def _variables(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str] | None:
    for pair in pairs:
        if "=" not in pair[1:]:
            raise click.BadParameter(f"{pair!r} is not like NCCL_ALGO=Ring")
    return dict(pair.split("=", 1) for pair in pairs) or None


def _option(flag: str, help: str, **attributes: Any) -> Callable[[Any], Any]:
    if default := _DEFAULTS[flag[2:].replace("-", "_")]:
        help += f"  [default: {default:g}]" if isinstance(default, float) else f"  [default: {default}]"
    return click.option(flag, help=help, **attributes)


_SECONDS = {"type": float, "metavar": "S"}
_OPTIONS = (
    _option(
        "--backend",
        "auto takes cpu only where rayreplay starts its own Ray and finds no GPU.",
        type=click.Choice(["auto", "gpu", "cpu"]),
    ),
    _option("--memory", "The kind of memory for the buffers.", type=click.Choice(get_args(Memory))),
    _option("--library", "The NCCL or RCCL build to load, as the nodes see it.", metavar="PATH"),
    _option("--env", "Set a variable on every rank.", metavar="K=V", multiple=True, callback=_variables),
    _option(
        "--share-gpu", "Put several ranks on one GPU. Proves correctness only.", is_flag=True, default=None
    ),
    _option("--address", "The Ray cluster: HOST:PORT, ray://HOST:PORT, auto, or local for a private one."),
    _option("--gpus-per-node", "Ranks on each node, instead of the log's layout.", type=int, metavar="N"),
    _option(
        "--barrier", "ray sends every rank through Ray for every call.", type=click.Choice(["shared", "ray"])
    ),
    _option("--timeout", "A call that takes longer is reported as stuck.", **_SECONDS),
    _option("--setup-timeout", "For starting the ranks, and for each communicator.", **_SECONDS),
    _option("--node-timeout", "How long to wait for nodes.", **_SECONDS),
    _option("--max-restarts", "How often to go on after losing an actor or a node.", type=int, metavar="N"),
)


def rank_options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
