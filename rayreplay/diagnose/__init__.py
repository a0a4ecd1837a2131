"""Says what is wrong with a job.

Each rule in `rules/` reads the job's calls (`JobFacts`) or its events (`EventFacts`), and returns hypotheses.
`ranking` picks the causes among them, and `verdict` turns the result into a `Verdict` and its findings.
`plan.build_plan` runs these steps.
"""
