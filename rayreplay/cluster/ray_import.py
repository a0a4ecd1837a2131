"""Import this before Ray. Ray looks for GPUs as it loads, and this turns a failure into a clear error."""

from rayreplay.errors import ReplayError

try:
    import ray  # noqa: F401
except (KeyError, AttributeError, OSError) as error:
    raise ReplayError(
        f"cannot import Ray ({error!r}). The usual cause is the amdsmi package without a matching ROCm: "
        "set ROCM_HOME, or `pip uninstall amdsmi` on a machine that has no ROCm"
    ) from None
except RuntimeError as error:
    raise ReplayError(f"cannot import Ray: {error}") from None
