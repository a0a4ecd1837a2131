"""`rayreplay bench`."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click

from rayreplay.cli.flags import flags, size
from rayreplay.cluster.interrupts import terminate_as_interrupt
from rayreplay.collectives import FACTS, Func
from rayreplay.experiments.bench.points import Method, Sweep
from rayreplay.experiments.bench.table import OP_NAMES, TYPE_NAMES
from rayreplay.limits import MAX_RANKS
from rayreplay.model.options import Options

_COLLECTIVES = {func.name.lower(): func for func in Func if not FACTS[func].p2p} | {"sendrecv": Func.Send}
_MOST_PER_GROUP = 65536


def _collective(ctx: click.Context, param: click.Parameter, text: str) -> Func:
    name = text.lower().removesuffix("_perf").replace("_", "").replace("-", "")
    if name not in _COLLECTIVES:
        raise click.BadParameter(f"{text!r} is not one of {', '.join(_COLLECTIVES)}")
    return _COLLECTIVES[name]


def _named(names: Mapping[Any, str]) -> Callable[[click.Context, click.Parameter, str], list[Any]]:
    """Takes nccl-tests' name, rayreplay's own, or `all`."""

    def callback(ctx: click.Context, param: click.Parameter, text: str) -> list[Any]:
        chosen = [member for member, name in names.items() if text in ("all", name, member.name)]
        if not chosen:
            raise click.BadParameter(f"{text!r} is not one of {', '.join(names.values())}, all")
        return chosen

    return callback


_size = functools.partial(click.option, type=size, metavar="SIZE", show_default=True)


def _number(
    *names: str, default: int, least: int = 0, most: int = 2**31 - 1, help: str
) -> Callable[[Any], Any]:
    kind = click.IntRange(least, most)
    return click.option(*names, type=kind, default=default, metavar="N", help=f"{help}  [default: {default}]")


@click.command("bench")
@click.argument("func", metavar="COLLECTIVE", callback=_collective)
@_number("--ranks", "-g", "--ngpus", default=1, least=1, most=MAX_RANKS, help="Ranks in all, a GPU each.")
@_size("-b", "--minbytes", default="32M", help="The first size.")
@_size("-e", "--maxbytes", default="32M", help="The largest size.")
@_size("-i", "--stepbytes", default="1M", help="Add this to each size.")
@_number("-f", "--stepfactor", default=1, least=1, help="Multiply each size by this instead.")
@click.option(
    "-d", "--datatype", default="float", show_default=True, callback=_named(TYPE_NAMES), help="Or all."
)
@click.option("-o", "--op", default="sum", show_default=True, callback=_named(OP_NAMES), help="Or all.")
@click.option("-r", "--root", default="0", show_default=True, help="A rank, or all.")
@_number("-n", "--iters", default=20, least=1, help="Timed groups of calls.")
@_number("-w", "--warmup_iters", default=1, help="Untimed calls before them.")
@_number("-m", "--agg_iters", default=1, least=1, most=_MOST_PER_GROUP, help="Calls in each group.")
@_number("-c", "--check", default=1, help="Checked rounds, with fresh data each.")
@_number("-z", "--blocking", default=0, most=3, help="Above 0: a barrier before each group, timed alone.")
@_number("-a", "--average", default=1, most=3, help="Report 0 rank 0, 1 the mean, 2 the least, 3 the most.")
@_number("-G", "--cudagraph", default=0, help="Capture the calls as a graph, and launch it this often.")
@click.option("-T", "seconds", type=float, metavar="S", help="The same as --timeout.")
@flags("ranks")
def command(seconds: float | None, **given: Any) -> None:
    """Time a collective over a range of sizes, with the flags and the table of nccl-tests and rccl-tests.

    COLLECTIVE is allreduce, allgather, reducescatter, broadcast, reduce, gather, scatter, alltoall,
    alltoallv or sendrecv. Names like all_reduce_perf work too.
    """
    sweep = Sweep(**{field.name: given.pop(field.name) for field in dataclasses.fields(Sweep)})
    method = Method(*(given.pop(name) for name in Method._fields))
    options = Options().updated(given | {"timeout": seconds or given["timeout"] or None})
    from rayreplay.experiments.bench.measure import (
        bench,  # only now, so that a bad flag does not wait for Ray
    )

    # Ray prints the autoscaler's messages on stdout, which belongs to the table.
    stdout = sys.stdout
    with terminate_as_interrupt(), contextlib.redirect_stdout(sys.stderr):
        passed = bench(sweep, method, options, lambda text: click.echo(text, stdout))
    if not passed:
        raise SystemExit(1)
