"""What each version of NCCL and RCCL prints."""

from dataclasses import dataclass, replace

from rayreplay.collectives import ITEM_BYTES, DataType, Func


@dataclass(frozen=True)
class Dialect:
    minor: int
    """The library is version 2.`minor`."""
    op_count: str = "launch"
    """`opCount` rises with each `launch`, with each `call`, or `never`."""
    rccl: bool = False
    init: bool = True
    """The log has Init lines (`NCCL_DEBUG_SUBSYS=INIT`)."""
    terse: bool = False
    """Of those it keeps only `Init COMPLETE`, and it lacks the version line."""
    call_lines: bool = False
    """The log has `NCCL CALL` lines (`NCCL_DEBUG_SUBSYS=CALL`)."""
    splits: bool = True
    """Sub-communicators come from ncclCommSplit where the version has it, else from their own ids."""

    @property
    def has_tail(self):
        """`task` and `globalrank` end the line."""
        return self.rccl and self.minor >= 18

    @property
    def native(self):
        """The library has its own AllToAll, Gather and Scatter."""
        return self.minor >= 28

    @property
    def shows_groups(self):
        return self.call_lines or self.has_tail or self.op_count == "launch"

    @property
    def shows_ranks(self):
        return self.init or self.has_tail

    def as_logged(self, call):
        """Until 2.21, AllGather and Broadcast log their size in bytes, as int8."""
        if self.minor <= 21 and call.func in (Func.AllGather, Func.Broadcast):
            return call._replace(count=call.count * int(ITEM_BYTES[call.datatype]), datatype=DataType.int8)
        return call

    def banner(self):
        if not self.rccl:
            return f"NCCL version 2.{self.minor}.3+cuda12.4"
        if self.minor >= 21:
            return f"RCCL version : 2.{self.minor}.3-HEAD:1a2b3c4"
        return f"RCCL version 2.{self.minor}.3+hip6.0 HEAD:1a2b3c4"

    def init_messages(self, comm, *, pointer, parent, rank, device, comm_id):
        """The Init lines of one member. `parent` is the pointer of its world."""
        minor = self.minor
        split = self.is_split(comm)
        head = f"comm {pointer:#x} rank {rank} nranks {len(comm.ranks)} cudaDev {device}"
        if minor >= (21 if self.rccl else 18):
            head += f" nvmlDev {device}"
        head += f" busId {0x1B000 + 0x20000 * device:x}"
        identity = f" commId {comm_id:#x}" if minor >= (18 if self.rccl else 16) else ""
        if split and minor >= 21:
            count = "" if minor < 24 else f" {'split' if minor < 29 else 'child'}Count {comm.split}"
            family = f" parent {parent:#x}{count} color {comm.color} key {rank}"
            identity = family + identity if minor < 23 else family if minor < 32 else identity + family
        if minor >= 21:
            name = (
                "ncclCommSplit" if split else "ncclCommInitRankConfig" if minor >= 23 else "ncclCommInitRank"
            )
            head = f"{name}{'_impl' if self.rccl and minor >= 27 else ''} {head}"
        memory = f" localSize 464 used 9120 bytes{' on core 3' * (21 <= minor <= 22)}" if self.rccl else ""
        complete = f"{head}{identity}{memory} - Init COMPLETE"
        if minor < 18 or self.terse:
            return [complete]
        dash = "-" if split and 23 <= minor <= 30 else " -"
        start = f"{f'[Rank {rank}] ' * (minor >= 29)}{head}{identity}{dash} Init START"
        size = len(comm.ranks)
        shape = (
            f"comm {pointer:#x} rank {rank} nRanks {size} nNodes 1 localRanks {size} localRank {rank} MNNVL 0"
        )
        return [start, shape, complete] if minor >= 20 else [start, complete]

    def is_split(self, comm):
        return self.splits and self.minor >= 18 and comm.split > 0


DIALECTS = {f"nccl-2.{minor}": Dialect(minor) for minor in (12, 16, 18, 21, 23, 24, 28)} | {
    "nccl-2.19-own-ids": Dialect(19, splits=False),
    "nccl-2.27-one-node": Dialect(27, "never"),
    "nccl-2.30-one-node": Dialect(30, "never"),
    "nccl-2.32": Dialect(32, "call"),
    "nccl-2.22-call": Dialect(22, call_lines=True),
    "nccl-2.29-call": Dialect(29, "never", call_lines=True),
    "nccl-2.32-call": Dialect(32, "call", call_lines=True),
    "nccl-2.26-no-init": Dialect(26, init=False),
    "rccl-2.17": Dialect(17, rccl=True),
    "rccl-2.18": Dialect(18, rccl=True),
    "rccl-2.22": Dialect(22, rccl=True),
    "rccl-2.27-acc": Dialect(27, "never", rccl=True),
    "rccl-2.28-call": Dialect(28, "never", rccl=True, call_lines=True),
    "rccl-2.31": Dialect(31, "call", rccl=True),
}
DIALECTS |= {
    "rccl-2.20-no-init": Dialect(20, rccl=True, init=False),
    "rccl-2.22-no-init": replace(DIALECTS["rccl-2.22"], init=False),
    "rccl-2.27-no-init": replace(DIALECTS["rccl-2.27-acc"], init=False),
}
