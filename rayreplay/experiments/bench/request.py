"""What the user asks of `bench`, checked in the same way for the command and the function."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rayreplay.collectives import FACTS, Func
from rayreplay.errors import InputError
from rayreplay.experiments.bench.points import Method, Sweep
from rayreplay.experiments.bench.table import OP_NAMES, TYPE_NAMES
from rayreplay.limits import MAX_RANKS
from rayreplay.model.options import OPTIONS, Options
from rayreplay.units import parse_size

_MOST = 2**31 - 1
NUMBERS = {
    "ranks": (1, 1, MAX_RANKS),
    "stepfactor": (1, 1, _MOST),
    "iters": (20, 1, _MOST),
    "warmup_iters": (1, 0, _MOST),
    "agg_iters": (1, 1, 65536),
    "check": (1, 0, _MOST),
    "blocking": (0, 0, 3),
    "average": (1, 0, 3),
    "cudagraph": (0, 0, _MOST),
}
"""The default, the least and the most of each whole number."""
_SIZES = {"minbytes": "32M", "maxbytes": "32M", "stepbytes": "1M"}
_COLLECTIVES = {func.name.lower(): func for func in Func if not FACTS[func].p2p} | {"sendrecv": Func.Send}


class Request(NamedTuple):
    sweep: Sweep
    method: Method
    options: Options
    min_busbw_gbps: float | None

    @classmethod
    def of(cls, collective: str, given: Mapping[str, Any]) -> "Request":
        """`given` has the flags under their long names. None stands for the default."""
        rest = {name: value for name, value in given.items() if value is not None}
        numbers = {name: _number(name, rest.pop(name, default)) for name, (default, *_) in NUMBERS.items()}
        sizes = {name: parse_size(rest.pop(name, default)) for name, default in _SIZES.items()}
        sweep = Sweep(
            func=_collective(str(collective)),
            ranks=numbers["ranks"],
            stepfactor=numbers["stepfactor"],
            datatype=_named(TYPE_NAMES, rest.pop("datatype", "float")),
            op=_named(OP_NAMES, rest.pop("op", "sum")),
            root=str(rest.pop("root", 0)),
            **sizes,
        )
        least = rest.pop("min_busbw", None)
        if least is not None and not (isinstance(least, int | float) and 0 <= least < math.inf):
            raise InputError(f"--min-busbw must be a number of GB/s, not {least!r}")
        options = Options().updated(rest)
        if others := [name for name in rest if name != "progress" and OPTIONS[name].group != "ranks"]:
            raise InputError(f"bench has no option {others[0]}")
        return cls(sweep, Method(*(numbers[name] for name in Method._fields)), options, least)


def _number(name: str, value: Any) -> int:
    _, least, most = NUMBERS[name]
    if not (isinstance(value, int) and least <= value <= most):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)


def _collective(text: str) -> Func:
    name = text.lower().removesuffix("_perf").replace("_", "").replace("-", "")
    if name not in _COLLECTIVES:
        raise InputError(f"{text!r} is not one of {', '.join(_COLLECTIVES)}")
    return _COLLECTIVES[name]


def _named(names: Mapping[Any, str], text: str) -> list[Any]:
    """Takes nccl-tests' name, rayreplay's own, or `all`."""
    chosen = [member for member, name in names.items() if text in ("all", name, member.name)]
    if not chosen:
        raise InputError(f"{text!r} is not one of {', '.join(names.values())}, all")
    return chosen
