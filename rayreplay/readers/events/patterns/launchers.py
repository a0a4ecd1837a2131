"""What launchers and schedulers say about the processes that they start."""

from rayreplay.model.events import EventKind as Kind
from rayreplay.readers.events.patterns.entry import HOST, SIGNAL_WORDS, Continuation, Pattern, printed_by

_TASKS = rf"srun: error: (?P<host>{HOST}): tasks? (?P<tasks>[\d,-]+): "
_CANCELLED = rf"(?:JOB|STEP) \S+ ON (?P<reporter>{HOST}) CANCELLED AT (?P<time>\S+)"
_CANCELLED_SAMPLE = "slurmstepd: error: *** STEP 7.0 ON node1 CANCELLED AT 2026-03-14T09:41:07"
_ADDRESS = r"(?P<address>[\w.:-]*\w)"

# fmt: off
TORCHRUN = printed_by(
    "torchrun",
    Pattern(Kind.WORKER_SIGNALLED, r"Sending process (?P<pid>\d+) closing signal (?P<signal>\w+)",
            "Sending process 2493 closing signal SIGTERM"),
    Pattern(Kind.WORKER_SIGNALLED,
            r"Unable to shutdown process (?P<pid>\d+) via \S+, forcefully exiting via (?P<signal>[\w.]+)",
            "Unable to shutdown process 1975 via 15, forcefully exiting via 9"),
    Pattern(Kind.WORKER_EXIT,
            r"failed \(exitcode: (?P<exit_code>-?\d+)\) local_rank: (?P<local_rank>\d+) \(pid: "
            r"(?P<pid>\d+)\)",
            "failed (exitcode: -9) local_rank: 1 (pid: 2494) of binary: /usr/bin/python3"),
    Pattern(Kind.WORKER_EXIT, r"\btime      : (?P<time>[\d_:-]+)", "  time      : 2026-12-25_16:20:25",
            summary="other"),
    Continuation(Kind.WORKER_EXIT, rf"\bhost      : (?P<host>{HOST})", "  host      : node1"),
    Continuation(Kind.WORKER_EXIT, r"\brank      : (?P<rank>\d+) \(local_rank: (?P<local_rank>\d+)\)",
                 "  rank      : 5 (local_rank: 1)"),
    Continuation(Kind.WORKER_EXIT, r"\bexitcode  : (?P<exit_code>-?\d+) \(pid: (?P<pid>\d+)\)",
                 "  exitcode  : -9 (pid: 2494)  (SIGKILL)"),
    Pattern(Kind.STOP, r"Received (?P<signal>[\w.]+) death signal",
            "Received 15 death signal, shutting down workers", reason="signal"),
    Pattern(Kind.STOP, r"SignalException: Process (?P<launcher_pid>\d+) got signal: (?P<signal>\d+)",
            "torch.distributed.elastic.multiprocessing.api.SignalException: Process 643 got signal: 15",
            reason="signal"),
    Pattern(Kind.LAUNCH, r"Starting elastic_operator with launch configs",
            "Starting elastic_operator with launch configs:", step="launcher"),
    Pattern(Kind.LAUNCH, r"Setting OMP_NUM_THREADS environment variable for each process",
            "Setting OMP_NUM_THREADS environment variable for each process to be 1", step="launcher"),
    Pattern(Kind.LAUNCH, r"\] Starting worker group", "[default] Starting worker group", step="workers"),
    Pattern(Kind.RENDEZVOUS, r"Rendezvous complete for workers",
            "[default] Rendezvous complete for workers. Result:"),
    Continuation(Kind.RENDEZVOUS, r"  restart_count=(?P<restart_count>\d+)$", "  restart_count=1"),
    Continuation(Kind.RENDEZVOUS, r"  master_addr=(?P<master_addr>\S+)$", "  master_addr=node1"),
    Continuation(Kind.RENDEZVOUS, r"  group_rank=(?P<node_rank>\d+)$", "  group_rank=1"),
    Continuation(Kind.RENDEZVOUS, r"  group_world_size=(?P<nodes>\d+)$", "  group_world_size=4"),
    Continuation(Kind.RENDEZVOUS, r"  global_ranks=\[(?P<ranks>[\d, ]+)\]", "  global_ranks=[2, 3]"),
    Continuation(Kind.RENDEZVOUS,
                 r"  global_world_sizes=\[(?P<world_size>\d+)", "  global_world_sizes=[8, 8]"),
    Pattern(Kind.RESTART,
            r"(?P<attempts_left>\d{1,9})/(?P<max_restarts>\d{1,9}) attempts left; will restart worker group",
            "[default] Worker group FAILED. 2/3 attempts left; will restart worker group", reason="failure"),
    Pattern(Kind.RESTART, r"new nodes from group_rank=\d+; will restart worker group",
            "[default] Detected 1 new nodes from group_rank=0; will restart worker group",
            reason="new_nodes"),
    Pattern(Kind.FINISHED, r"worker group successfully finished",
            "[default] worker group successfully finished. Waiting 300 seconds for other agents to finish."),
    Pattern(Kind.RENDEZVOUS_ERROR, r"The node '\S+' has failed to .{0,200}? of type (?P<error>Rendezvous\w+)",
            "The node 'node2_77_0' has failed to send a keep-alive heartbeat to the rendezvous '7' due to an "
            "error of type RendezvousConnectionError.", fatal="no"),
    Pattern(Kind.RENDEZVOUS_ERROR, r"\.Rendezvous(?:Timeout|Connection|Closed|State)?Error\b",
            "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"),
)

SLURM = printed_by(
    "slurm",
    Pattern(Kind.OUT_OF_MEMORY, _TASKS + "Out Of Memory", "srun: error: node2: task 1: Out Of Memory",
            memory="host"),
    Pattern(Kind.WORKER_EXIT, _TASKS + r"Exited with exit code (?P<exit_code>\d+)",
            "srun: error: node2: tasks 8-11,13: Exited with exit code 1"),
    Pattern(Kind.WORKER_EXIT, _TASKS + SIGNAL_WORDS, "srun: error: node2: task 1: Aborted (core dumped)"),
    Pattern(Kind.OUT_OF_MEMORY, r"Detected \d+ oom[_-]kill event\S* in (?:StepId=|step )(?P<step>[\w.+]*\w)",
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks "
            "have been OOM Killed.", memory="host"),
    Pattern(Kind.NODE_FAILURE, rf"(?:error: Node|due to node) failure on (?P<host>{HOST})(?![\w.\[-])",
            "srun: error: Node failure on node2"),
    Pattern(Kind.STOP, _CANCELLED + " DUE TO TIME LIMIT", f"{_CANCELLED_SAMPLE} DUE TO TIME LIMIT ***",
            reason="time_limit"),
    Pattern(Kind.STOP, _CANCELLED + " DUE TO PREEMPTION", f"{_CANCELLED_SAMPLE} DUE TO PREEMPTION ***",
            reason="preempted"),
    Pattern(Kind.STOP, _CANCELLED + " DUE TO JOB REQUEUE", f"{_CANCELLED_SAMPLE} DUE TO JOB REQUEUE ***",
            reason="requeued"),
    Pattern(Kind.STOP, _CANCELLED + " DUE TO NODE FAILURE",
            f"{_CANCELLED_SAMPLE} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***",
            reason="node_failure"),
    Pattern(Kind.STOP, _CANCELLED + " DUE TO TASK FAILURE", f"{_CANCELLED_SAMPLE} DUE TO TASK FAILURE ***",
            reason="task_failure"),
    Pattern(Kind.STOP, _CANCELLED, f"{_CANCELLED_SAMPLE} ***", reason="cancelled"),
    Pattern(Kind.STOP, r"srun: Terminating (?:StepId=|job step )", "srun: Terminating StepId=7.0",
            reason="task_failure"),
    Pattern(Kind.STOP, r"srun: sending Ctrl-C to ", "srun: sending Ctrl-C to StepId=7.0", reason="interrupt"),
)

OTHER_SCHEDULERS = printed_by(
    "scheduler",
    Pattern(Kind.STOP, r"PBS: job killed: walltime ", "=>> PBS: job killed: walltime 62 exceeded limit 60",
            reason="time_limit"),
    Pattern(Kind.STOP, r"TERM_RUNLIMIT: job killed", "TERM_RUNLIMIT: job killed after reaching LSF run time",
            reason="time_limit"),
    Pattern(Kind.STOP, r"TERM_(?:OWNER|ADMIN): job killed by ", "TERM_OWNER: job killed by owner.",
            reason="cancelled"),
    Pattern(Kind.OUT_OF_MEMORY, r"TERM_MEMLIMIT: job killed", "TERM_MEMLIMIT: job killed after reaching LSF",
            memory="host"),
)

LIGHTNING = printed_by(
    "lightning",
    Pattern(Kind.WORKER_EXIT,
            r"\[rank: (?P<rank>\d+)\] Child process with PID (?P<pid>\d+) terminated with code "
            r"(?P<exit_code>-?\d+)",
            "[rank: 2] Child process with PID 77 terminated with code -9. Forcefully terminating all other"),
)

MPI = printed_by(
    "mpi",
    Pattern(Kind.WORKER_EXIT,
            rf"noticed that process rank (?P<tasks>\d+) with PID (?:0|(?P<pid>\d+)) on node (?P<host>{HOST})"
            r"(?: exited on(?: signal (?P<signal>\d+))?)?",
            "mpirun noticed that process rank 3 with PID 77 on node node2 exited on signal 9 (Killed)."),
    Continuation(Kind.WORKER_EXIT, r"^(?:exited )?(?:on )?signal (?P<signal>\d+) \(", "signal 9 (Killed)."),
    Pattern(Kind.WORKER_EXIT,
            r"Process name: \[(?:\[\d+,\d+\]|\S+@\d+),(?P<tasks>\d+)\](?: Exit code: +(?P<exit_code>\d+))?",
            "  Process name: [[4711,1],3]"),
    Continuation(Kind.WORKER_EXIT, r"^ *Exit code:    (?P<exit_code>\d+)", "  Exit code:    1"),
    Pattern(Kind.WORKER_EXIT, r"MPI_ABORT was invoked on rank (?P<tasks>\d+) in communicator MPI_COMM_WORLD",
            "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD", reason="MPI_Abort"),
    Pattern(Kind.NODE_FAILURE, rf"Remote daemon: \S+ on node (?P<host>{HOST})",
            "  Remote daemon: [[4711,0],1] on node node2"),
    Pattern(Kind.CRASH, rf"\[(?P<host>{HOST}):(?P<pid>\d+)\] Signal: [\w ]+ \((?P<signal>\d+)\)",
            "[node2:00077] Signal: Segmentation fault (11)"),
    Pattern(Kind.WORKER_EXIT, rf"= +(?:RANK (?P<tasks>\d+) )?PID (?P<pid>\d+) RUNNING AT (?P<host>{HOST})",
            "=   PID 77 RUNNING AT node2"),
    Continuation(Kind.WORKER_EXIT, r"=   EXIT (?:CODE|STATUS): (?P<exit_code>-?\d+)", "=   EXIT CODE: 139"),
    Continuation(Kind.WORKER_EXIT,
                 r"=   KILLED BY SIGNAL: (?P<signal>\d+)", "=   KILLED BY SIGNAL: 9 (Killed)"),
    Pattern(Kind.WORKER_EXIT, r"\brank (?P<tasks>\d+) died from signal (?P<signal>\d+)",
            "rank 3 died from signal 11"),
)

DEEPSPEED = printed_by(
    "deepspeed",
    Pattern(Kind.WORKER_SIGNALLED, r"Killing subprocess (?P<pid>\d+)", "Killing subprocess 77"),
    Pattern(Kind.WORKER_EXIT, r"exits with return code = (?P<exit_code>-?\d+)",
            "['python', '-u', 'train.py', '--local_rank=7'] exits with return code = -9"),
    Pattern(Kind.FINISHED, r"Process (?P<pid>\d+) exits successfully", "Process 77 exits successfully."),
    Pattern(Kind.LAUNCH, r"\bdist_world_size=(?P<world_size>\d+)$", "dist_world_size=16", step="launcher"),
    Pattern(Kind.WORKER_EXIT, rf"(?P<host>{HOST}): ssh exited with exit code (?P<exit_code>\d+)",
            "pdsh@node1: node2: ssh exited with exit code 1"),
)

RAY = printed_by(
    "ray",
    Pattern(Kind.ADDRESS,
            rf"ip={_ADDRESS}, pid=(?P<pid>\d+)\) world_rank=(?P<rank>\d+), local_rank=(?P<local_rank>\d+)",
            "- (node_id=5f3a, ip=192.0.2.11, pid=77) world_rank=5, local_rank=1, node_rank=2"),
    Pattern(Kind.OUT_OF_MEMORY,
            rf"[1-9]\d{{0,5}} Workers \(tasks / actors\) killed due to memory pressure"
            rf".{{0,200}}?IP: {_ADDRESS}",
            "1 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed due to other "
            "reasons at node (ID: 5f3a, IP: 192.0.2.11) over the last time period.", memory="host"),
    Pattern(Kind.OUT_OF_MEMORY, r"killed due to the node running low on memory",
            "Task was killed due to the node running low on memory.", memory="host"),
    Continuation(Kind.OUT_OF_MEMORY, rf"Memory on the node \(IP: {_ADDRESS}(?:.{{0,400}}?pid=(?P<pid>\d+))?",
                 "Memory on the node (IP: 192.0.2.11, ID: 5f3a) where the task (name=train, pid=77) was"),
    Pattern(Kind.WORKER_EXIT,
            rf"Worker IP address: {_ADDRESS} Worker port: \d+ Worker PID: (?P<pid>\d+)"
            r"(?: Worker exit type: (?P<reason>\w+))?",
            "A worker died or was killed while executing a task by an unexpected system error. Worker IP "
            "address: 192.0.2.11 Worker port: 10003 Worker PID: 77 Worker exit type: SYSTEM_ERROR"),
    Pattern(Kind.NODE_FAILURE, rf"address: {_ADDRESS} and node name: \S+ has been marked dead",
            "The node with node id: 5f3a and address: 192.0.2.11 and node name: 192.0.2.11 has been marked "
            "dead because the detector has missed too many heartbeats from it."),
    Pattern(Kind.WORKER_EXIT, r"The actor died unexpectedly before finishing this task",
            "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.",
            reason="actor died"),
    Continuation(Kind.WORKER_EXIT, r"^ +pid: (?P<pid>\d+)$", " pid: 77"),
    Continuation(Kind.WORKER_EXIT, rf"^ * ip: {_ADDRESS}$", " ip: 192.0.2.11"),
)

KUBERNETES = printed_by(
    "kubernetes",
    Pattern(Kind.OUT_OF_MEMORY, rf"(?:^(?P<pod>{HOST}) +\d+/\d+ +|[Rr]eason\"?: +\"?)OOMKilled",
            "trainer-1   0/1   OOMKilled   0   3m", memory="host"),
    Pattern(Kind.WORKER_EXIT, rf"Pod: (?:[\w-]+\.)?(?P<pod>{HOST}) exited with code (?P<exit_code>\d+)",
            "Pod: default.trainer-1 exited with code 137"),
    Pattern(Kind.WORKER_EXIT, r"^ +Exit Code:    (?P<exit_code>[1-9]\d*)", "      Exit Code:    137"),
    Pattern(Kind.WORKER_EXIT, r"^command terminated with exit code (?P<exit_code>\d+)",
            "command terminated with exit code 137"),
    Pattern(Kind.NODE_FAILURE, rf"Node (?P<host>{HOST}) status is now: NodeNotReady",
            "Node node2 status is now: NodeNotReady"),
    Pattern(Kind.STOP, r"The node was low on resource: ", "The node was low on resource: ephemeral-storage.",
            reason="preempted"),
    Pattern(Kind.STOP, r"Preempted by (?:a )?\S+ .{0,80}?on node ", "Preempted by pod 5f3a on node node2",
            reason="preempted"),
)
# fmt: on
