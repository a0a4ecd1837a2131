"""What `convert` stores of a trace, and the part of it that both file formats keep as JSON."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import pyarrow as pa

from rayreplay.errors import InputError
from rayreplay.findings import Finding, FindingKind, Severity
from rayreplay.readers.sources import Source

FORMAT_VERSION = 1


def only_source(sources: Sequence[Source]) -> Source:
    """Ranks and communicators are numbered within a converted file, so two cannot be joined."""
    if len(sources) > 1:
        raise InputError(
            f"{sources[0].name} and {sources[1].name} each hold a whole converted trace: give one at a time"
        )
    return sources[0]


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
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, pa.ArrowException) as error:
        raise InputError(f"{origin} is damaged: {error!r:.200}") from error


def decode_finding(data: dict[str, Any]) -> Finding:
    """A stored finding. Call it inside `decoding`."""
    finding = Finding.from_dict(data)
    places = finding.locations
    texts = [finding.message, *finding.details, *(text or "" for at in places for text in (at.host, at.file))]
    numbers = [
        *finding.culprits,
        *finding.waiting,
        *(n or 0 for at in places for n in (at.rank, at.pid, at.line)),
    ]
    if (
        finding.kind not in get_args(FindingKind)
        or finding.severity not in get_args(Severity)
        or not all(isinstance(text, str) for text in texts)
        or not all(isinstance(number, int) for number in numbers)
    ):
        raise ValueError(f"not a finding: {json.dumps(data)}")
    return finding
