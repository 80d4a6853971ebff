"""Matrix products: the panels of a matrix are the items of a job."""

from functools import cache
from typing import Any

import numpy as np

from prompt_lookup.runners.cpu.compiled import inner, kernel, task
from prompt_lookup.runners.cpu.primitives import (
    ROUNDER,
    address,
    floats,
    hold,
    larger,
    low_bits,
    octets,
    plus,
    shorts,
)
from prompt_lookup.runners.cpu.threads import share
from prompt_lookup.runners.cpu.tiles import PAIRS, PANEL, Format, tile

AHEAD = 2048  # bytes to prefetch ahead of a stream


@cache
def panel_task(form: Format) -> Any:
    """Each format is compiled when a model first needs it."""
    name = str(form)
    most = form.tile_rows
    step_bytes = form.step_bytes

    def multiply(job: Any, panel: int, thread: int) -> None:
        steps = job[2]
        x = job[3]
        x_stride = job[4]
        y = job[5]
        y_stride = job[6]
        rows = job[7]
        size = steps * step_bytes
        tiles = -(-rows // most)
        w = job[1] + panel * size
        y = y + panel * PANEL * 4
        for t in range(tiles):
            row = rows * t // tiles
            end = rows * (t + 1) // tiles
            # Later tiles find this panel in the cache, so each fetches a share of the next one.
            ahead = w + (AHEAD if tiles == 1 else size + size * t // tiles)
            x_at = x + row * x_stride
            y_at = y + row * y_stride
            numbers = w, x_at, x_stride, y_at, y_stride, steps, ahead, step_bytes // tiles, 0
            tile(name, end - row, numbers)

    multiply.__name__ = multiply.__qualname__ = f"multiply_{name}"  # its name in the cache
    return task(multiply)


@inner
def _round_group(source: int, target: int, group: int, scratch: int) -> None:
    """To 8 bits, in the order in which a tile unpacks the nibbles of a word."""
    x = floats(source)
    rounded = octets(scratch)
    ordered = octets(target)
    largest = np.float32(1e-30)
    for i in range(group):
        largest = larger(largest, abs(x[i]))
    factor = np.float32(127) / largest
    total = np.float32(0)
    for i in range(group):
        shifted = x[i] * factor + ROUNDER
        rounded[i] = low_bits(shifted)
        total = plus(total, shifted - ROUNDER)
    for word in range(group // 8):
        for i in range(4):
            ordered[8 * word + i] = rounded[8 * word + 2 * i]
            ordered[8 * word + 4 + i] = rounded[8 * word + 2 * i + 1]
    ending = floats(target + group)
    ending[0] = largest / np.float32(127)
    ending[1] = total * ending[0]


@inner
def _copy_group(source: int, target: int, group: int) -> None:
    x = floats(source)
    copy = floats(target)
    total = np.float32(0)
    for i in range(group):
        total = plus(total, x[i])
    for i in range(group):
        copy[i] = x[i]
    copy[group + 1] = total


@inner
def _round_to_bfloat16(source: int, target: int, size: int) -> None:
    """Keep the top half of each float32, rounded to the nearest, and to even in a tie."""
    x = floats(source)
    rounded = shorts(target)
    for i in range(size):
        bits = low_bits(x[i])
        nearest = np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded[i] = nearest if x[i] == x[i] else 0x7FC0  # a NaN stays one


@kernel("float32[:, ::1](int64[::1], float32[:, ::1])")
def product(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """x @ W.T. `matrix` is what `describe` gives."""
    pool, function, weights, outputs, group, rounds, in_pairs = matrix
    (rows, depth) = x.shape
    panels = -(-outputs // PANEL)
    # Inputs are always copied to rows of an odd length. Rows whose addresses differ by a power of
    # two would push each other out of the CPU's cache.
    size = group or depth
    groups = depth // size
    group_bytes = size * (1 if rounds else 2 if in_pairs else 4) + 8
    stride = -(-groups * group_bytes // 128) * 128 + 64
    inputs = np.empty(rows * stride + size, np.uint8)
    for row in range(rows):
        for g in range(groups):
            source = address(x) + 4 * (row * depth + g * size)
            target = address(inputs) + row * stride + g * group_bytes
            if rounds:
                _round_group(source, target, size, address(inputs) + rows * stride)
            elif in_pairs:
                _round_to_bfloat16(source, target, size)
            else:
                _copy_group(source, target, size)
    y = np.empty((rows, panels * PANEL), np.float32)
    steps = groups if group else depth // 2 if in_pairs else depth
    job = function, weights, steps, address(inputs), stride, address(y), y.strides[0], rows
    share(pool, np.array(job), panels)
    hold((x, inputs))
    return y if y.shape[1] == outputs else y[:, :outputs].copy()


def describe(pool: int, form: Format, panels: np.ndarray, outputs: int) -> np.ndarray:
    numbers = pool, panel_task(form).address, panels.ctypes.data, outputs, form.group, form.rounds
    return np.array([*numbers, form.dtype == PAIRS], np.int64)
