"""Turns faults into warnings where something other than the job could have caused them."""

from collections import Counter

import numpy as np

from rayreplay.diagnose.evidence import Evidence, Fault
from rayreplay.diagnose.waits import downstream
from rayreplay.findings import name_ranks
from rayreplay.match.losses import Losses


def _doubt(fault: Fault, reason: str) -> None:
    fault.severity = "warning"
    fault.message += f" {reason}"


def consequences(evidence: Evidence, roots: list[Fault], diverging: np.ndarray) -> None:
    """Ranks go on enqueuing for a while after a call that hangs, and then stop wherever they happen to be."""
    if not roots or not diverging.any():
        return
    after = downstream(evidence, diverging)[evidence.operations.of_row]
    for fault in roots:
        ends = [evidence.last_row(rank) for rank in fault.culprits]
        if ends and all(end is not None and after[end] for end in ends):
            _doubt(fault, "This follows an earlier fault, and may only be its consequence.")


def guessed_ranks(evidence: Evidence, faults: list[Fault]) -> None:
    """Collectives match whoever sits where. Messages and the order across communicators do not."""
    if evidence.rows.job.guessed:
        for fault in faults:
            if fault.kind == "deadlock" or evidence.rows.p2p[fault.row]:
                _doubt(fault, "Who is who was guessed here, and the guess may be the cause.")


def unplaced_losses(evidence: Evidence, faults: list[Fault], losses: Losses) -> None:
    """A lost record that no gap accounts for shifts its rank's later calls, which then seem out of order."""
    if not losses.size:
        return
    placed: Counter[int] = Counter()
    for _, lane, gaps in evidence.operations.gapped:
        placed[lane.rank] += sum(gap.length for gap in gaps if gap.lost and gap.at < len(lane.rows))
    shifted = {
        rank
        for rank in set(losses.rank[losses.rank >= 0].tolist())
        if losses.within(rank, 0, evidence.rank_ends[rank] - 1) > placed[rank]
    }
    for fault in faults:
        if fault.disputed and fault.severity == "error" and fault.kind != "mismatch" and not fault.cut_short:
            held = np.concatenate([evidence.operations.rows(operation) for operation in fault.disputed])
            if suspects := shifted.intersection(evidence.ranks_of(held)):
                _doubt(fault, f"The log lost records of {name_ranks(suspects)}, which may be the cause.")
