"""`rayreplay bench`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from rayreplay.cli.common import json_option, print_json, replaying
from rayreplay.cli.flags import flags, size
from rayreplay.experiments.bench.request import NUMBERS, Request

_size = functools.partial(click.option, type=size, metavar="SIZE", show_default=True)


def _number(*names: str, help: str) -> Callable[[Any], Any]:
    name = next(name for name in names if name.startswith("--"))[2:]
    default, least, most = NUMBERS[name]
    kind = click.IntRange(least, most)
    return click.option(*names, type=kind, default=default, metavar="N", help=f"{help}  [default: {default}]")


@click.command("bench")
@click.argument("collective")
@_number("--ranks", "-g", "--ngpus", help="Ranks in all, a GPU each.")
@_size("-b", "--minbytes", default="32M", help="The first size.")
@_size("-e", "--maxbytes", default="32M", help="The largest size.")
@_size("-i", "--stepbytes", default="1M", help="Add this to each size.")
@_number("-f", "--stepfactor", help="Multiply each size by this instead.")
@click.option("-d", "--datatype", default="float", show_default=True, help="Or all.")
@click.option("-o", "--op", default="sum", show_default=True, help="Or all.")
@click.option("-r", "--root", default="0", show_default=True, help="A rank, or all.")
@_number("-n", "--iters", help="Timed groups of calls.")
@_number("-w", "--warmup_iters", help="Untimed calls before them.")
@_number("-m", "--agg_iters", help="Calls in each group.")
@_number("-c", "--check", help="Checked rounds, with fresh data each.")
@_number("-z", "--blocking", help="Above 0: a barrier before each group, timed alone.")
@_number("-a", "--average", help="Report 0 rank 0, 1 the mean, 2 the least, 3 the most.")
@_number("-G", "--cudagraph", help="Capture the calls as a graph, and launch it this often.")
@click.option("-T", "seconds", type=float, metavar="S", help="The same as --timeout.")
@click.option("--min-busbw", type=float, metavar="GB/S", help="Exit with 1 below this average bus bandwidth.")
@click.option("--out", metavar="DIR", help="Also write results that `report` and `compare` read.")
@json_option
@flags("ranks")
def command(collective: str, seconds: float | None, out: str | None, as_json: bool, **given: Any) -> None:
    """Time a collective over a range of sizes, as nccl-tests and rccl-tests do.

    COLLECTIVE is allreduce, allgather, reducescatter, broadcast, reduce, gather, scatter, alltoall,
    alltoallv or sendrecv. Names like all_reduce_perf work too.

    Exits with 1 on wrong data, a crashed rank, or a bandwidth below --min-busbw.
    """
    request = Request.of(collective, given | {"timeout": seconds or given["timeout"] or None})
    # Imported here so that a bad flag does not wait for Ray.
    from rayreplay.experiments.bench.measure import bench

    table = sys.stderr if as_json else sys.stdout
    with replaying():
        result = bench(request, out, lambda text: click.echo(text, table))
    if as_json:
        print_json(result.to_dict())
    if not result.ok:
        raise SystemExit(1)
