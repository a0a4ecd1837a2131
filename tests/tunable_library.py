"""A stand-in for the part of NCCL that chooses an algorithm, with a known cost model.

Like the real one it loads a tuner plugin, obeys NCCL_ALGO and its like, and logs TUNING lines.
"""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_size_t, c_ulong, c_void_p
from pathlib import Path
from unittest import mock

from rayreplay.collectives import Func, size_bytes
from rayreplay.rank.cpu import CpuBackend

ALGORITHMS = ("TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT")
PROTOCOLS = ("LL", "LL128", "SIMPLE")
MIB = 1 << 20
LOGGER = CFUNCTYPE(None, c_int, c_ulong, c_char_p, c_int, c_char_p)  # the values after the format are ignored


class Plugin(ctypes.Structure):
    """`ncclTuner_v4_t`."""

    _fields_ = (
        ("name", c_char_p),
        ("init", CFUNCTYPE(c_int, c_size_t, c_size_t, LOGGER, POINTER(c_void_p))),
        (
            "choose",
            CFUNCTYPE(c_int, c_void_p, c_int, c_size_t, c_int, c_void_p, *[c_int] * 3, POINTER(c_int)),
        ),
        ("destroy", CFUNCTYPE(c_int, c_void_p)),
    )


def planted(func, size, algorithm, protocol, channels):
    """A call's time over its time with the defaults, which are ring/simple on 8 channels.

    The best for a small AllReduce is tree/ll, for a large one ring/ll128, and for an AllGather ring/simple
    on 4 channels. For any other collective it is the default.
    """
    gains = {}
    if func == Func.AllReduce and size < MIB:
        gains = {("TREE", "LL"): 0.6, ("RING", "LL"): 0.8, ("RING", "LL128"): 0.9}
    elif func == Func.AllReduce:
        gains = {("RING", "LL128"): 0.85, ("TREE", "LL"): 3.0}
    best_channels = 4 if func == Func.AllGather else 8
    for_channels = (
        (0.8 if best_channels == 4 else 1.0) if channels == best_channels else 1.0 if channels == 8 else 1.2
    )
    return {("RING", "SIMPLE"): 1.0, **gains}.get((algorithm, protocol), 1.3) * for_channels


def flat(*_):
    return 1.0


class TunableLibrary:
    """One communicator. `builtin` reads the tuner file as a recent RCCL does, and `old` logs as 2.22 does."""

    def __init__(self, env, nranks, nodes, model=planted, *, builtin=False, old=False):
        self.env, self.nranks, self.model, self.old = env, nranks, model, old
        self.channels = max(
            min(8, int(env.get("NCCL_MAX_NCHANNELS", 8))), int(env.get("NCCL_MIN_NCHANNELS", 0))
        )
        self.log = [
            f"comm 0x1 rank 0 nRanks {nranks} nNodes {nodes} localRanks 1 localRank 0 MNNVL 0",
            f"{self.channels} coll channels, 8 collnet channels, 0 nvls channels, 2 p2p channels",
        ]
        self.plugin, self.rules, self.context = None, [], c_void_p()
        if "NCCL_TUNER_PLUGIN" in env:
            self.plugin = Plugin.in_dll(ctypes.CDLL(env["NCCL_TUNER_PLUGIN"]), "ncclTunerPlugin_v4")
            logger = LOGGER(lambda *arguments: self.log.append(arguments[-1].decode()))
            with mock.patch.dict(os.environ, env):
                self.status = self.plugin.init(nranks, nodes, logger, self.context)
        elif builtin and "NCCL_TUNER_CONFIG_FILE" in env:
            lines = Path(env["NCCL_TUNER_CONFIG_FILE"]).read_text().splitlines()
            rules = [line.split(",") for line in lines if not line.startswith("#")]
            self.rules = [rule for rule in rules if rule[6:] == [str(nodes), str(nranks), "-1", "-1"]]
            self.log.append(f"TUNER/CsvTuner: Loaded {len(rules)} tuning configurations from a file")

    def choose(self, func, size):
        """The algorithm, protocol and channels for a call."""
        costs, channels = (c_float * 21)(), c_int(0)
        for index in range(21):
            algorithm, protocol = ALGORITHMS[index // 3], PROTOCOLS[index % 3]
            offered = algorithm == "RING" or (algorithm == "TREE" and func == Func.AllReduce)
            allowed = self._allows("NCCL_ALGO", func, algorithm) and self._allows(
                "NCCL_PROTO", func, protocol
            )
            costs[index] = -1 if not (offered and allowed) else 50 - index
        if self.plugin:
            self.plugin.choose(self.context, func, size, 1, costs, 7, 3, 0, channels)
        for name, low, high, algorithm, protocol, count, *_ in self.rules:
            index = 3 * ALGORITHMS.index(algorithm.upper()) + PROTOCOLS.index(protocol.upper())
            if name == func.name.lower() and int(low) <= size <= int(high) and costs[index] >= 0:
                costs[index], channels.value = 0, max(int(count), 0)
        index = min((index for index in range(21) if costs[index] >= 0), key=costs.__getitem__, default=5)
        return (
            ALGORITHMS[index // 3],
            PROTOCOLS[index % 3],
            min(channels.value or self.channels, self.channels),
        )

    def call(self, func, size):
        """Log the choice, and return the time."""
        algorithm, protocol, channels = choice = self.choose(func, size)
        if self.old:
            numbers = f"Algo {ALGORITHMS.index(algorithm)} proto {PROTOCOLS.index(protocol)}"
            self.log.append(f"{size} Bytes -> {numbers} time 7.250000")
        else:
            used = f"channel{{Lo..Hi}}={{0..{channels - 1}}}"
            self.log.append(f"{func.name}: {size} Bytes -> Algo {algorithm} proto {protocol} {used}")
        return (100 + size / 1e4) * self.model(func, size, *choice)

    def take_log(self):
        lines, self.log = self.log, []
        return "".join(f"n1:7:7 [0] NCCL INFO {line}\n" for line in lines)

    def _allows(self, variable, func, name):
        entries = [entry.rpartition(":") for entry in self.env.get(variable, "").split(";") if entry]
        wanted = [value.upper() for prefix, _, value in entries if prefix in ("", func.name.lower())]
        return not wanted or name.replace("_", "") in wanted


class TunableBackend(CpuBackend):
    """Stands in for the gpu backend on Ray's logical GPUs. The times are the model's."""

    def __init__(self, library):
        super().__init__(library)
        self.comms, self.time_us = {}, 0.0

    def connect(self, membership):
        super().connect(membership)
        self.comms[membership.comm] = TunableLibrary(dict(os.environ), membership.nranks, 1)

    def bind(self, group):
        issue, task = super().bind(group), group[0]

        def timed(base, stream):
            comm = self.comms[task.comm]
            self.time_us = comm.call(
                task.func, int(size_bytes(task.func, task.count, task.datatype, task.nranks))
            )
            with open(os.environ["NCCL_DEBUG_FILE"], "a") as log:
                log.write(comm.take_log() if task.comm_rank == 0 else "")
            issue(base, stream)

        return timed

    def elapsed_us(self, start, end):
        return self.time_us
