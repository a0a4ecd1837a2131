"""`rayreplay convert`."""

from pathlib import Path

import click

from rayreplay.api.convert import convert
from rayreplay.cli.common import inputs_argument, run_option
from rayreplay.cli.flags import flag
from rayreplay.report.console import console
from rayreplay.report.diagnosis import headline
from rayreplay.report.findings import print_findings
from rayreplay.units import format_size, printable


@click.command("convert")
@inputs_argument
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write: NAME.parquet or NAME.log.",
)
@flag("calls")
@click.option(
    "--anonymize", is_flag=True, help="Give hosts, addresses and pids aliases; remove paths and messages."
)
@run_option
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
def command(
    inputs: tuple[str, ...], output: Path, calls: slice | None, anonymize: bool, run: int | None, force: bool
) -> None:
    """Rewrite a trace as one Parquet file or one clean log, which every command reads.

    The new file is read back, and kept only if it gives the same calls and the same verdict.
    """
    plan, remarks = convert(inputs, output, calls=calls, anonymize=anonymize, run=run, force=force)
    warnings = console(stderr=True)
    print_findings(warnings, plan.findings)
    for remark in remarks:
        warnings.print(remark)
    click.echo(printable(f"Wrote {output} ({format_size(output.stat().st_size)}): {headline(plan)}"))
