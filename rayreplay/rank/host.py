"""Facts about the machine that a rank runs on."""

import psutil


def free_host_bytes() -> int:
    return psutil.virtual_memory().available
