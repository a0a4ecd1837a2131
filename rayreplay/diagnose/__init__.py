"""Says what is wrong with a matched job.

Each rule in `rules/` reads the shared `JobFacts` and returns hypotheses. `ranking` revises them and puts root
causes first, and `wording` turns each into a `Finding`. `plan.build_plan` runs these steps.
"""
