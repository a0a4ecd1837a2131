"""What NCCL, RCCL and their network plugins print. Samples are the text after `NCCL INFO` or `NCCL WARN`."""

from rayreplay.model.events import WARN_SOURCE
from rayreplay.model.events import EventKind as Kind
from rayreplay.readers.events.patterns.entry import PEER, Pattern, printed_by

_MEMBER = r"comm (?P<comm>0x[0-9a-f]+) rank (?P<comm_rank>\d+) n[rR]anks (?P<nranks>\d+) "
_INIT = (
    _MEMBER + r"(?:cudaDev (?P<device>\d+) )?(?:nvmlDev \d+ )?(?:busId (?P<bus_id>\w+) )?"
    r"(?:parent (?P<parent>\S+) )?(?:(?:split|child)Count (?P<split_count>\d+) )?"
    r"(?:color (?P<color>-?\d+) )?(?:key -?\d+ )?(?:commId (?P<comm_id>0x[0-9a-f]+))?.{0,200}?"
)
_ADDRESS = r"(?P<interface>[\w.@-]+):(?P<address>[\w.:%]+)<"
_NIC = r"(?:(?P<nic>[\w.-]{1,64}):(?P<port>\d+) )?"
_COMPLETION = rf"Got completion from peer {PEER} with (?:error |status=(?:\w+\()?)"
_LOCAL_NIC = r"\b(?:.* hca (?P<nic>\w+))?"

# fmt: off
INFO = printed_by(
    "nccl",
    Pattern(Kind.CONNECTION, r"\](?: \[\w+\])? via (?P<via>(?:NET|P2P|SHM|COLLNET|direct)[\w /()-]*)",
            "Channel 00/0 : 1[1] -> 8[0] [send] via NET/IB/0/GDRDMA"),
    Pattern(Kind.INIT_START, _INIT + "- Init START",
            "ncclCommInitRank comm 0x55a0 rank 1 nranks 8 cudaDev 1 busId 1b000 commId 0xabc - Init START"),
    Pattern(Kind.INIT_COMPLETE, _INIT + "- Init COMPLETE",
            "comm 0x55a0 rank 1 nranks 8 cudaDev 1 busId 1b000 - Init COMPLETE"),
    Pattern(Kind.COMM_LAYOUT,
            _MEMBER + r"nNodes (?P<nodes>\d+) localRanks (?P<local_ranks>\d+) localRank (?P<local_rank>\d+)",
            "comm 0x55a0 rank 5 nRanks 8 nNodes 4 localRanks 2 localRank 1 MNNVL 0"),
    Pattern(Kind.COMM_END, _MEMBER + r".{0,200}?- Destroy (?P<phase>START|COMPLETE)",
            "comm 0x55a0 rank 1 nranks 8 cudaDev 1 busId 1b000 - Destroy COMPLETE", how="Destroy"),
    Pattern(Kind.COMM_END, _MEMBER + r".{0,200}?- Abort (?P<phase>START|COMPLETE)",
            "comm 0x55a0 rank 1 nRanks 8 cudaDev 1 busId 1b000 - Abort START", how="Abort"),
    Pattern(Kind.ADDRESS, rf"Bootstrap ?: Using {_ADDRESS}", "Bootstrap : Using eth0:192.0.2.11<0>"),
    Pattern(Kind.ADDRESS, rf"NET/Socket : Using \[0\]{_ADDRESS}", "NET/Socket : Using [0]eth0:192.0.2.11<0>"),
    Pattern(Kind.ADDRESS, rf"NET/IB : Using (?P<devices>[^;]*?) ?; OOB {_ADDRESS}",
            "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:192.0.2.11<0>"),
    Pattern(Kind.TRANSPORT, r"^Using network (?P<name>\w[\w -]*)", "Using network IB"),
    Pattern(Kind.TRANSPORT_MISSING, r"NET/IB : (?P<reason>No device found)",
            "NET/IB : No device found.", name="IB"),
    Pattern(Kind.TRANSPORT_MISSING, r"Failed to open libibverbs",
            "Failed to open libibverbs.so[.1]", name="IB", reason="libibverbs is missing"),
    Pattern(Kind.TRANSPORT_MISSING, r"Failed to initialize NET plugin (?P<name>\w[\w -]*)",
            "Failed to initialize NET plugin IB"),
    Pattern(Kind.PLUGIN, r"NET/Plugin ?: Loaded net plugin (?P<name>.+?) \(v\d+\)",
            "NET/Plugin: Loaded net plugin AWS Libfabric (v8)", loaded="yes"),
    Pattern(Kind.PLUGIN, r"NET/Plugin ?: Could not find:? (?P<name>\S+?)\.?(?: |$)",
            "NET/Plugin: Could not find: libnccl-net.so", loaded="no", reason="not found"),
    Pattern(Kind.PLUGIN,
            r"NET/Plugin ?: (?:dlerror=|Plugin load .{0,80}?returned \d+ : )(?P<reason>.+?)"
            r"(?: No plugin found \((?P<name>[^)]*)\).*)?$",
            "NET/Plugin : dlerror=libfabric.so.1: cannot open shared object file: No such file or directory "
            "No plugin found (librccl-net.so), using internal implementation", loaded="no"),
    Pattern(Kind.PLUGIN, r"NET/Plugin ?: No plugin found \((?P<name>[^)]*)\)",
            "NET/Plugin : No plugin found (libnccl-net.so), using internal implementation",
            loaded="no", reason="not found"),
    Pattern(Kind.PLUGIN, r"NET/Plugin ?: (?P<reason>(?:Failed to load|\S+: cannot open shared object) .*)",
            "NET/Plugin: libfabric.so.1: cannot open shared object file: No such file", loaded="no"),
    Pattern(Kind.GPUDIRECT, r"GPU Direct RDMA (?:\(\w+\) )?[Ee]nabled",
            "NET/IB : GPU Direct RDMA Enabled for HCA 0 'mlx5_0'", enabled="yes"),
    Pattern(Kind.GPUDIRECT, r"GPU Direct RDMA Disabled (?P<reason>.*)",
            "NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'", enabled="no"),
    Pattern(Kind.GPUDIRECT, r", use ring PXN \d GDR 1", "Connected all rings, use ring PXN 0 GDR 1",
            enabled="yes", reason="rings"),
    Pattern(Kind.GPUDIRECT, r", use ring PXN \d GDR 0", "Connected all rings, use ring PXN 0 GDR 0",
            enabled="no", reason="rings"),
    Pattern(Kind.VERSION, r"cudaDriverVersion (?P<version>\d+)", "cudaDriverVersion 13000",
            name="CUDA driver"),
    Pattern(Kind.VERSION, r"ROCr version (?P<version>[\d.]+)", "ROCr version 1.14", name="ROCr"),
    Pattern(Kind.VERSION, r"NET/OFI (?:Initializing|Using) (?P<name>aws-ofi-\w+) (?P<version>\S+)",
            "NET/OFI Initializing aws-ofi-nccl 1.18.0"),
    Pattern(Kind.SETTING, r"^(?P<name>[A-Z][A-Z0-9_]+) set by environment to (?P<value>.*?)\.?$",
            "NCCL_IB_DISABLE set by environment to 1."),
    Pattern(Kind.SETTING, r"^(?P<name>[NR]CCL_[A-Z0-9_]+) set to (?P<value>.*?)\.?$",
            "NCCL_IB_HCA set to mlx5_0,mlx5_1"),
    Pattern(Kind.RAS_MISSING, r"RAS declaring peer (?P<address>[\w.:%-]+)<\d+> as DEAD",
            "RAS declaring peer 192.0.2.13<41234> as DEAD", dead="yes"),
)

BANNER = printed_by(
    "nccl",
    Pattern(Kind.VERSION, r"^(?P<name>[NR]CCL) version ?:? (?P<version>\d+\.\d+\.\d+)(?![\d,]| compiled)",
            "NCCL version 2.28.9+cuda13.0"),
)

WARN = printed_by(
    WARN_SOURCE,
    # Sockets
    Pattern(Kind.PEER_CLOSED, rf"Connection closed by remote peer(?: {PEER})?",
            "socketProgress: Connection closed by remote peer node2<44340>"),
    Pattern(Kind.PEER_CLOSED,
            rf"Call to (?:recv from|send to) {PEER} failed : (?P<reason>Connection reset|Broken pipe)",
            "socketProgressOpt: Call to send to 192.0.2.15<52233> failed : Connection reset by peer"),
    Pattern(Kind.PEER_UNREACHABLE, rf"Call to (?:recv from|send to) {PEER} failed : (?P<reason>.*)",
            "socketProgressOpt: Call to recv from 192.0.2.15<52233> failed : Connection timed out",
            during="transfer"),
    Pattern(Kind.PEER_UNREACHABLE,
            rf"[Cc]onnect to {PEER} (?:failed ?: |returned (?:\d+\()?)(?P<reason>[A-Za-z ]*[a-z])",
            "socketPollConnect: Connect to 192.0.2.13<36355> returned 113(No route to host) errno 115",
            during="connect"),
    Pattern(Kind.PEER_UNREACHABLE, r"Connect: exceeded (?P<reason>retries|timeouts)",
            "socketStartConnect: exceeded retries (20000)", during="connect"),
    Pattern(Kind.SIZE_MISMATCH,
            rf"(?:peer {PEER} )?[Mm]essage truncated : receiv\w+ (?P<received>\d+) bytes instead of "
            r"(?P<expected>\d+)",
            "NET/Socket : peer 192.0.2.12<40000> message truncated : receiving 4096 bytes instead of 2048"),
    Pattern(Kind.SIZE_MISMATCH,
            rf"(?:peer {PEER} )?collective mismatch error,? local size (?P<received>\d+) remote "
            r"(?:size )?(?P<expected>\d+)",
            "NET/IB : req 0/1 tag 0 peer 192.0.2.12<40000> collective mismatch error, local size 64 remote "
            "size 32"),
    # InfiniBand and RoCE. 12 and 13 are retries exceeded, 9 to 11 the peer's refusals, 5 a flush.
    Pattern(Kind.PEER_UNREACHABLE, rf"{_COMPLETION}(?P<status>1[23]){_LOCAL_NIC}",
            "NET/IB: Got completion from peer 192.0.2.13<53485> with status=IBV_WC_RETRY_EXC_ERR(12) "
            "opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_1", during="transfer", reason="retries exceeded"),
    Pattern(Kind.PEER_CLOSED, rf"{_COMPLETION}(?P<status>9|1[01]){_LOCAL_NIC}",
            "NET/IB : Got completion from peer 192.0.2.13<53485> with error 10, opcode 0, len 0"),
    Pattern(Kind.COMM_ERROR, rf"{_COMPLETION}(?P<status>5){_LOCAL_NIC}",
            "NET/IB : Got completion from peer 192.0.2.13<53485> with status=5 opcode=0 len=0"),
    Pattern(Kind.NIC_ERROR, rf"{_COMPLETION}(?P<status>\d+){_LOCAL_NIC}",
            "NET/IB : Got completion from peer 192.0.2.13<53485> with status=4 opcode=0 len=0"),
    Pattern(Kind.PEER_UNREACHABLE, r"Got completion with error (?P<status>12)\b",
            "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129", during="transfer"),
    Pattern(Kind.PEER_UNREACHABLE, rf"WQE stall \(no CQE\): peer=(?:{PEER})?",
            "NET/IB: WQE stall (no CQE): peer=192.0.2.13<53485>", during="transfer", reason="no completion"),
    Pattern(Kind.COMM_ERROR,
            rf"{_NIC}(?:async fatal event on QP \(\w+\):|Got async event :) "
            r"(?P<event>invalid request local work queue error|local access violation work queue error)",
            "NET/IB : mlx5_0:1 async fatal event on QP (0x7f00): local access violation work queue error"),
    Pattern(Kind.NIC_ERROR, rf"{_NIC}async fatal event(?: on [QC][PQ] \(\w+\))?: (?P<event>.*)",
            "NET/IB : mlx5_0:1 async fatal event: local catastrophic error"),
    Pattern(Kind.NIC_ERROR, rf"{_NIC}Got async event : (?P<event>.*(?:catastrophic|CQ) error)",
            "NET/IB : mlx5_0:1 Got async event : local catastrophic error"),
    Pattern(Kind.PORT_EVENT,
            rf"{_NIC}Got (?:non-fatal )?async (?:error )?event ?(?:on \S+)?: (?P<event>[^(]*)",
            "NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)"),
    Pattern(Kind.COMM_ERROR, r"communicator encountered a fatal error",
            "communicator encountered a fatal error (detected in ncclIbTest)"),
    Pattern(Kind.PEER_UNREACHABLE,
            r"Call to ibv_modify_qp failed with .{0,20}?"
            r"(?P<reason>Connection timed out|Network is unreach\w+)"
            r"(?:, on dev (?P<nic>\w+))?",
            "Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_0:1", during="connect"),
    Pattern(Kind.SETUP_ERROR, r"Call to ibv_(?:reg_\w+|create_[cq][qp]) failed",
            "Call to ibv_reg_mr failed with error Cannot allocate memory", problem="memory_registration"),
    Pattern(Kind.TRANSPORT_MISSING, r"NET/IB : Unable to (?:open|query) device (?P<nic>\w+)",
            "NET/IB : Unable to open device mlx5_4", name="IB", reason="a device cannot be opened"),
    # libfabric, on AWS and Slingshot. Its addresses name no host.
    Pattern(Kind.PEER_UNREACHABLE,
            r"NET/OFI Request \S+ completed with error.*?"
            r"(?P<reason>Unre\w+ (?:receiver|remote)|UNDELIVERABLE)",
            "NET/OFI Request 0x7f45 completed with error. RC: 103. Error: 4126 (Unresponsive receiver)",
            during="transfer"),
    Pattern(Kind.COMM_ERROR, r"NET/OFI Request \S+ completed with error(?:\. RC: (?P<status>-?\d+))?",
            "NET/OFI Request 0x400a completed with error. RC: 107. Error: Inappropriate ioctl for device."),
    Pattern(Kind.PLUGIN, r"NET/OFI (?P<reason>.{0,40}initialization failed|Failed to initialize .*)",
            "NET/OFI aws-ofi-nccl initialization failed", loaded="no", name="aws-ofi-nccl"),
    Pattern(Kind.SETUP_ERROR, r"NET/OFI (?:Unable to|Could not) register memory",
            "NET/OFI Unable to register memory (type = 2) for device 0. RC: -12",
            problem="memory_registration"),
    # The GPU
    Pattern(Kind.OUT_OF_MEMORY, r"(?:Cuda|CUDA|HIP) failure:? (?:\d+ )?'out of memory'",
            "Cuda failure 2 'out of memory'", memory="gpu"),
    Pattern(Kind.SETUP_ERROR, r"(?:Cuda|HIP) failure:? (?:\d+ )?'CUDA driver (?:version is insuff|is a stub)",
            "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'", problem="driver"),
    Pattern(Kind.GPU_ERROR, r"(?:Cuda|CUDA|HIP) failure:? (?:\d+ )?'(?P<error>[^']*)",
            "Cuda failure 'an illegal memory access was encountered'"),
    Pattern(Kind.OUT_OF_MEMORY, r"Failed to CUDA (?:calloc|malloc)",
            "Failed to CUDA calloc 6291456 bytes", memory="gpu"),
    Pattern(Kind.OUT_OF_MEMORY, r"Failed to (?:malloc|CUDA host alloc) \d+",
            "Failed to malloc 1048576 bytes", memory="host"),
    Pattern(Kind.GPU_ERROR, r"Xid (?P<xid>\d+) detected.*? on host (?P<host>[\w.-]+)",
            "Xid 79 detected on GPU 3 on host node2"),
    # Setting up
    Pattern(Kind.SETUP_ERROR,
            r"Duplicate GPU detected : rank (?P<comm_ranks>\d+ and rank \d+) both on CUDA device "
            r"(?P<bus_id>\w+)",
            "Duplicate GPU detected : rank 6 and rank 7 both on CUDA device 4c000", problem="duplicate_gpu"),
    Pattern(Kind.SETUP_ERROR, r"Multiple Ranks are using the same GPU",
            "Multiple Ranks are using the same GPU/Partition.", problem="duplicate_gpu"),
    Pattern(Kind.SETUP_ERROR, r"Error while attaching to shared memory segment (?P<path>\S*)",
            "Error while attaching to shared memory segment /dev/shm/nccl-Qx5TzA (size 9637888)",
            problem="shared_memory_attach"),
    Pattern(Kind.SETUP_ERROR, r"Error while creating shared memory segment (?P<path>\S*)",
            "Error while creating shared memory segment /dev/shm/nccl-Qx5TzA (size 9637888)",
            problem="shared_memory"),
    Pattern(Kind.SETUP_ERROR, r"failed to extend (?P<path>\S+) to \d+ bytes",
            "Error: failed to extend /dev/shm/nccl-Qx5TzA to 9637892 bytes", problem="shared_memory"),
    Pattern(Kind.SETUP_ERROR,
            r"Mismatched NCCL version detected : rank (?P<comm_ranks>\d+) version (?P<version>\d+) "
            r"rank (?P<other_comm_rank>\d+) version (?P<other_version>\d+)",
            "Mismatched NCCL version detected : rank 8 version 22304 rank 0 version 22602",
            problem="version_mismatch"),
    Pattern(Kind.SETUP_ERROR, r"rank (?P<comm_ranks>\d+) of (?P<nranks>\d+) ranks has already checked in",
            "Bootstrap Root : rank 3 of 8 ranks has already checked in", problem="duplicate_rank"),
    Pattern(Kind.SETUP_ERROR, r"Bootstrap Root : mismatch in ",
            "Bootstrap Root : mismatch in rank count from procs 8 : 16", problem="nranks_mismatch"),
    Pattern(Kind.SETUP_ERROR, r": [Nn]o (?:socket |usable listening )?interface found",
            "Bootstrap : no socket interface found", problem="no_interface"),
    Pattern(Kind.SETUP_ERROR, r"(?:Error: network \S+ not found|Failed to initialize any NET plugin)",
            "Error: network IB not found.", problem="no_network"),
    # Consequences of an earlier error
    Pattern(Kind.COMM_ERROR, r"^\[(?:Proxy \w+(?: UDS)?(?: \d+)?|Service thread)\] ",
            "[Proxy Service 3] Failed to execute operation Connect from rank 3, retcode 3"),
    Pattern(Kind.COMM_ERROR, r"(?:Socket recv failed while polling|Error encountered progressing operation)",
            "Socket recv failed while polling for opId=0x7f00"),
    # Harmless
    Pattern(Kind.HARMLESS, r"wrong (?:magic|type) ", "socketFinalizeAccept: wrong magic 1234 != 5678"),
    Pattern(Kind.HARMLESS, r"Call to ibv_open_device failed", "Call to ibv_open_device failed"),
    Pattern(Kind.HARMLESS, r"NUMA auto balancing enabled", "NUMA auto balancing enabled which can lead to"),
    Pattern(Kind.HARMLESS, r'Missing "(?:iommu=pt|amd_iommu=on|HSA_\w+=1)"',
            'Missing "iommu=pt" from kernel command line'),
    Pattern(Kind.HARMLESS, r"MSCCL\+\+: (?:Cannot enable|Feature not enabled)", "MSCCL++: Cannot enable"),
    Pattern(Kind.HARMLESS, r"LL cutoff points not detected", "LL cutoff points not detected for gfx90a"),
    Pattern(Kind.LIBRARY_WARNING, r"", "Something that no release has printed yet"),
)
# fmt: on
