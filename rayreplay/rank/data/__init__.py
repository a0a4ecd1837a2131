"""The data of a replay: inputs that no reduction order rounds, and the means to fill and check them.

`patterns` chooses the numbers and `contents` places them in a task's buffers. `kernels.cu` computes them on
the device, and `numpy_kernels` on the host. docs/validation.md explains the method.
"""

from pathlib import Path

from rayreplay.rank.data.elements import Fp8, numpy_dtype
from rayreplay.rank.data.patterns import premul_scalar
from rayreplay.rank.data.regions import Regions, salt, salts
from rayreplay.rank.data.table import BLOCK, CHECK_RESULT_WORDS

KERNEL_SOURCE = Path(__file__).with_name("kernels.cu").read_text(encoding="utf-8")

__all__ = ["BLOCK", "CHECK_RESULT_WORDS", "Fp8", "Regions", "numpy_dtype", "premul_scalar", "salt", "salts"]
