"""Files that would be misread as a further run: second copies, and logs with the newest line first."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

from rayreplay.readers.sources import Source

_BLOCK_BYTES = 1 << 20
_COMPARED_FIRST = 4096
_COPY_MARK = re.compile(r"\.(?:gz|zst|xz|bz2|bak|old|orig|copy|save)\b|~$| ?\(\d+\)|[ _-]+[Cc]opy\b")
_ONE_PROCESS = re.compile(rb":\d+:\d+ \[\d+\] NCCL INFO [^\n]*comm 0x[0-9a-f]{7}")
"""A host, a pid and a communicator's address, which no other process prints."""

_CALL = re.compile(rb":(\d+):\d+ \[\d+\] NCCL INFO (\w+): opCount ([0-9a-f]+) .*? comm (0x[0-9a-f]+)")
_INIT = re.compile(rb":(\d+):\d+ \[\d+\] NCCL INFO \w* ?comm (0x[0-9a-f]+) rank .* - Init (START|COMPLETE)")
_TIME = re.compile(rb"(?m)^[^\n]{0,40}?(?:\d{4}-\d\d-\d\d[ T]|\b[IWEF]\d{3,4} )(\d\d:\d\d:\d\d)")


def fingerprint(head: bytes) -> int | None:
    """A checksum of a file's start, up to the first text that shows which process printed it."""
    found = _ONE_PROCESS.search(head) if b"NCCL INFO" in head else None
    return zlib.crc32(head[: found.end()]) if found else None


def find_copies(fingerprints: Mapping[Source, int | None]) -> dict[Source, Source]:
    """Each file that is a copy of another, or of its beginning, with that other file.

    Two ranks may print the same text. So the names must be alike, as `a.log` and `a (1).log.gz` are, or the
    text must show which process printed it.
    """
    names = {source: _plain_name(source) for source in fingerprints}
    alike = Counter([*names.values(), *fingerprints.values()])
    alike[None] = 0
    sources = [source for source, own in fingerprints.items() if alike[own] > 1 or alike[names[source]] > 1]
    if not sources:
        return {}
    heads = {source: source.head()[:_COMPARED_FIRST] for source in sources}
    # Sorted by their beginnings, a file and its copies are neighbours. Of equal ones, the plain name wins.
    ordered = sorted(sources, key=lambda source: (heads[source], -len(source.name)))
    copies: dict[Source, Source] = {}
    kept = ordered[0]
    for source in ordered[1:]:
        related = fingerprints[kept] is not None or names[kept] == names[source]
        if related and heads[source].startswith(heads[kept]) and (shorter := _shorter_copy(kept, source)):
            longer = source if shorter is kept else kept
            copies[shorter], source = longer, longer
        kept = source
    return copies


def _plain_name(source: Source) -> str:
    return _COPY_MARK.sub("", os.path.normpath(source.name))


def _shorter_copy(one: Source, other: Source) -> Source | None:
    """The file whose whole content is the beginning of the other's, if there is one."""
    with one.open() as first, other.open() as second:
        while True:
            ours, theirs = first.read(_BLOCK_BYTES), second.read(_BLOCK_BYTES)
            if ours != theirs or not ours:
                return one if theirs.startswith(ours) else other if ours.startswith(theirs) else None


def is_newest_first(head: bytes) -> bool:
    """Log services export the newest line first. Such a file shows it in most steps from line to line."""
    steps: Counter[bool] = Counter()  # under True, those that go back
    first_phase: dict[tuple[bytes, bytes], bytes] = {}
    for pid, comm, phase in (found.groups() for found in _INIT.finditer(head)):
        if first_phase.setdefault((pid, comm), phase) != phase:
            if phase == b"COMPLETE" and not steps:
                return False  # the usual case, which need not wait for the rest
            steps[phase == b"START"] += 1
    latest: dict[tuple[bytes, ...], int] = {}
    for pid, func, op_count, comm in _CALL.findall(head):
        number, before = int(op_count, 16), latest.get((pid, func, comm))
        if before is not None and number != before:
            steps[number < before] += 1
        latest[pid, func, comm] = number
    if not steps:
        steps.update(later < time for time, later in pairwise(_TIME.findall(head)) if later != time)
    return steps[True] >= 3 and steps[True] > 3 * steps[False]
