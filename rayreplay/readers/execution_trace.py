"""PyTorch's execution trace: a JSON file per rank, with a node for each operator that ran and no times.

Its communication nodes hold what the profiler's events do, under other names. They are turned into such
events, and the profiler's reader makes the calls. A node's id, which gives the order, stands in for its time.
"""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from rayreplay import limits
from rayreplay.collectives import FACTS
from rayreplay.errors import InputError
from rayreplay.readers import kineto
from rayreplay.readers.flight_recorder.dump import rank_in_name
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.kineto.calls import ProfiledRank, RankReader
from rayreplay.readers.kineto.events import MESSAGES, GuardedJson, RankTrace, TraceEvent
from rayreplay.readers.pytorch.fields import Malformed, Whole, checked, integer
from rayreplay.readers.pytorch.names import function
from rayreplay.readers.sources import Source

_START = re.compile(rb'\s*\{\s*"schema"\s*:\s*"[0-9]+\.[^"]*"\s*,\s*"pid"\s*:')
_CALL, _GROUPS = "record_param_comms", "## process_group:init ##"
_PROFILER_NAMES = {
    "collective_name": "Collective name",
    "dtype": "dtype",
    "in_msg_nelems": "In msg nelems",
    "out_msg_nelems": "Out msg nelems",
    "in_split_size": "In split size",
    "out_split_size": "Out split size",
    "global_rank_start": "Global rank start",
    "global_rank_stride": "Global rank stride",
    "pg_name": "Process Group Name",
    "pg_desc": "Process Group Description",
    "pg_size": "Group size",
}
_TOO_OLD = "its calls have no metadata (function, size, group). Record it with PyTorch 2.4 or later"


class _Inputs(Struct):
    values: list[Any] = []
    shapes: list[Any] = []


class _Attribute(Struct):
    name: str
    value: Any = None


class _Node(Struct):
    id: Whole
    name: str
    inputs: _Inputs
    attrs: list[_Attribute] = []


class _Group(Struct):
    pg_name: str
    group_size: Whole
    pg_desc: str = ""
    ranks: list[Whole] = []  # empty for a group of all ranks


def recognises(head: bytes) -> bool:
    return bool(_START.match(head))


def parse(source: Source) -> Fragment[ProfiledRank]:
    try:
        trace, groups = _read_nodes(source)
        _describe_job(source.name, trace, groups)
        rank = RankReader(source.name, trace).read()
    except Malformed as error:
        raise InputError(f"{source.name}: cannot be read as an execution trace: {error}.") from None
    numbers = {event.line: event.args["Seq"] for event in trace.calls}
    for call in rank.calls:
        # Without times, the ranks are lined up by each group's count of its calls. The file was closed
        # after the last call, so the rank is taken to have got past all of them.
        call.align_us, call.finished = numbers[call.line], True
    return Fragment(format=FORMAT, calls=rank)


def _read_nodes(source: Source) -> tuple[RankTrace, list[_Group]]:
    trace, groups = RankTrace(info=None), []
    with source.open(is_json=True) as stream:
        for line, raw in enumerate(GuardedJson(stream).items("nodes.item"), 1):
            name = raw.get("name") if isinstance(raw, dict) else None
            if not isinstance(name, str):
                raise Malformed(f"node {line}: it has no name")
            if name not in (_CALL, _GROUPS, *MESSAGES) and not name.startswith("nccl:"):
                continue
            if isinstance(raw.get("inputs"), list):
                raise Malformed(_TOO_OLD)
            node = checked(raw, _Node, f"node {line}")
            if name == _GROUPS:
                # PyTorch cuts a long list short. The calls' own metadata may still give the members.
                with suppress(msgspec.MsgspecError, IndexError, TypeError, RecursionError, UnicodeError):
                    groups = msgspec.json.decode(node.inputs.values[0], type=list[_Group])
            else:
                kept = (
                    trace.calls
                    if name == _CALL
                    else trace.messages
                    if name in MESSAGES
                    else trace.annotations
                )
                trace.add(kept, _event(line, node))
    return trace, groups


def _event(line: int, node: _Node) -> TraceEvent:
    attributes = {attribute.name: attribute.value for attribute in node.attrs}
    args: dict[str, Any] = {"Input Dims": node.inputs.shapes, "Concrete Inputs": node.inputs.values}
    if node.name == _CALL:
        if "collective_name" not in attributes:
            raise Malformed(_TOO_OLD)
        args = {key: attributes[name] for name, key in _PROFILER_NAMES.items() if name in attributes}
        # The inputs end with: number, group, rank, name, two lists of splits, start, stride and size.
        if len(node.inputs.values) < 9:
            raise Malformed(f"node {line}: it has too few inputs")
        number, _, args["Rank"] = node.inputs.values[-9:-6]
        number = number[0] if isinstance(number, list) and number else number  # later it is [number, is_p2p]
        args["Seq"] = integer(number, f"node {line}: its sequence number", low=-1)
    return TraceEvent(
        line=line,
        name=node.name,
        thread=integer(attributes.get("tid", 0), f"node {line}: tid"),
        on_gpu=False,
        start_us=node.id,
        end_us=node.id,
        external_id=None,
        args=args,
    )


def _describe_job(file: str, trace: RankTrace, groups: list[_Group]) -> None:
    """Set `trace.info`. The file states neither its rank nor the job's size, so both come from its groups."""
    listed = {
        group.pg_name: group.ranks or range(min(group.group_size, limits.MAX_RANKS)) for group in groups
    }
    world = max((group.group_size for group in groups if not group.ranks), default=0)
    rank, highest = None, 0
    for event in trace.calls:
        args, what = event.args, f"node {event.line}: the group"
        func = function(str(args["Collective name"]))
        if func is None:
            continue
        size = integer(args.get("Group size"), f"{what}'s size", 1, limits.MAX_RANKS)
        start, stride = (integer(args.get(f"Global rank {key}", -1), what, -1) for key in ("start", "stride"))
        if args.get("Process Group Description") == "default_pg":
            world, start, stride = size, 0, 1
        spaced = range(start, start + size * stride, stride) if start >= 0 and stride > 0 else ()
        members = listed.get(str(args.get("Process Group Name")), spaced)
        highest = max(highest, members[-1] if members else 0)
        # Where a call has no root or peer, that field holds the caller's own rank in the group.
        if rank is None and members and not (FACTS[func].rooted or FACTS[func].p2p):
            rank = members[integer(args["Rank"], f"{what} rank", high=len(members) - 1)]
    if rank is None:
        if not (digits := rank_in_name(file)):
            raise Malformed(
                "neither its calls nor its name show its rank. Rename it to something like et_3.json"
            )
        rank = int(digits)
    trace.size_known = world > 0
    trace.info = {
        "rank": rank,
        "world_size": world or max(highest, rank) + 1,
        "pg_config": [
            {"pg_name": group.pg_name, "pg_desc": group.pg_desc, "ranks": list(listed[group.pg_name])}
            for group in groups
        ],
    }


FORMAT: Format[ProfiledRank] = Format(
    name="execution trace",
    recognises=recognises,
    parse=parse,
    combine=kineto.combine,
)
