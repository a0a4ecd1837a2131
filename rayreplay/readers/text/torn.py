"""Records that were torn apart. When processes share one output, a record can land inside another:

    n1:41:41 [0] NCCL INFO AllReduce: opCount 3 sendbuff 0x7f00 ren1:42:42 [1] NCCL INFO AllReduce: ...
    cvbuff 0x7f80 count 1024 datatype 7 op 0 root 0 comm 0x55a0 [nranks=2] stream 0x55b0

Process 41's call is lost. Its two halves count as one loss.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from rayreplay.columns.relations import distinct_rows, group_rows, latest, tuples
from rayreplay.readers.text import messages as patterns
from rayreplay.readers.text.damage import FOLDED, OVERWRITTEN, TORN, Damage, DamagedLine, LostRecords
from rayreplay.readers.text.fields import address
from rayreplay.readers.text.functions import FUNCTIONS
from rayreplay.readers.text.inits import CommInits
from rayreplay.readers.text.lines import CUT, HOLE
from rayreplay.readers.text.messages import MessageKind, MessageTable
from rayreplay.readers.text.records import CallRecords

_DAMAGE = f"{patterns.DAMAGE}|{CUT}"
_STARTS_WITH_CALL = re.compile(r"^NCCL INFO [A-Za-z][\w-]*(?::\s+opCount\s|(?:: ?[opCunt]*)?\s*$)")
_POINTER = re.compile(r"comm (0x[0-9a-f]+) \[")
_STREAM = re.compile(r"stream (0x[0-9a-f]+)")
# A file that ends too early for `FIRST_HALF` to match: in `NCCL INFO AllRe`, or in the prefix `n1:41:4`.
_CUT_RECORD = re.compile(
    r"^(?:NCCL INFO ?[\w-]*(?:: ?[opCunt]*)?"
    rf"|[\w.-]*[A-Za-z][\w.-]*:\d+(?::\d*(?: \[?\d*\]?)?[NCLIFO A]*)?){CUT}"
)


def find_damage(calls: CallRecords, messages: MessageTable, names: list[tuple[str, int]]) -> Damage:
    """The pieces of torn records, the runs of NUL bytes, and the lines that Ray folded.

    `names` has the host and pid of each process.
    """
    losses: list[LostRecords] = []
    lines: list[DamagedLine] = []
    if not (damaged := messages.matching(_DAMAGE)):
        return Damage(losses, lines)
    by_pointer = _sole_users(calls.pointer, calls.process)
    by_stream = _sole_users(calls.stream, calls.process)
    only_call_lines = set(np.unique(calls.process[calls.from_call_line]).tolist())
    first_halves: Counter[int] = Counter()  # by process: those whose second half has not come yet
    pids: dict[str, dict[str, int]] = defaultdict(dict)
    for process, (host, pid) in enumerate(names):
        pids[host][str(pid)] = process
    for text, kind, position, line, process in damaged:
        if found := re.match(patterns.CUT_IN_PREFIX, text):
            if fitting := [own for pid, own in pids[found["host"]].items() if pid.startswith(found["pid"])]:
                owner = fitting[0] if len(fitting) == 1 else 0
                losses.append(LostRecords(position, line, owner, records=1))
                lines.append(DamagedLine(TORN, line, owner))
            continue
        if HOLE in text:
            losses.append(LostRecords(position, line))
            lines.append(DamagedLine(OVERWRITTEN, line))
        is_call = text.startswith((patterns.AFTER_CALL, "NCCL CALL"))
        if (found := re.search(patterns.FOLDED, text)) and (is_call or kind == MessageKind.LIFECYCLE):
            lines.append(DamagedLine(FOLDED, line))
            if is_call:
                # The line that Ray prints is one of the repeats. The others came from any process.
                losses.append(LostRecords(position, line, records=max(int(found[1]) - 1, 1)))
        if kind in (MessageKind.WARNING, MessageKind.OBSOLETE_CALL):
            continue

        first, second = re.search(patterns.FIRST_HALF, text), re.search(patterns.SECOND_HALF, text)
        first = first or re.match(patterns.CUT_IN_NAME, text)
        pointer = address(found[1]) if (found := _POINTER.search(text)) else 0
        stream = address(found[1]) if (found := _STREAM.search(text)) else 0
        # A second half has no prefix, but its addresses may show whose it is.
        owner = by_pointer.get(pointer) or by_stream.get(stream, 0)
        if re.match(patterns.TORN_CALL_LINE, text) and not second:
            lines.append(DamagedLine(TORN, line, process))
            if process in only_call_lines:
                losses.append(LostRecords(position, line, process))
        elif first or _CUT_RECORD.match(text):
            # If other text stands between the prefix and this half, the prefix is another record's.
            if not text.startswith("NCCL") or (first and not _STARTS_WITH_CALL.match(text)):
                process = owner
            one_record = owner in (0, process)
            losses.append(LostRecords(position, line, process, pointer if one_record else 0, 1))
            lines.append(DamagedLine(TORN, line, process))
            if second and one_record:
                continue
            first_halves[process] += 1
        if second:
            # It completes a first half of its owner, or else one of an unknown process. If its own owner
            # is unknown, any first half will do.
            begun = owner if first_halves[owner] else 0 if owner else next(iter(+first_halves), 0)
            if first_halves[begun]:
                first_halves[begun] -= 1
            else:
                losses.append(LostRecords(position, line, owner, pointer, 1))
                lines.append(DamagedLine(TORN, line, owner))
    return Damage(losses, lines)


def _sole_users(addresses: np.ndarray, processes: np.ndarray) -> dict[int, int]:
    """For each address, the process that uses it, or 0 if several do."""
    users: dict[int, int] = {}
    for value, process in distinct_rows(addresses, processes):
        if value and process:
            users[value] = 0 if value in users else process
    return users


def reassign_by_pointer(
    calls: CallRecords, names: list[str], inits: CommInits, *, damaged: bool
) -> tuple[CallRecords, np.ndarray]:
    """Gives a whole call that has no prefix, or the wrong one, to the process that owns its communicator.

    Say that process 41 makes 500 calls on `comm 0x55a0`, and that a damaged log shows one such call with
    the prefix of process 42, which has no Init line for it. That call is process 41's.

    Also returns which calls cannot be placed, and so are lost.
    """
    unprefixed = calls.process == 0
    if unprefixed.all() or not (damaged or unprefixed.any()):
        return calls, np.zeros(len(calls), bool)
    use, first = group_rows(calls.process, calls.pointer)
    uses = tuples(calls.process[first], calls.pointer[first], np.bincount(use))
    created = set(tuples(inits.process, inits.pointer))
    rare = [damaged and count <= 2 and (process, pointer) not in created for process, pointer, count in uses]
    owners = defaultdict(list)
    for (process, pointer, count), is_rare in zip(uses, rare, strict=True):
        if process and not is_rare:
            owners[pointer].append((process, count))
    owner = calls.process[first]
    for index, (process, pointer, count) in enumerate(uses):
        found = owners[pointer]
        if len(found) == 1 and (not process or (rare[index] and found[0][1] >= 10 * count)):
            owner[index] = found[0][0]
        elif not process and found:
            owner[index] = -1  # several processes use this address

    # A call that moves takes its tid and device from its new process's previous call on the communicator.
    moved, process = owner[use] != calls.process, np.maximum(owner[use], 0)
    keys, at = [process, calls.pointer], calls.position
    before = latest([key[moved] for key in keys], at[moved], [key[~moved] for key in keys], at[~moved])
    tid, device = calls.tid.copy(), calls.device.copy()
    for column in (tid, device):
        column[moved] = np.append(column[~moved], -1)[before]
    # The tear may have gone through the name: `Reduce` is also what is left of `AllReduce`.
    unsure = np.array([name not in FUNCTIONS or name in ("Reduce", "Gather", "Scatter") for name in names])
    lost = (owner[use] < 0) | (moved & unsure[calls.name])
    return replace(calls, process=process, tid=tid, device=device), lost
