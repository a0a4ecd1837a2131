"""Refuses buffers that will not fit, before any rank tries to allocate them."""

import numpy as np

from rayreplay.cluster.worker import ActorLocation
from rayreplay.errors import InputError
from rayreplay.findings import name_ranks
from rayreplay.units import format_size


def check_buffers_fit(
    needed_bytes: np.ndarray, free_bytes: list[int], locations: list[ActorLocation]
) -> None:
    """All arguments are by rank. Ranks on one GPU, or with no GPU on one node, share their memory."""
    sharing: dict[tuple[str, int | None], list[int]] = {}
    for rank, location in enumerate(locations):
        sharing.setdefault((location.node, location.device), []).append(rank)
    for (_, device), ranks in sharing.items():
        needed, free = int(needed_bytes[ranks].sum()), min(free_bytes[rank] for rank in ranks)
        if needed > free:
            place = ("" if device is None else f"GPU {device} of ") + locations[ranks[0]].host
            raise InputError(
                f"the buffers of {name_ranks(ranks)} take {format_size(needed)}, and {place} has "
                f"{format_size(free)} free. Cap the messages with --max-bytes (in a sweep, -e), "
                "or pick some with --calls"
            )
