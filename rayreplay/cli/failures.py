"""Turns an error into one line and an exit status. That is never 1, which means that a fault was found."""

import os
import resource
import select
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from rayreplay.cli.common import print_json
from rayreplay.errors import InputError, RayReplayError
from rayreplay.units import format_size, printable

_CLOSED_PIPE = 141
"""What a shell reports for a program that SIGPIPE ended, as in `rayreplay check logs | head -1`."""
_MEMORY_LIMITS = {resource.RLIMIT_AS: "ulimit -v", resource.RLIMIT_DATA: "ulimit -d"}


@contextmanager
def reported(*, as_json: bool) -> Iterator[None]:
    try:
        yield
    except click.exceptions.Exit:
        raise
    except click.UsageError as error:
        if as_json:
            print_json({"error": error.format_message()})
        raise
    except BrokenPipeError as error:
        if not _stdout_is_closed():
            _fail(error, as_json)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more
        raise click.exceptions.Exit(_CLOSED_PIPE) from None
    except (Exception, KeyboardInterrupt) as error:
        _fail(error, as_json)


def _stdout_is_closed() -> bool:
    if sys.stdout is not sys.__stdout__:
        return False
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return bool(poll.poll(0))


def _fail(error: BaseException, as_json: bool) -> None:
    traceback.clear_frames(error.__traceback__)  # frees what the command held, so that there is room to print
    message, status = _describe(error)
    with suppress(OSError):  # as on a full disk, where the status has to do
        click.echo(f"rayreplay: {printable(message)}", err=True)
        if as_json:
            print_json({"error": message})
    raise click.exceptions.Exit(status) from None


def _describe(error: BaseException) -> tuple[str, int]:
    if isinstance(error, MemoryError):
        room = _memory_limit() or "the memory that this machine has free"
        advice = "Allow more, or give less: fewer ranks' files, or only the end of each log"
        return f"out of memory: this input needs more than {room}. {advice}", 2
    if isinstance(error, RayReplayError):
        return str(error), 2 if isinstance(error, InputError) else 3
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "interrupted", 3
    ours = [one for one in traceback.extract_tb(error.__traceback__) if "/rayreplay/" in one.filename][-1]
    place = f"{ours.filename.rpartition('/rayreplay/')[2]}:{ours.lineno}"
    # Near a limit on memory, loading a library or starting a thread fails with an error of its own.
    cause = (
        f"The cause may be {limit}" if (limit := _memory_limit()) else "If it is not clear, please report it"
    )
    return f"unexpected error in {place}: {type(error).__name__}: {error}. {cause}", 3


def _memory_limit() -> str | None:
    """`this process's limit of 2 GiB (ulimit -v)`, if it has one."""
    limits = [(resource.getrlimit(kind)[0], name) for kind, name in _MEMORY_LIMITS.items()]
    size, name = min((one for one in limits if one[0] != resource.RLIM_INFINITY), default=(0, ""))
    return f"this process's limit of {format_size(size)} ({name})" if name else None
