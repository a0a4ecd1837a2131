"""What the two converted formats share: their version, one file at a time, and errors in their JSON.

Both store a `Job`, which is one run after its ranks are identified and before its calls are matched.
The diagnosis is not stored, so a later version of rayreplay diagnoses the file afresh.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import pyarrow as pa

from rayreplay.errors import InputError
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers.fragments import Fragment
from rayreplay.readers.sources import Source

FORMAT_VERSION = 1
_DECODING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
    zlib.error,
    pa.ArrowException,
)


def only_source(sources: Sequence[Source]) -> Sequence[Source]:
    """Ranks and communicators are numbered within a converted file, so two cannot be joined."""
    if len(sources) > 1:
        raise InputError(
            f"{sources[0].name} and {sources[1].name} each hold a whole converted trace: give one at a time"
        )
    return sources


def only_fragment(fragments: Sequence[Fragment[ParsedLogs]]) -> ParsedLogs:
    """A converted file holds a whole job, events included, so there is nothing to combine."""
    [fragment] = fragments
    return fragment.calls


def check_version(version: object, origin: str) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{origin} has format version {version!r:.20}, and this rayreplay reads version "
            f"{FORMAT_VERSION}: upgrade rayreplay"
        )


@contextmanager
def decoding(origin: str) -> Iterator[None]:
    """Report stored JSON that is not as it was written."""
    try:
        yield
    except MemoryError:  # Arrow's is one of `_DECODING_ERRORS` too
        raise
    except msgspec.ValidationError as error:
        raise InputError(f"{origin} is damaged: {error!s:.200}") from error
    except _DECODING_ERRORS as error:
        raise InputError(f"{origin} is damaged: {error!r:.200}") from error
