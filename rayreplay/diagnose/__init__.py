"""Says what is wrong with a matched job.

Each rule in `rules/` reads the shared `JobFacts` and returns hypotheses. `ranking` revises them and puts root
causes first, and `wording` turns each into a `Finding`.
"""

from rayreplay.diagnose.facts import JobFacts
from rayreplay.diagnose.ranking import rank_hypotheses
from rayreplay.diagnose.rules import apply_rules
from rayreplay.findings import Finding


def diagnose(facts: JobFacts) -> list[Finding]:
    """The findings about a job's calls, root causes first."""
    return [facts.words.finding(hypothesis) for hypothesis in rank_hypotheses(facts, apply_rules(facts))]
