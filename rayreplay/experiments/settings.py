"""The library's algorithms and protocols, and a check of the variables that choose among them."""

import difflib
import re
from collections.abc import Mapping

from rayreplay.collectives import Func
from rayreplay.errors import InputError

TUNABLE = (Func.Broadcast, Func.Reduce, Func.AllGather, Func.ReduceScatter, Func.AllReduce)
"""The collectives that have an algorithm and a protocol. The library makes the others of Send and Recv."""
ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
PROTOCOLS = ("ll", "ll128", "simple")
"""In the order of the library's numbers, and spelt as in a tuner file. NCCL_ALGO has no underscores."""

_NAMES = {
    "NCCL_ALGO": [name.replace("_", "") for name in ALGORITHMS],
    "NCCL_PROTO": list(PROTOCOLS),
}
_NUMBERS = (
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS"),
    *("NCCL_NTHREADS", "NCCL_BUFFSIZE"),
)
_MISSPELT = 0.94  # NCCL_MAX_CHANNELS is this close to NCCL_MAX_NCHANNELS, and NCCL_MAX_P2P_NCHANNELS is not


def check_variables(variables: Mapping[str, str]) -> None:
    """Refuse a mistake in the variables that are most often compared.

    The library ignores a misspelt name or a number that it cannot read, and the comparison would then find
    no change. Other variables pass, since every release and plugin has its own.
    """
    for name, value in variables.items():
        if name in _NAMES:
            _check_choices(name, value)
        elif name in _NUMBERS:
            if not re.fullmatch(r"\s*-?(\d+|0[xX][\da-fA-F]+)\s*", value):
                raise InputError(f"{name} must be a whole number with no suffix, not {value!r}")
        elif name.startswith("NCCL_"):
            meant = [known for known in _NAMES if re.fullmatch(f"{known}[A-Z]+", name)]
            if meant := meant or difflib.get_close_matches(name, _NUMBERS, 1, _MISSPELT):
                raise InputError(f"the library has no variable {name}: did you mean {meant[0]}?")


def _check_choices(name: str, value: str) -> None:
    """A value is like `Ring`, `^LL128` or `ring;allreduce:tree,nvls`."""
    functions = [func.name.lower() for func in TUNABLE]
    for entry in value.lower().split(";"):
        function, _, listed = entry.rpartition(":")
        words = [(word, _NAMES[name]) for word in listed.removeprefix("^").split(",")]
        for word, known in [(function, functions), *words]:
            if word and word not in known:
                raise InputError(f"{name}={value} names {word!r}, which is not one of {', '.join(known)}")
