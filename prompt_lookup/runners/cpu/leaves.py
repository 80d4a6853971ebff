"""Replace a Mistral's leaf modules with our CPU kernels, as nn.quantize replaces layers.

On MLX's CPU kernels, N rows cost N times as much as one, so drafting could never save time. The
forward pass stays in model.py, and carries float32 NumPy arrays from end to end. A row's logits
depend only on the text before it. tiles.py and attention.py in kernels/ explain how they ensure
that.
"""

from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from prompt_lookup.core.logits import to_numpy
from prompt_lookup.core.rope import RoPE
from prompt_lookup.model import Mistral, SwiGLU
from prompt_lookup.runners.cpu import panel_files
from prompt_lookup.runners.cpu.blocks import Rotation, record
from prompt_lookup.runners.cpu.cache import PanelCache
from prompt_lookup.runners.cpu.compiled import aligned, task
from prompt_lookup.runners.cpu.formats import PANEL
from prompt_lookup.runners.cpu.matrix import Matrix, panel_bytes
from prompt_lookup.runners.cpu.pool import Pool, start_pool
from prompt_lookup.runners.cpu.tape import launch, row_kernel


def _by_rows(pool: Pool, name: str, operand: Any, x: Any) -> Any:
    return launch(row_kernel(pool, name, x.shape), x, operand, x.shape[1:])


class _Rotator:
    def __init__(self, rope: RoPE, pool: Pool) -> None:
        self._rope = rope
        self._pool = pool

    def at(self, positions: np.ndarray) -> Rotation:
        rope = self._rope
        angles = positions[:, None] * rope.frequencies
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        # includes attention's scale
        scale = rope.query_scale(positions)[:, 0] * rope.head_dim**-0.5
        return Rotation(self._pool, (table * scale).astype(np.float32), table.astype(np.float32))


def accelerate(model: Mistral, threads: int | None = None, kept: Path | None = None) -> None:
    """Switch the model to the CPU kernels, in place.

    Weights are moved out of MLX a few at a time, so that the model is never in memory twice. `kept`
    is the file that stores the converted weights between runs, from `panel_files.path_for`.
    """
    pool = start_pool(threads)
    for name in ("rms_norm", "rotate", "swiglu"):  # compile now, and not during the first pass
        task("rows", name)
    dtype = model.norm.weight.dtype
    matrices = [x for x in model.modules() if "weight" in x and x.weight.ndim == 2]
    # Allocate one block for all the weights, because NumPy requests huge pages for large blocks.
    total = sum(panel_bytes(leaf, dtype) for leaf in matrices)
    found = panel_files.mapped(kept, total) if kept else None
    whole = memory = aligned(total) if found is None else found

    def swap(name: str, leaf: Any) -> Any:
        nonlocal memory
        if isinstance(leaf, RoPE):
            return _Rotator(leaf, pool)
        if isinstance(leaf, SwiGLU):
            return partial(_by_rows, pool, "swiglu")
        if isinstance(leaf, nn.RMSNorm):
            operand = np.append(to_numpy(leaf.weight), np.float32(leaf.eps))[None]
            return partial(_by_rows, pool, "rms_norm", operand)
        size = panel_bytes(leaf, dtype)
        matrix = Matrix(leaf, dtype, memory[:size], pool)
        memory = memory[size:]
        return matrix if name == "embed_tokens" else matrix.as_linear

    for parent in model.modules():
        for name, child in list(parent.items()):
            if isinstance(child, nn.Module) and len(child.modules()) == 1:
                setattr(parent, name, swap(name, child))
    mx.clear_cache()
    args = model.args
    widths = [args.hidden_size, args.intermediate_size]
    widths += [n * args.head_dim for n in (args.num_attention_heads, args.num_key_value_heads)]
    # otherwise NumPy has to trim each product's output
    if all(width % PANEL == 0 for width in widths):
        for block in model.layers:
            record(block, pool)
    if kept and found is None:
        panel_files.save(kept, whole)
    model.cache_type = partial(PanelCache, pool)
    model.prefill_step = 128  # the rows of a pass then stay in the CPU's cache
