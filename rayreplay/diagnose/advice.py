"""What to do about each cause. A rule that knows better says so in its hypothesis."""

from rayreplay.model.verdict import Action, Cause

KEEP_THE_HOST = "This is a software fault: do not drain the host."
CAPTURE_DUMPS = (
    "Run again with TORCH_FR_BUFFER_SIZE=2000, TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_ENABLE_TIMING=1, "
    "and check the dumps with the output of every host. They show which rank never started the call."
)
DEBUG_A_CRASH = (
    f"Run again with PYTHONFAULTHANDLER=1, or open the core file, to see where it crashed. {KEEP_THE_HOST}"
)
TEST_THE_LINKS = (
    "Run `rayreplay locate --links` on these hosts to find the bad host or link. `dmesg` and the port "
    "counters of each may show it too."
)

ADVICE: dict[Cause, tuple[Action, str]] = {
    "exception": ("fix_job", f"Fix what raised the exception. {KEEP_THE_HOST}"),
    "out_of_memory": (
        "fix_job",
        f"Use less memory, or look for another process that holds some. {KEEP_THE_HOST}",
    ),
    "gpu_error": (
        "investigate",
        "Look for Xid or amdgpu lines in `dmesg` on that host. Drain it if the error returns there with "
        "other work. If the error follows the job, find the kernel with CUDA_LAUNCH_BLOCKING=1.",
    ),
    "gpu_stuck": (
        "investigate",
        "Look at the kernel that ran before that call, and for Xid or amdgpu lines in `dmesg` on that host. "
        "Drain it if the same GPU is stuck again with other work.",
    ),
    "killed": (
        "investigate",
        "Look in `dmesg` on that host. The usual sender of SIGKILL is the kernel, when host memory runs out.",
    ),
    "node_lost": ("drain", "Drain the host, find out why it went down, and run the job again without it."),
    "network": ("drain", "Drain the host, check its adapter, cable and switch port, and run the job again."),
    "setup": ("fix_job", f"Fix how the job is launched. {KEEP_THE_HOST}"),
    "stalled": (
        "investigate",
        "Find what the rank was doing in place of the call, such as loading data or saving a checkpoint. "
        "`py-spy dump` shows it during a hang. Do not drain the host unless it comes up again.",
    ),
    "mismatch": ("fix_job", f"Make all ranks issue the same calls in the same order. {KEEP_THE_HOST}"),
    "deadlock": ("fix_job", f"Make all ranks issue their calls in the same order. {KEEP_THE_HOST}"),
    "unknown": ("investigate", CAPTURE_DUMPS),
}
