"""What RCCL's recorder writes, in its three forms, record by record or from a job."""

import struct

from rayreplay.collectives import ITEM_BYTES, DataType, Func, Op

_TYPES = """
    Broadcast Reduce AllGather ReduceScatter AllReduce AllReduceWithBias Send Recv AllToAll AllToAllv Gather
    Scatter Bcast GroupStart GroupEnd GroupSimulatedEnd GetUniqueId CommInitDev CommInitRank CommInitAll
    CommInitRankConfig CommSplit CommFinalize CommDestroy CommAbort CommRegister CommDeregister MemAlloc
    MemFree RedOpCreatePreMulSum RedOpDestroy OtherCall
"""
FORMS = ("older", "newer", "text")
"""Binary records from before and after RCCL gained AllReduceWithBias, and the text of a `.json` file."""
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
        """The recorder has no fields for these three, so it stores them in others."""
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
        values = [self.pid, r["tid"], r["device"], -1, 1.7e12, r["graph"], r["captured"]]
        values += [names.index(r["name"]), 0x1F, r["send"], r["recv"], *[0] * (4 + newer)]
        values += [r["count"], r["datatype"], r["op"], r["root"]]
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
    """Each rank's recording."""
    processes = [Process(900 - rank) for rank in range(job.size)]
    for rank, process in enumerate(processes):
        for number, comm in enumerate(job.comms):
            if rank not in comm.ranks:
                continue
            comm_rank, nranks = comm.ranks.index(rank), len(comm.ranks)
            if comm.split:
                process.split(0x1000, comm.color, comm_rank - 1)  # a key may be negative
                process.comms[0x1000 + number] = comm_rank, nranks
            else:
                process.init(0x1000 + number, comm_rank, nranks, unique_id=2**64 - 5 - number)
    for rank, group in job.groups():
        process = processes[rank]
        process.add("GroupStart")
        for call in group:
            comm = 0x1000 + call.comm
            own = process.comms[comm][0] * call.count * int(ITEM_BYTES[call.datatype])
            shift = (
                {Func.AllGather: own, Func.ReduceScatter: -own}.get(call.func, 0) if call.in_place else 2**36
            )
            op = 1000 + rank if call.op is Op.premulsum else call.op
            fields = {"datatype": call.datatype, "op": op, "root": call.root, "send": 2**41 + shift}
            process.call(call.func.name, comm, call.count, **fields)
        process.add("GroupEnd")
    return processes
