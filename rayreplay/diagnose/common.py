"""The parts of a hypothesis that several rules build in the same way."""

from collections import Counter
from dataclasses import replace

import numpy as np

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks


def common_end(facts: JobFacts, ends: np.ndarray) -> list[int]:
    """The ranks that are in most of these transfers. Each column of `ends` is the two rows of a transfer.

    If transfers 0-1 and 1-2 are wrong, that is rank 1. If only 0-1 is, it is both ranks.
    """
    transfers = Counter(rank for both in facts.rows.rank[ends].T.tolist() for rank in set(both))
    most = max(transfers.values())
    return [rank for rank, count in transfers.items() if count == most]


def transfer_mismatch(facts: JobFacts, ends: np.ndarray, message: str, details: list[str]) -> Hypothesis:
    """A mismatch in these transfers, which blames their `common_end`."""
    tasks, culprits = ends.T.ravel(), common_end(facts, ends)
    blamed, row = np.isin(facts.rows.rank[tasks], culprits), int(tasks[0])
    shown = [*tasks[blamed][: MOST_LINES // 2].tolist(), *tasks[~blamed][:MOST_LINES].tolist()]
    waiting, tie = set(facts.rows.ranks_of(tasks)), len(culprits) > 1
    found = Hypothesis("mismatch", message, shown, row, culprits, waiting, details=details, tie=tie)
    return replace(found, disputed=[int(facts.operations.of_row[row])]) if tie else found


def never_made(facts: JobFacts, operation: int, culprits: list[int]) -> Hypothesis:
    """The culprits never make an operation that other ranks wait in. The details say where they are."""
    rows, words, waits = facts.rows, facts.words, facts.hang.waits
    named = [rank for rank in culprits if rank in waits.lacking[operation]]
    message = f"{words.who(named)} never {verb(named, 'make')} {words.absent_call(operation)}."
    if others := set(culprits).difference(named):
        message += f" {words.who(others)} {verb(others, 'lack')} other parts of that group call."
    shown, details = [], []
    for rank in sorted(culprits)[: MOST_LINES // 2]:
        if (row := waits.pending.get(rank, rows.last_row(rank))) is not None:
            where = "goes on to" if rank in waits.pending else "ends with"
            details.append(f"rank {rank} {where} {words.call_at(row)}")
            shown.append(row)
    if silent := [rank for rank in culprits if rows.last_row(rank) is None]:
        details.append(f"no calls at all from {name_ranks(silent)}")
    tasks = facts.operations.rows(operation)[:MOST_LINES].tolist()
    found = Hypothesis("missing", message, shown + tasks, tasks[0], culprits, waits.behind(culprits))
    return replace(found, details=details, disputed=[operation], at_end=True)
