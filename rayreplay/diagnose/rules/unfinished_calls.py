"""`unfinished-calls`: dumps show calls that never finish, although every rank with a dump made them.

    ranks 0-3:  AllReduce (completed)  AllReduce (enqueued)

If every rank has such a call, the job hung, or the dumps were taken while it ran. The suspects are the
members that have no dump, or else all members of the calls that nothing else holds up.
"""

from collections.abc import Iterator

import numpy as np

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import verb
from rayreplay.findings import name_ranks


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    rows, operations, words = facts.rows, facts.operations, facts.words
    if not rows.in_flight.any() or facts.has_faulty_calls:
        return
    waiting = rows.ranks_of(rows.in_flight)
    entered = facts.entered_calls
    stuck = ~operations.holding(rows.in_flight & ~entered) & operations.holding(entered)
    lacks_dump = stuck & operations.partial
    # A hang can spare some ranks, which then finish the job. It shows if a member has left no dump.
    if not facts.stops.every_dump_waits and not (lacks_dump & ~operations.holding(rows.completed)).any():
        calls = words.group_calls(rows.in_flight)
        message = f"When the dumps were written, {calls} had not finished on {name_ranks(waiting)}."
        yield Hypothesis("assumed", message, words.examples(rows.in_flight), severity="note")
        return
    tasks = entered & stuck[operations.of_row] if stuck.any() else entered
    row = int(np.flatnonzero(tasks)[facts.order.call[tasks].argmin()])
    members = rows.ranks_of(tasks & (operations.of_row == operations.of_row[row]))
    message = f"{words.who(members)} never {verb(members, 'finish')} {words.call_at(row)}"
    # A call that no other dump has may itself be the wrong one.
    suspects = set(rows.ranks_of(tasks & (~operations.partial | (operations.tasks == 1))[operations.of_row]))
    if lacks_dump.any():
        suspects = suspects.union(rows.absent_ranks)
        message += f", and there is no dump from {name_ranks(rows.absent_ranks)}"
    else:
        message += ", although every member enqueued it"
    message += ". Dumps taken while a healthy job is running would look the same."
    shown = [row, *words.examples(tasks)]
    yield Hypothesis("stuck", message, shown, row, waiting=set(waiting), suspects=suspects)
