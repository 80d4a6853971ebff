"""What works on each row by itself: norms, RoPE and SwiGLU. The compiler vectorises these loops."""

from typing import Any

import numpy as np

from prompt_lookup.runners.cpu.compiled import inner, kernel, task
from prompt_lookup.runners.cpu.primitives import address, exp, floats, hold, plus
from prompt_lookup.runners.cpu.threads import share

_ROWS = 16  # in an item; fewer are not worth another thread


@kernel(
    "float32[:, ::1](int64, int64, float32[:, ::1], float32[:, ::1])",
    "float32[:, :, ::1](int64, int64, float32[:, ::1], float32[:, :, ::1])",
)
def by_rows(pool: int, function: int, other: np.ndarray, x: np.ndarray) -> np.ndarray:
    """One of the tasks below, on (L, D) or (L, H, D). `other` is the task's second operand."""
    y = np.empty_like(x)
    L = len(x)
    D = x.shape[-1]
    job = function, address(x), address(other), address(y), L, x.size // (L * D), D
    share(pool, np.array(job), -(-L // _ROWS))
    hold((x, other))
    return y


@inner
def _vectors(job: Any, item: int) -> range:
    """The item's vectors of D values, counted through the heads of all rows."""
    L = job[4]
    H = job[5]
    return range(item * _ROWS * H, min((item + 1) * _ROWS, L) * H)


@task
def rms_norm(job: Any, item: int, thread: int) -> None:
    """The operand is the weight, and then epsilon."""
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


@task
def rotate(job: Any, item: int, thread: int) -> None:
    """The operand has, for each row, D / 2 cosines and then the sines."""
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


@task
def swiglu(job: Any, item: int, thread: int) -> None:
    """The operand is the gate."""
    D = job[6]
    for v in _vectors(job, item):
        at = 4 * v * D
        up = floats(job[1] + at)
        gate = floats(job[2] + at)
        y = floats(job[3] + at)
        for i in range(D):
            y[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]
