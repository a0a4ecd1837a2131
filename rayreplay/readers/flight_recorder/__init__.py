"""PyTorch's Flight Recorder: a dump per rank, pickled or JSON, of the last calls that it enqueued."""

import re
from collections.abc import Sequence

from rayreplay.errors import InputError
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers.flight_recorder.calls import read_calls, uses_library
from rayreplay.readers.flight_recorder.dump import Dump, load_dump, rank_in_name
from rayreplay.readers.flight_recorder.progress import mark_progress
from rayreplay.readers.pytorch.fields import Malformed, ProcessGroups
from rayreplay.readers.pytorch.model import ProcessGroup, RankFile
from rayreplay.readers.pytorch.tables import build_logs, in_rank_order
from rayreplay.readers.remarks import Remark, Remarks
from rayreplay.readers.sources import Source

NAME = "Flight Recorder"

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(
    rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|pg_status)"\s*:'
    rb'|\s*\{\s*"version"\s*:\s*"[0-9.]+"\s*,\s*"(?:comm_lib_version|entries|nccl_\w+|pg_\w+)"'
)
_UNFINISHED = Remark(
    "unfinished-calls",
    "assumed",
    "note",
    "When the dumps were written, {calls} had not finished. If no rank is at fault and the job hung, "
    "suspect the GPUs and the network of these groups.",
)


def recognises(head: bytes) -> bool:
    """Any pickle counts, so that a foreign one is refused for what it is."""
    return bool(_PICKLE.match(head) or _JSON.match(head))


def holds_calls(source: Source) -> bool:
    """False for another program's pickle or JSON."""
    head = source.head()
    return b"pg_config" in head or b"profiling_name" in head


def read(sources: Sequence[Source]) -> ParsedLogs:
    """Read one dump per rank."""
    # A file that is named like a dump has to be one. Others may be a checkpoint in the same folder.
    meant = [each for each in sources if each.named or rank_in_name(each.name) or holds_calls(each)]
    dumps = [load_dump(source) for source in meant or sources]
    remarks = Remarks()
    ranks = {}
    for dump, groups in zip(dumps, _groups(dumps), strict=True):
        calls = read_calls(dump, groups, remarks)
        rank = RankFile(
            rank=dump.rank, file=dump.file, library=dump.library, groups=[*groups.values()], calls=calls
        )
        ranks[rank] = dump
        for call in calls:
            if not call.finished:
                remarks.count(_UNFINISHED, dump.file, call.line, call.group.label)
    ordered = in_rank_order(list(ranks))
    mark_progress(ranks, remarks)
    return build_logs(NAME, ordered, remarks)


def _groups(dumps: Sequence[Dump]) -> list[dict[str, ProcessGroup]]:
    """Each dump's groups by name."""
    listed = (max(members, default=0) for dump in dumps for _, members in dump.config.values())
    everyone = tuple(range(1 + max(*listed, 0, *(dump.rank for dump in dumps))))
    known = ProcessGroups()
    found: list[dict[str, ProcessGroup]] = [{} for _ in dumps]
    try:
        for dump, groups in zip(dumps, found, strict=True):
            for name, (description, members) in dump.config.items():
                group = groups[name] = known.get(name, description, members or everyone)
                if dump.rank not in group.comm_ranks:
                    raise Malformed(f"its name says rank {dump.rank}, which is not in its {group.label}")
        # A rank that hung in a group's first call may not have listed the group yet.
        for dump, groups in zip(dumps, found, strict=True):
            for entry in filter(uses_library, dump.entries):
                name = entry.group_name
                if name not in groups:
                    default = entry.description == "default_pg"
                    other = known.holding(name, dump.rank)
                    if not other and not default:
                        raise Malformed(f"entry {entry.line}: no dump lists the members of group {name}")
                    groups[name] = other or known.get(name, entry.description, everyone)
    except Malformed as error:
        raise InputError(f"{dump.file}: {error}.") from None
    return found
