"""The terminal that reports are printed on."""

import sys

from rich.console import Console

_PIPE_WIDTH = 120


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means that a fault was found."""
        raise BrokenPipeError


def console(stderr: bool = False) -> Console:
    """A console that shows text as it is: logs contain brackets and colons that rich would act on."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)
