"""Detect this CPU's vector instructions, and define the panel formats for kernels/tiles.py."""

import os
import platform
from typing import NamedTuple

from llvmlite import binding


def _features() -> list[str]:
    """Return the CPU's features, as limited by Numba's settings. Each begins with + or -."""
    listed = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        listed = listed.replace("+avx", "-avx")
    return sorted(listed.split(","))


CPU = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name(), ",".join(_features())
FEATURES = {name[1:] for name in CPU[1].split(",") if name.startswith("+")}
ARM = platform.machine() in ("aarch64", "arm64")
LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
PANEL = 2 * LANES
_MANY_REGISTERS = LANES == 16 or ARM  # 32 vector registers instead of 16

# AMD's bfloat16 dot product does twice the work of a float32 one. Intel's is reported to gain
# nothing. Only AMD's CPUs have SSE4A.
HAS_FAST_PAIRS = LANES == 16 and {"avx512bf16", "sse4a"} <= FEATURES
PAIRS = "bfloat16x2"  # bfloat16 weights, with two consecutive depths of each output side by side


class Format(NamedTuple):
    dtype: str  # the type of the weights, or of their scales if they are quantized
    bits: int = 0  # 0 unless the weights are quantized
    group: int = 0

    def __str__(self) -> str:
        return f"{self.dtype}_{self.bits}_{self.group}"

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype in ("float32", PAIRS) else 2

    @property
    def rounds(self) -> bool:
        """Whether inputs are rounded to 8 bits, to use the CPU's integer dot products.

        That error is negligible only next to the error of 4-bit weights. Choosing float32 turns the
        rounding off.
        """
        return self.bits == 4 and self.dtype != "float32"

    @property
    def tile_rows(self) -> int:
        """The most rows in a tile, which is limited by the registers that hold their sums."""
        if self.rounds:  # each row also needs registers for integer sums
            return 6 if _MANY_REGISTERS else 5
        return 8 if _MANY_REGISTERS else 4 if self.bits else 6

    @property
    def step_bytes(self) -> int:
        """The bytes of a panel that one loop step reads: a depth, a pair of depths, or a group."""
        return PANEL * (self.group * self.bits // 8 + (2 if self.bits else 1) * self.itemsize)

    def input_bytes(self, depth: int) -> int:
        """Return the size of one group of an input row, after it has been prepared for a tile."""
        return (self.group or depth) * (1 if self.rounds else 2 if self.dtype == PAIRS else 4) + 8


KEYS = Format("float32")  # the format of the KV cache
# The columns of `PanelCache.mask`. For each row, FIRST and END bound the positions that it sees,
# FORK is the first position that is stored out of order after a fork, and the columns from SLOTS
# onward hold the slots of its ancestors.
FIRST, END, FORK, SLOTS = range(4)

# A launch on a tape holds its task, the number of rows in an item, a source and an offset for each
# of three arrays, and then the kernel's own numbers. A source is either CONSTANT or an index into
# the job that plays the tape.
LAUNCH_WORDS = 16
CONSTANT = 0
ARENA = 2  # the tape's inputs come after the arena in the job
N_INPUTS = 4
