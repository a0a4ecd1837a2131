"""PyTorch's profiler (Kineto): a Chrome trace per rank, with metadata on its communication events."""

import re
from collections.abc import Sequence

from rayreplay.errors import InputError
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers.kineto.calls import RankReader
from rayreplay.readers.kineto.events import Profile, read_events
from rayreplay.readers.kineto.windows import number_calls
from rayreplay.readers.pytorch.fields import Malformed, ProcessGroups
from rayreplay.readers.pytorch.tables import build_logs, in_rank_order
from rayreplay.readers.remarks import Remarks
from rayreplay.readers.sources import Source

NAME = "Kineto"

_START = re.compile(rb'\s*\{\s*"')
_KEY = re.compile(rb'"(?:traceEvents|distributedInfo|deviceProperties)"\s*:')


def recognises(head: bytes) -> bool:
    return bool(_START.match(head) and _KEY.search(head))


def read(sources: Sequence[Source]) -> ParsedLogs:
    """Read one trace per rank."""
    groups, remarks = ProcessGroups(), Remarks()
    windows = {}
    for source in sources:
        try:
            events = read_events(source)
            _require_metadata(events)
            windows[RankReader(source.name, events, groups, remarks).read()] = events.start_us, events.end_us
        except Malformed as error:
            raise InputError(f"{source.name}: cannot be read as a profiler trace: {error}.") from None
    ranks = in_rank_order(list(windows))
    number_calls({rank: windows[rank] for rank in ranks})
    return build_logs(NAME, ranks, remarks)


def _require_metadata(events: Profile) -> None:
    described = events.calls or any(
        "Collective name" in kernel.args for kernels in events.kernels.values() for kernel in kernels
    )
    if not described and (events.kernels or events.notes):
        raise Malformed(
            "its communication events have no metadata (function, size, group), so the trace is too old "
            "or was taken without CPU activities. Profile with PyTorch 2.4 or later, with CPU and CUDA "
            "activities and record_shapes=True"
        )
    if not events.info:
        raise Malformed("it has no distributedInfo, so it is too old or not from a distributed PyTorch job")
