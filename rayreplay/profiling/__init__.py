"""Where a recorded job's time went: its step, its calls' costs, and the ranks that others wait for.

docs/slow.md explains the method.
"""
