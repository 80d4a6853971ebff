"""Transpose a matrix into panels. Each panel is one item of the job."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from prompt_lookup.runners.cpu.formats import PANEL
from prompt_lookup.runners.cpu.kernels.primitives import I32, I64, shorts

_VECTOR = 16  # bytes; every CPU can interleave vectors of this size in one instruction


@intrinsic(prefer_literal=True)
def _transpose(_: Any, size: Any, args: Any) -> Any:
    """Transpose one square block of values of `size` bytes.

    `args` holds a source and a target, with their strides.
    """
    n = _VECTOR // size.literal_value
    row = ir.VectorType(ir.IntType(8 * size.literal_value), n)
    zips = [
        ir.VectorType(I32, n)([at + i // 2 + i % 2 * n for i in range(n)]) for at in (0, n // 2)
    ]

    def generate(context: Any, b: Any, _: Any, values: Any) -> None:
        source, source_stride, target, target_stride = cgutils.unpack_tuple(b, values[1])

        def pointer(start: Any, i: int, stride: Any) -> Any:
            return b.inttoptr(b.add(start, b.mul(I64(i), stride)), row.as_pointer())

        rows = [b.load(pointer(source, i, source_stride), align=1) for i in range(n)]
        for _ in range(n.bit_length() - 1):  # each round interleaves one half with the other
            pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
            rows = [b.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for i, each in enumerate(rows):
            b.store(each, pointer(target, i, target_stride), 1)

    return types.void(size, types.UniTuple(types.int64, 4)), generate


def fill_panel(size: int) -> Any:
    """Return a task that fills one panel with values of `size` bytes.

    Each row of the source holds several steps of `width` values.
    """
    n = _VECTOR // size
    line = PANEL * size  # bytes of one value for each output of the panel

    def fill(job: Any, panel: int, thread: int) -> None:
        outputs = min(job[3] - panel * PANEL, PANEL)
        steps = job[4]
        width = job[5]
        step_bytes = job[6]
        stride = steps * width * size
        source = job[1] + panel * PANEL * stride
        target = job[2] + panel * steps * step_bytes
        if step_bytes == width * line:  # the steps are contiguous, so they can be merged
            width *= steps
            steps = 1
        for _ in range(steps):
            in_squares = width - width % n if outputs == PANEL else 0
            for square in range(in_squares // n):
                for lanes in range(PANEL // n):
                    start = source + lanes * n * stride + square * _VECTOR
                    end = target + square * n * line + lanes * _VECTOR
                    _transpose(size, (start, stride, end, line))
            for column in range(in_squares, width):
                for lane in range(outputs):
                    value = shorts(source + lane * stride + column * size)
                    place = shorts(target + column * line + lane * size)
                    for half in range(size // 2):
                        place[half] = value[half]
            source += width * size
            target += step_bytes

    return fill
