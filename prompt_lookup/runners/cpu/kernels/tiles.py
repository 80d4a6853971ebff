"""The innermost loop of every matrix product, written as vector instructions.

A matrix is stored in panels. A panel holds `PANEL` outputs, which fill two vectors, and its depth
(the input dimension) runs along memory. A tile multiplies one panel by a few rows. Each weight is
loaded once and used for every row, and nothing is summed across lanes. Each output is therefore one
chain of multiply-adds in depth order, and its bits depend neither on the other rows nor on the
threads.

A quantized panel is a series of groups. Each holds MLX's 32-bit words for each output, then their
scales and their biases. The input rows are divided into the same groups, and each group is followed
by two floats: the scale of its values, and their sum. A tile's rows are interleaved, group by
group, so that the loop finds all its inputs at constant offsets from one address.
"""

from itertools import chain
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from prompt_lookup.runners.cpu.formats import ARM, FEATURES, LANES, PAIRS, PANEL, Format
from prompt_lookup.runners.cpu.kernels.primitives import F32, I8, I16, I32, I64, call

_FLOATS = ir.VectorType(F32, LANES)
_INTS = ir.VectorType(I32, LANES)
_SHORTS = ir.VectorType(I16, 2 * LANES)
_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES and LANES > 4
# x86 CPUs without VNNI sum pairs of products in 16 bits. The products of four words fit without
# overflow, because 16 * 15 * 127 < 2**15.
_SUMS_IN_SHORTS = LANES > 4 and not _VNNI
_WORDS_IN_SHORTS = 4


class _BFloat16(ir.Type):
    def __str__(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat16(), 2 * LANES)


class _Emitter:
    """Emits the instructions of one tile of `n` rows. Addresses and strides are in bytes."""

    def __init__(self, builder: Any, form: Format, n: int, args: Any) -> None:
        self.b = builder
        self.form = form
        w, x, x_stride, y, y_stride, self.steps, ahead, self.ahead_stride, self.resume = args
        self.w, x, y, self.ahead = (builder.inttoptr(p, I8.as_pointer()) for p in (w, x, y, ahead))
        self.x = [self.at(x, I64(r), x_stride) for r in range(n)]
        self.y = [self.at(y, I64(r), y_stride) for r in range(n)]

    def emit(self) -> None:
        b = self.b
        sums = self.zeros(_FLOATS)
        if self.form == Format("float32"):  # attention continues a sum from one tile to the next
            with b.if_then(b.icmp_signed("!=", self.resume, I64(0))):
                for y, pair in zip(self.y, sums, strict=True):
                    for total, old in zip(pair, self.halves(y, _FLOATS), strict=True):
                        b.store(old, total)
        with cgutils.for_range(b, self.steps) as loop:
            w = self.at(self.w, loop.index, self.form.step_bytes)
            ahead = self.at(self.ahead, loop.index, self.ahead_stride)
            (self.group if self.form.bits else self.depth)(sums, w, ahead, loop.index)
        for y, pair in zip(self.y, sums, strict=True):
            totals = [b.load(total) for total in pair]
            if self.form == Format("bfloat16"):  # the two vectors hold the even and the odd outputs
                order = [i // 2 + i % 2 * LANES for i in range(PANEL)]
                totals = [
                    b.shuffle_vector(*totals, _INTS(order[i : i + LANES])) for i in (0, LANES)
                ]
            for half, total in enumerate(totals):
                b.store(total, b.bitcast(self.at(y, I64(half), 4 * LANES), _FLOATS.as_pointer()), 4)

    def depth(self, sums: Any, w: Any, ahead: Any, k: Any) -> None:
        b = self.b
        if self.form.dtype == PAIRS:
            # A single tile reads one sequential stream, which these CPUs fetch faster without
            # prefetch hints.
            is_one_of_several = b.icmp_signed("<", self.ahead_stride, I64(self.form.step_bytes))
            with b.if_then(is_one_of_several):
                self.prefetch(ahead, self.form.step_bytes)
            self.pair_of_depths(sums, w, k)
            return
        self.prefetch(ahead, self.form.step_bytes)
        # a bfloat16 is the top half of a float32, so a shift and a mask unpack two
        if self.form.dtype == "bfloat16":
            pairs = self.load(w, _INTS)
            words = b.shl(pairs, _INTS([16] * LANES)), b.and_(pairs, _INTS([-65536] * LANES))
            weights = [b.bitcast(word, _FLOATS) for word in words]
        else:
            weights = self.widened(w)
        for x, pair in zip(self.x, sums, strict=True):
            self.add_products(pair, weights, self.spread(self.at(x, k, 4), F32))

    def pair_of_depths(self, sums: Any, w: Any, k: Any) -> None:
        """Accumulate two depths with one instruction. The inputs were rounded to bfloat16 too."""
        b = self.b
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        weights = [b.bitcast(half, _PAIRS) for half in self.halves(w, _INTS)]
        for x, pair in zip(self.x, sums, strict=True):
            values = b.bitcast(self.spread(self.at(x, k, 4), I32), _PAIRS)
            for total, weight in zip(pair, weights, strict=True):
                b.store(call(b, name, _FLOATS, b.load(total), weight, values), total)

    def group(self, sums: Any, w: Any, ahead: Any, g: Any) -> None:
        b = self.b
        form = self.form
        size = 1 if form.rounds else 4
        n_words = form.group * form.bits // 32
        group_bytes = form.input_bytes(form.group)
        first = self.at(self.x[0], g, len(self.x) * group_bytes)
        xs = [self.at(first, I64(row), group_bytes) for row in range(len(self.x))]
        dots = (self.integer_dots if form.rounds else self.float_dots)(w, xs, ahead, n_words)
        self.prefetch(self.at(ahead, I64(n_words), 4 * PANEL), 2 * PANEL * form.itemsize)
        w = self.at(w, I64(n_words), 4 * PANEL)
        scales = self.widened(w)
        biases = self.widened(self.at(w, I64(PANEL), form.itemsize))
        for x, pair, dot in zip(xs, sums, dots, strict=True):
            x = self.at(x, I64(form.group), size)
            if form.rounds:
                exact = [b.sitofp(b.load(half), _FLOATS) for half in dot]
                scaled = [b.fmul(*both) for both in zip(exact, scales, strict=True)]
                self.add_products(pair, scaled, self.spread(x, F32))
            else:
                for total, half, scale in zip(pair, dot, scales, strict=True):
                    self.add_products([total], [b.load(half)], scale)
            self.add_products(pair, biases, self.spread(self.at(x, I64(1), 4), F32))

    def float_dots(self, w: Any, xs: list[Any], ahead: Any, n_words: int) -> list[list[Any]]:
        bits = self.form.bits
        fields = 32 // bits
        dots = self.zeros(_FLOATS)
        with cgutils.for_range(self.b, I64(n_words)) as loop:
            self.prefetch(self.at(ahead, loop.index, 4 * PANEL), 4 * PANEL)
            words = self.halves(self.at(w, loop.index, 4 * PANEL), _INTS)
            for field in range(fields):
                weights = [self.field(word, field * bits, 2**bits - 1) for word in words]
                weights = [self.b.sitofp(weight, _FLOATS) for weight in weights]
                for x, pair in zip(xs, dots, strict=True):
                    at = self.at(self.at(x, loop.index, 4 * fields), I64(field), 4)
                    self.add_products(pair, weights, self.spread(at, F32))
        return dots

    def integer_dots(self, w: Any, xs: list[Any], ahead: Any, n_words: int) -> list[list[Any]]:
        """Return the integer dot products of one group, for each row.

        A word's low nibbles hold its even depths, and the inputs are stored in the same order.
        """
        b = self.b
        dots = self.zeros(_INTS)
        for start in range(0, n_words, _WORDS_IN_SHORTS):
            totals = self.zeros(_SHORTS) if _SUMS_IN_SHORTS else dots
            for i in range(start, start + _WORDS_IN_SHORTS):
                self.prefetch(self.at(ahead, I64(i), 4 * PANEL), 4 * PANEL)
                for nibble in (0, 1):
                    words = self.halves(self.at(w, I64(i), 4 * PANEL), _INTS)
                    weights = [self.field(word, 4 * nibble, 0x0F0F0F0F) for word in words]
                    for x, pair in zip(xs, totals, strict=True):
                        values = self.spread(self.at(x, I64(2 * i + nibble), 4), I32)
                        for total, weight in zip(pair, weights, strict=True):
                            b.store(self.dot(b.load(total), weight, values), total)
            if _SUMS_IN_SHORTS:
                name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
                for dot, short in zip(chain(*dots), chain(*totals), strict=True):
                    wide = call(b, name, _INTS, b.load(short), _SHORTS([1] * PANEL))
                    b.store(b.add(b.load(dot), wide), dot)
        return dots

    def dot(self, total: Any, weights: Any, values: Any) -> Any:
        """Add the exact dot product of four unsigned and four signed bytes to each lane."""
        b = self.b
        octets = ir.VectorType(I8, 4 * LANES)
        pair = [b.bitcast(x, octets) for x in (weights, values)]
        if _VNNI:
            kind = octets if binding.llvm_version_info[0] >= 22 else _INTS
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            return self.pinned(call(b, name, _INTS, total, *(b.bitcast(x, kind) for x in pair)))
        if _SUMS_IN_SHORTS:
            name = "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw"
            return self.pinned(b.add(total, call(b, f"llvm.x86.{name}", _SHORTS, *pair)))
        products = b.mul(*(b.sext(x, ir.VectorType(I16, 4 * LANES)) for x in pair))
        for i in range(4):
            part = b.shuffle_vector(products, products, _INTS(list(range(i, 4 * LANES, 4))))
            total = b.add(total, b.sext(part, _INTS))
        return total

    def pinned(self, vector: Any) -> Any:
        """Pass a sum through empty x86 assembly, so that LLVM keeps the order of our instructions.

        In an unrolled group, the order that LLVM would choose needs more registers than the CPU
        has.
        """
        return self.b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], True)

    def widened(self, at: Any) -> list[Any]:
        """Load one value for each output of the panel, as float32."""
        b = self.b
        dtype = self.form.dtype
        if dtype == "float32":
            return self.halves(at, _FLOATS)
        if dtype == "float16" and (ARM or "f16c" in FEATURES and LANES > 4):
            return [
                b.fpext(x, _FLOATS) for x in self.halves(at, ir.VectorType(ir.HalfType(), LANES))
            ]
        words = [b.sext(x, _INTS) for x in self.halves(at, ir.VectorType(I16, LANES))]
        if dtype == "bfloat16":
            return [b.bitcast(b.shl(x, _INTS([16] * LANES)), _FLOATS) for x in words]
        # Move the exponent and the fraction into place, and then correct the exponent's bias.
        words = [b.and_(b.shl(x, _INTS([13] * LANES)), _INTS([0x8FFFE000] * LANES)) for x in words]
        return [b.fmul(b.bitcast(x, _FLOATS), _FLOATS([2.0**112] * LANES)) for x in words]

    def add_products(self, totals: list[Any], weights: list[Any], value: Any) -> None:
        for total, weight in zip(totals, weights, strict=True):
            name = f"llvm.fmuladd.v{LANES}f32"
            self.b.store(call(self.b, name, _FLOATS, weight, value, self.b.load(total)), total)

    def field(self, words: Any, shift: int, mask: int) -> Any:
        return self.b.and_(self.b.lshr(words, _INTS([shift] * LANES)), _INTS([mask] * LANES))

    def zeros(self, kind: Any) -> list[list[Any]]:
        """Return two zeroed accumulators for each row."""
        return [[cgutils.alloca_once_value(self.b, kind(None)) for _ in range(2)] for _ in self.x]

    def at(self, base: Any, index: Any, stride: Any) -> Any:
        stride = I64(stride) if isinstance(stride, int) else stride
        return self.b.gep(base, [self.b.mul(index, stride)])

    def load(self, at: Any, kind: Any) -> Any:
        return self.b.load(self.b.bitcast(at, kind.as_pointer()), align=2)

    def halves(self, at: Any, kind: Any) -> list[Any]:
        size = LANES * (4 if kind in (_FLOATS, _INTS) else 2)
        return [self.load(self.at(at, I64(half), size), kind) for half in range(2)]

    def spread(self, at: Any, kind: Any) -> Any:
        """Load one value and broadcast it to every lane."""
        vector = ir.VectorType(kind, LANES)(None)
        first = self.b.insert_element(vector, self.load(at, kind), I32(0))
        return self.b.shuffle_vector(first, vector, _INTS(None))

    def prefetch(self, at: Any, size: int) -> None:
        for line in range(-(-size // 64)):
            line_at = self.at(at, I64(line), 64)
            call(self.b, "llvm.prefetch.p0", ir.VoidType(), line_at, I32(0), I32(3), I32(1))


@intrinsic(prefer_literal=True)
def tile(_: Any, name: Any, n: Any, args: Any) -> Any:
    """Multiply `n` rows by a panel in the format `name`.

    `args` is a tuple of nine integers: the panel, the first input and its stride, the first output
    and its stride, the number of steps, the prefetch address and its stride, and whether to add to
    the output.
    """
    dtype, bits, group = name.literal_value.split("_")
    form = Format(dtype, int(bits), int(group))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        numbers = cgutils.unpack_tuple(builder, values[2])
        for rows in range(1, form.tile_rows + 1):  # one unrolled body for each number of rows
            with builder.if_then(builder.icmp_signed("==", values[1], I64(rows))):
                _Emitter(builder, form, rows, numbers).emit()

    return types.void(name, types.int64, types.UniTuple(types.int64, 9)), generate
