"""Operations that the kernels need and Numba lacks: pointers, atomics and a vectorizable exp.

Kernels pass memory as plain addresses, because a job must fit in a list of integers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from prompt_lookup.runners.cpu.kernels.building import inner

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def call(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    """Emit a call of an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _primitive(signature: Any, emit: Callable[..., Any]) -> Any:
    """Return a function for use in kernels.

    `emit` generates its code from a builder and LLVM values.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit(builder, *args)

    one = lambda _, a: (signature, generate)  # noqa: E731
    two = lambda _, a, b: (signature, generate)  # noqa: E731
    three = lambda _, a, b, c: (signature, generate)  # noqa: E731
    return intrinsic((one, two, three)[len(signature.args) - 1])


_int = types.int64
_float = types.float32


def _pointer(kind: Any, llvm: Any) -> Any:
    return _primitive(types.CPointer(kind)(_int), lambda b, at: b.inttoptr(at, llvm.as_pointer()))


def _atomic(operation: str) -> Any:
    """Return an atomic operation that takes an address and a value, and returns the old value."""
    return _primitive(
        _int(_int, _int),
        lambda b, at, x: b.atomic_rmw(operation, b.inttoptr(at, I64.as_pointer()), x, "acq_rel"),
    )


floats = _pointer(_float, F32)
integers = _pointer(_int, I64)
shorts = _pointer(types.int16, I16)
address = _primitive(_int(types.CPointer(_int)), lambda b, job: b.ptrtoint(job, I64))
stack = _primitive(_int(_int), lambda b, n: b.ptrtoint(b.alloca(I64, n), I64))  # allocates n words
atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")
atomic_read = _primitive(
    _int(_int), lambda b, at: b.load_atomic(b.inttoptr(at, I64.as_pointer()), "acquire", 8)
)
larger = _primitive(
    _float(_float, _float),
    lambda b, x, y: call(b, "llvm.maxnum.f32", F32, x, y, fastmath=("nnan", "nsz")),
)
# An addition that the compiler may reorder across vector lanes. The order of the resulting sum
# depends only on its length.
plus = _primitive(_float(_float, _float), lambda b, x, y: b.fadd(x, y, flags=("reassoc", "nsz")))
_madd = _primitive(
    _float(_float, _float, _float), lambda b, *xs: call(b, "llvm.fmuladd.f32", F32, *xs)
)
low_bits = _primitive(types.int32(_float), lambda b, x: b.bitcast(x, I32))
_two_to_the = _primitive(
    _float(_float), lambda b, x: b.bitcast(b.shl(b.bitcast(x, I32), I32(23)), F32)
)
# adding this to a float leaves the nearest integer in the low bits
ROUNDER = np.float32(1.5 * 2**23)


@intrinsic
def run_task(_: Any, job: Any, item: Any, thread: Any) -> Any:
    """Run one item of the job at this address. The job's first number is its task's address."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        numbers = builder.inttoptr(args[0], I64.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [numbers.type, I64, I64])
        function = builder.inttoptr(builder.load(numbers), kind.as_pointer())
        builder.call(function, [numbers, *args[1:]])

    return types.void(_int, _int, _int), generate


_LN2_HIGH = np.float32(0.693359375)
_LN2_LOW = np.float32(-2.12194440e-4)
_TAYLOR = tuple(np.float32(1 / np.prod(range(1, n + 1))) for n in range(6, -1, -1))


@inner
def exp(x: Any) -> Any:
    """Compute exp(x) in float32, as 2**n * exp(r) with a small r.

    The input is clamped, so that the result is never subnormal.
    """
    x = -larger(-larger(x, np.float32(-60)), np.float32(-60))
    shifted = _madd(x, np.float32(1 / np.log(2)), ROUNDER + np.float32(127))  # n, with its bias
    n = shifted - (ROUNDER + np.float32(127))
    r = _madd(n, -_LN2_LOW, _madd(n, -_LN2_HIGH, x))
    y = _TAYLOR[0]
    for coefficient in _TAYLOR[1:]:
        y = _madd(y, r, coefficient)
    return y * _two_to_the(shifted)
