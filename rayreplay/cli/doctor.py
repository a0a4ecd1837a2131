"""`rayreplay doctor`."""

import contextlib
import dataclasses
import sys
from collections import Counter

import click

from rayreplay.cli.common import json_option, print_json
from rayreplay.units import plural, printable


@click.command("doctor")
@click.option(
    "--address", help="The Ray cluster: HOST:PORT, ray://HOST:PORT, auto, or local for this machine."
)
@click.option("--library", metavar="PATH", help="The NCCL or RCCL build to try, as the nodes see it.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=120,
    show_default=True,
    metavar="S",
    help="How long the nodes may take to answer.",
)
@json_option
def command(address: str | None, library: str | None, timeout: float, as_json: bool) -> None:
    """Say what each node has and lacks for a replay on GPUs. Exits with 1 if anything needs mending."""
    from rayreplay.cluster.doctor import probe_cluster  # so that --help does not wait for Ray

    with contextlib.redirect_stdout(sys.stderr):
        cluster = probe_cluster(address, library, timeout)
    problems = len(cluster.problems) + sum(len(node.problems) for node in cluster.nodes)
    if as_json:
        print_json(dataclasses.asdict(cluster))
    else:
        lines = []
        for node in cluster.nodes:
            gpus = ", ".join(f"{count} x {gpu}" for gpu, count in Counter(node.gpus).items())
            versions = ", ".join(f"{name} {version}" for name, version in node.versions.items())
            facts = [("GPUs", gpus or "none usable"), ("library", node.library)]
            facts += [("transport", node.transport), ("versions", versions)]
            facts += [("PROBLEM", problem) for problem in node.problems]
            lines += [node.host, *(f"  {label:<9} {text}" for label, text in facts if text)]
        lines += [f"PROBLEM {problem}" for problem in cluster.problems]
        lines += [f"WARNING {warning}" for warning in cluster.warnings]
        if not any(node.gpus for node in cluster.nodes):
            lines.append("No node has a usable GPU now. `check` and `run --backend cpu` need none.")
        lines.append(f"{plural(len(cluster.nodes), 'node')}, {plural(problems, 'problem')}.")
        click.echo(printable("\n".join(lines)))
    if problems:
        raise SystemExit(1)
