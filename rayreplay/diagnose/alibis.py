"""Takes back the excuse of a rank whose lost record cannot be the call that its lane ends without."""

import numpy as np

from rayreplay.columns.arrays import marked
from rayreplay.diagnose.evidence import Evidence
from rayreplay.diagnose.waits import downstream
from rayreplay.match.gaps import Gapped
from rayreplay.match.losses import Losses
from rayreplay.match.matching import Operations

_MOST_CHECKED = 8
"""Each check walks the rest of the job. Any further excuse stands."""


def check_alibis(evidence: Evidence, losses: Losses, muddled: np.ndarray) -> Operations:
    """The operations, without the gaps at a lane's end that the order of other calls rules out.

    If the other ranks make that call after one that follows the rank's last loss, it was not the one lost.
    """
    operations = evidence.operations
    if (evidence.order.cycle >= 0).any():
        return operations
    kept: list[Gapped] = []
    checked = 0
    for gapped in operations.gapped:
        channel, lane, gaps = gapped
        ends_in_loss = gaps[-1].lost and gaps[-1].at == len(lane.rows) and not muddled[channel]
        if ends_in_loss and checked < _MOST_CHECKED and (row := losses.after_last(lane.rank)) is not None:
            checked += 1
            later = downstream(evidence, marked(operations.of_row[[row]], operations.size))
            excused = (operations.channel == channel) & (operations.position == gapped.starts()[-1])
            if (later & excused).any():
                gaps = gaps[:-1]
        if gaps:
            kept.append(Gapped(channel, lane, gaps))
    return Operations(evidence.rows, operations.channels, kept) if checked else operations
