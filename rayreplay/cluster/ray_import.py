"""Import this before Ray. Ray looks for GPUs as it loads, and this turns a failure into a clear error."""

from rayreplay.errors import ReplayError

try:
    import ray  # noqa: F401
except (KeyError, AttributeError, OSError) as error:
    raise ReplayError(
        f"cannot import Ray ({error!r}). The usual cause is an amdsmi package that does not fit the "
        "machine's ROCm: set ROCM_HOME and `pip install $ROCM_HOME/share/amd_smi`, "
        "or `pip uninstall amdsmi` on a machine that has no ROCm"
    ) from None
except RuntimeError as error:
    raise ReplayError(f"cannot import Ray: {error}") from None
