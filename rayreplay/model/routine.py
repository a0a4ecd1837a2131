"""The events that healthy jobs print too."""

import pyarrow as pa
import pyarrow.compute as pc

from rayreplay.model.events import EventKind

_ROUTINE = [
    *(EventKind.OUTPUT, EventKind.INIT_START, EventKind.INIT_COMPLETE, EventKind.COMM_LAYOUT),
    *(EventKind.COMM_END, EventKind.ADDRESS, EventKind.TRANSPORT, EventKind.TRANSPORT_MISSING),
    *(EventKind.PLUGIN, EventKind.CONNECTION, EventKind.GPUDIRECT, EventKind.VERSION, EventKind.SETTING),
    *(EventKind.LAUNCH, EventKind.RENDEZVOUS, EventKind.RAS_PROGRESS, EventKind.HARMLESS),
]


def is_routine(events: pa.Table) -> pa.ChunkedArray:
    """For each event, whether it only says who is there and how they were set up."""
    return pc.is_in(events["kind"], pa.array([kind.value for kind in _ROUTINE]))
