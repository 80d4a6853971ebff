"""Matrix products, x @ W.T. Each panel of the matrix is one item of the job.

The job holds x, a buffer for the prepared copy of x, the output, and the numbers named below.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from prompt_lookup.runners.cpu.formats import PAIRS, PANEL, Format
from prompt_lookup.runners.cpu.kernels.building import inner
from prompt_lookup.runners.cpu.kernels.primitives import (
    F32,
    I8,
    I32,
    I64,
    ROUNDER,
    call,
    floats,
    low_bits,
    plus,
    shorts,
)
from prompt_lookup.runners.cpu.kernels.threads import share
from prompt_lookup.runners.cpu.kernels.tiles import tile

AHEAD = 2048  # bytes to prefetch ahead of a stream
_ROWS, _POOL, _MULTIPLY, _WEIGHTS, _PANELS, _STEPS, _DEPTH, _GROUP_BYTES, _STRIDE = range(4, 13)


@inner
def _rows_of(t: int, tiles: int, rows: int) -> tuple[int, int]:
    """Return the first row of tile `t`, and its number of rows. The tiles are about equal."""
    first = rows * t // tiles
    return first, rows * (t + 1) // tiles - first


def multiply_panel(form: Format) -> Any:
    """Return the task that multiplies one panel. Each format is compiled when first needed."""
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
            row, n = _rows_of(t, tiles, rows)
            # Later tiles find this panel in the CPU's cache, so each tile prefetches a part of the
            # next panel.
            ahead = w + (AHEAD if tiles == 1 else size + size * t // tiles)
            x_at = x + row * x_stride
            y_at = y + row * y_stride
            numbers = w, x_at, x_stride, y_at, y_stride, steps, ahead, step_bytes // tiles, 0
            tile(name, n, numbers)

    return multiply


@intrinsic(prefer_literal=True)
def _round_group(_: Any, source: Any, target: Any, group: Any) -> Any:
    """Round a group of inputs to 8 bits, and store their scale and their sum after them.

    This is written as vector instructions, because plain loops compile to slower code.
    """
    n = group.literal_value
    reals, words, octets = (ir.VectorType(kind, n) for kind in (F32, I32, I8))
    # The order in which a tile unpacks the nibbles of a word: the even depths, and then the odd.
    order = words([start + i for start in range(0, n, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)])

    def generate(context: Any, b: Any, _: Any, args: Any) -> None:
        x = b.load(b.inttoptr(args[0], reals.as_pointer()), align=4)
        # Without the sign bit, floats sort like their bits. A NaN sorts last, so it propagates.
        sizes = b.and_(b.bitcast(x, words), words([0x7FFFFFFF] * n))
        largest = call(b, f"llvm.vector.reduce.umax.v{n}i32", I32, sizes)
        largest = b.bitcast(call(b, "llvm.umax.i32", I32, largest, b.bitcast(F32(1e-30), I32)), F32)
        factor = b.insert_element(reals(None), b.fdiv(F32(127), largest), I32(0))
        scaled = b.fmul(x, b.shuffle_vector(factor, factor, words(None)))
        shifted = b.bitcast(b.fadd(scaled, reals([float(ROUNDER)] * n)), words)
        rounded = b.trunc(shifted, octets)
        total = call(b, f"llvm.vector.reduce.add.v{n}i32", I32, b.sext(rounded, words))
        scale = b.fdiv(largest, F32(127))
        ordered = b.shuffle_vector(rounded, rounded, order)
        results = {0: ordered, n: scale, n + 4: b.fmul(b.sitofp(total, F32), scale)}
        for offset, value in results.items():
            b.store(value, b.inttoptr(b.add(args[1], I64(offset)), value.type.as_pointer()), 1)

    return types.void(types.int64, types.int64, group), generate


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
    """Round each float32 to its top 16 bits, to the nearest value and to even in a tie."""
    x = floats(source)
    rounded = shorts(target)
    for i in range(size):
        bits = low_bits(x[i])
        nearest = np.int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        rounded[i] = nearest if x[i] == x[i] else 0x7FC0  # preserve NaNs


def product(form: Format) -> Any:
    """Return the task of a whole product, which prepares the inputs and distributes the panels."""
    group = form.group
    rounds = form.rounds
    in_pairs = form.dtype == PAIRS
    most = form.tile_rows

    def ready_and_share(job: Any, item: int, thread: int) -> None:
        depth = job[_DEPTH]
        size = group or depth
        tiles = -(-job[_ROWS] // most)
        for t in range(tiles):
            first, n = _rows_of(t, tiles, job[_ROWS])
            for row in range(n):
                for g in range(depth // size):
                    source = job[1] + 4 * ((first + row) * depth + g * size)
                    within = (g * n + row) * job[_GROUP_BYTES] if group else row * job[_STRIDE]
                    target = job[2] + first * job[_STRIDE] + within
                    if rounds:
                        _round_group(source, target, group)
                    elif in_pairs:
                        _round_to_bfloat16(source, target, size)
                    else:
                        _copy_group(source, target, size)
        job[0] = job[_MULTIPLY]
        share(job[_POOL], job, job[_PANELS])

    return ready_and_share
