"""`rayreplay report`."""

import click

from rayreplay.cli.common import json_option, print_json
from rayreplay.report.console import console
from rayreplay.report.summary import print_summary, summary_json
from rayreplay.results.files import load
from rayreplay.units import printable


@click.command()
@click.argument("results")
@click.option("--html", metavar="FILE", help="Also write one page, with plots, that works offline.")
@click.option("--verbose", "-v", is_flag=True, help="List every finding, node and size.")
@json_option
def command(results: str, html: str | None, verbose: bool, as_json: bool) -> None:
    """Summarise the folder RESULTS that a replay wrote, finished or not."""
    result = load(results)
    if html is not None:
        from rayreplay.report.page import write_page  # only the page needs matplotlib

        write_page(result, html)
    if as_json:
        print_json(summary_json(result))
    else:
        print_summary(console(), result, verbose=verbose)
    if html is not None:
        click.echo(f"Wrote {printable(html)}", err=True)
