"""`rayreplay bench`."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

import click

from rayreplay.cli.common import SIZE
from rayreplay.cli.ranks import rank_options
from rayreplay.cluster.interrupts import terminate_as_interrupt
from rayreplay.cluster.progress import Progress
from rayreplay.collectives import FACTS, DataType, Func, Op
from rayreplay.errors import InputError
from rayreplay.experiments.bench.points import Method, Point
from rayreplay.experiments.bench.table import OP_NAMES, TYPE_NAMES, SweepTable
from rayreplay.experiments.options import Options
from rayreplay.limits import MAX_RANKS
from rayreplay.results.result import caveat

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


def _number(
    *names: str, default: int, least: int = 0, most: int = 2**31 - 1, help: str
) -> Callable[[Any], Any]:
    kind = click.IntRange(least, most)
    return click.option(*names, type=kind, default=default, metavar="N", help=f"{help}  [default: {default}]")


@click.command("bench")
@click.argument("func", metavar="COLLECTIVE", callback=_collective)
@_number("--ranks", "-g", "--ngpus", default=1, least=1, most=MAX_RANKS, help="Ranks in all, a GPU each.")
@click.option("-b", "--minbytes", type=SIZE, default="32M", show_default=True, help="The first size.")
@click.option("-e", "--maxbytes", type=SIZE, default="32M", show_default=True, help="The largest size.")
@click.option("-i", "--stepbytes", type=SIZE, default="1M", show_default=True, help="Add this to each size.")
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
@rank_options
def command(func: Func, ranks: int, seconds: float | None, **flags: Any) -> None:
    """Time a collective over a range of sizes, with the flags and the table of nccl-tests and rccl-tests.

    COLLECTIVE is allreduce, allgather, reducescatter, broadcast, reduce, gather, scatter, alltoall,
    alltoallv or sendrecv. Names like all_reduce_perf work too.
    """
    sizes = [flags.pop(name) for name in ("minbytes", "maxbytes", "stepbytes", "stepfactor")]
    points = _points(func, ranks, flags.pop("datatype"), flags.pop("op"), flags.pop("root"), sizes)
    method = Method(*(flags.pop(name) for name in Method._fields))
    options = Options().updated(flags | {"timeout": seconds or flags["timeout"] or None})
    least, most, step, factor = sizes
    notes = [
        f"nRanks {ranks} minBytes {least} maxBytes {most} "
        f"step: {f'{factor}(factor)' if factor > 1 else f'{step}(bytes)'} "
        f"warmup iters: {method.warmup_iters} iters: {method.iters} agg iters: {method.agg_iters} "
        f"validation: {method.check} graph: {method.cudagraph}"
    ]
    if not FACTS[func].allows_in_place:
        notes.append("This collective has no in-place form: those columns time the out-of-place call again.")
    # Ray prints the autoscaler's messages on stdout, which belongs to the table.
    stdout = sys.stdout
    with terminate_as_interrupt(), contextlib.redirect_stdout(sys.stderr):
        wrong = _sweep(points, method, options, notes, stdout)
    if wrong:
        raise SystemExit(1)


def _points(
    func: Func, ranks: int, datatypes: list[DataType], ops: list[Op], root: str, sizes: list[int]
) -> Iterator[Point]:
    least, most, step, factor = sizes
    if least > most:
        raise InputError(f"-b ({least}) is above -e ({most})")
    if root != "all" and not (root.isdecimal() and len(root) < 10 and int(root) < ranks):
        raise InputError(f"-r must be all or a rank from 0 to {ranks - 1}, not {root!r}")
    if factor == 1 and not step and least < most:
        raise InputError("-i 0 never reaches -e: give a step, or a factor with -f")

    def sweep() -> Iterator[int]:
        size = least
        while size <= most:
            yield size
            size = max(size * factor if factor > 1 else size + step, size + 1)

    roots = range(ranks) if root == "all" else [int(root)]
    facts = FACTS[func]
    forms = itertools.product(datatypes, ops if facts.reduces else [None], roots if facts.rooted else [None])
    return (
        Point(func=func, asked_bytes=size, datatype=datatype, op=op, root=at, ranks=ranks)
        for datatype, op, at in forms
        for size in sweep()
    )


def _sweep(points: Iterator[Point], method: Method, options: Options, notes: list[str], out: TextIO) -> int:
    # Imported here so that --help and a bad flag do not wait for Ray.
    from rayreplay.cluster.engine import Engine
    from rayreplay.experiments.bench.measure import measure

    table, progress = SweepTable(), Progress()
    with Engine(options.request, progress) as engine:
        for number, point in enumerate(points):
            halves = measure(engine, point, method, memory=options.memory, timeout_s=options.timeout)
            if not number:
                run = engine.describe()
                click.echo(table.header(run["placement"], [*notes, *filter(None, [caveat(run)])]), out)
                progress.shown = False
            click.echo(table.row(point, halves), out)
    click.echo(table.footer(), out)
    return table.wrong
