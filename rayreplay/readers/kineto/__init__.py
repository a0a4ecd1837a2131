"""PyTorch's profiler (Kineto): a Chrome trace per rank, with metadata on its communication events."""

import re
from collections.abc import Sequence

from rayreplay.errors import InputError
from rayreplay.model.logs import ParsedLogs
from rayreplay.readers.fragments import Format, Fragment
from rayreplay.readers.kineto.batches import agree_on_types
from rayreplay.readers.kineto.calls import ProfiledRank, RankReader
from rayreplay.readers.kineto.events import RankTrace, read_profile
from rayreplay.readers.kineto.windows import number_calls
from rayreplay.readers.pytorch.fields import Malformed
from rayreplay.readers.pytorch.model import ProcessGroup, ProcessGroups, remove
from rayreplay.readers.pytorch.tables import build_logs, in_rank_order
from rayreplay.readers.remarks import Remarks
from rayreplay.readers.sources import Source

_START = re.compile(rb'\s*\{\s*"')
_KEY = re.compile(rb'"(?:traceEvents|distributedInfo|deviceProperties)"\s*:')


def recognises(head: bytes) -> bool:
    return bool(_START.match(head) and _KEY.search(head))


def parse(source: Source) -> Fragment[ProfiledRank]:
    try:
        profile = read_profile(source)
        _require_metadata(profile)
        return Fragment(format=FORMAT, calls=RankReader(source.name, profile).read())
    except Malformed as error:
        raise InputError(f"{source.name}: cannot be read as a profiler trace: {error}.") from None


def combine(fragments: Sequence[Fragment[ProfiledRank]]) -> ParsedLogs:
    """Give all ranks the same object for each group, then line their calls up."""
    known, remarks = ProcessGroups(), Remarks()
    ranks = [fragment.calls for fragment in fragments]
    unread: set[ProcessGroup] = set()
    for rank in ranks:
        remarks.counted += rank.remarks.counted
        own = dict.fromkeys([*rank.groups, *(call.group for call in rank.calls)])
        shared = {group: known.get(group.name, group.description, group.members) for group in own}
        rank.groups = [shared[group] for group in rank.groups]
        unread.update(shared[group] for group in rank.unread)
        for call in rank.calls:
            call.group = shared[call.group]
    ranks = in_rank_order(ranks)
    # The other halves of the messages that were not read would look as if they had no partner.
    remove(ranks, (call for rank in ranks for call in rank.calls if call.group in unread and call.p2p))
    agree_on_types(ranks, set().union(*(rank.untyped for rank in ranks)))
    number_calls(ranks)
    return build_logs(fragments[0].format.name, ranks, remarks)


def _require_metadata(profile: RankTrace) -> None:
    if not profile.described() and (profile.kernels or profile.annotations):
        raise Malformed(
            "its communication events have no metadata (function, size, group), so the trace is too old "
            "or was taken without CPU activities. Profile with PyTorch 2.4 or later, with CPU and CUDA "
            "activities and record_shapes=True"
        )
    if not profile.info:
        raise Malformed("it has no distributedInfo, so it is too old or not from a distributed PyTorch job")


FORMAT: Format[ProfiledRank] = Format(name="Kineto", recognises=recognises, parse=parse, combine=combine)
