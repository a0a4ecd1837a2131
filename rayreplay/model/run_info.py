"""The content of a result folder's run.json, apart from its findings. A field's name is its key there.

msgspec checks the file against these types when it is read. A field that is added later needs a default,
so that older folders still open.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from msgspec import Meta
from typing_extensions import Self

from rayreplay.units import first_few

Count = Annotated[int, Meta(ge=0)]

INTERRUPTED = "interrupted"
"""The `error` of a replay that the user stopped."""
SOCKET = "Socket"
"""The library's name for its TCP transport."""


def socket_warning(hosts: list[str]) -> str:
    return (
        f"The library chose TCP sockets on {first_few(hosts, 4)}, so calls between nodes are far slower than "
        "over InfiniBand or RoCE. If the nodes have those, install ibverbs-providers, give containers "
        "/dev/infiniband, and check NCCL_IB_DISABLE and NCCL_IB_HCA."
    )


@dataclass(frozen=True, kw_only=True)
class RankPlacement:
    """Where one rank ran. `device`, `gpu` and `library` are None on the cpu backend."""

    rank: Count
    node: str
    """Ray's id for the node."""
    host: str
    device: int | None
    gpu: str | None
    library: str | None
    transport: str | None = None
    """How the library reaches other nodes, in its own words: `IB`, `Socket` or the name of a plugin."""


@dataclass(frozen=True, kw_only=True)
class RankSetup:
    """What the ranks ran on. The last three fields are empty if no rank had to be started."""

    backend: Literal["gpu", "cpu"]
    shared_gpu: bool
    environment: dict[str, str] = field(default_factory=dict)
    """The `NCCL_*`, `RCCL_*` and `HSA_*` variables of rank 0."""
    versions: dict[str, str] = field(default_factory=dict)
    placement: tuple[RankPlacement, ...] = ()

    @property
    def caveat(self) -> str | None:
        """A warning to show beside the timings, unless each rank had a GPU of its own."""
        if self.backend == "cpu":
            return "The cpu backend is a rehearsal: its timings say nothing about GPUs or their network."
        if self.shared_gpu:
            return (
                "Ranks shared a GPU and took turns on it: the run proves correctness only, "
                "and its timings say nothing about real GPUs or their network."
            )
        return None

    @property
    def socket_warning(self) -> str | None:
        """A warning if GPUs on different nodes talk over TCP, which is seldom what was intended."""
        hosts = list(dict.fromkeys(place.host for place in self.placement if place.transport == SOCKET))
        if not hosts or len({place.node for place in self.placement}) == 1:
            return None
        return socket_warning(hosts)


@dataclass(frozen=True, kw_only=True)
class Restart:
    """The repetition and group call at which new ranks took over, and why."""

    repeat: int
    call: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    """The plan that was replayed, after options such as `--calls` and `--ranks` changed it."""

    fingerprint: str
    """A hash of the calls. `--resume` and `compare` use it to recognise the same plan."""
    world: Annotated[int, Meta(ge=1)]
    """The number of ranks that were replayed."""
    ranks: Count
    """How many of them were in the input. The others were filled in."""
    communicators: Count
    tasks: Count
    left_out: Count = 0
    """Group calls that cannot be replayed and that `--ranks` therefore dropped."""


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """The typical time of the job's step, in the job and in a paced replay."""

    recorded_us: Annotated[float, Meta(gt=0)]
    replayed_us: float
    steps: Count
    """How many whole steps were replayed. With 0, the times are from the first call to the last."""


@dataclass(frozen=True, kw_only=True)
class RunInfo(RankSetup):
    """What a replay was asked to do, where it ran, and how far it got."""

    status: Literal["running", "complete", "incomplete"]
    """It stays `running` if the driver is killed."""
    started: str
    """In ISO 8601 and UTC, such as `2026-01-01T12:00:00+00:00`."""
    mode: str
    trace: PlanSummary
    inputs: tuple[str, ...] = ()
    run: int | None = None
    """The value of `--run`, which picks one of several runs of a job in the input."""
    read: dict[str, Count] = field(default_factory=dict)
    """The `ranks`, `communicators`, `tasks` and `group_calls` of the input, as `check` counts them."""
    options: dict[str, Any] = field(default_factory=dict)
    """The replay's options by name. model/options.py declares them, and they are checked on `--resume`."""
    restarts: tuple[Restart, ...] = ()
    setup_s: float = 0.0
    execution_s: float = 0.0
    step: StepTime | None = None
    """Only a paced replay has one, once it has ended."""
    error: str | None = None
    """The message of the error that ended the replay early, or `INTERRUPTED`."""

    def __post_init__(self) -> None:
        if not isinstance(self.options.get("env", {}), dict):  # reports read it without the options' checks
            raise ValueError("Expected `object` - at `$.options.env`")

    def with_setup(self, setup: RankSetup) -> Self:
        """A copy with the latest ranks. Resuming a finished replay starts none, so the earlier ones stay."""
        return replace(self, **vars(setup)) if setup.placement else self
