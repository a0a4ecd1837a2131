"""`needs_gpu` marks a test as `gpu`, and skips it with a reason where it cannot run."""

import pytest


def _obstacle():
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "there is no GPU"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"there is no usable GPU: {error}"


_OBSTACLE = _obstacle()
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(_OBSTACLE is not None, reason=str(_OBSTACLE))]


def needs_gpu(test):
    gpu, skip = ON_GPU
    return gpu(skip(test))
