"""Reads values from untrusted data. A bad value raises `Malformed`."""

import re
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec

from rayreplay import limits

_T = TypeVar("_T")
_LONGEST_NAME = 200

Whole = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Time = Annotated[float, msgspec.Meta(gt=-(2.0**63), lt=2.0**63)]


class Malformed(Exception):
    """Says what is wrong with a value. The reader adds the file and the place."""


def checked(value: Any, kind: type[_T], what: str) -> _T:
    """The value as this type or struct. Numbers may be strings, as they are in PyTorch's JSON."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise Malformed(f"{what}: {error}") from None


def text(value: Any, what: str = "a name") -> str:
    """A name, cut to a reasonable length. A line break or other control character is written as `\\n`."""
    if not isinstance(value, str):
        raise Malformed(f"{what} is missing or is not a string")
    return _printable(value[:_LONGEST_NAME])


@lru_cache(maxsize=4096)  # which also lets all entries share one copy of a name
def _printable(name: str) -> str:
    name = name.encode(errors="replace").decode()
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def integer(value: Any, what: str, low: int = 0, high: int = 2**63 - 1) -> int:
    """A whole number within bounds. PyTorch's JSON writes some as strings."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value):
        value = int(value)
    if not isinstance(value, int) or not low <= value <= high:
        raise Malformed(f"{what} is missing or is not a whole number from {low:,} to {high:,}")
    return value


def integers(value: Any, what: str, high: int) -> list[int] | None:
    """A list, or a string such as `"[0, 1, 2]"`. None if PyTorch shortened it, as in `"[0, 1, ..., 63]"`."""
    if isinstance(value, str):
        if "..." in value:
            return None
        value = value.strip("[]").replace(",", " ").split(maxsplit=limits.MAX_RANKS)
    items = checked(value, list[Whole], what)
    integer(max(items, default=0), f"an item of {what}", high=high)
    return items


def library(version: str | None) -> str | None:
    """PyTorch says NCCL for RCCL too."""
    return f"NCCL {text(version)}" if version else None
