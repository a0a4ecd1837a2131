"""PyTorch Flight Recorder dumps, written entry by entry or from a job."""

import pickle
from collections import Counter

from rayreplay.collectives import Func

_TORCH_TYPES = {"uint8": "Byte", "int32": "Int", "int64": "Long", "float16": "Half", "float32": "Float"}
_TORCH_TYPES |= {"float64": "Double", "bfloat16": "BFloat16"}


class Dump:
    """One rank's Flight Recorder. `groups` maps the names of all groups, as made, to their members."""

    def __init__(self, rank, groups):
        self.rank, self.entries = rank, []
        self.groups = {name: list(members) for name, members in groups.items() if rank in members}
        self.ids = {name: number for number, name in enumerate(self.groups)}
        self.collectives, self.messages = Counter(), Counter()
        self.enqueued, self.completed = {}, {}

    def collective(self, name, inputs, outputs=None, *, group="0", done=True, **fields):
        self.collectives[group] += 1
        self._add(name, inputs, inputs if outputs is None else outputs, group, done, **fields)
        self._status(group, self.collectives[group], done)

    def exchange(self, *messages, group="0", done=True, batched=True, **fields):
        """Each message is (`send` or `recv`, peer, count)."""
        self.messages[group] += 1
        me = self.groups[group].index(self.rank)
        for name, peer, count in messages:
            title = f"{name} {me}{'->' if name == 'send' else '<-'}{peer}"
            self._add(title, [count], [count], group, done and not batched, is_p2p=True, **fields)
        if batched:
            self._add("coalesced", [], [], group, done)
        self._status(group, self.messages[group], done)

    def _status(self, group, number, done):
        self.enqueued[group] = number
        if done:
            self.completed[group] = number

    def _add(self, name, inputs, outputs, group, done, dtype="Float", **fields):
        self.entries.append(
            {
                "record_id": len(self.entries),
                "pg_id": self.ids[group],
                "process_group": (group, self._description(group)),
                "collective_seq_id": self.collectives[group],
                "p2p_seq_id": self.messages[group],
                "profiling_name": f"nccl:{name}",
                "input_sizes": [[count] for count in inputs],
                "input_dtypes": [dtype] * len(inputs),
                "output_sizes": [[count] for count in outputs],
                "output_dtypes": [dtype] * len(outputs),
                "state": "completed" if done else "scheduled",
                "retired": done,
                "is_p2p": False,
            }
            | fields
        )

    def _description(self, group):
        return "default_pg" if group == "0" else f"TEAM_{group}"

    def data(self, *, last=None, unfinished_only=False):
        entries = self.entries[-last:] if last else self.entries
        return {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": self._description(name), "ranks": str(self.groups[name])}
                for name in self.enqueued
            },
            "pg_status": {
                str(self.ids[name]): {
                    "last_enqueued_collective": number,
                    "last_completed_collective": self.completed.get(name, -1),
                }
                for name, number in self.enqueued.items()
            },
            "entries": [entry for entry in entries if not (unfinished_only and entry["retired"])],
        }

    def write(self, folder, **options):
        (folder / f"trace_{self.rank}").write_bytes(pickle.dumps(self.data(**options), protocol=2))


def job_dumps(job, healthy):
    """Each rank's dump. Calls that the `healthy` job lacks never finish.

    Generate the job with `native`. A group must hold only messages, or only calls of one function.
    """
    groups = {str(number): comm.ranks for number, comm in enumerate(job.comms)}
    dumps = [Dump(rank, groups) for rank in range(job.size)]
    for group_call in job.group_calls:
        done = group_call in healthy.group_calls
        for rank, calls in group_call.groups.items():
            dump_group(dumps[rank], group_call.name, calls, done)
    return dumps


def dump_group(dump, name, calls, done):
    """Add the entries of one operation, which is called `name` and makes these calls."""
    call = calls[0]
    common = {"group": str(call.comm), "done": done, "dtype": _TORCH_TYPES.get(call.datatype.name, "Char")}
    members = dump.groups[common["group"]]
    counts = [each.count for each in calls]
    wide = [count * len(members) for count in counts]
    if name == "AllToAllv":
        totals = ([sum(each.count for each in calls if each.func == func)] for func in (Func.Send, Func.Recv))
        dump.collective("all_to_all", *totals, **common)
    elif call.is_p2p:
        dump.exchange(*((each.func.name.lower(), each.root, each.count) for each in calls), **common)
    else:
        blocks = counts * len(members) if call.root == members.index(dump.rank) else [0]
        arguments = {
            "AllReduce": ("all_reduce", counts),
            "AllGather": ("_all_gather_base", counts, wide),
            "ReduceScatter": ("_reduce_scatter_base", wide, counts),
            "AllToAll": ("all_to_all", wide),
            "Gather": ("gather", counts, blocks),
            "Scatter": ("scatter", counts, blocks),
        }
        dump.collective(*arguments.get(call.func.name, (call.func.name.lower(), counts)), **common)
