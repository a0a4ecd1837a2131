"""Sizes, times and untrusted text, as people write and read them."""

import re
from collections.abc import Sequence

from rayreplay.errors import InputError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", re.IGNORECASE)


def parse_size(text: str | int) -> int:
    """Bytes from `4096`, `64K`, `1.5MiB` and the like. Suffixes are binary, as in nccl-tests."""
    found = _SIZE.fullmatch(str(text))
    if not found:
        raise InputError(f"{text!r} is not a size: write a number of bytes, or one like 64K, 16M or 2G")
    number = float(found[1]) if "." in found[1] else int(found[1])
    return int(number * 1024 ** " KMGT".index((found[2] or " ").upper()))


def format_size(size_bytes: float) -> str:
    """`512 B`, `1.5 KiB`, `64 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} TiB"


def plural(number: int, noun: str) -> str:
    """`1 rank`, `1,024 ranks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Sequence[str], limit: int) -> str:
    """`a, b and 3 more`."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def printable(text: str) -> str:
    """Text from a log with its control characters spelt out, so that a terminal only displays it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
