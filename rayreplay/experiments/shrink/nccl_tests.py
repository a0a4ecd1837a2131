"""The nccl-tests command that comes nearest to one group call. rccl-tests takes the same."""

from collections import Counter
from collections.abc import Mapping

from rayreplay.collectives import FACTS, DataType, Func, Op, size_bytes
from rayreplay.columns.tables import array, text_in
from rayreplay.experiments.bench.points import SHARE_BYTES
from rayreplay.experiments.bench.table import OP_NAMES, TYPE_NAMES
from rayreplay.model.plan import Plan
from rayreplay.results.schema import FAULTY

_PROGRAMS = {func: func.name.lower() for func in Func} | {
    Func.AllReduce: "all_reduce",
    Func.AllGather: "all_gather",
    Func.ReduceScatter: "reduce_scatter",
    Func.Send: "sendrecv",
    Func.Recv: "sendrecv",
}
_ARGUMENTS = ("func", "count", "datatype", "op", "root", "nranks")


def nearest_command(plan: Plan, call: int | None, variables: Mapping[str, str]) -> list[str]:
    """For this group call, or else the first faulty one, or else the last.

    nccl-tests makes the same call on every rank. Where ranks differ, it is the call that most of them make.
    """
    calls = plan.group_calls.to_pylist()
    if call is None or call >= len(calls):
        faulty = text_in(plan.group_calls, "skipped", *FAULTY)
        call = int(faulty.argmax()) if faulty.any() else len(calls) - 1
    tasks = plan.tasks.filter(array(plan.tasks, "call") == call)
    columns = [array(tasks, name).tolist() for name in _ARGUMENTS]
    [((code, count, datatype, op, root, nranks), _)] = Counter(zip(*columns, strict=True)).most_common(1)
    func = Func(code)
    size = int(size_bytes(func, count, datatype, nranks))
    if calls[call]["pattern"]:
        func, size, root = Func[calls[call]["name"]], calls[call]["size_bytes"], calls[call]["root"]
    elif FACTS[func].p2p:
        nranks = max(len(set(array(tasks, "rank").tolist())), min(nranks, 2))
    if FACTS[func].wide_send or FACTS[func].wide_recv or func == Func.AllToAllv:
        size = max(size, SHARE_BYTES * nranks)  # it would round a smaller size down to nothing

    command = ["mpirun", "-np", nranks]
    for name, value in variables.items():
        command += ["-x", f"{name}={value}"]
    command += [f"./{_PROGRAMS[func]}_perf", "-g", 1, "-b", size, "-e", size]
    command += ["-d", TYPE_NAMES[DataType(datatype)]]
    command += ["-o", OP_NAMES[Op(op)]] if FACTS[func].reduces else []
    command += ["-r", root] if FACTS[func].rooted else []
    return [str(word) for word in command]
