"""Runs first in every process of a test cluster, which has this folder on its PYTHONPATH."""

import os
import sys
from pathlib import Path


def _announce_agent_port():
    """A node dies unless Ray's agent names this port within a fixed 15 s. On a busy machine its imports
    take longer, so name it before them. The other ports are in `tests.clusters._agent_ports`."""
    if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv[:3]):
        flags = dict(argument.split("=", 1) for argument in sys.orig_argv if "=" in argument)
        file = Path(flags["--session-dir"], f"dashboard_agent_listen_port_{flags['--node-id']}")
        file.with_suffix(".new").write_text(flags["--listen-port"])
        file.with_suffix(".new").replace(file)


_announce_agent_port()
os.environ.setdefault("RAYREPLAY_BACKEND_FACTORY", "tests.faulty_backend:open_backend")
