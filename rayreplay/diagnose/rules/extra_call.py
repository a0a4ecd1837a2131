"""`extra-call`: a minority of ranks makes a call that the others leave out, and later calls match again.

    ranks 0-2:  AllReduce             AllGather
    rank 3:     AllReduce  Broadcast  AllGather

Between two ranks there is no minority. The call is then extra if its maker breaks the job's repetition.
"""

from collections.abc import Iterator

from rayreplay.diagnose.common import call_too_many, conflict
from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.diagnose.wording import LATER_CALLS_MATCH, verb


def check(facts: JobFacts) -> Iterator[Hypothesis]:
    for operation, *_ in facts.diverging["incomplete"]:
        tasks, lacking = facts.operations.rows(operation).tolist(), set(facts.operations.lacking(operation))
        if len(makers := facts.rows.ranks_of(tasks)) < len(lacking):
            message = (
                f"{facts.words.who(makers)} {verb(makers, 'make')} a call that the other {len(lacking):,} "
                f"ranks leave out: {facts.words.call_at(tasks[0])}. {LATER_CALLS_MATCH}"
            )
            if len(makers) > 1 and facts.is_like_the_next(operation):
                message += " These ranks may only have run further ahead, so nobody is blamed."
                yield conflict(facts, "missing", message, [operation], shown=tasks)
            else:
                yield conflict(facts, "missing", message, [operation], shown=tasks, culprits=makers)
        elif outlier := facts.odd_maker(operation):
            yield call_too_many(facts, operation, outlier)
