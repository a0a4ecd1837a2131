"""The jobs in examples/, with what is known about each failure."""

import functools
import json

import rayreplay
from tests import TRACES

FAILURES = TRACES.parent / "failures"
CAPTURED = FAILURES / "captured"
CASES = {
    listing.parent / name: expected
    for listing in sorted(FAILURES.glob("*/expected.json"))
    for name, expected in json.loads(listing.read_text()).items()
}
"""By folder, its entry in expected.json."""


@functools.cache
def example(*paths):
    """The `Trace` of files that no test changes, read only once."""
    return rayreplay.load(list(paths))
