"""What the library can be told to do for a call, how to tell it, and what its log says that it did."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rayreplay.collectives import Func
from rayreplay.experiments.settings import ALGORITHMS, PROTOCOLS
from rayreplay.experiments.tune.kinds import TunableKind

_TUNING_LINE = re.compile(
    r"(?:(\w+): )?(\d+) Bytes -> Algo (\w+) proto (\w+)(?: channel\{Lo\.\.Hi\}=\{(\d+)\.\.(\d+)\})?"
)
_CHANNELS_LINE = re.compile(r"(\d+) coll channels,(?:.*? (\d+) nvls channels)?")
_SHAPE_LINE = re.compile(r" nRanks (\d+) nNodes (\d+) ")
_TUNER_LINE = re.compile(r"TUNER/(?:rayreplay|CsvTuner): (?:Loaded|Applied config)")
_LINE_UP_BYTES = 4

# Besides the ring, which every collective has. These come only with the protocol Simple, apart from the tree.
_OTHER_ALGORITHMS = {
    Func.AllReduce: ("tree", "nvls", "nvls_tree", "collnet_direct", "collnet_chain"),
    Func.AllGather: ("pat", "nvls", "collnet_direct"),
    Func.ReduceScatter: ("pat", "nvls", "collnet_direct"),
}


class Choice(NamedTuple):
    algorithm: str
    protocol: str
    channels: int | None = None
    """None leaves the number to the library."""

    def __str__(self) -> str:
        channels = "" if self.channels is None else f"/{self.channels}"
        return f"{self.algorithm}/{self.protocol}{channels}"

    @property
    def any_channels(self) -> "Choice":
        return Choice(self.algorithm, self.protocol)


@dataclass(frozen=True, kw_only=True)
class LoggedChoices:
    """What the library logged while it ran the calls of one kind."""

    choices: frozenset[Choice]
    """Without their channels. Several if the sizes differ, and none if the calls bypassed the tuning."""
    channels: int | None
    """The most that a call used. Releases before 2.24 do not say."""
    comm_channels: int
    """The most that one of the rank's communicators has, which no call can exceed."""
    has_nvls: bool
    shapes: frozenset[tuple[int, int]]
    """The numbers of ranks and nodes of the rank's communicators."""
    tuner_loaded: bool

    def __str__(self) -> str:
        listed = " and ".join(sorted(str(one._replace(channels=self.channels)) for one in self.choices))
        return listed or "no algorithm"

    def shows(self, choice: Choice) -> bool:
        return self.choices == {choice.any_channels} and choice.channels in (None, self.channels)


def read_choices(calls_log: str, whole_log: str) -> LoggedChoices:
    """`calls_log` is the part of one rank's `whole_log` that it wrote during the calls. It has lines such as

    AllReduce: 4096 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..3}
    4096 Bytes -> Algo 1 proto 0 time 7.250000
    """
    lines = _TUNING_LINE.findall(calls_log)
    # Where the barrier goes through Ray, a replay adds an AllReduce of 4 bytes before each call.
    lines = [line for line in lines if int(line[1]) != _LINE_UP_BYTES] or lines
    counts = _CHANNELS_LINE.findall(whole_log)
    return LoggedChoices(
        choices=frozenset(Choice(_name(line[2], ALGORITHMS), _name(line[3], PROTOCOLS)) for line in lines),
        channels=max((int(high) - int(low) + 1 for *_, low, high in lines if high), default=None),
        comm_channels=max((int(channels) for channels, _ in counts), default=0),
        has_nvls=any(int(nvls or 0) for _, nvls in counts),
        shapes=frozenset((int(ranks), int(nodes)) for ranks, nodes in _SHAPE_LINE.findall(whole_log)),
        tuner_loaded=bool(_TUNER_LINE.search(whole_log)),
    )


def _name(logged: str, names: tuple[str, ...]) -> str:
    return names[int(logged)] if logged.isdigit() and int(logged) < len(names) else logged.lower()


def algorithm_candidates(kind: TunableKind, default: LoggedChoices, *, collnet: bool) -> list[Choice]:
    """The algorithms and protocols that the library may have for a kind, other than the one that it takes."""
    several_nodes = kind.nodes > 1
    possible = {
        "nvls": default.has_nvls and (collnet or not several_nodes),
        "nvls_tree": default.has_nvls and several_nodes,
        "collnet_direct": collnet and several_nodes,
        "collnet_chain": collnet and several_nodes,
        "pat": several_nodes,
    }
    algorithms = [
        name for name in ("ring", *_OTHER_ALGORITHMS.get(kind.func, ())) if possible.get(name, True)
    ]
    listed = [
        Choice(algorithm, protocol)
        for protocol in reversed(PROTOCOLS)
        for algorithm in algorithms
        if protocol == "simple" or algorithm in ("ring", "tree")
    ]
    return [choice for choice in listed if not default.shows(choice)]


def channel_candidates(logged: LoggedChoices) -> list[Choice]:
    """The same algorithm and protocol on a quarter, half, twice, and as many channels as there are."""
    if logged.channels is None or len(logged.choices) != 1:
        return []
    (choice,), used = logged.choices, logged.channels
    counts = sorted({used // 4, used // 2, 2 * used, logged.comm_channels} - {used})
    return [choice._replace(channels=count) for count in counts if 0 < count <= logged.comm_channels]


def tuner_csv(rules: Mapping[TunableKind, Choice]) -> str:
    """The file that RCCL's built-in tuner and plugin.c read. Neither takes a header row."""
    lines = ["# collective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks,numPipeOps,regBuff"]
    for kind, choice in rules.items():
        sizes, shape = f"{kind.min_bytes},{kind.max_bytes}", f"{kind.nodes},{kind.nranks}"
        chosen = f"{choice.algorithm},{choice.protocol},{choice.channels or -1}"
        lines.append(f"{kind.func.name.lower()},{sizes},{chosen},{shape},-1,-1")
    return "\n".join(lines) + "\n"


def choice_variables(choices: Mapping[Func, Choice], *, per_function: bool) -> dict[str, str]:
    """Such as NCCL_ALGO=allreduce:tree;allgather:ring. Before 2.24 one value holds for all collectives."""
    variables: dict[str, dict[str, None]] = {}
    for func, choice in choices.items():
        prefix = f"{func.name.lower()}:" if per_function else ""
        variables.setdefault("NCCL_ALGO", {})[prefix + choice.algorithm.replace("_", "")] = None
        variables.setdefault("NCCL_PROTO", {})[prefix + choice.protocol] = None
    return {name: ";".join(entries) for name, entries in variables.items()}
