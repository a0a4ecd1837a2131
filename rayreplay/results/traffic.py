"""How many bytes each rank has for each other rank. The library's real routes are not known."""

import numpy as np
import pyarrow as pa

from rayreplay.collectives import FACTS, ITEM_BYTES, ROOT_SENDS, Func
from rayreplay.columns.arrays import spread
from rayreplay.columns.grouped import label_rows
from rayreplay.columns.tables import array, list_values, make_table
from rayreplay.model.plan import Plan
from rayreplay.results.schema import TRAFFIC
from rayreplay.results.tables import positions

_TO_ONE = [func for func in Func if FACTS[func].root_receives] + [Func.Send]
_EVERYONE = -1


def traffic(plan: Plan) -> pa.Table:
    """`TRAFFIC` of the calls that are not skipped, as if every rank sent directly to every other."""
    tasks = plan.tasks
    func, root, comm, rank = (array(tasks, name) for name in ("func", "root", "comm", "rank"))
    item = ITEM_BYTES[array(tasks, "datatype")].astype(float)
    runs = array(plan.group_calls, "skipped")[positions(plan.group_calls, array(tasks, "call"))] < 0
    sends_nothing = (func == Func.Recv) | (ROOT_SENDS[func] & (array(tasks, "comm_rank") != root))
    # Only an AllToAllv has a different size for each peer.
    even = np.flatnonzero(runs & ~sends_nothing & (func != Func.AllToAllv))
    # An AllReduce is a ReduceScatter and an AllGather of 1/n of the buffer, so each peer gets 2/n of it.
    share = np.where(func == Func.AllReduce, 2 / array(tasks, "nranks"), 1)

    uneven = np.flatnonzero(runs & (func == Func.AllToAllv))
    counts, lengths = list_values(tasks.select(["send_counts"]).take(uneven), "send_counts")
    task_of_count, peer_of_count = spread(lengths)
    rows = np.concatenate([even, uneven[task_of_count]])
    peer = np.concatenate([np.where(np.isin(func, _TO_ONE), root, _EVERYONE)[even], peer_of_count])
    size = item[rows] * np.concatenate([(array(tasks, "count") * share)[even], counts])

    keys = pa.table({"comm": comm[rows], "source": rank[rows], "peer": peer})
    labels, first = label_rows(keys, keys.column_names)
    comm, source, peer = comm[rows[first]], rank[rows[first]], peer[first]
    members = plan.communicators["ranks"].combine_chunks()
    offsets = members.offsets.to_numpy()[np.searchsorted(array(plan.communicators, "comm"), comm)]
    peer_rank = members.values.fill_null(-1).to_numpy()[offsets + np.maximum(peer, 0)]
    destination = np.where(peer == _EVERYONE, _EVERYONE, peer_rank)
    total = np.bincount(labels, size).astype(float)
    columns = {"comm": comm, "source": source, "destination": destination, "size_bytes": total}
    table = make_table(TRAFFIC, columns)
    return table.filter((destination != source) & ((peer == _EVERYONE) | (peer_rank >= 0)))


def traffic_matrix(table: pa.Table, communicators: pa.Table, ranks: int, block: int = 1) -> np.ndarray:
    """Bytes by source and destination, summed over blocks of consecutive ranks."""
    side = -(-ranks // block)
    matrix = np.zeros((side, side))
    comm, source, destination, size = (array(table, name) for name in TRAFFIC.names)
    direct = destination != _EVERYONE
    np.add.at(matrix, (source[direct] // block, destination[direct] // block), size[direct])
    for row in communicators.filter(np.isin(array(communicators, "comm"), comm[~direct])).to_pylist():
        mine = ~direct & (comm == row["comm"])
        sent = np.bincount(source[mine] // block, size[mine], minlength=side)
        members = np.bincount([rank // block for rank in row["ranks"] if rank is not None], minlength=side)
        blocks = np.flatnonzero(members)
        others = members[blocks] - np.eye(len(blocks))
        matrix[np.ix_(blocks, blocks)] += sent[blocks, None] * others
    return matrix
