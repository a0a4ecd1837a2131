"""The `rayreplay` command. Each subcommand is `command` in the module of its name, imported on use."""

import atexit
import gc
import importlib
from typing import Any

import click

from rayreplay.cli.failures import reported

_COMMANDS_BY_TASK = {
    "Read what a job left (needs no GPU)": ("check", "profile", "convert"),
    "Replay it": ("run", "bench", "report", "doctor"),
    "Find a bad node, or cut a failure down": ("locate", "shrink"),
    "Compare and tune": ("ab", "compare", "tune"),
}
_COMMANDS = [name for names in _COMMANDS_BY_TASK.values() for name in names]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, names in _COMMANDS_BY_TASK.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            rows = [(f"{name:8}", one.get_short_help_str(100)) for name, one in commands.items() if one]
            with formatter.section(task):
                formatter.write_dl(rows)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # These modules create arrays as they are imported.
        if cmd_name in ("run", "bench", "locate", "ab", "tune", "shrink"):
            from rayreplay.columns.no_pandas import leave_pandas_unloaded

            leave_pandas_unloaded()
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with reported(as_json=False):  # `--help` imports every command
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        # `--json` is looked for here, since the command's own parsing may be what fails.
        with reported(as_json="--json" in ctx.args):
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"max_content_width": 110})
@click.version_option(package_name="rayreplay")
def main() -> None:
    """Say why a distributed GPU job failed or was slow, and replay its NCCL or RCCL calls on Ray."""
    atexit.register(gc.freeze)  # at exit, Python would otherwise search all loaded modules for cycles
