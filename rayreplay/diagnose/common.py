"""The parts of a hypothesis that several rules build in the same way."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import MOST_LINES, Hypothesis, Weight
from rayreplay.diagnose.repetition import Outlier
from rayreplay.diagnose.wording import NO_MAJORITY, verb
from rayreplay.findings import FindingKind, name_ranks


def conflict(
    facts: JobFacts,
    kind: FindingKind,
    message: str,
    operations: list[int],
    *,
    shown: Sequence[int],
    culprits: Collection[int] = (),
    suspects: Collection[int] = (),
    details: Sequence[str] = (),
) -> Hypothesis:
    """Calls that cannot complete as they were made. The fault shows in the first of `operations`.

    Where something else may explain it, it blames nobody.
    """
    waits, first = facts.hang.waits, operations[0]
    waiting = waits.behind(waits.ranks + operation for operation in operations)
    waiting.update(facts.rows.ranks_of(facts.operations.rows_of(operations)), facts.operations.lacking(first))
    found = Hypothesis(kind, message, list(shown), int(facts.operations.first_row[first]), waiting=waiting)
    found.cause = "deadlock" if kind == "deadlock" else "mismatch"
    found.weight, found.details = Weight.CONFLICT, list(details)
    doubts = facts.doubts
    doubt = doubts.about(kind, operations, tie=not culprits) or doubts.about_the_culprit(kind, operations)
    if doubt is None:
        return replace(found, culprits=culprits, suspects=suspects)
    found.message += f" {doubt.sentence}"
    if doubt.hung:
        return replace(found, cause="unknown", weight=Weight.SYMPTOM)
    return replace(found, severity="warning", suspects=culprits or suspects)


def tied_mismatch(
    facts: JobFacts, operation: int, ranks: list[int], subject: str, shown: list[int], details: list[str]
) -> Hypothesis:
    """These ranks disagree on `subject`, with no majority. The job's repetition may still single one out."""
    words, outlier = facts.words, facts.repetition.outlier([operation])
    if outlier is None or outlier.rank not in ranks:
        message = f"{words.who(ranks)} disagree on {subject}. {NO_MAJORITY}"
        return conflict(facts, "mismatch", message, [operation], shown=shown, suspects=ranks, details=details)
    others = name_ranks(set(ranks) - {outlier.rank})
    message = f"{words.who([outlier.rank])} disagrees with {others} on {subject}."
    shown, details = [outlier.row, *shown], [*details, words.departure(outlier)]
    return conflict(
        facts, "mismatch", message, [operation], shown=shown, culprits=[outlier.rank], details=details
    )


def transfer_mismatch(facts: JobFacts, ends: np.ndarray, subject: str, details: list[str]) -> Hypothesis:
    """A mismatch in some transfers. Each column of `ends` is the two rows of one.

    If transfers 0-1 and 1-2 are wrong, rank 1 is blamed, because it is in all of them.
    """
    tasks = ends.T.ravel()
    operation = int(facts.operations.of_row[tasks[0]])
    transfers = Counter(rank for both in facts.rows.rank[ends].T.tolist() for rank in set(both))
    common = [rank for rank, count in transfers.items() if count == ends.shape[1]]
    blamed = np.isin(facts.rows.rank[tasks], common)
    shown = [*tasks[blamed][: MOST_LINES // 2].tolist(), *tasks[~blamed][:MOST_LINES].tolist()]
    if len(common) != 1:
        return tied_mismatch(facts, operation, sorted(common or transfers), subject, shown, details)
    message = f"{facts.words.who(common)} disagrees with its peers on {subject}."
    found = conflict(facts, "mismatch", message, [operation], shown=shown, culprits=common, details=details)
    return replace(found, waiting=found.waiting.union(transfers))


def call_too_many(facts: JobFacts, operation: int, outlier: Outlier) -> Hypothesis:
    """The outlier makes a call that its peers seemed to lack."""
    words, lacking = facts.words, facts.operations.lacking(operation)
    row = int(facts.operations.first_row[operation])
    message = (
        f"{words.who([outlier.rank])} makes a call that {name_ranks(lacking)} {verb(lacking, 'leave')} out: "
        f"{words.call_at(row)}."
    )
    if facts.rows.comm[outlier.row] != facts.rows.comm[row]:  # it left out an earlier call
        message = f"{words.who([outlier.rank])} falls out of step in {words.call_at(row)}."
    shown, details = [outlier.row, row], [words.departure(outlier)]
    return conflict(
        facts, "missing", message, [operation], shown=shown, culprits=[outlier.rank], details=details
    )


def never_made(facts: JobFacts, operation: int, ranks: list[int]) -> Hypothesis:
    """These ranks never make an operation that others wait in. The rule adds whom that blames."""
    rows, words, waits = facts.rows, facts.words, facts.hang.waits
    named = sorted(set(ranks).intersection(waits.lacking[operation]))
    message = f"{words.who(named)} never {verb(named, 'make')} {words.absent_call(operation)}."
    if others := set(ranks).difference(named):
        message += f" {words.who(others)} {verb(others, 'lack')} other calls."
    shown, details = [], []
    for rank in sorted(ranks)[: MOST_LINES // 2]:
        if (row := waits.pending.get(rank, rows.last_row(rank))) is not None:
            where = "goes on to" if rank in waits.pending else "ends with"
            details.append(f"rank {rank} {where} {words.call_at(row)}")
            shown.append(row)
    if silent := [rank for rank in ranks if rows.last_row(rank) is None]:
        details.append(f"no calls at all from {name_ranks(silent)}")
    tasks = facts.operations.rows(operation)[:MOST_LINES].tolist()
    return Hypothesis(
        "missing", message, shown + tasks, tasks[0], waiting=waits.behind(ranks), details=details
    )
