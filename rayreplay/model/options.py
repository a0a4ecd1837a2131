"""The options of a replay. Each is declared once, as a field of `Options`.

The command line's flags, the checks of Python's keywords and the `options` in run.json all derive from these
fields. To add an option, add a field, use it, and describe it in docs/commands.md.
"""
# ruff: noqa: RUF009 (`_option` and `_fixed` return dataclass fields, not defaults)

import dataclasses
import difflib
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec
import pyarrow as pa
from msgspec import Meta
from typing_extensions import Self

from rayreplay.errors import InputError
from rayreplay.model.hostlist import expand_hostlist
from rayreplay.units import parse_size


class Accepts(NamedTuple):
    """Annotates the type of an option."""

    wanted: str
    """Completes the error "repeat must be ..."."""
    prepare: Callable[[Any], Any] = lambda value: value
    """Turns the other spellings of a value, such as "64M", into the type, before msgspec checks it."""


class CallRange(msgspec.Struct, frozen=True):
    """Group calls as in a Python slice. Unlike a slice, it can be checked and stored as JSON."""

    start: int | None
    stop: int | None
    step: Annotated[int, Meta(ge=1)] | None


def _as_bool(value: Any) -> Any:
    return bool(value) if value in (0, 1) else value


def _as_float(value: Any) -> Any:
    return float(value) if isinstance(value, numbers.Real) else value


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | Mapping) else [value]


def _as_calls(value: Any) -> Any:
    if isinstance(value, slice):
        return {end: _plain(getattr(value, end)) for end in ("start", "stop", "step")}
    return _as_list(value)


def _as_hosts(value: Any) -> Any:
    listed = _as_list(value)
    if not all(isinstance(text, str) for text in listed):
        return value
    return [name for text in listed for name in expand_hostlist(text)]


def _as_variables(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    variables = {str(name): str(text) for name, text in value.items()}
    for name, text in variables.items():
        if not name or "=" in name or "\0" in name + text:
            raise InputError(f"{name!r} cannot be set as an environment variable")
        if name.endswith("_VISIBLE_DEVICES"):
            raise InputError(
                f"{name} cannot be set for the ranks, since Ray assigns the GPUs: set it for Ray"
            )
    return variables


_MAX_INT = 2**31 - 1
Mode = Literal["lockstep", "overlap", "paced"]
Memory = Literal["coarse", "fine", "host", "managed"]
Switch = Annotated[bool, Accepts("True or False", _as_bool)]
FromZero = Annotated[int, Meta(ge=0, le=_MAX_INT), Accepts(f"a whole number from 0 to {_MAX_INT:,}")]
FromOne = Annotated[int, Meta(ge=1, le=_MAX_INT), Accepts(f"a whole number from 1 to {_MAX_INT:,}")]
Seconds = Annotated[
    float, Meta(gt=0, le=sys.float_info.max), Accepts("a number of seconds above 0", _as_float)
]
Size = Annotated[int, Accepts("a size", parse_size)]
PositiveSize = Annotated[int, Meta(ge=1), Accepts("at least one byte", parse_size)]
Text = Annotated[str, Meta(min_length=1), Accepts("text that is not empty")]
Names = Annotated[tuple[Text, ...], Accepts("text that is not empty, or a list of such", _as_list)]
Numbers = Annotated[tuple[int, ...], Accepts("a whole number or a list of them", _as_list)]
Calls = Annotated[
    CallRange | tuple[int, ...],
    Accepts("a whole number, a list of them, or a slice of them that runs forwards", _as_calls),
]
Hosts = Annotated[tuple[str, ...], Accepts("a name, a list of names, or text like node[01-04]", _as_hosts)]
Variables = Annotated[dict[str, str], Accepts("a dict of variables", _as_variables)]

FlagGroup = Literal["calls", "run", "ranks"]
"""Commands take flags by the group: which calls to replay, how to run them, and on which ranks."""


class Option(NamedTuple):
    """The declaration of one option. `OPTIONS` has them by name."""

    name: str
    type: Any
    default: Any
    group: FlagGroup | None
    """None for an option that has no flag."""
    help: str
    fixed: bool = False
    """It takes effect when the ranks start, so it is fixed for a `Session`."""
    resumable: bool = False
    """It does not change what is measured, so `run --resume` may give it another value."""
    metavar: str | None = None
    """What `--help` calls the value, if not what it calls every value of this type."""

    @property
    def flag(self) -> str:
        """`--max-bytes`, or `--no-validate` for a switch that is on by default."""
        return ("--no-" if self.default is True else "--") + self.name.replace("_", "-")

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    def checked(self, value: Any) -> Any:
        """The value as `Options` holds it. None stands for the default."""
        if value is None:
            return self.default
        accepts = Accepts(f"one of {', '.join(self.choices)}") if self.choices else get_args(self.type)[-1]
        try:
            return msgspec.convert(accepts.prepare(_plain(value)), self.type)
        except (msgspec.ValidationError, UnicodeError):
            raise InputError(f"{self.name} must be {accepts.wanted}, not {value!r:.80}") from None


def _option(default: Any, group: FlagGroup | None, help: str, **more: Any) -> Any:
    """A field of `Options`. The arguments are those of `Option`."""
    declared = {"default": default, "group": group, "help": help, **more}
    return dataclasses.field(default_factory=lambda: default, metadata=declared)


def _fixed(default: Any, help: str, **more: Any) -> Any:
    """A field for an option that says how the ranks start. It is fixed for a `Session`."""
    return _option(default, "ranks", help, fixed=True, **more)


@dataclass(frozen=True, kw_only=True)
class Options:
    """In the order of `--help`. Make them with `Options().updated(...)`, which checks the values."""

    calls: Calls | None = _option(
        None, "calls", "Only group calls A to B-1, counted from 0. Either end may be left out."
    )
    collective: Names | None = _option(None, None, "Only the calls of these collectives.")
    communicator: Numbers | None = _option(None, None, "Only the calls on these communicators.")
    min_size: Size | None = _option(None, None, "Only the calls of this size or more.")
    max_size: Size | None = _option(None, None, "Only the calls of this size or less.")
    max_bytes: PositiveSize | None = _option(None, "calls", "Cap each message at this size.")
    ranks: FromOne | None = _option(None, "calls", "Replay on N ranks instead of the log's number.")
    native_patterns: Switch = _option(
        False, "calls", "Run Send/Recv groups that form a collective through the library's own call."
    )
    include_faulty: Switch = _option(
        False, "calls", "Issue the faulty calls too, to reproduce a hang under the watchdog."
    )

    mode: Mode = _option(
        "lockstep",
        "run",
        "Each call behind a barrier, back to back on the logged streams, or at the job's pace.",
    )
    gaps: Literal["idle", "load"] = _option(
        "idle",
        "run",
        "In paced mode, leave the GPU idle between calls, or put a compute and memory load on it.",
    )
    repeat: FromOne = _option(1, "run", "Repetitions, each with fresh data.")
    warmup: FromZero = _option(1, "run", "Untimed runs of each distinct call.")
    graph: Switch = _option(False, "run", "Capture the calls as CUDA or HIP graphs, and launch those.")
    validate: Switch = _option(True, "run", "Do not check the results.")
    strict: Switch = _option(False, "run", "Exit with 1 if any call is skipped.", resumable=True)
    progress: Switch = _option(True, None, "Show progress on stderr.")

    backend: Literal["auto", "gpu", "cpu"] = _fixed(
        "auto", "auto takes cpu only where rayreplay starts its own Ray and finds no GPU."
    )
    memory: Memory = _option("coarse", "ranks", "The kind of memory for the buffers.")
    library: Text | None = _fixed(
        None, "The NCCL or RCCL build to load, as the nodes see it.", metavar="PATH"
    )
    env: Variables = _fixed({}, "Set a variable on every rank.")
    share_gpu: Switch = _fixed(False, "Put several ranks on one GPU. Proves correctness only.")
    address: Text | None = _fixed(
        None, "The Ray cluster: HOST:PORT, ray://HOST:PORT, auto, or local for a private one.", resumable=True
    )
    nodes: Hosts | None = _fixed(
        None,
        "Use only these nodes: host names, addresses or Ray ids, as in a,b or node[01-04].",
        resumable=True,
    )
    exclude: Hosts | None = _fixed(None, "Never use these nodes.", resumable=True)
    gpus_per_node: FromOne | None = _fixed(None, "Ranks on each node, instead of the log's layout.")
    barrier: Literal["shared", "ray"] = _fixed("shared", "ray sends every rank through Ray for every call.")
    timeout: Seconds = _option(
        120.0, "ranks", "A call that takes longer is reported as stuck.", resumable=True
    )
    setup_timeout: Seconds = _fixed(
        300.0, "For starting the ranks, and for each communicator.", resumable=True
    )
    # A cloud takes ten minutes or more to bring up a GPU machine.
    node_timeout: Seconds = _fixed(1200.0, "How long to wait for nodes.", resumable=True)
    max_restarts: FromZero = _fixed(3, "How often to go on after losing an actor or a node.", resumable=True)

    def updated(self, given: Mapping[str, Any]) -> Self:
        """These options with some changed. Raises `InputError` for an unknown name or an unusable value."""
        checked = {name: _named(name).checked(value) for name, value in given.items()}
        options = dataclasses.replace(self, **checked)
        if options.nodes == ():  # as from a shell variable that is not set
            raise InputError("--nodes names no node: name some, or leave it out to allow all")
        if options.gaps == "load" and options.mode != "paced":
            raise InputError(f"{options.mode} mode has no gaps: add --mode paced, or leave out --gaps")
        if options.graph and options.mode == "paced":
            raise InputError("paced mode issues each call when it is due, not in a graph: leave out --graph")
        if options.backend == "cpu" and (options.share_gpu or options.library):
            flag = "--share-gpu" if options.share_gpu else "--library"
            raise InputError(f"{flag} is for the gpu backend: leave it out, or drop --backend cpu")
        if options.backend == "cpu" and options.memory not in ("coarse", "host"):
            raise InputError(f"the cpu backend has no {options.memory} memory: leave out --memory")
        return options


def _declaration(field: dataclasses.Field) -> Option:
    optional = field.metadata["default"] is None  # then the field's type is `X | None`, and the option's X
    return Option(field.name, get_args(field.type)[0] if optional else field.type, **field.metadata)


OPTIONS = {field.name: _declaration(field) for field in dataclasses.fields(Options)}

_NOT_OPTIONS = {
    "run": "pass it to rayreplay.load()",
    "dry_run": "use `rayreplay run --dry-run`",
    "resume": "use `rayreplay run --resume`",
}


def _named(name: str) -> Option:
    if name in _NOT_OPTIONS:
        raise InputError(f"there is no option {name!r}: {_NOT_OPTIONS[name]}")
    if name not in OPTIONS:
        near = difflib.get_close_matches(name, OPTIONS, 1)
        raise InputError(f"there is no option {name!r}" + (f": did you mean {near[0]!r}?" if near else ""))
    return OPTIONS[name]


def _plain(value: Any) -> Any:
    """NumPy's and Arrow's values, paths, ranges and the like, as the built-in types that msgspec knows."""
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [_plain(item) for item in value]
    return value
