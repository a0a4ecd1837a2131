"""Everything that one run of `locate` produced."""

from collections.abc import Sequence
from dataclasses import dataclass

from rayreplay.experiments.locate.evidence import SearchEvidence
from rayreplay.experiments.locate.measurements import Measurement
from rayreplay.experiments.locate.traffic import CallKind


@dataclass(frozen=True, kw_only=True)
class LocateResult:
    node_ids: Sequence[str]
    """Ray's ids. Like `hosts` and `room`, they are in the order in which `evidence` numbers the nodes."""
    hosts: Sequence[str]
    room: Sequence[int]
    """How many ranks each node has room for. Every node ran the least of these."""
    evidence: SearchEvidence
    measurements: Sequence[Measurement]
    kinds: Sequence[CallKind]
    from_trace: bool
    """False if the standard mix was replayed."""
    bus_bytes: float
    """Divided by a pair's time, this gives its bus bandwidth."""
    backend: str
    shared_gpu: bool
    socket_hosts: Sequence[str]
    """Where the library chose TCP sockets."""
    all_links: bool
    failure: BaseException | None
    """The error or interrupt that ended the search early."""
