"""Matrix products, x @ W.T. The panels of a matrix are the items of a job.

The job: x; room for x once it is ready for a tile; the output; and the numbers named below.
"""

from typing import Any

import numpy as np

from prompt_lookup.runners.cpu.formats import PAIRS, PANEL, Format
from prompt_lookup.runners.cpu.kernels.building import inner
from prompt_lookup.runners.cpu.kernels.primitives import (
    ROUNDER,
    floats,
    larger,
    low_bits,
    octets,
    plus,
    shorts,
)
from prompt_lookup.runners.cpu.kernels.threads import share
from prompt_lookup.runners.cpu.kernels.tiles import tile

AHEAD = 2048  # bytes to prefetch ahead of a stream
_ROWS, _POOL, _MULTIPLY, _WEIGHTS, _PANELS, _STEPS, _DEPTH, _GROUP_BYTES, _STRIDE = range(4, 13)


def multiply_panel(form: Format) -> Any:
    """Each format is compiled when a model first needs it."""
    name = str(form)
    most = form.tile_rows
    step_bytes = form.step_bytes

    def multiply(job: Any, panel: int, thread: int) -> None:
        steps = job[_STEPS]
        x = job[2]
        x_stride = job[_STRIDE]
        y = job[3]
        y_stride = job[_PANELS] * PANEL * 4
        rows = job[_ROWS]
        size = steps * step_bytes
        tiles = -(-rows // most)
        w = job[_WEIGHTS] + panel * size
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

    return multiply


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
    for i in range(group):
        rounded[i] = low_bits(x[i] * factor + ROUNDER)
    total = np.int32(0)
    for i in range(group):
        total = np.int32(total + rounded[i])
    for word in range(group // 8):
        for i in range(4):
            ordered[8 * word + i] = rounded[8 * word + 2 * i]
            ordered[8 * word + 4 + i] = rounded[8 * word + 2 * i + 1]
    ending = floats(target + group)
    ending[0] = largest / np.float32(127)
    ending[1] = np.float32(total) * ending[0]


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


def product(form: Format) -> Any:
    """The task that Python runs, as one item. It readies the inputs, and shares out the panels."""
    group = form.group
    rounds = form.rounds
    in_pairs = form.dtype == PAIRS

    def ready_and_share(job: Any, item: int, thread: int) -> None:
        depth = job[_DEPTH]
        size = group or depth
        scratch = job[2] + job[_ROWS] * job[_STRIDE]
        for row in range(job[_ROWS]):
            for g in range(depth // size):
                source = job[1] + 4 * (row * depth + g * size)
                target = job[2] + row * job[_STRIDE] + g * job[_GROUP_BYTES]
                if rounds:
                    _round_group(source, target, size, scratch)
                elif in_pairs:
                    _round_to_bfloat16(source, target, size)
                else:
                    _copy_group(source, target, size)
        job[0] = job[_MULTIPLY]
        share(job[_POOL], job, job[_PANELS])

    return ready_and_share
