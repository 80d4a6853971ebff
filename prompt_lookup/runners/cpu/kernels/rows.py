"""Row-wise kernels, which the compiler vectorizes: norms, RoPE, SwiGLU and sums.

The job holds x, a second operand, the output, x's L, H and D, and the number of rows in an item.
"""

from typing import Any

import numpy as np

from prompt_lookup.runners.cpu.kernels.building import inner
from prompt_lookup.runners.cpu.kernels.primitives import exp, floats, plus


@inner
def _vectors(job: Any, item: int) -> range:
    """Return the indices of the item's vectors of D values, counting all heads of all rows."""
    L = job[4]
    H = job[5]
    rows = job[7]
    return range(item * rows * H, min((item + 1) * rows, L) * H)


def rms_norm(job: Any, item: int, thread: int) -> None:
    """Apply RMS normalization. The operand holds the weight, followed by epsilon."""
    weight = floats(job[2])
    D = job[6]
    for v in _vectors(job, item):
        x = floats(job[1] + 4 * v * D)
        y = floats(job[3] + 4 * v * D)
        total = np.float32(0)
        for i in range(D):
            total = plus(total, x[i] * x[i])
        scale = np.float32(1 / np.sqrt(total / D + weight[D]))
        for i in range(D):
            y[i] = x[i] * scale * weight[i]


def rotate(job: Any, item: int, thread: int) -> None:
    """Apply RoPE. For each row, the operand holds D / 2 cosines and then the sines."""
    H = job[5]
    D = job[6]
    half = D // 2
    for v in _vectors(job, item):
        x = floats(job[1] + 4 * v * D)
        y = floats(job[3] + 4 * v * D)
        turn = floats(job[2] + 4 * (v // H) * D)
        for i in range(half):
            y[i] = x[i] * turn[i] - x[half + i] * turn[half + i]
        for i in range(half):
            y[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i]


def swiglu(job: Any, item: int, thread: int) -> None:
    """Multiply x by the SiLU of the operand, which is the gate."""
    D = job[6]
    for v in _vectors(job, item):
        at = 4 * v * D
        up = floats(job[1] + at)
        gate = floats(job[2] + at)
        y = floats(job[3] + at)
        for i in range(D):
            y[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


@inner
def _add(job: Any, item: int, operand_stride: int) -> None:
    D = job[6]
    for v in _vectors(job, item):
        x = floats(job[1] + 4 * v * D)
        other = floats(job[2] + v * operand_stride)
        y = floats(job[3] + 4 * v * D)
        for i in range(D):
            y[i] = x[i] + other[i]


def add(job: Any, item: int, thread: int) -> None:
    """Add an operand that has the same shape as x."""
    _add(job, item, 4 * job[6])


def add_bias(job: Any, item: int, thread: int) -> None:
    """Add a one-row operand to every row."""
    _add(job, item, 0)
