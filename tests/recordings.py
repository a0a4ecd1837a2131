"""Moved to `tests.jobs`."""

from tests.jobs import FORMS, Dump, Process, errors, job_dumps, job_processes, says

__all__ = ["FORMS", "Dump", "Process", "errors", "job_dumps", "job_processes", "says"]
