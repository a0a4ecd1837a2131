"""Events: everything that a process said other than its calls.

A kind says what a message means, whoever printed it and however it was worded. An out-of-memory error is
`OUT_OF_MEMORY` whether it came in a Python traceback, a WARN line, Slurm's output or `dmesg`.

Each kind lists its fields. Values are text, and a field is absent where the line does not show it. A yes or
no is `yes` or `no`, and a list of ranks or tasks is written like `0-3,7`. Some fields go with any kind:

    group, group_name   PyTorch's name of a process group (`6`) and its description (`default_pg`)
    group_id            its number within one process, which differs between ranks. 0 is the default group
    group_rank          the rank within the group. In `[Rank 1]` alone the group is not named
    type, frame         of an exception: `KeyError`, and its innermost frame, as `train.py:88 in main`
    fatal               of an error: `yes` if it ended its process, `no` if it was caught and logged. A
                        program may still exit after one that it caught. Absent if the text does not tell
    cause               of an exception that was raised from another one: the first one's type and message
    secondary           `yes` for an error that usually follows another process's end, like a broken pipe
    quoted              `yes` for a WARN that PyTorch repeats after `Last error:`. It may be an old one
    repeat              `yes` where an error that was logged before is printed again, as after `what():`
    folded              Ray left out this many more lines like it, which other processes may have printed
    lines_after         how many lines follow, if it is an exception or exit and its file's last event
    traceback_after     `no` if none of those lines starts a traceback
    clock               `no_year` if the year of `time_us` was taken from other lines, or else is 2000
    uptime              `dmesg`'s seconds since boot. They give no `time_us`
"""

from enum import Enum

import pyarrow as pa


class EventKind(str, Enum):
    """What an event means. The `kind` column holds the value."""

    def __str__(self) -> str:
        return str(self.value)

    # Who is there, and how they were set up.
    OUTPUT = "output"
    """The first or last line that one label, `[rankN]:` or host and pid has in one file. Fields: `edge`
    (`first` or `last`), and `error` (`yes` if PyTorch logged it as one). It has no text."""
    INIT_START = "init_start"
    """Fields: `comm` (the pointer), `comm_rank`, `nranks`, `device`, `bus_id`, `comm_id`, and for a split
    `parent`, `split_count`, `color`."""
    INIT_COMPLETE = "init_complete"
    """Fields as for `INIT_START`."""
    COMM_LAYOUT = "comm_layout"
    """All members have arrived. Fields: `comm`, `comm_rank`, `nranks`, `nodes`, `local_ranks`,
    `local_rank`."""
    COMM_END = "comm_end"
    """Fields: `how` (`Destroy` or `Abort`), `phase` (`START` or `COMPLETE`), `comm`, `comm_rank`,
    `nranks`."""
    ADDRESS = "address"
    """This process's host has an address. Fields: `address`, `interface`, and for InfiniBand `devices`.
    Ray Train prints one for each worker, with its pid and rank."""
    TRANSPORT = "transport"
    """The network that the library chose. Fields: `name` (`IB`, `Socket`, `AWS Libfabric`...)."""
    TRANSPORT_MISSING = "transport_missing"
    """The library looked for a network and could not use it. Fields: `name`, `reason`."""
    PLUGIN = "plugin"
    """A network plugin. Fields: `loaded`, `name`, `reason`. Most jobs have none, and print `loaded: no`."""
    CONNECTION = "connection"
    """A process's first few connections of each sort. Fields: `via` (`NET/IB/0/GDRDMA`, `P2P/IPC`...)."""
    GPUDIRECT = "gpudirect"
    """Fields: `enabled`, `reason`."""
    VERSION = "version"
    """Fields: `name` (`NCCL`, `RCCL`, `CUDA driver`, `ROCr`, `aws-ofi-nccl`), `version`."""
    SETTING = "setting"
    """The library took a setting from the environment. Fields: `name`, `value`."""

    # Faults of the process or host itself.
    EXCEPTION = "exception"
    """A Python or C++ exception that means nothing more specific. Fields: `type`, `frame`, `fatal`."""
    UNFINISHED_TRACEBACK = "unfinished_traceback"
    """An uncaught exception's traceback, whose last line is missing. So it may be a victim's."""
    OUT_OF_MEMORY = "out_of_memory"
    """Fields: `memory` (`gpu` or `host`), and from Slurm `tasks` or `step`."""
    GPU_ERROR = "gpu_error"
    """A CUDA or HIP error, a device-side assert, an Xid. Fields: `fault` (`hardware`; `software`, as an
    illegal address usually is; absent if the message does not tell), `xid`, `bus_id`, `gpu_node`."""
    CRASH = "crash"
    """The process reports a fatal signal of its own. Fields: `signal` (`SIGSEGV`). `SIGABRT` is also how
    PyTorch's watchdog ends a process that merely waited. `loader` is `yes` if it was one of the process's
    DataLoader workers that died."""
    SETUP_ERROR = "setup_error"
    """Fields: `problem` (`duplicate_gpu`, `shared_memory`, `shared_memory_attach`, `version_mismatch`,
    `duplicate_rank`, `nranks_mismatch`, `no_interface`, `no_network`, `memory_registration`, `port_in_use`,
    `invalid_device`, `driver`), `comm_ranks`, `bus_id`, `path`, and for a version mismatch `version`,
    `other_comm_rank`, `other_version`."""
    NIC_ERROR = "nic_error"
    """A fatal event or local error on this host's adapter. Fields: `nic`, `event`, `status`, `peer`."""
    PORT_EVENT = "port_event"
    """Alone it is harmless. Fields: `nic`, `port`, `event`, `state` (`down`, `up`, absent for others)."""

    # Lines that point at someone else. `peer` is a host's name or address, and `peer_port` its port.
    PEER_CLOSED = "peer_closed"
    """The peer left first. Fields: `peer`, `peer_port`."""
    PEER_UNREACHABLE = "peer_unreachable"
    """No answer: the peer died, or the path to it did. Fields: `peer`, `peer_port`, `reason`, `during`
    (`connect` or `transfer`), and for InfiniBand `status` and `nic` (the local one)."""
    SIZE_MISMATCH = "size_mismatch"
    """Two ranks disagree about a call. Fields: `peer`, `received`, `expected`."""
    STORE_WAIT = "store_wait"
    """Gave up waiting for a key in PyTorch's store. Fields: `key`, `timeout_ms`; `peer_group_rank` (the rank
    in the group that should have set it); `joined` and `expected` (numbers of processes)."""
    STORE_LOST = "store_lost"
    """PyTorch's store cannot be reached. Its host may have ended normally. Fields: `peer`, `peer_port`,
    `during` (`connect` or `transfer`), `fatal` (`no` for a warning, which may be followed by a retry)."""
    DESYNC = "desync"
    """A line of PyTorch's desync report, or of `monitored_barrier`. Fields: `group_ranks`, `state` (`absent`
    or `waiting`), `seq`."""

    # What a process says when it has waited in vain.
    TIMEOUT = "timeout"
    """A call timed out. Fields: `seq`, `op` (`ALLREDUCE`), `numel_in`, `numel_out`, `timeout_ms`, `ran_ms`,
    and `backend` if it is `gloo`."""
    PROGRESS = "progress"
    """The watchdog's counters for one group. Fields: `seq`, `enqueued`, `started`, `completed`."""
    DUMP_SIGNAL = "dump_signal"
    """Fields: `origin` (`self` if its own watchdog fired, else `other`), `origin_rank`, and the default
    group's `enqueued` and `completed`."""
    WATCHDOG_STUCK = "watchdog_stuck"
    """PyTorch's watchdog thread is itself blocked. Fields: `seconds`, `gil` (another thread holds it)."""
    COMM_ERROR = "comm_error"
    """Communication failed, and the line does not say why: `DistBackendError`, an aborted communicator, a
    flushed request. Fields: `error` (the library's words for its result), `seq`, `op`, `peer`, `status`."""

    # What launchers and schedulers say. `host`, `pid` and `rank` are those of the worker that is meant.
    LAUNCH = "launch"
    """A launcher starts, or starts its workers. Fields: `step` (`launcher` or `workers`)."""
    RENDEZVOUS = "rendezvous"
    """torchrun's agents have met. Fields: `restart_count`, `master_addr`, `node_rank`, `nodes`, `ranks`
    (this host's global ranks), `world_size`."""
    RENDEZVOUS_ERROR = "rendezvous_error"
    """They did not meet, or lost touch. It names nobody."""
    RESTART = "restart"
    """A launcher starts the workers again. Fields: `attempts_left`, `max_restarts`, `reason`."""
    WORKER_EXIT = "worker_exit"
    """A worker ended badly. Fields: `exit_code` (negative for a signal), `signal` (`SIGKILL`), `local_rank`,
    `tasks` (Slurm's, which may be hosts), `address`, `pod`, `reason`. From torchrun's summary also `summary`
    (`root_cause` or `other`) and `error`. Its "root cause" is only that host's earliest failure."""
    WORKER_SIGNALLED = "worker_signalled"
    """The launcher itself signals a worker, which is then no cause. Fields: `signal`."""
    STOP = "stop"
    """The job or a launcher was told to stop. Fields: `reason` (`cancelled`, `time_limit`, `preempted`,
    `requeued`, `node_failure`, `task_failure`, `signal`, `interrupt`), `signal`, `reporter` (a host, which is
    not at fault). Launchers also get a signal when the scheduler ends a job that has failed."""
    NODE_FAILURE = "node_failure"
    """A scheduler lost the host in `host`, or the one in the field `address`."""
    FINISHED = "finished"
    """A launcher says that its workers succeeded."""

    # RAS reports. `pid` is the member's, and the fields have its `address`, `comm_id`, `comm_rank`, `nranks`.
    RAS_REPORT = "ras_report"
    """A report begins. The events after it, up to the next, are one snapshot. Fields: `processes`."""
    RAS_PROGRESS = "ras_progress"
    """Fields: `counts` (`AllGather=3,AllReduce=5`: calls launched), `device`, `state` (`init`, `running`,
    `finalize`, `abort`, `nocomm`). A text report lists only counts that differ, and has one event without a
    rank, with the field `members` (how many), for a large group of equal ranks."""
    RAS_MISSING = "ras_missing"
    """A process did not answer. Fields: `dead` (for 60 s), `device`."""
    RAS_ERROR = "ras_error"
    """A member's communicator is in an error state. Fields: `error`."""

    # The rest.
    HARMLESS = "harmless"
    """A warning that healthy jobs print too. Fields: `exiting` (it is printed as the process ends)."""
    LIBRARY_WARNING = "library_warning"
    """A `NCCL WARN` line of no known class."""


LIBRARY_WARNING = EventKind.LIBRARY_WARNING.value

WARN_SOURCE = "nccl_warn"
"""The `source` of every `NCCL WARN` line, whatever its kind."""

EVENTS = pa.schema(
    [
        pa.field("time_us", pa.float64()),  # since the Unix epoch, by its own host's clock
        pa.field("host", pa.string()),
        pa.field("pid", pa.int64()),
        pa.field("rank", pa.int32()),  # global
        pa.field("kind", pa.string(), nullable=False),
        pa.field("text", pa.string()),  # the message, without its prefix
        pa.field("fields", pa.map_(pa.string(), pa.string())),  # the values in it, by name
        pa.field("file", pa.string()),
        pa.field("line", pa.int64()),
        pa.field("source", pa.string()),
        pa.field("label", pa.string()),
        pa.field("count", pa.int64()),  # this line and the repeats of it that were left out; null means 1
    ]
)
"""A row for each event, in the order of the input. A value is null where the input does not show it.

`source` is the software that printed the line: `nccl` (RCCL too), `nccl_warn`, `pytorch`, `python`, `runtime`
(C++, CUDA, ROCm, the shell), `torchrun`, `slurm`, `scheduler` (PBS, LSF), `mpi`, `deepspeed`,
`lightning`, `ray`, `kubernetes`, `kernel` or `ras`.

`label` is what a launcher put in front of the line:

    3:                                  task:3          `srun -l`. A task may be a rank or a whole host
    [1,6]<stdout>:   or   [6]           mpi:6           Open MPI, MPICH. The same holds
    (Worker pid=77, ip=192.0.2.1)       ray:192.0.2.1   with 77 in `pid`; `ray:` on the driver's host
    [pod/trainer-1/main]                pod:trainer-1   kubectl
    node1:                              host:node1      pdsh, which DeepSpeed uses

torchrun's `[default1]:` becomes the field `local_rank`. A line that torchrun prints itself has its pid in the
field `launcher_pid`.
"""

PROCESS_EVENTS = EVENTS.append(pa.field("process", pa.int32()))
"""Events before ranks are identified. `process` is a row of `ParsedLogs.processes`."""
