"""What GPU runtimes, nccl-tests, the shell and the kernel print."""

from rayreplay.model.events import EventKind as Kind
from rayreplay.readers.events.patterns.entry import HOST, SIGNAL_WORDS, Pattern, printed_by

_PCI = r"(?P<bus_id>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
_AMDGPU = rf"amdgpu {_PCI}: .{{0,80}}?"

# fmt: off
RUNTIME = printed_by(
    "runtime",
    Pattern(Kind.GPU_ERROR, r"Memory access fault by GPU node-(?P<gpu_node>\d+)",
            "Memory access fault by GPU node-4 (Agent handle: 0x55a0) on address 0x7f00. Reason: Unknown.",
            fault="software", fatal="yes"),
    Pattern(Kind.GPU_ERROR,
            r"HW Exception by GPU node-(?P<gpu_node>\d+)(?:.{0,60}?reason ?: ?(?P<error>.*))?",
            "HW Exception by GPU node-4 (Agent handle: 0x55a0) reason :GPU Hang",
            fault="hardware", fatal="yes"),
    Pattern(Kind.GPU_ERROR, r"aborting with error : (?P<error>HSA_STATUS_ERROR\w*)",
            "Callback: Queue 0x7f00 aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
            fatal="yes"),
    Pattern(Kind.GPU_ERROR, r"\], thread: \[[\d,]+\] Assertion (?P<error>.*) failed",
            "Indexing.cu:1553: indexSelect: block: [0,0,0], thread: [5,0,0] Assertion `i < size` failed.",
            fault="software"),
    Pattern(Kind.OUT_OF_MEMORY, r"Test (?:CUDA|HIP) failure \S+ 'out of memory'",
            "Test CUDA failure common.cu:941 'out of memory'", memory="gpu", fatal="yes"),
    Pattern(Kind.GPU_ERROR, r"Test (?:CUDA|HIP) failure \S+ '(?P<error>[^']*)",
            "Test CUDA failure common.cu:941 'uncorrectable ECC error encountered'", fatal="yes"),
    Pattern(Kind.COMM_ERROR, r"Test NCCL failure \S+ '(?P<error>[^'(/]*)",
            "Test NCCL failure common.cu:1005 'remote process exited or there was a network error / '",
            fatal="yes"),
    Pattern(Kind.CRASH, rf"Fatal Python error: {SIGNAL_WORDS}", "Fatal Python error: Segmentation fault"),
    Pattern(Kind.CRASH, rf"\[(?P<host>{HOST}) *:(?P<pid>\d+) *:\d+(?::\d+)?\] Caught signal (?P<signal>\d+)",
            "[node2:77   :0:77] Caught signal 11 (Segmentation fault: address not mapped to object)"),
    Pattern(Kind.CRASH, r"\*\*\* (?P<signal>SIG(?:SEGV|ABRT|BUS|ILL|FPE)) received at time=",
            "*** SIGSEGV received at time=1767607200 on cpu 3 ***"),
    Pattern(Kind.CRASH, r"^terminate called (?:without an active exception|recursively)",
            "terminate called without an active exception", signal="SIGABRT"),
    Pattern(Kind.WORKER_EXIT, rf": line \d+: +(?P<pid>\d+) {SIGNAL_WORDS}",
            "job.sh: line 12: 2494 Killed                  python train.py"),
    Pattern(Kind.CRASH, rf"^{SIGNAL_WORDS} +\(core dumped\)", "Segmentation fault (core dumped)"),
)

KERNEL = printed_by(
    "kernel",
    # 45 and 154 follow another Xid, or a process that was killed. 63 and 92 report corrected errors.
    Pattern(Kind.HARMLESS, rf"NVRM: Xid \(PCI:{_PCI}[^)]{{0,40}}\): (?P<xid>45|63|92|154),",
            "NVRM: Xid (PCI:0000:1b:00): 45, pid=77, name=python, Ch 00000008"),
    Pattern(Kind.GPU_ERROR, rf"NVRM: Xid \(PCI:{_PCI}[^)]{{0,40}}\): (?P<xid>\d+),(?: pid=(?P<pid>\d+))?",
            "NVRM: Xid (PCI:0000:1b:00): 79, pid=77, name=python, GPU has fallen off the bus."),
    Pattern(Kind.GPU_ERROR, rf"NVRM: GPU {_PCI}: GPU has fallen off the bus",
            "NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.", fault="hardware"),
    Pattern(Kind.GPU_ERROR, rf"SXid \(PCI:{_PCI}\): (?P<sxid>\d+), Fatal",
            "nvidia-nvswitch3: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
            fault="hardware"),
    Pattern(Kind.GPU_ERROR, _AMDGPU + r"(?:no-)?retry page fault(?:.{0,120}? pid (?P<pid>\d+))?",
            "amdgpu 0000:1b:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3 "
            "pasid:32770, for process python pid 77 thread python pid 77)", fault="software"),
    Pattern(Kind.GPU_ERROR, _AMDGPU + r"(?:uncorrectable hardware error|[1-9]\d* uncorrectable)",
            "amdgpu 0000:1b:00.0: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
            fault="hardware"),
    Pattern(Kind.GPU_ERROR, _AMDGPU + r"(?P<error>GPU reset begin|[Qq]ueue preemption (?:failed|time out))",
            "amdgpu 0000:1b:00.0: amdgpu: GPU reset begin!"),
    Pattern(Kind.OUT_OF_MEMORY, r"ut of memory: Kill(?:ed)? process (?P<pid>\d+) \((?P<name>[^)]*)\)",
            "Memory cgroup out of memory: Killed process 77 (python) total-vm:1024kB", memory="host"),
    Pattern(Kind.PORT_EVENT, r"mlx5_core \S+ (?P<nic>[\w.]+): (?P<event>Link (?:down|up))",
            "mlx5_core 0000:1a:00.0 eth2: Link down"),
)
# fmt: on
