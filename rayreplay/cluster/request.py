"""What a user can ask of the cluster. Importable without Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Request:
    """Where and how the ranks are started. It holds for as long as they live."""

    backend: Literal["auto", "gpu", "cpu"] = "auto"
    address: str | None = None
    gpus_per_node: int | None = None
    share_gpu: bool = False
    barrier: Literal["shared", "ray"] = "shared"
    library: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    node_timeout: float = 1200.0
    """Seconds to wait for nodes. A cloud takes ten minutes or more to bring up a GPU machine."""
    setup_timeout: float = 300.0
    """Seconds that starting the ranks, or creating one communicator, may take."""
    max_restarts: int = 3
