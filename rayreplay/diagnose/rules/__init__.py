"""The rules. To add one, write a file with a `check` function here and add its id to `RULES`.

The rule `skipped-call` is `check(facts)` in skipped_call.py. It yields hypotheses and reads no other rule's
output. Its id is the `rule` of its findings, so it never changes. In the cases that the rules show, a line
is one rank's calls in order.
"""

from dataclasses import replace
from importlib import import_module

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.hypothesis import Hypothesis

RULES = (
    "collective-mismatch",
    "message-mismatch",
    "alltoallv-mismatch",
    "skipped-call",
    "extra-call",
    "stopped-rank",
    "unseen-wait",
    "bypassed-call",
    "deadlock",
    "stream-order",
    "damaged-calls",
    "partial-calls",
    "inferred-groups",
    "ungrouped-messages",
)
"""Hypotheses that the ranking cannot tell apart stay in this order."""

_CHECKS = {rule: import_module(f"{__name__}.{rule.replace('-', '_')}").check for rule in RULES}


def apply_rules(facts: JobFacts) -> list[Hypothesis]:
    return [replace(found, rule=rule) for rule, check in _CHECKS.items() for found in check(facts)]
