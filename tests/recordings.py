"""Writes Flight Recorder dumps and RCCL recordings, by hand or from a generated job."""

import pickle
import struct
from collections import Counter

from rayreplay.collectives import ITEM_BYTES, DataType, Op

_TORCH_TYPES = {"uint8": "Byte", "int32": "Int", "int64": "Long", "float16": "Half", "float32": "Float"}
_TORCH_TYPES |= {"float64": "Double", "bfloat16": "BFloat16"}


def errors(trace):
    """The kind and the culprits of each error finding."""
    return [(finding.kind, finding.culprits) for finding in trace.findings if finding.severity == "error"]


def says(trace, kind, words):
    """Whether a finding of this kind has these words in its message or details."""
    return any(words in " ".join([f.message, *f.details]) for f in trace.findings if f.kind == kind)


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
    """A dump per rank of a job generated with `native`. Calls that the healthy job lacks never finish."""
    groups = {str(number): comm.ranks for number, comm in enumerate(job.comms)}
    dumps = [Dump(rank, groups) for rank in range(job.size)]
    for group_call in job.group_calls:
        done = group_call in healthy.group_calls
        for rank, bracket in group_call.brackets.items():
            _dump_bracket(dumps[rank], group_call.name, bracket, done)
    return dumps


def _dump_bracket(dump, name, bracket, done):
    call = bracket[0]
    common = {"group": str(call.comm), "done": done, "dtype": _TORCH_TYPES.get(call.datatype.name, "Char")}
    members = dump.groups[common["group"]]
    counts = [each.count for each in bracket]
    wide = [count * len(members) for count in counts]
    if name == "AllToAllv":
        totals = ([sum(each.count for each in bracket if each.func == func)] for func in ("Send", "Recv"))
        dump.collective("all_to_all", *totals, **common)
    elif call.func in ("Send", "Recv"):
        dump.exchange(*((each.func.lower(), each.root, each.count) for each in bracket), **common)
    else:
        blocks = counts * len(members) if call.root == members.index(dump.rank) else [0]
        arguments = {
            "AllGather": ("_all_gather_base", counts, wide),
            "ReduceScatter": ("_reduce_scatter_base", wide, counts),
            "AllToAll": ("all_to_all", wide),
            "Gather": ("gather", counts, blocks),
            "Scatter": ("scatter", counts, blocks),
        }
        dump.collective(*arguments.get(call.func, (call.func.lower(), counts)), **common)


_TYPES = """
    Broadcast Reduce AllGather ReduceScatter AllReduce AllReduceWithBias Send Recv AllToAll AllToAllv Gather
    Scatter Bcast GroupStart GroupEnd GroupSimulatedEnd GetUniqueId CommInitDev CommInitRank CommInitAll
    CommInitRankConfig CommSplit CommFinalize CommDestroy CommAbort CommRegister CommDeregister MemAlloc
    MemFree RedOpCreatePreMulSum RedOpDestroy OtherCall
"""
FORMS = ("older", "newer", "text")
_DEFAULTS = {"tid": 7, "device": 0, "graph": 0, "captured": -1, "send": 0, "recv": 0, "count": 0, "root": -1}
_DEFAULTS |= {
    "nranks": -1,
    "comm": 0,
    "rank": -1,
    "id": 0,
    "task": 0,
    "array": (),
    "datatype": 0x5A5A5A,
    "op": -99,
}


def _pointer(value):
    return hex(value % 2**64) if value else "(nil)"


class Process:
    """One process's RCCL recording."""

    def __init__(self, pid):
        self.pid, self.records, self.comms = pid, [], {}

    def add(self, name, **fields):
        self.records.append(_DEFAULTS | fields | {"name": name})

    def init(self, comm, rank, nranks, unique_id=2**64 - 5, device=0):
        self.comms[comm] = rank, nranks
        self.add("CommInitDev", comm=comm, rank=rank, nranks=nranks, id=unique_id, root=device)
        self.add("CommInitRank", rank=rank, nranks=nranks, id=unique_id)

    def split(self, parent, colour, key):
        self.add("CommSplit", id=parent, nranks=colour, rank=key)

    def call(self, name, comm, count, **fields):
        rank, nranks = self.comms[comm]
        usual = {
            "datatype": DataType.float32,
            "op": 0,
            "root": 0,
            "send": 2**40,
            "recv": 2**41,
            "captured": 0,
        }
        self.add(name, comm=comm, count=count, rank=rank, nranks=nranks, **usual | fields)

    def write(self, folder, form):
        path = folder / f"run.{self.pid}.node1.example.{'json' if form == 'text' else 'bin'}"
        if form == "text":
            path.write_text(self._text())
        else:
            path.write_bytes(b"".join(self._struct(record, form == "newer") for record in self.records))
        return path

    def _struct(self, r, newer):
        names = [name for name in _TYPES.split() if newer or name != "AllReduceWithBias"]
        values = [
            self.pid,
            r["tid"],
            r["device"],
            -1,
            1.7e12,
            r["graph"],
            r["captured"],
            names.index(r["name"]),
        ]
        values += [
            0x1F,
            r["send"],
            r["recv"],
            *[0] * (4 + newer),
            r["count"],
            r["datatype"],
            r["op"],
            r["root"],
        ]
        values += [r["nranks"], r["comm"], 0x5B00, r["task"], r["rank"], r["id"]]
        items = [item for part in r["array"] for item in part]
        tail = f"{len(items)}{'Q' if r['name'] == 'AllToAllv' else 'i'}"
        return struct.pack(f"<4idQ2i{8 + newer}Q4i2Q2iQ{tail}", *values, *items)

    def _text(self):
        text, depth, last = "{\n  version : 1,", 1, "GroupStart"
        for record in self.records:
            name = record["name"]
            if (last, name) == ("Bcast", "Broadcast"):
                continue
            if name in ("GroupEnd", "GroupSimulatedEnd"):
                depth -= 1
                text += f"\n{'  ' * depth}}}" + "[size : 16, magic : 1, version : 2]" * (name != "GroupEnd")
            else:
                text += f"{',' * (last != 'GroupStart')}\n{'  ' * depth}"
                text += "{" if name == "GroupStart" else _line(record)
                depth += name == "GroupStart"
            last = name
        return text


def _line(r):
    comm = f"comm : {_pointer(r['comm'])}"
    buffers = (
        f"{side}buff : [addr : {_pointer(r[side])}, base : (nil), size : 0]" for side in ("send", "recv")
    )
    call = (
        f"opCount : 1f, {', '.join(buffers)}, acc : (nil), count : {r['count']}, "
        f"datatype : {r['datatype']:d}, op : {r['op']:d}, root : {r['root']}, {comm}, "
        f"nranks : {r['nranks']}, stream : 0x5b00, task : {r['task']}, globalrank : {r['rank']}"
    )
    member = f"size : {r['nranks']}, uniqueID : {r['id']}, rank : {r['rank']}"
    fields = {
        "CommInitDev": f"{comm}, {member}, dev : {r['root']}",
        "CommInitRank": member,
        "CommInitAll": f"# of device : {r['root']}",
        "CommDestroy": comm,
        "CommSplit": f"comm : {_pointer(r['id'])}, color : 0, key : {r['nranks']}, "
        f"newcomm : {_pointer(r['rank'])}",
        "RedOpCreatePreMulSum": f"scalar : 0x10, datatype : 7, op : {r['op']}, "
        f"residence : {r['root']}, {comm}",
    }.get(r["name"], call)
    keys = ("sendcounts", "sdispls", "recvcounts", "rdispls") if r["name"] == "AllToAllv" else ("devlist",)
    return (
        f"{r['name']} : [{fields}, context : [time : 1700000000000.250000, thread : {r['tid']}, "
        f"device : {r['device']}, captured : {r['captured']}, graphID : {r['graph']} ]]"
    ) + "".join(f", {key} : {list(part)}" for key, part in zip(keys, r["array"], strict=False))


def job_processes(job):
    """A recording per rank of a generated job. Its sub-communicators are split from the world."""
    processes = [Process(900 - rank) for rank in range(job.size)]
    for rank, process in enumerate(processes):
        for number, comm in enumerate(job.comms):
            if number == 0:
                process.init(0x1000, rank, job.size)
            elif rank in comm.ranks:
                process.split(0x1000, comm.color, comm.ranks.index(rank) - 1)
                process.comms[0x1000 + number] = comm.ranks.index(rank), len(comm.ranks)
    for group_call in job.group_calls:
        for rank, bracket in group_call.brackets.items():
            process = processes[rank]
            process.add("GroupStart")
            for call in bracket:
                comm = 0x1000 + call.comm
                own = process.comms[comm][0] * call.count * int(ITEM_BYTES[call.datatype])
                shift = (
                    {"AllGather": own, "ReduceScatter": -own}.get(call.func, 0) if call.in_place else 2**36
                )
                op = 1000 + rank if call.op is Op.premulsum else call.op or 0
                fields = {"datatype": call.datatype, "op": op, "root": call.root or 0, "send": 2**41 + shift}
                process.call(call.func, comm, call.count, **fields)
            process.add("GroupEnd")
    return processes
