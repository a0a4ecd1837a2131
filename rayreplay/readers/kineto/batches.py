"""Batches of messages from backends such as `nccl2`, which record a whole batch as one call.

    c10d::send    c10d::recv_    record_param_comms (batch_op_issue)

The last event has the process group, the kernel, the totals and one data type. Each message's peer and size
are in the operator's event before it, if the trace was taken with `record_shapes=True`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from rayreplay.readers.kineto.events import MESSAGES, TraceEvent
from rayreplay.readers.pytorch.align import message_flows
from rayreplay.readers.pytorch.fields import Malformed, Whole, checked
from rayreplay.readers.pytorch.model import RankFile, TorchCall
from rayreplay.readers.remarks import Remark

BATCH = "batch_op_issue"
UNREAD_BATCH = Remark(
    "unrecorded-batch",
    "The trace does not show the messages in {calls} to batch_isend_irecv, so all messages of those process "
    "groups were left out. Profile with record_shapes=True.",
    "unsupported",
    "warning",
)

_Shape = Annotated[list[Whole], Meta(max_length=64)]


class _OperatorInputs(Struct):
    """The operator's arguments: a list of one tensor, the process group, the peer and a tag."""

    shapes: tuple[tuple[_Shape], Any, Any, Any] = field(name="Input Dims")
    values: tuple[Any, Any, Whole, Any] = field(name="Concrete Inputs")


def batch_messages(batch: TraceEvent, requested: Sequence[TraceEvent]) -> list[dict[str, Any]]:
    """Each message's metadata as an unbatched one would have it. Empty unless they add up to the batch.

    `requested` may begin with messages of another backend, such as gloo, so it is read from its end.
    """
    left = {"send": batch.args.get("In msg nelems"), "recv": batch.args.get("Out msg nelems")}
    messages: list[dict[str, Any]] = []
    for event in reversed(requested):
        try:
            inputs = checked(event.args, _OperatorInputs, event.name)
        except Malformed:
            return []
        name, elements = MESSAGES[event.name], math.prod(inputs.shapes[0][0])
        total = left[name]
        if not isinstance(total, int) or elements > total:
            break
        left[name] = total - elements
        sizes = {"In msg nelems": elements, "Out msg nelems": elements}
        messages.append({"Collective name": name, "Rank": inputs.values[2], **sizes})
    return [] if any(left.values()) else messages[::-1]


def agree_on_types(ranks: Sequence[RankFile], untyped: set[TorchCall]) -> None:
    """Give each of the `untyped` messages the data type of its other half, so that a guess is no mismatch."""
    if not untyped:
        return
    for (_, sender, receiver), places in message_flows(ranks).items():
        for send_place, recv_place in zip(*places, strict=False):
            send, recv = sender.calls[send_place], receiver.calls[recv_place]
            if recv in untyped:
                recv.datatype = send.datatype
            elif send in untyped:
                send.datatype = recv.datatype
