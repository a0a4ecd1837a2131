"""PyTorch's Flight Recorder: a dump per rank, pickled or JSON, of the last calls that it enqueued."""

import re
from collections.abc import Sequence

from rayreplay.collectives import Func
from rayreplay.errors import InputError
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers.flight_recorder.calls import read_calls
from rayreplay.readers.flight_recorder.dump import Dump, load_dump, rank_in_name
from rayreplay.readers.flight_recorder.progress import mark_progress, summarise
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.pytorch.fields import Malformed, integer
from rayreplay.readers.pytorch.model import ProcessGroups
from rayreplay.readers.pytorch.tables import build_logs, in_rank_order
from rayreplay.readers.remarks import Remarks
from rayreplay.readers.sources import Source

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(
    rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|pg_status)"\s*:'
    rb'|\s*\{\s*"version"\s*:\s*"[0-9.]+"\s*,\s*"(?:comm_lib_version|entries|nccl_\w+|pg_\w+)"'
)


def recognises(head: bytes) -> bool:
    """Any pickle counts, so that the error for another program's pickle can say that it is not a dump."""
    return bool(_PICKLE.match(head) or _JSON.match(head))


def holds_calls(source: Source) -> bool:
    """False for another program's pickle or JSON."""
    head = source.head()
    return b"pg_config" in head or b"profiling_name" in head


def select(sources: Sequence[Source]) -> Sequence[Source]:
    """Skips `model.pkl` in a folder of dumps. A file named like a dump, such as `trace_3`, has to be one."""
    return [each for each in sources if each.named or rank_in_name(each.name) or holds_calls(each)] or sources


def parse(source: Source) -> Fragment[Dump]:
    try:
        dump, entries = load_dump(source)
        dump.calls = read_calls(dump, entries)
    except Malformed as error:
        raise InputError(f"{source.name}: cannot be read as a Flight Recorder dump: {error}.") from None
    dump.summaries = summarise(dump, entries)
    return Fragment(format=FORMAT, calls=dump)


def combine(fragments: Sequence[Fragment[Dump]]) -> ParsedLogs:
    """Find the groups' members and how far each rank got, then line the dumps up."""
    dumps = [fragment.calls for fragment in fragments]
    _find_members(dumps)
    remarks = Remarks()
    for dump in dumps:
        remarks.counted += dump.remarks.counted
    ordered = in_rank_order(dumps)
    mark_progress(dumps, remarks)
    return build_logs(FORMAT.name, ordered, remarks)


def _find_members(dumps: Sequence[Dump]) -> None:
    """Give each dump and each call its groups, with members. One dump alone may not list them."""
    listed = {members for dump in dumps for _, members in dump.config.values() if members}
    everyone = range(1 + max([*map(max, listed), *(dump.rank for dump in dumps)]))
    known = ProcessGroups()
    try:
        for dump in dumps:
            for name, (description, members) in dump.config.items():
                dump.groups.append(group := known.get(name, description, members or everyone))
                if dump.rank not in group.comm_ranks:
                    raise Malformed(f"its name says rank {dump.rank}, which is not in its {group.label}")
        for dump in dumps:
            # A rank that hung in a group's first call may not have listed the group yet.
            for name in [name for name in dump.summaries if name not in dump.config]:
                first, other = dump.summaries[name], known.holding(name, dump.rank)
                if not other and first.process_group[1] != "default_pg":
                    raise Malformed(f"entry {first.line}: no dump lists the members of group {name}")
                dump.groups.append(other or known.get(*first.process_group, everyone))
            _attach_groups(dump)
    except Malformed as error:
        raise InputError(f"{dump.file}: {error}.") from None


def _attach_groups(dump: Dump) -> None:
    groups = {group.name: group for group in dump.groups}
    for call in dump.calls:
        call.group = groups[call.group.name]
        nranks = len(call.group.members)
        if call.p2p:
            integer(call.root, f"entry {call.line}: the peer", high=nranks - 1)
        elif call.func in (Func.Gather, Func.Scatter) and call.tensors == nranks:
            call.root = call.group.comm_ranks[dump.rank]


FORMAT: Format[Dump] = Format(
    name="Flight Recorder",
    recognises=recognises,
    parse=parse,
    combine=combine,
    holds_calls=holds_calls,
    select=select,
)
