"""What PyTorch prints, from 2.2 on, and what the text of an exception means."""

from rayreplay.model.events import EventKind as Kind
from rayreplay.readers.events.patterns.entry import SIGNAL_WORDS, Pattern, printed_by

_WORK = (
    r"Work\w*\(SeqNum=(?P<seq>\d+), OpType=(?P<op>\w+)(?:, NumelIn=(?P<numel_in>\d+))?"
    r"(?:, NumelOut=(?P<numel_out>\d+))?(?:.{0,200}?Timeout\(ms\)=(?P<timeout_ms>\d+)\))?"
)
_WORK_SAMPLE = "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000)"
_COUNTERS = (
    r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d+), (?:last started (?:NCCL )?work: "
    r"(?P<started>-?\d+), )?last completed (?:NCCL )?work: (?P<completed>-?\d+)"
)
_RANKS = r"\[(?P<group_ranks>\d[\d, ]*)\]"
_REMOTE = r"(?:.{0,200}?remote=\[?(?P<peer>[\w.:-]+?)\]?:(?P<peer_port>\d+)\))?"
_SOCKET_SAMPLE = "SocketImpl(fd=45, addr=[node2]:48024, remote=[node1]:29500)"
_GLOO_PEER = r"\[(?P<peer>[\w.:]+)\]:(?P<peer_port>\d+)"

# fmt: off
MESSAGES = printed_by(
    "pytorch",
    # A rank that reads the size of an object from the wrong call gets garbage.
    Pattern(Kind.SIZE_MISMATCH, r"Tried to allocate more than 1EB memory",
            "CUDA out of memory. Tried to allocate more than 1EB memory."),
    # Memory and the GPU come first, since the watchdog wraps these in its own words.
    Pattern(Kind.OUT_OF_MEMORY, r"BLAS_STATUS_ALLOC_FAILED",
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", memory="gpu"),
    Pattern(Kind.OUT_OF_MEMORY, r"(?:CUDA|HIP)(?: [Ee]rror:)? out of memory",
            "CUDA out of memory. Tried to allocate 64.00 GiB.", memory="gpu"),
    Pattern(Kind.SETUP_ERROR, r"(?:CUDA|HIP) error: invalid device ordinal",
            "CUDA error: invalid device ordinal", problem="invalid_device"),
    Pattern(Kind.GPU_ERROR, r"CUDA (?:driver )?error: (?P<error>.*)",
            "Process group watchdog thread terminated with exception: CUDA error: unspecified "
            "launch failure"),
    Pattern(Kind.GPU_ERROR,
            r"HIP error: (?P<error>.*)", "HIP error: an illegal memory access was encountered"),
    # The watchdog
    Pattern(Kind.TIMEOUT, rf"Watchdog caught collective operation timeout: (?:{_WORK})?"
            r"(?: ran for (?P<ran_ms>\d+) milli)?",
            f"[Rank 4] Watchdog caught collective operation timeout: {_WORK_SAMPLE} ran for 600098 "
            "milliseconds before timing out."),
    Pattern(Kind.TIMEOUT, rf"{_WORK} timed out in blocking wait",
            f"[Rank 1] Work {_WORK_SAMPLE} timed out in blocking wait."),
    Pattern(Kind.TIMEOUT, r"Operation timed out after (?P<timeout_ms>\d+) ?m",
            "Operation timed out after 600000 ms"),
    Pattern(Kind.DUMP_SIGNAL,
            r"Received a dump signal (?:due to a collective timeout )?from this local rank"
            rf"(?:.{{0,200}}?{_COUNTERS})?",
            "Received a dump signal due to a collective timeout from this local rank and we will "
            "try our best to dump the debug info. Last enqueued NCCL work: 6, last completed NCCL work: 5.",
            origin="self"),
    Pattern(Kind.DUMP_SIGNAL,
            r"Received a dump signal (?:.{0,40}?from +rank (?P<origin_rank>\d+))?"
            rf"(?:.{{0,200}}?{_COUNTERS})?",
            "Received a dump signal due to a collective timeout from  rank 2 and we will try our "
            "best to dump the debug info. Last enqueued NCCL work: 5, last completed NCCL work: 5.",
            origin="other"),
    Pattern(Kind.DUMP_SIGNAL,
            rf"Received a global (?:dump signal|timeout) from (?:rank (?P<origin_rank>\d+))?"
            rf"(?:.{{0,200}}?{_COUNTERS})?",
            "Received a global timeout from another rank, and will start to dump the debug info. Last "
            "enqueued NCCL work: 5, last completed NCCL work: 5.", origin="other"),
    Pattern(Kind.DUMP_SIGNAL, rf"Received a timeout signal from this local rank(?:.{{0,200}}?{_COUNTERS})?",
            "Received a timeout signal from this local rank and will start to dump the debug info. Last "
            "enqueued NCCL work: 6, last completed NCCL work: 5.", origin="self"),
    Pattern(Kind.DUMP_SIGNAL, r"Observed flight recorder dump signal from another rank",
            "Observed flight recorder dump signal from another rank via TCPStore.", origin="other"),
    Pattern(Kind.DUMP_SIGNAL, r"First PG on this rank (?:to signal|that detected)",
            "First PG on this rank to signal dumping.", origin="self"),
    Pattern(Kind.PROGRESS,
            rf"detected by watchdog at work(?: sequence id)?: (?P<seq>\d+).{{0,20}}?{_COUNTERS}",
            "failure detected by watchdog at work sequence id: 5 PG status: last enqueued work: 6, last "
            "completed work: 4"),
    Pattern(Kind.PROGRESS, rf"Timeout at NCCL work: (?P<seq>\d+), {_COUNTERS}",
            "Timeout at NCCL work: 5, last enqueued NCCL work: 6, last completed NCCL work: 4."),
    Pattern(Kind.WATCHDOG_STUCK, r"watchdog got stuck for (?P<seconds>\d+)",
            "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress"),
    Pattern(Kind.WATCHDOG_STUCK,
            r"Heartbeat monitor timed out!", "Heartbeat monitor timed out! Process will"),
    Pattern(Kind.WATCHDOG_STUCK, r"Could not acquire GIL within",
            "Could not acquire GIL within 300 ms on exit, possible GIL induced hang", gil="yes"),
    Pattern(Kind.COMM_ERROR,
            rf"{_WORK} raised the following async exception: (?:NCCL error: (?P<error>[^,(]*))?",
            f"[Rank 1] Collective {_WORK_SAMPLE} raised the following async exception: NCCL error: remote "
            "process exited or there was a network error, NCCL version 2.28.9"),
    # The desync report, and its like
    Pattern(Kind.DESYNC, rf"{_RANKS} are the lagging ranks that caused this timeout",
            "- To our best knowledge, ranks [3, 5] are the lagging ranks that caused this timeout. "
            "They never joined any collectives", state="absent"),
    Pattern(Kind.DESYNC, rf"{_RANKS} finished collective #\d+, but didn't join collective #(?P<seq>\d+)",
            "- [3] finished collective #4, but didn't join collective #5 (count from 1)", state="absent"),
    Pattern(Kind.DESYNC, rf"{_RANKS} joined but didn't finish collective #(?P<seq>\d+)",
            "- [0, 1, 2] joined but didn't finish collective #5 (count from 1)", state="waiting"),
    Pattern(Kind.DESYNC, r"Ranks? (?P<group_ranks>\d[\d, ]*) failed to pass monitoredBarrier",
            "[Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 30000 ms", state="absent"),
    Pattern(Kind.SIZE_MISMATCH,
            r"Detected mismatch between collectives on ranks(?:\. Rank \d+ is running collective: "
            r"CollectiveFingerPrint\((?P<call>SequenceNumber=\d+, ?OpType=\w+(?:, TensorShape=\[.*?\])?))?",
            "Detected mismatch between collectives on ranks. Rank 1 is running collective: "
            "CollectiveFingerPrint(SequenceNumber=5, OpType=ALLREDUCE, TensorShape=[8], TensorDtypes=Float"),
    Pattern(Kind.SIZE_MISMATCH, r"DDP expects same model across all ranks",
            "DDP expects same model across all ranks, but Rank 0 has 9 params, while rank 3 has"),
    Pattern(Kind.SIZE_MISMATCH, r" of the same param in process 0",
            "[1]: params[0] in this process with sizes [8] appears not to match sizes of the same param in "
            "process 0."),
    # The store
    Pattern(Kind.STORE_WAIT,
            r"\[(?P<group_rank>\d+)\] is setting up NCCL communicator and retrieving ncclUniqueId from "
            r"\[(?P<peer_group_rank>\d+)\].{0,200}?got error: (?:wait timeout after (?P<timeout_ms>\d+)ms, "
            r"keys: (?P<key>\S+)|Socket Timeout)",
            "RuntimeError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] "
            "via c10d key-value store by key '0', but store->get('0') got error: wait timeout after "
            "40000ms, keys: /default_pg/0//2//0"),
    Pattern(Kind.STORE_LOST, r"is setting up NCCL communicator and retrieving ncclUniqueId from ",
            "RuntimeError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] "
            "via c10d key-value store by key '0', but store->get('0') got error: Connection reset by peer",
            during="transfer"),
    Pattern(Kind.STORE_WAIT, r"waiting for clients\. (?P<joined>\d+)/(?P<expected>\d+) clients joined",
            "Timed out after 601 seconds waiting for clients. 7/8 clients joined."),
    Pattern(Kind.STORE_WAIT,
            r"Timed out initializing process group in store based barrier"
            r"(?:.{0,200}?world_size=(?P<expected>\d+), \w+=(?P<joined>\d+))?",
            "Timed out initializing process group in store based barrier on rank 1, for key: "
            "store_based_barrier_key:1 (world_size=8, num_workers_joined=7, timeout=0:30:00)"),
    Pattern(Kind.STORE_WAIT, r"wait timeout after (?P<timeout_ms>\d+)ms, keys: (?P<key>\S+)",
            "wait timeout after 40000ms, keys: /default_pg/0//2//cuda//0"),
    Pattern(Kind.STORE_LOST,
            r"The client socket has (?:timed out after \w+ while trying|failed) to connect to "
            r"(?:any network address of )?\((?P<peer>[\w.:-]+), (?P<peer_port>\d+)\)",
            "The client socket has timed out after 60000ms while trying to connect to (node1, 29500).",
            during="connect"),
    Pattern(Kind.SETUP_ERROR, r"The server socket has failed to listen on any local network address",
            "The server socket has failed to listen on any local network address. port: 29500, EADDRINUSE",
            problem="port_in_use"),
    Pattern(Kind.STORE_LOST, rf"\[c10d\] (?:recv|send)\w+ failed on {_REMOTE}",
            f"[c10d] recvValue failed on {_SOCKET_SAMPLE}: Failed to recv, got 0 bytes.", during="transfer"),
    Pattern(Kind.STORE_LOST, r'Failed to check the "should dump" flag on TCPStore',
            'Failed to check the "should dump" flag on TCPStore, (maybe TCPStore server has shut down too '
            "early), with error: Broken pipe", during="transfer"),
    Pattern(Kind.HARMLESS, r"destroy_process_group\(\) was not called before program exit",
            "Warning: WARNING: destroy_process_group() was not called before program exit", exiting="yes"),
    Pattern(Kind.HARMLESS, r"process group has NOT been destroyed before we destruct",
            "Warning: WARNING: process group has NOT been destroyed before we destruct ProcessGroupNCCL",
            exiting="yes"),
    # Errors that say only that communication failed
    Pattern(Kind.COMM_ERROR, r"NCCL communicator was aborted on rank (?P<group_rank>\d+)",
            "NCCL communicator was aborted on rank 1."),
    Pattern(Kind.COMM_ERROR, r"NCCL [Ee]rror(?: in: \S+,| \d+:|:) (?P<error>[^,(]*)",
            "NCCL error in: NCCLUtils.hpp:268, unhandled system error (run with NCCL_DEBUG=INFO for "
            "details)"),
    Pattern(Kind.COMM_ERROR, r"watchdog thread terminated with exception",
            "Process group watchdog thread terminated with exception: something new"),
    Pattern(Kind.COMM_ERROR, r"Aborting process due to (?P<error>timeout|error)",
            "Aborting process due to timeout on rank 3 - timeout watchdog detected operation timeout"),
    Pattern(Kind.WORKER_EXIT,
            r"ProcessExitedException: process (?P<local_rank>\d+) terminated with "
            r"(?:signal (?P<signal>\w+)|exit code (?P<exit_code>\d+))",
            "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"),
    Pattern(Kind.WORKER_SIGNALLED, r"Terminating process (?P<pid>\d+) via signal (?P<signal>\w+)",
            "Terminating process 2493 via signal SIGTERM"),
)

EXCEPTIONS = printed_by(
    "python",
    Pattern(None, r"^[\w.]*(?:ChildFailedError|ProcessRaisedException|RayTaskError|WorkerGroupError)\b",
            "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"),
    Pattern(Kind.STOP, r"^KeyboardInterrupt", "KeyboardInterrupt", reason="interrupt", signal="SIGINT"),
    Pattern(Kind.STOP, r"DataLoader worker \(pid \d+\) is killed by signal: Terminated",
            "RuntimeError: DataLoader worker (pid 77) is killed by signal: Terminated.",
            reason="signal", signal="SIGTERM"),
    Pattern(Kind.CRASH, rf"DataLoader worker \(pid \d+\) is killed by signal: {SIGNAL_WORDS}",
            "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.", loader="yes"),
    Pattern(Kind.EXCEPTION,
            r"(?:DataLoader worker \(pid\(s\) [\d, ]+\)|Pin memory thread) exited unexpectedly",
            "RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly", loader="yes"),
    Pattern(Kind.SETUP_ERROR,
            r"(?:no GPUs found!|No (?:CUDA|HIP) GPUs are available|CUDA unknown error - this may be due to|"
            r"Unexpected error from (?:cuda|hip)GetDeviceCount|Found no NVIDIA driver)",
            "RuntimeError: No CUDA GPUs are available", problem="no_gpu"),
    Pattern(Kind.OUT_OF_MEMORY, r"(?:torch\.(?:cuda\.)?OutOfMemoryError|cudaErrorMemoryAllocation)",
            "torch.OutOfMemoryError: Allocation on device", memory="gpu"),
    Pattern(Kind.OUT_OF_MEMORY,
            r"(?:MemoryError|std::bad_alloc|can't allocate memory|Cannot allocate memory)",
            "RuntimeError: DefaultCPUAllocator: can't allocate memory", memory="host"),
    Pattern(Kind.GPU_ERROR, r"(?:Error \[(?:CUDA|HIP)\]: |CUDA(?:Runtime|Driver)Error: )(?P<error>.*)",
            "RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered"),
    Pattern(Kind.PEER_CLOSED, rf"(?:Connection closed by peer|Read error|writev?) {_GLOO_PEER}",
            "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.13]:2345",
            backend="gloo"),
    Pattern(Kind.SETUP_ERROR, r"Unable to find (?:address|interface) for: ",
            "RuntimeError: [enforce fail at device.cc:84] ifa != nullptr. Unable to find address for: ib0",
            problem="no_gloo_interface"),
    Pattern(Kind.TIMEOUT, r"Timed out waiting (?P<timeout_ms>\d+)ms for (?:recv|send) operation",
            "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete",
            backend="gloo"),
    Pattern(Kind.STORE_WAIT, r"(?:DistStoreError|RuntimeError: Socket Timeout)",
            "torch.distributed.DistStoreError: Socket Timeout"),
    Pattern(Kind.STORE_LOST, r"(?:DistNetworkError|RuntimeError: (?:Connection reset by peer|Broken pipe))",
            "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.", during="transfer"),
    Pattern(Kind.COMM_ERROR,
            r"(?:Dist(?:Backend)?Error|N(?:ccl|CCL)(?:Error|Exception)|gloo/transport|gloo::|Gloo connect|"
            r"monitoredBarrier|NCCL (?:timeout|operation))",
            "torch.distributed.DistBackendError: something new"),
    Pattern(Kind.WORKER_EXIT,
            r"CalledProcessError: Command .*(?:python|torchrun|deepspeed|mpirun|srun).*"
            r"(?:exit status (?P<exit_code>\d+)|died with <Signals\.(?P<signal>\w+))",
            "subprocess.CalledProcessError: Command '['python', 'a.py']' returned non-zero exit status 1."),
    Pattern(Kind.EXCEPTION, r"", "KeyError: 'tokens'"),
)
"""These are tried on the text of an exception, as `Type: message`, after all other messages."""
# fmt: on
