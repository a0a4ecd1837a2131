"""Runs first in every process of a test cluster, which has this folder on its PYTHONPATH."""

import sys
from pathlib import Path


def _announce_agent_port():
    """A node dies unless Ray's agent writes its port to a file within 15 s. On a busy machine the agent's
    imports take longer, so this writes the file first. `tests.clusters._agent_ports` has the other ports."""
    if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv[:3]):
        flags = dict(argument.split("=", 1) for argument in sys.orig_argv if "=" in argument)
        if "--node-id" not in flags:  # an old Ray, which has no such file
            return
        file = Path(flags["--session-dir"], f"dashboard_agent_listen_port_{flags['--node-id']}")
        file.with_suffix(".new").write_text(flags["--listen-port"])
        file.with_suffix(".new").replace(file)


_announce_agent_port()
