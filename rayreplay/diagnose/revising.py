"""The first step of the ranking: corrects each hypothesis with what its rule did not look at."""

from collections import Counter

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.repetition import Outlier
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks
from rayreplay.match.ordering import downstream


def revise(facts: JobFacts, faults: list[Hypothesis]) -> None:
    """Add the ranks that wait, move the blame to an outlier, and make doubtful faults warnings."""
    waits = facts.hang.waits
    for fault in faults:
        if not fault.at_end:
            fault.waiting |= waits.behind([waits.ranks + int(facts.operations.of_row[fault.row])])
        outlier = fault.disputed and facts.repetition.outlier(fault.disputed, fault.row, fault.culprits)
        if outlier and list(fault.culprits) != [outlier.rank]:
            _blame_outlier(facts, fault, outlier)
    _doubt_consequences(facts, [fault for fault in faults if fault.at_end])
    _doubt_unplaced_losses(facts, faults)
    _doubt_guessed_ranks(facts, faults)


def _blame_outlier(facts: JobFacts, fault: Hypothesis, outlier: Outlier) -> None:
    """Move the blame to the one rank that breaks the job's repetition."""
    words, (rank, row, usual_row) = facts.words, outlier
    usual = words.operation(usual_row)
    if usual == words.operation(row):
        same_comm = facts.rows.comm[row] == facts.rows.comm[usual_row]
        usual = "the same with another peer" if same_comm else "the same on another communicator"
    instead = f"it enters {words.call_on(row)}, where the same calls are otherwise followed by {usual}"
    if fault.kind == "mismatch":  # both sides made the call, so it stays a tie
        fault.details.append(f"the likelier culprit is rank {rank}: {instead}")
        return
    if fault.kind == "deadlock":
        fault.message = (
            f"{words.who([rank])} departs from the job's pattern: {instead}. "
            "That leaves ranks waiting for each other in a cycle."
        )
    elif _is_extra(facts, fault, outlier):
        fault.rule = "extra-call"
        fault.message = (
            f"{words.who([rank])} makes a call that {name_ranks(fault.culprits)} "
            f"{verb(fault.culprits, 'leave')} out: {words.call_at(fault.row)}."
        )
        fault.details = [f"rank {rank} departs from the job's pattern: {instead}"]
    else:
        return
    fault.waiting.update(fault.culprits)
    fault.culprits, fault.shown, fault.tie = [rank], [row, *fault.shown], False


def _is_extra(facts: JobFacts, fault: Hypothesis, outlier: Outlier) -> bool:
    """Whether the call that the culprits lack is really one too many on the outlier's rank.

    A call made once, such as a checkpoint's barrier, is an outlier too if the other logs end before it.
    So the culprits must be seen to get at least as far.
    """
    rows, operations, order = facts.rows, facts.operations, facts.order
    makers = rows.ranks_of(operations.rows(operations.of_row[fault.row]))
    if makers != [outlier.rank] or rows.comm[outlier.row] != rows.comm[fault.row]:
        return False
    ends = [end for end in rows.last_rows(fault.culprits) if order.step_of(end) >= order.step_of(outlier.row)]
    if fault.rule != "stopped-rank":
        return len(ends) > 0
    # A rank whose log ends has more likely died, unless it ends in a collective or in that very group call.
    flow = operations.flows.of_row
    if flow[fault.row] not in flow[order.group == order.group[outlier.row]]:
        return False
    in_that_call = (order.call[ends] == order.call[outlier.row]) & (outlier.row == fault.row)
    return bool((~rows.p2p[ends] | in_that_call).any())


def _doubt(fault: Hypothesis, reason: str) -> None:
    fault.severity = "warning"
    fault.message += f" {reason}"


def _doubt_consequences(facts: JobFacts, faults: list[Hypothesis]) -> None:
    """After a call that hangs, ranks enqueue a few more and then stop, each in a different place.

    So if collective 9 is a mismatch and rank 2's log ends at collective 11, rank 2 is not a second culprit.
    """
    if faults:
        after = downstream(facts.rows, facts.operations, facts.order, facts.matching.diverging)
        for fault in faults:
            ends = facts.rows.last_rows(fault.culprits)
            if ends and len(ends) == len(fault.culprits) and after[facts.operations.of_row[ends]].all():
                _doubt(fault, "This follows an earlier fault, and may only be its consequence.")


def _doubt_unplaced_losses(facts: JobFacts, faults: list[Hypothesis]) -> None:
    """A rank with two torn lines and only one gap has later calls that may be matched one place too early.

    They can then seem skipped or out of order.
    """
    rows, losses = facts.rows, facts.matching.losses
    placed: Counter[int] = Counter()
    for _, queue, gaps in facts.operations.gapped:
        placed[queue.rank] += sum(gap.length for gap in gaps if gap.lost and gap.at < len(queue.rows))
    losers = set(losses.rank[losses.rank >= 0].tolist())
    shifted = {rank for rank in losers if losses.within(rank, 0, rows.rank_ends[rank] - 1) > placed[rank]}
    for fault in faults:
        about_order = fault.kind != "mismatch" and fault.rule != "stopped-rank"
        if about_order and fault.disputed and fault.severity == "error":
            involved = rows.ranks_of(facts.operations.rows_of(fault.disputed))
            if suspects := shifted.intersection(involved):
                _doubt(fault, f"The log lost records of {name_ranks(suspects)}, which may be the cause.")


def _doubt_guessed_ranks(facts: JobFacts, faults: list[Hypothesis]) -> None:
    """Swapping two ranks by mistake does not disturb a collective, but it can break messages and order."""
    for fault in faults:
        if facts.rows.job.guessed and (fault.kind == "deadlock" or facts.rows.p2p[fault.row]):
            _doubt(fault, "Who is who was guessed here, and the guess may be the cause.")
