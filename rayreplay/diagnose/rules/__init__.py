"""The rules. To add one, write one file in this folder.

The rule `skipped-call` is skipped_call.py. That id is the `rule` of its findings, so it never changes.
A rule yields hypotheses and reads no other rule's output. It defines one of two functions:

    check(facts: JobFacts)             for the calls made before the failure. Not run if there are none
    check_events(facts: EventFacts)    for everything else that the job printed

In the cases that the rules on calls show, a line is one rank's calls in order.
"""

import pkgutil
from dataclasses import replace
from importlib import import_module
from typing import Literal

from rayreplay.diagnose.hypothesis import Hypothesis
from rayreplay.findings import Finding

RULES = {
    module.name.replace("_", "-"): import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
}
"""Each rule's module by its id, in alphabetical order."""


def apply_rules(function: Literal["check", "check_events"], facts: object) -> list[Hypothesis]:
    """The hypotheses of every rule that defines this function."""
    return [
        replace(found, rule=rule)
        for rule, module in RULES.items()
        if hasattr(module, function)
        for found in getattr(module, function)(facts)
    ]


def is_on_events(finding: Finding) -> bool:
    """Whether a rule on events made the finding. Those are made again whenever the events are read."""
    return hasattr(RULES.get(finding.rule), "check_events")
