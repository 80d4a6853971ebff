"""This CPU's vectors, and the formats of the panels that fit them. kernels/tiles.py reads those."""

import os
import platform
from typing import NamedTuple

from llvmlite import binding


def _features() -> list[str]:
    """Those of this CPU, or fewer by Numba's own settings. Each begins with + or -."""
    listed = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        listed = listed.replace("+avx", "-avx")
    return sorted(listed.split(","))


CPU = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name(), ",".join(_features())
FEATURES = {name[1:] for name in CPU[1].split(",") if name.startswith("+")}
ARM = platform.machine() in ("aarch64", "arm64")
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
PANEL = 2 * LANES
_MANY_REGISTERS = LANES == 16 or ARM  # 32, and not 16

# AMD's bfloat16 dot product does twice the work of a float32 one. Intel's is reported to gain
# nothing. Only AMD's CPUs have SSE4A.
HAS_FAST_PAIRS = LANES == 16 and {"avx512bf16", "sse4a"} <= FEATURES
PAIRS = "bfloat16x2"  # bfloat16 weights, with each output's next two depths side by side


class Format(NamedTuple):
    dtype: str  # of the weights, or of their scales
    bits: int = 0  # if quantized
    group: int = 0

    def __str__(self) -> str:
        return f"{self.dtype}_{self.bits}_{self.group}"

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype in ("float32", PAIRS) else 2

    @property
    def rounds(self) -> bool:
        """Whether inputs are rounded to 8 bits, for the CPU's integer dot products.

        That error is small only beside the error of 4 bits, and float32 asks for none.
        """
        return self.bits == 4 and self.dtype != "float32"

    @property
    def tile_rows(self) -> int:
        """As many as have their sums in registers."""
        if self.rounds:  # a row has integer sums too
            return 6 if _MANY_REGISTERS else 5
        return 8 if _MANY_REGISTERS else 4 if self.bits else 6

    @property
    def step_bytes(self) -> int:
        """Of a panel, for one step of the loop: one depth, one pair of depths, or one group."""
        return PANEL * (self.group * self.bits // 8 + (2 if self.bits else 1) * self.itemsize)

    def input_bytes(self, depth: int) -> int:
        """Of one group of a row of inputs, once it is ready for a tile."""
        return (self.group or depth) * (1 if self.rounds else 2 if self.dtype == PAIRS else 4) + 8


KEYS = Format("float32")  # the cache's
# The columns of `PanelCache.mask`. For each row: the first position that it sees; the end of those;
# the first position that is stored out of place, after a fork; and then the slots of its ancestors.
FIRST, END, FORK, SLOTS = range(4)

# A launch on a tape is its task; the rows in an item; for each of three arrays, a source and an
# offset; and then the kernel's own numbers. A source is CONSTANT, or a place in the playing job.
LAUNCH_WORDS = 16
CONSTANT = 0
ARENA = 2  # the tape's inputs follow it
N_INPUTS = 4
