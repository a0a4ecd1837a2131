"""Slurm's way to write a list of hosts: `node[01-03,07],login` is node01, node02, node03, node07, login."""

import itertools
import math
import re
from collections.abc import Iterable

from rayreplay.errors import InputError

_MOST_NAMES = 100_000
_NAME = r"(?:[^\s,\[\]]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"


def expand_hostlist(text: str) -> list[str]:
    """The names in a list whose entries are separated by commas or white space."""
    if re.sub(_NAME, "", text).replace(",", "").strip():
        raise InputError(f"{text!r:.80} is not a list of nodes: write one like a,b or node[01-04,07]")
    names: list[str] = []
    for entry in re.findall(_NAME, text):
        # Text and the insides of brackets alternate: `r[1-2]n[1,3]` gives "r", "1-2", "n", "1,3" and "".
        parts = re.split(r"[\[\]]", entry)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        _check_count(len(names) + math.prod(map(len, choices)), entry)
        names += map("".join, itertools.product(*choices))
    return names


def compress_hostlist(names: Iterable[str]) -> str:
    """The inverse of `expand_hostlist`: node01, node02, node07 and login are `login,node[01-02,07]`."""
    numbers: dict[tuple[str, int], list[int]] = {}
    for name in set(names):
        found = re.fullmatch(r"(.*?)([0-9]{1,9})", name)
        prefix, digits = found.groups() if found else (name, "")
        numbers.setdefault((prefix, len(digits)), []).append(int(digits or 0))
    entries = []
    for (prefix, width), values in sorted(numbers.items()):
        ranges = []
        for _, run in itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0]):
            first, *rest = (str(value).zfill(width) for _, value in run)
            ranges.append("-".join([first, *rest[-1:]]))
        suffix = f"[{','.join(ranges)}]" if values[1:] else ranges[0] if width else ""
        entries.append(prefix + suffix)
    return ",".join(entries)


def _numbers(ranges: str) -> list[str]:
    """`08-10,3` is 08, 09, 10 and 3."""
    numbers: list[str] = []
    for part in ranges.split(","):
        first, _, last = part.partition("-")
        values = range(int(first), int(last or first) + 1)
        if not values:
            raise InputError(f"the range [{part}] in a list of nodes runs backwards")
        _check_count(len(numbers) + len(values), f"[{ranges}]")
        numbers += [str(value).zfill(len(first)) for value in values]
    return numbers


def _check_count(count: int, entry: str) -> None:
    if count > _MOST_NAMES:
        raise InputError(f"{entry:.80} names more than {_MOST_NAMES:,} nodes")
