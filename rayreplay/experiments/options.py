"""The options of a replay, checked once for Python and for the command line."""

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import pyarrow as pa
from typing_extensions import Self

from rayreplay.cluster.environment import library_settings
from rayreplay.cluster.request import Request
from rayreplay.errors import InputError
from rayreplay.rank.contract import Memory, Mode, Settings
from rayreplay.units import parse_size


@dataclass(frozen=True, kw_only=True)
class Options:
    """`request` holds for a whole session. The rest may change from one replay to the next."""

    request: Request = field(default_factory=Request)
    mode: Mode = Settings.mode
    repeat: int = Settings.repeat
    warmup: int = Settings.warmup
    validate: bool = Settings.validate
    graph: bool = Settings.graph
    memory: Memory = Settings.memory
    timeout: float = 120.0
    calls: slice | tuple[int, ...] | None = None
    collective: tuple[str, ...] | None = None
    communicator: tuple[int, ...] | None = None
    min_size: int | None = None
    max_size: int | None = None
    max_bytes: int | None = None
    ranks: int | None = None
    native_patterns: bool = False
    include_faulty: bool = False
    strict: bool = False
    progress: bool = True

    def updated(self, given: Mapping[str, Any]) -> Self:
        """These options with some changed. Raises `InputError` for an unknown name or an unusable value."""
        checked = {name: _check(name, value) for name, value in given.items()}
        fixed = {name: checked.pop(name) for name in SESSION_OPTIONS & checked.keys()}
        request = dataclasses.replace(self.request, **fixed)
        if request.backend == "cpu" and (request.share_gpu or request.library):
            flag = "--share-gpu" if request.share_gpu else "--library"
            raise InputError(f"{flag} is for the gpu backend: leave it out, or drop --backend cpu")
        options = dataclasses.replace(self, request=request, **checked)
        if request.backend == "cpu" and options.memory not in ("coarse", "host"):
            raise InputError(f"the cpu backend has no {options.memory} memory: leave out --memory")
        return options

    @property
    def settings(self) -> Settings:
        names = ("mode", "repeat", "warmup", "validate", "graph", "memory")
        return Settings(**{name: getattr(self, name) for name in names})

    def to_json(self) -> dict[str, Any]:
        """As run.json stores them. Variables other than the library's may be secret, so only names stay."""
        stored = {**vars(self.request), **vars(self)}
        del stored["request"], stored["progress"]
        stored["env"] = dict.fromkeys(self.request.env) | library_settings(self.request.env)
        if isinstance(self.calls, slice):
            stored["calls"] = {"start": self.calls.start, "stop": self.calls.stop, "step": self.calls.step}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in stored.items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`, less the variables whose values were not kept."""
        given = {name: value for name, value in stored.items() if name in _CHECKS}
        if isinstance(calls := given.get("calls"), dict):
            given["calls"] = slice(calls.get("start"), calls.get("stop"), calls.get("step"))
        if isinstance(env := given.get("env"), dict):
            given["env"] = {name: value for name, value in env.items() if value is not None}
        return cls().updated(given)


SESSION_OPTIONS = frozenset(vars(Request()))

_DEFAULTS = {**vars(Request()), **vars(Options())}
_ELSEWHERE = {
    "run": "pass it to rayreplay.load()",
    "dry_run": "use `rayreplay run --dry-run`",
    "resume": "use `rayreplay run --resume`",
}


class _Unusable(Exception):
    """Says what the value should have been."""


def _check(name: str, value: Any) -> Any:
    if name in _ELSEWHERE:
        raise InputError(f"there is no option {name!r}: {_ELSEWHERE[name]}")
    if name not in _CHECKS:
        near = difflib.get_close_matches(name, _CHECKS, 1)
        raise InputError(f"there is no option {name!r}" + (f": did you mean {near[0]!r}?" if near else ""))
    if value is None:
        return _DEFAULTS[name]
    try:
        return _CHECKS[name](value)
    except _Unusable as wanted:
        raise InputError(f"{name} must be {wanted}, not {value!r:.80}") from None


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _whole(least: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if not _is_whole(value) or not least <= value < 2**31:
            raise _Unusable(f"a whole number from {least} to {2**31 - 1:,}")
        return int(value)

    return check


def _choice(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise _Unusable(f"one of {', '.join(choices)}")
        return value

    return check


def _switch(value: Any) -> bool:
    if not isinstance(value, numbers.Integral) or value not in (True, False):
        raise _Unusable("True or False")
    return bool(value)


def _seconds(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise _Unusable("a number of seconds above 0")
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise _Unusable("text that is not empty")
    return os.fspath(value)


def _cap(value: Any) -> int:
    if (size := parse_size(value)) < 1:
        raise _Unusable("at least one byte")
    return size


def _several(value: Any) -> list[Any]:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _numbers(value: Any) -> tuple[int, ...]:
    if not all(map(_is_whole, items := _several(value))):
        raise _Unusable("a whole number or a list of them")
    return tuple(map(int, items))


def _calls(value: Any) -> slice | tuple[int, ...]:
    if not isinstance(value, slice):
        return _numbers(value)
    ends = (value.start, value.stop, value.step)
    if not all(end is None or _is_whole(end) for end in ends) or (value.step is not None and value.step < 1):
        raise _Unusable("a slice of whole numbers that runs forwards")
    return slice(*(None if end is None else int(end) for end in ends))


def _variables(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise _Unusable("a dict of variables")
    variables = {str(name): str(text) for name, text in value.items()}
    for name, text in variables.items():
        if not name or "=" in name or "\0" in name + text:
            raise InputError(f"{name!r} cannot be set as an environment variable")
        if name.endswith("_VISIBLE_DEVICES"):
            raise InputError(
                f"{name} cannot be set for the ranks, since Ray assigns the GPUs: set it for Ray"
            )
    return variables


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "backend": _choice("auto", "gpu", "cpu"),
    "barrier": _choice("shared", "ray"),
    "mode": _choice(*get_args(Mode)),
    "memory": _choice(*get_args(Memory)),
    "env": _variables,
    "calls": _calls,
    "collective": lambda value: tuple(map(_text, _several(value))),
    "communicator": _numbers,
    "max_bytes": _cap,
    **dict.fromkeys(("min_size", "max_size"), parse_size),
    **dict.fromkeys(("address", "library"), _text),
    **dict.fromkeys(("repeat", "ranks", "gpus_per_node"), _whole(1)),
    **dict.fromkeys(("warmup", "max_restarts"), _whole(0)),
    **dict.fromkeys(("timeout", "node_timeout", "setup_timeout"), _seconds),
    **dict.fromkeys(("validate", "graph", "native_patterns", "include_faulty"), _switch),
    **dict.fromkeys(("share_gpu", "strict", "progress"), _switch),
}
