"""A layer's weights, moved out of MLX into the panels that kernels/tiles.py reads."""

from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from prompt_lookup.core.errors import reading
from prompt_lookup.core.logits import to_numpy
from prompt_lookup.runners.cpu.compiled import run, task
from prompt_lookup.runners.cpu.formats import HAS_FAST_PAIRS, PAIRS, PANEL, Format
from prompt_lookup.runners.cpu.pool import Pool
from prompt_lookup.runners.cpu.tape import Kernel, empty_rows, launch


def _plan(layer: nn.Module, dtype: mx.Dtype) -> tuple[Format, int, int]:
    """Return the layer's format, its number of outputs, and the number of steps in a panel."""
    outputs, depth = layer.weight.shape
    if "scales" not in layer:
        if HAS_FAST_PAIRS and layer.weight.dtype == mx.bfloat16 and depth % 2 == 0:
            return Format(PAIRS), outputs, depth // 2
        return Format(_name(layer.weight.dtype)), outputs, depth
    if layer.mode == "affine" and layer.bits in (4, 8):
        form = Format(_name(layer.scales.dtype), layer.bits, layer.group_size)
        return form, outputs, layer.scales.shape[1]
    return Format(_name(dtype)), outputs, depth * 32 // layer.bits  # rare formats are dequantized


def _name(dtype: mx.Dtype) -> str:
    return {mx.bfloat16: "bfloat16", mx.float16: "float16"}.get(dtype, "float32")


def panel_bytes(layer: nn.Module, dtype: mx.Dtype) -> int:
    form, outputs, steps = _plan(layer, dtype)
    return -(-outputs // PANEL) * steps * form.step_bytes


def _raw(x: mx.array) -> np.ndarray:
    x = x.view(mx.uint16 if x.dtype.size == 2 else mx.uint32)
    with reading("the weights"):
        mx.eval(x)
    return np.asarray(x)


class Matrix:
    def __init__(self, layer: nn.Module, dtype: mx.Dtype, memory: np.ndarray, pool: Pool) -> None:
        """Take the weights from the layer.

        Read-only `memory` already holds them, and writable `memory` is filled with them.
        """
        form, outputs, steps = _plan(layer, dtype)
        self._form = form
        kind = mx.bfloat16 if form.dtype == PAIRS else getattr(mx, form.dtype)
        weight = layer.pop("weight")
        if form.bits:
            tensors = [weight, layer.pop("scales").astype(kind), layer.pop("biases").astype(kind)]
        elif "scales" in layer:
            stored = weight, layer.pop("scales"), layer.pop("biases", None)
            tensors = [
                mx.dequantize(*stored, layer.group_size, layer.bits, layer.mode).astype(kind)
            ]
        else:
            tensors = [weight.astype(kind)]

        # Views of the memory, one for each tensor: (panels, outputs in a panel, steps, values).
        self._views: list[np.ndarray] = []
        rest = memory.reshape(-1, steps, form.step_bytes)
        for tensor in tensors:
            unit = np.uint16 if tensor.dtype.size == 2 and form.dtype != PAIRS else np.uint32
            width = PANEL * tensor.nbytes // (outputs * steps)
            view = rest[..., :width].view(unit).reshape(len(rest), steps, -1, PANEL)
            self._views.append(view.transpose(0, 3, 1, 2))
            if memory.flags.writeable:
                source = _raw(tensor).view(unit).reshape(outputs, steps, -1)
                fill = task("layout", "fill_panel", source.itemsize)
                numbers = rest.ctypes.data, *source.shape, form.step_bytes
                run((source,), (pool.address, fill, len(rest), *numbers))
            rest = rest[..., width:]

        self.memory = memory
        self._outputs = outputs
        self._bias = to_numpy(layer.bias) if "bias" in layer else None
        depth = steps * (form.group or (2 if form.dtype == PAIRS else 1))
        group_bytes = form.input_bytes(depth)
        # Inputs are always copied to rows that are an odd number of cache lines long. Rows whose
        # addresses differ by a power of two would evict each other from the CPU's cache.
        self._stride = -(-(steps if form.group else 1) * group_bytes // 128) * 128 + 64
        self._width = len(rest) * PANEL
        multiply = task("products", "multiply_panel", form)
        sizes = len(rest), steps, depth, group_bytes, self._stride
        rest_of_job = pool.address, multiply, memory.ctypes.data, *sizes
        # The product is a single item for any number of rows, because it distributes the panels
        # itself.
        self._kernel = Kernel(pool.address, task("products", "product", form), 2**31, rest_of_job)

    def __deepcopy__(self, memo: object) -> "Matrix":
        """Weights never change, so a copy of the model shares them."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model on the CPU path cannot be pickled; load it in each process")

    def as_linear(self, x: Any) -> Any:
        """Return x @ W.T, plus any bias."""
        inputs = empty_rows(x, (self._stride // 4,))
        y = launch(self._kernel, x, inputs, (self._width,))
        if self._width != self._outputs:
            y = y[:, : self._outputs].copy()
        return y if self._bias is None else y + self._bias

    def __call__(self, tokens: mx.array) -> np.ndarray:
        """Return the matrix rows for these tokens, as an embedding layer does."""
        panels, lanes = np.divmod(np.array(tokens), PANEL)
        x, *grouping = (view[panels, lanes] for view in self._views)
        if bits := self._form.bits:
            fields = x[..., None] >> np.arange(0, 32, bits, np.uint32) & (2**bits - 1)
            scales, biases = map(self._floats, grouping)
            x = fields.reshape(*x.shape[:2], -1).astype(np.float32) * scales + biases
        else:
            x = self._floats(x)
        return np.ascontiguousarray(x.reshape(len(tokens), -1))

    def _floats(self, raw: np.ndarray) -> np.ndarray:
        if self._form.dtype in ("bfloat16", PAIRS):
            return (np.ascontiguousarray(raw).view(np.uint16).astype(np.uint32) << 16).view(
                np.float32
            )
        return raw.view(self._form.dtype).astype(np.float32)
